//! What to generate, whichever dialect asked for it.

use stepwatch_timing::Tier;

use crate::backend::Sampling;
use crate::text::{Chat, GrammarCompiler, OutputFormat, ToolUse};

#[derive(Debug, PartialEq)]
pub struct CompletionRequest {
    pub model: Option<String>,
    /// The id that the client chose for the reply.
    pub id: Option<String>,
    /// One chat, or at least one of the other kinds.
    pub prompts: Vec<Prompt>,
    /// Choices for each prompt.
    pub n: usize,
    pub max_tokens: Option<usize>,
    pub min_tokens: usize,
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub priority: i64,
    pub tier: Tier,
    pub stop: StopConditions,
    pub include_stop_string: bool,
    pub skip_special_tokens: bool,
    /// The constraint on the output, with the name of the field that asked for it.
    pub format: Option<(&'static str, OutputFormat)>,
    /// Whether each choice starts with its prompt.
    pub echo: bool,
    /// The number of alternatives in vLLM's `prompt_logprobs`, if the reply is to have that field.
    pub prompt_logprobs: Option<usize>,
    pub cache_salt: Option<String>,
    /// Whether a `reasoning_effort` asked the model to think.
    pub must_think: bool,
}

#[derive(Debug, PartialEq)]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Chat(Chat),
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

    /// The number of alternatives in the logprobs of an echo, if it has any.
    pub fn echo_logprobs(&self) -> Option<usize> {
        self.sampling.logprobs.filter(|_| self.echo)
    }

    /// The number of alternatives with which the prompts are scored, if they are. One scoring serves both
    /// the echo and `prompt_logprobs`.
    pub fn scored_alternatives(&self) -> Option<usize> {
        self.echo_logprobs().max(self.prompt_logprobs)
    }

    pub fn is_chat(&self) -> bool {
        matches!(self.prompts[..], [Prompt::Chat(_)])
    }

    pub fn needs_grammar(&self) -> bool {
        self.format.is_some() || self.tools().is_some_and(GrammarCompiler::is_needed_for)
    }

    /// `None` unless some tool may be called.
    pub fn tools(&self) -> Option<&ToolUse> {
        let [Prompt::Chat(Chat { tools, .. })] = &self.prompts[..] else { return None };
        tools.callable().next().map(|_| tools)
    }
}
