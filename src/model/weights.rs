//! Tensor names, and how each tensor is split between ranks.

use std::ops::Range;
use std::sync::Arc;

use super::checkpoint::{CheckpointReader, Names};
use super::config::{Config, LayerKind};
use super::experts::{MixtureReader, MixtureSource};
use super::files::ModelError;
use super::handle::Model;
use super::matrix_source::MatrixSource;
use super::shard::Shard;
use super::weight_file::Portion;
use crate::ConfigError;
use crate::backend::{BackendError, RankSetup};

/// Where a device keeps weights.
pub(crate) trait Store {
    type Matrix;
    type Vector;
    type Mixture;

    fn matrix(&mut self, source: &MatrixSource) -> Result<Self::Matrix, BackendError>;

    /// An MLP's gate and up matrices, which have one shape, as one.
    fn gated_matrix(&mut self, gate: &MatrixSource, up: &MatrixSource) -> Result<Self::Matrix, BackendError>;

    fn vector(&mut self, values: Vec<f32>) -> Result<Self::Vector, BackendError>;

    fn mixture(&mut self, source: &MixtureSource) -> Result<Self::Mixture, BackendError>;
}

/// One rank's weights. Every norm's weight is ready to multiply by: `1 + w` is already formed.
pub(crate) struct Weights<S: Store> {
    pub embedding: S::Matrix,
    pub layers: Vec<Layer<S>>,
    pub final_norm: S::Vector,
    /// `None` when tied to the embedding.
    pub head: Option<S::Matrix>,
}

/// One rank's weights of Qwen3.5's draft head, which shares the model's embedding and head.
pub(crate) struct HeadWeights<S: Store> {
    pub embedding_norm: S::Vector,
    pub output_norm: S::Vector,
    /// Makes one vector of a token's embedding and the model's output before it. It is whole on every rank.
    pub combine: S::Matrix,
    pub layer: Layer<S>,
    pub final_norm: S::Vector,
}

pub(crate) struct Layer<S: Store> {
    pub mixer_norm: S::Vector,
    pub mixer_in: S::Matrix,
    pub mixer: Mixer<S>,
    pub mixer_out: S::Matrix,
    pub mlp_norm: S::Vector,
    pub mlp: Mlp<S>,
}

pub(crate) enum Mlp<S: Store> {
    Dense { gate_and_up: S::Matrix, down: S::Matrix },
    Mixture(S::Mixture),
}

pub(crate) enum Mixer<S: Store> {
    Attention(Attention<S>),
    DeltaNet(DeltaNet<S>),
}

pub(crate) struct Attention<S: Store> {
    /// Its place among the attention layers, which picks its KV cache.
    pub index: usize,
    pub query_norm: Option<S::Vector>,
    pub key_norm: Option<S::Vector>,
}

pub(crate) struct DeltaNet<S: Store> {
    /// Its place among the DeltaNet layers, which picks its state.
    pub index: usize,
    /// `[tap][channel]`; the last tap meets the current token.
    pub conv: S::Vector,
    /// `exp(A_log)` for each value head.
    pub decay_rate: S::Vector,
    pub dt_bias: S::Vector,
    pub norm: S::Vector,
}

impl<S: Store> Weights<S> {
    pub fn load(model: &Model, shard: &Shard, store: &mut S, setup: &RankSetup) -> Result<Self, BackendError> {
        let config = model.config();
        let Names { prefix, embedding, head, .. } = &model.names;
        let mut loader = Loader { model, reader: model.checkpoint.reader(), shard, store };
        let embedding = loader.vocabulary(embedding, config.tied)?;
        let head = (!config.tied).then(|| loader.vocabulary(head, true)).transpose()?;
        let mut layers = Vec::new();
        for layer in 0..config.layers.len() {
            setup.report_progress();
            let kind = config.layers[layer];
            let index = config.layers[..layer].iter().filter(|&&earlier| earlier == kind).count();
            layers.push(loader.layer(&format!("{prefix}layers.{layer}"), layer, kind, index)?);
        }
        let final_norm = loader.norm_weights(&format!("{prefix}norm"), config.hidden, config.norm_offset)?;
        let final_norm = loader.store.vector(final_norm.iter().map(|weight| weight * config.logit_scale).collect())?;
        loader.reader.verify(Portion::Decoder, shard)?;
        Ok(Self { embedding, layers, final_norm, head })
    }

    pub fn head(&self) -> &S::Matrix {
        self.head.as_ref().unwrap_or(&self.embedding)
    }
}

impl<S: Store> HeadWeights<S> {
    pub fn load(model: &Model, shard: &Shard, store: &mut S) -> Result<Self, BackendError> {
        let mut loader = Loader { model, reader: model.checkpoint.reader(), shard, store };
        let weights = Self::read(&mut loader)?;
        loader.reader.verify(Portion::DraftHead, shard)?;
        Ok(weights)
    }

    fn read(loader: &mut Loader<S>) -> Result<Self, BackendError> {
        let model = loader.model;
        let Config { hidden, norm_offset, ref layers, .. } = *model.config();
        let prefix = &model.names.draft_head;
        let mut combine = MatrixSource::new(0..2 * hidden);
        let weight = loader.reader.tensor(&format!("{prefix}fc.weight"), &[hidden, 2 * hidden])?;
        combine.push(Arc::new(weight), 0..hidden, None);
        Ok(Self {
            embedding_norm: loader.norm(&format!("{prefix}pre_fc_norm_embedding"), hidden, norm_offset)?,
            output_norm: loader.norm(&format!("{prefix}pre_fc_norm_hidden"), hidden, norm_offset)?,
            combine: loader.store.matrix(&combine)?,
            layer: loader.layer(&format!("{prefix}layers.0"), layers.len() - 1, LayerKind::Attention, 0)?,
            final_norm: loader.norm(&format!("{prefix}norm"), hidden, norm_offset)?,
        })
    }
}

impl Model {
    /// Checks that it has every tensor of a draft head.
    pub(crate) fn check_draft_head(&self) -> Result<(), BackendError> {
        if !self.config().attention.gated {
            return Err(ConfigError::new(&["speculate"], "speculate is mtp, but only Qwen3.5 has a draft head").into());
        }
        if !self.checkpoint.files().is_empty() && !self.has_start_of_draft_head() {
            return Err(ConfigError::new(&["speculate"], "speculate is mtp, but these files have no draft head").into());
        }
        let shard = &self.config().shard(0, 1)?;
        let mut loader = Loader { model: self, reader: self.checkpoint.reader(), shard, store: &mut NoStore };
        HeadWeights::read(&mut loader).map(drop)
    }

    /// Whether its files have a draft head that can be used. The log says if one is only partly there.
    pub(crate) fn has_stored_draft_head(&self) -> bool {
        let log = |cause: &BackendError| tracing::info!("the model's draft head is not used: {cause}");
        self.has_start_of_draft_head() && self.check_draft_head().inspect_err(log).is_ok()
    }

    fn has_start_of_draft_head(&self) -> bool {
        self.checkpoint.has(&format!("{}fc.weight", self.names.draft_head))
    }
}

/// Keeps nothing, so that loading into it only checks the tensors' names and shapes.
struct NoStore;

impl Store for NoStore {
    type Matrix = ();
    type Vector = ();
    type Mixture = ();

    fn matrix(&mut self, _: &MatrixSource) -> Result<(), BackendError> {
        Ok(())
    }

    fn gated_matrix(&mut self, _: &MatrixSource, _: &MatrixSource) -> Result<(), BackendError> {
        Ok(())
    }

    fn vector(&mut self, _: Vec<f32>) -> Result<(), BackendError> {
        Ok(())
    }

    fn mixture(&mut self, _: &MixtureSource) -> Result<(), BackendError> {
        Ok(())
    }
}

struct Loader<'a, S> {
    model: &'a Model,
    reader: CheckpointReader<'a>,
    shard: &'a Shard,
    store: &'a mut S,
}

/// A projection's name, its row count, and the rows that this rank takes.
type RowSlice = (String, usize, Range<usize>);

fn all_rows_if(condition: bool) -> Range<usize> {
    0..if condition { usize::MAX } else { 0 }
}

impl<S: Store> Loader<'_, S> {
    /// The layer whose tensors' names start with `at`. It has the MLP of `layer`, and is number `index` of its `kind`.
    fn layer(&mut self, at: &str, layer: usize, kind: LayerKind, index: usize) -> Result<Layer<S>, BackendError> {
        let config = self.model.config();
        let (mixer_in, mixer, mixer_out) = match kind {
            LayerKind::Attention => self.attention(&format!("{at}.self_attn"), index)?,
            LayerKind::DeltaNet => self.delta_net(&format!("{at}.linear_attn"), index)?,
        };
        Ok(Layer {
            mixer_norm: self.norm(&format!("{at}.input_layernorm"), config.hidden, config.norm_offset)?,
            mixer_in: self.store.matrix(&mixer_in)?,
            mixer,
            mixer_out: self.store.matrix(&mixer_out)?,
            mlp_norm: self.norm(&format!("{at}.post_attention_layernorm"), config.hidden, config.norm_offset)?,
            mlp: self.mlp(at, layer)?,
        })
    }

    fn mlp(&mut self, at: &str, layer: usize) -> Result<Mlp<S>, BackendError> {
        let config = self.model.config();
        let is_near_an_end = 6 * layer.min(config.layers.len() - 1 - layer) < config.layers.len();
        if let Some(shape) = config.experts_of(layer) {
            let reader = MixtureReader { model: self.model, reader: &self.reader, shard: self.shard, layer: at };
            let mut source = reader.read(shape)?;
            source.experts.iter_mut().for_each(|expert| expert.down.mark_sensitive(all_rows_if(is_near_an_end)));
            return Ok(Mlp::Mixture(self.store.mixture(&source)?));
        }
        let [gate, up] = ["gate_proj", "up_proj"]
            .map(|name| self.row_split([self.even(format!("{at}.mlp.{name}"), config.intermediate)], config.mlp_bias));
        let mut down = self.column_split(&format!("{at}.mlp.down_proj"), config.intermediate, config.mlp_bias)?;
        down.mark_sensitive(all_rows_if(is_near_an_end));
        Ok(Mlp::Dense { gate_and_up: self.store.gated_matrix(&gate?, &up?)?, down: self.store.matrix(&down)? })
    }

    fn attention(&mut self, at: &str, index: usize) -> Result<(MatrixSource, Mixer<S>, MatrixSource), BackendError> {
        let config = self.model.config();
        let shape = config.attention;
        let dim = config.attention.head_dim;
        let kv_rows =
            self.shard.first_kv_head * dim..(self.shard.first_kv_head + self.shard.config.attention.kv_heads) * dim;
        let kv = |name| (format!("{at}.{name}"), shape.kv_heads * dim, kv_rows.clone());
        let queries = self.even(format!("{at}.q_proj"), shape.keys_at());
        let mut input = self.row_split([queries, kv("k_proj"), kv("v_proj")], shape.qkv_bias)?;
        let own = self.shard.config.attention;
        input.mark_sensitive(own.values_at()..own.projected_width());
        let mut norm =
            |name| shape.qk_norm.then(|| self.norm(&format!("{at}.{name}"), dim, config.norm_offset)).transpose();
        let mixer = Mixer::Attention(Attention { index, query_norm: norm("q_norm")?, key_norm: norm("k_norm")? });
        Ok((input, mixer, self.column_split(&format!("{at}.o_proj"), shape.mixed_width(), shape.out_bias)?))
    }

    fn delta_net(&mut self, at: &str, index: usize) -> Result<(MatrixSource, Mixer<S>, MatrixSource), BackendError> {
        let shape = self.model.config().delta;
        // Queries, keys and values are each split by themselves.
        let runs = [(0, shape.keys_at()), (shape.keys_at(), shape.keys_at()), (shape.values_at(), shape.mixed_width())]
            .map(|(start, len)| start + self.shard.part_of(len).start..start + self.shard.part_of(len).end);
        let convolved = runs.clone().map(|run| (format!("{at}.in_proj_qkv"), shape.channels(), run));
        let others = [("z", shape.mixed_width()), ("b", shape.value_heads), ("a", shape.value_heads)]
            .map(|(name, rows)| self.even(format!("{at}.in_proj_{name}"), rows));
        let mut input = self.row_split(convolved.into_iter().chain(others), false)?;
        let own = self.shard.config.delta;
        input.mark_sensitive(own.values_at()..own.channels());
        input.mark_sensitive(own.b_at()..own.projected_width());

        let stored =
            self.reader.tensor(&format!("{at}.conv1d.weight"), &[shape.channels(), 1, shape.taps])?.to_f32()?;
        let channels = runs.into_iter().flatten();
        let conv = (0..shape.taps).flat_map(|tap| channels.clone().map(move |channel| channel * shape.taps + tap));
        let [a_log, dt_bias] = ["A_log", "dt_bias"].map(|name| {
            let all = self.reader.tensor(&format!("{at}.{name}"), &[shape.value_heads])?.to_f32()?;
            Ok::<_, ModelError>(all[self.shard.part_of(shape.value_heads)].to_vec())
        });
        let mixer = Mixer::DeltaNet(DeltaNet {
            index,
            conv: self.store.vector(conv.map(|entry| stored[entry]).collect())?,
            decay_rate: self.store.vector(a_log?.into_iter().map(f32::exp).collect())?,
            dt_bias: self.store.vector(dt_bias?)?,
            norm: self.norm(&format!("{at}.norm"), shape.value_dim, 0.0)?,
        });
        Ok((input, mixer, self.column_split(&format!("{at}.out_proj"), shape.mixed_width(), false)?))
    }

    fn vocabulary(&mut self, name: &str, is_head: bool) -> Result<S::Matrix, BackendError> {
        let slice = (name.to_owned(), self.shard.total_vocab, self.shard.vocab_of(self.shard.rank));
        let mut source = self.row_split([slice], false)?;
        source.mark_sensitive(all_rows_if(is_head));
        self.store.matrix(&source)
    }

    fn even(&self, name: String, rows: usize) -> RowSlice {
        (name, rows, self.shard.part_of(rows))
    }

    /// Projections of the hidden state, stacked.
    fn row_split(&self, slices: impl IntoIterator<Item = RowSlice>, biased: bool) -> Result<MatrixSource, ModelError> {
        let hidden = self.model.config().hidden;
        let mut source = MatrixSource::new(0..hidden);
        for (name, rows, taken) in slices {
            let weight = self.reader.tensor(&format!("{name}.weight"), &[rows, hidden])?;
            source.push(Arc::new(weight), taken, self.bias(&name, rows, biased)?.as_deref());
        }
        Ok(source)
    }

    /// A projection back to the hidden state. The ranks' results are summed, so one holds the bias.
    fn column_split(&self, name: &str, columns: usize, biased: bool) -> Result<MatrixSource, ModelError> {
        let hidden = self.model.config().hidden;
        let mut source = MatrixSource::new(self.shard.part_of(columns));
        let weight = self.reader.tensor(&format!("{name}.weight"), &[hidden, columns])?;
        source.push(Arc::new(weight), 0..hidden, self.bias(name, hidden, biased && self.shard.rank == 0)?.as_deref());
        Ok(source)
    }

    fn bias(&self, name: &str, len: usize, present: bool) -> Result<Option<Vec<f32>>, ModelError> {
        present.then(|| self.reader.tensor(&format!("{name}.bias"), &[len])?.to_f32()).transpose()
    }

    fn norm(&mut self, name: &str, len: usize, offset: f32) -> Result<S::Vector, BackendError> {
        self.store.vector(self.norm_weights(name, len, offset)?)
    }

    fn norm_weights(&self, name: &str, len: usize, offset: f32) -> Result<Vec<f32>, ModelError> {
        let tensor = self.reader.tensor(&format!("{name}.weight"), &[len])?;
        // Random weights centre on 0, and a norm of 0 would silence the layer.
        let offset = if tensor.is_random() { 1.0 } else { offset };
        Ok(tensor.to_f32()?.into_iter().map(|weight| weight + offset).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::unix::fs::FileExt;
    use std::path::Path;
    use std::time::SystemTime;

    use half::bf16;

    use super::*;
    use crate::testing::lone_rank;

    /// Keeps nothing, and damages the file between finding the first matrix and reading it.
    struct Saboteur<F>(Option<F>);

    impl<F: FnOnce()> Store for Saboteur<F> {
        type Matrix = ();
        type Vector = ();
        type Mixture = ();

        fn matrix(&mut self, source: &MatrixSource) -> Result<(), BackendError> {
            self.0.take().into_iter().for_each(|damage| damage());
            let mut out = vec![bf16::ZERO; source.columns()];
            Ok((0..source.rows()).try_for_each(|row| source.read_row(row, &mut out))?)
        }

        fn gated_matrix(&mut self, gate: &MatrixSource, up: &MatrixSource) -> Result<(), BackendError> {
            self.matrix(gate).and(self.matrix(up))
        }

        fn mixture(&mut self, source: &MixtureSource) -> Result<(), BackendError> {
            self.matrix(&source.router)
        }

        fn vector(&mut self, _: Vec<f32>) -> Result<(), BackendError> {
            Ok(())
        }
    }

    #[test]
    fn a_file_that_changes_in_mid_load_is_an_error_that_names_it() {
        let truncate = |file: &File| file.set_len(0).unwrap();
        let overwrite = |file: &File| file.write_all_at(&[0; 64], file.metadata().unwrap().len() - 64).unwrap();
        for damage in [overwrite, truncate] {
            let folder = tempfile::tempdir().unwrap();
            for name in ["config.json", "model.safetensors"] {
                fs::copy(Path::new("tests/fixtures/llama").join(name), folder.path().join(name)).unwrap();
            }
            let file = File::options().write(true).open(folder.path().join("model.safetensors")).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH).unwrap();

            let model = Model::open(folder.path()).unwrap();
            let shard = model.config().shard(0, 1).unwrap();
            let mut store = Saboteur(Some(|| damage(&file)));
            let error = Weights::load(&model, &shard, &mut store, &lone_rank()).err().unwrap();
            assert!(error.to_string().contains("model.safetensors: the file has changed"), "{error}");
        }
    }
}
