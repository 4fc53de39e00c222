//! The endpoints, and the JSON of their replies. Keys are written in the order of the fields.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use serde::Serialize;

use super::logprobs::{ChatLogprobs, PromptLogprobs, TextLogprobs};

/// `prefix` and 32 random hex digits.
pub(super) fn random_id(prefix: &str) -> String {
    let random = RandomState::new();
    format!("{prefix}{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}

/// The value of `created`.
pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

/// A whole answer, or one chunk of a stream.
#[derive(Serialize)]
pub(super) struct CompletionResponse<'a> {
    pub id: &'a str,
    pub object: &'static str,
    pub created: u64,
    pub model: &'a str,
    pub choices: Vec<ResponseChoice<'a>>,
    pub usage: Option<Usage>,
    /// vLLM puts a chat's prompt here, and a completion's in its choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<PromptLogprobs<'a>>,
}

#[derive(Serialize)]
pub(super) struct ResponseChoice<'a> {
    pub index: usize,
    #[serde(flatten)]
    pub output: ChoiceBody<'a>,
    pub finish_reason: Option<FinishReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum ChoiceBody<'a> {
    Text {
        text: &'a str,
        logprobs: Option<TextLogprobs<'a>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        prompt_token_ids: Option<&'a [u32]>,
        #[serde(skip_serializing_if = "Option::is_none")]
        prompt_logprobs: Option<PromptLogprobs<'a>>,
    },
    Chat {
        message: Message<'a>,
        logprobs: Option<ChatLogprobs<'a>>,
    },
    ChatChunk {
        delta: Message<'a>,
        logprobs: Option<ChatLogprobs<'a>>,
    },
}

#[derive(Serialize)]
pub(super) struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    /// Null in a whole answer that only calls tools.
    pub content: Option<&'a str>,
    /// Always null: a model's refusal is its content.
    pub refusal: (),
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Call<'a>>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub reasoning: &'a str,
    /// This repeats `reasoning`, because clients know it by one name or the other.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub reasoning_content: &'a str,
}

#[derive(Serialize)]
pub(super) struct Call<'a> {
    /// The call's index, which only a stream's chunks have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    /// Of a call's chunks, only the first has its id, its type and its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#type: Option<&'static str>,
    pub function: Function<'a>,
}

#[derive(Serialize)]
pub(super) struct Function<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<&'a str>,
    pub arguments: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

#[derive(Serialize)]
pub(super) struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
    pub prompt_tokens_details: PromptTokensDetails,
    /// Only a chat has reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_tokens_details: Option<CompletionTokensDetails>,
}

#[derive(Serialize)]
pub(super) struct CompletionTokensDetails {
    pub reasoning_tokens: usize,
}

#[derive(Serialize)]
pub(super) struct PromptTokensDetails {
    pub cached_tokens: usize,
}

/// The two ways to ask for a completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Endpoint {
    Completions,
    Chat,
}

impl Endpoint {
    /// Its name in OpenTelemetry's GenAI conventions.
    pub fn operation(self) -> &'static str {
        match self {
            Self::Completions => "text_completion",
            Self::Chat => "chat",
        }
    }
}
