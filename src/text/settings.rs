//! What the small files beside `tokenizer.json` say about sampling and ending an answer.

use serde::Deserialize;

use crate::backend::Sampling;
use crate::model::{ModelError, Source};

pub(super) struct Settings {
    pub stop_tokens: Vec<u32>,
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
}

#[derive(Default, Deserialize)]
struct ModelConfig {
    eos_token_id: Option<Ids>,
    text_config: Option<Box<ModelConfig>>,
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<Ids>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    max_new_tokens: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id must be a token id or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

impl Settings {
    /// Published models name the end of a turn in any one of three files, so all three count.
    pub fn read(source: &dyn Source, eos_token: Option<u32>) -> Result<Self, ModelError> {
        let model: ModelConfig = source.json_if_present("config.json")?;
        let generation: GenerationConfig = source.json_if_present("generation_config.json")?;
        let sampling = generation.sampling();
        let max_tokens = generation.max_new_tokens;
        let listed = [generation.eos_token_id, model.eos_token_id, model.text_config.and_then(|c| c.eos_token_id)];
        let mut stop_tokens: Vec<u32> = listed.into_iter().flatten().flat_map(Ids::into_vec).collect();
        stop_tokens.extend(eos_token);
        stop_tokens.sort_unstable();
        stop_tokens.dedup();

        Ok(Self { stop_tokens, sampling, max_tokens })
    }

    /// The settings of a model with no files. It has no stop token.
    pub fn plain() -> Self {
        Self { stop_tokens: Vec::new(), sampling: GenerationConfig::default().sampling(), max_tokens: None }
    }
}

impl GenerationConfig {
    fn sampling(&self) -> Sampling {
        Sampling {
            temperature: if self.do_sample == Some(false) { 0.0 } else { self.temperature.unwrap_or(1.0) },
            top_k: self.top_k.and_then(|top_k| top_k.try_into().ok()).unwrap_or(0),
            top_p: self.top_p.unwrap_or(1.0),
            min_p: self.min_p.unwrap_or(0.0),
            repetition_penalty: self.repetition_penalty.unwrap_or(1.0),
            ..Sampling::default()
        }
    }
}

impl Ids {
    fn into_vec(self) -> Vec<u32> {
        match self {
            Self::One(id) => vec![id],
            Self::Many(ids) => ids,
        }
    }
}
