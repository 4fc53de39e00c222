//! What to generate, whichever dialect asked for it.

use serde_json::{Map, Value};

use crate::backend::Sampling;
use crate::monitor::Tier;

#[derive(Debug, PartialEq)]
pub struct CompletionRequest {
    pub model: Option<String>,
    /// One chat, or at least one of the other kinds.
    pub prompts: Vec<Prompt>,
    /// Choices for each prompt.
    pub n: usize,
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub priority: i64,
    pub tier: Tier,
    pub stop: StopConditions,
    pub include_stop_string: bool,
    pub skip_special_tokens: bool,
}

#[derive(Debug, PartialEq)]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Chat { messages: Vec<Value>, variables: Map<String, Value> },
}

/// What ends a choice before its length does.
#[derive(Debug, PartialEq)]
pub struct StopConditions {
    pub strings: Vec<String>,
    pub tokens: Vec<u32>,
    pub ignore_eos: bool,
}

impl CompletionRequest {
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n
    }

    pub fn is_chat(&self) -> bool {
        matches!(self.prompts[..], [Prompt::Chat { .. }])
    }
}
