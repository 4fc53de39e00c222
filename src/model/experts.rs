//! The tensors of a layer's experts, however they are stored. Each expert is split between ranks as an MLP is.

use std::ops::Range;
use std::sync::Arc;

use super::checkpoint::CheckpointReader;
use super::config::ExpertShape;
use super::files::ModelError;
use super::handle::Model;
use super::matrix_source::MatrixSource;
use super::shard::Shard;
use super::tensor::Tensor;

/// The names that checkpoints use for each tensor, relative to its layer. Errors give the first.
const ROUTER: &[&str] = &["mlp.gate.weight", "block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"];
const FUSED_GATES_AND_UPS: &[&str] =
    &["mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"];
const STACKED_GATES: &str = "mlp.experts.gate_proj";
const STACKED_UPS: &str = "mlp.experts.up_proj";
const FUSED_DOWNS: &[&str] =
    &["mlp.experts.down_proj", "block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"];

/// A rank's part of a layer's experts, still in the checkpoint.
pub(crate) struct MixtureSource {
    /// A row for each expert, whole on every rank.
    pub router: MatrixSource,
    pub experts: Vec<ExpertSource>,
}

pub(crate) struct ExpertSource {
    pub gate: MatrixSource,
    pub up: MatrixSource,
    pub down: MatrixSource,
}

pub(super) struct MixtureReader<'a> {
    pub model: &'a Model,
    pub reader: &'a CheckpointReader<'a>,
    pub shard: &'a Shard,
    /// What the layer's tensor names start with.
    pub layer: &'a str,
}

impl MixtureReader<'_> {
    pub fn read(&self, shape: &ExpertShape) -> Result<MixtureSource, ModelError> {
        let hidden = self.model.config().hidden;
        let mut router = rows_of(&self.tensor(ROUTER, &[shape.count, hidden])?, 0..shape.count, 0..hidden);
        let mut experts = if self.has("mlp.experts.0.gate_proj.weight") {
            let expert = |index| self.separate(&format!("mlp.experts.{index}"), shape.width);
            (0..shape.count).map(expert).collect::<Result<_, _>>()?
        } else {
            self.fused(shape)?
        };
        if shape.shared_width > 0 {
            router.push(self.tensor(&["mlp.shared_expert_gate.weight"], &[1, hidden])?, 0..1, None);
            experts.push(self.separate("mlp.shared_expert", shape.shared_width)?);
        }
        Ok(MixtureSource { router, experts })
    }

    fn separate(&self, name: &str, width: usize) -> Result<ExpertSource, ModelError> {
        let hidden = self.model.config().hidden;
        let own = self.shard.part_of(width);
        let tensor = |matrix: &str, shape: [usize; 2]| self.tensor(&[&format!("{name}.{matrix}.weight")], &shape);
        Ok(ExpertSource {
            gate: rows_of(&tensor("gate_proj", [width, hidden])?, own.clone(), 0..hidden),
            up: rows_of(&tensor("up_proj", [width, hidden])?, own.clone(), 0..hidden),
            down: rows_of(&tensor("down_proj", [hidden, width])?, 0..hidden, own),
        })
    }

    /// Reads experts that are stacked in one tensor for each projection, or in one for the gate and up projections together.
    fn fused(&self, shape: &ExpertShape) -> Result<Vec<ExpertSource>, ModelError> {
        let hidden = self.model.config().hidden;
        let (gates, ups, per_expert) = if self.has(STACKED_GATES) {
            let stacked = |name| self.tensor(&[name], &[shape.count, shape.width, hidden]);
            (stacked(STACKED_GATES)?, stacked(STACKED_UPS)?, 1)
        } else {
            let both = self.tensor(FUSED_GATES_AND_UPS, &[shape.count, 2 * shape.width, hidden])?;
            (Arc::clone(&both), both, 2)
        };
        let outward = self.tensor(FUSED_DOWNS, &[shape.count, hidden, shape.width])?;
        let own = self.shard.part_of(shape.width);
        let own_rows = |matrix: usize| matrix * shape.width + own.start..matrix * shape.width + own.end;
        let expert = |index: usize| ExpertSource {
            gate: rows_of(&gates, own_rows(per_expert * index), 0..hidden),
            up: rows_of(&ups, own_rows(per_expert * (index + 1) - 1), 0..hidden),
            down: rows_of(&outward, index * hidden..(index + 1) * hidden, own.clone()),
        };
        Ok((0..shape.count).map(expert).collect())
    }

    fn has(&self, name: &str) -> bool {
        self.model.checkpoint.has(&format!("{}.{name}", self.layer))
    }

    fn tensor(&self, names: &[&str], shape: &[usize]) -> Result<Arc<Tensor>, ModelError> {
        let name = names.iter().find(|name| self.has(name)).unwrap_or(&names[0]);
        self.reader.tensor(&format!("{}.{name}", self.layer), shape).map(Arc::new)
    }
}

fn rows_of(tensor: &Arc<Tensor>, rows: Range<usize>, columns: Range<usize>) -> MatrixSource {
    let mut source = MatrixSource::new(columns);
    source.push(Arc::clone(tensor), rows, None);
    source
}
