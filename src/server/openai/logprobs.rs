//! A choice's logprobs as JSON. Each token's are spelt out only as they are written, because a built
//! copy of them all would take many times the memory of the reply.

use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use crate::backend::ScoredToken;
use crate::server::completion::OutputToken;
use crate::text::Tokenizer;

/// A completion's form: lists with an entry for each token. An echoed prompt's first has no logprobs.
pub(super) struct TextLogprobs<'a> {
    pub tokens: &'a [OutputToken],
    pub tokenizer: &'a Tokenizer,
}

impl Serialize for TextLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { tokens, tokenizer } = *self;
        let chosen = |token: &OutputToken| Some(finite(token.logprobs.as_ref()?.chosen));
        // From a token's label to its logprob, likeliest first.
        let alternatives = |token: &OutputToken| -> Option<Map<String, Value>> {
            let logprobs = token.logprobs.as_ref()?;
            let entries = logprobs.top.iter().copied().chain([(token.id, logprobs.chosen)]);
            Some(entries.map(|(id, logprob)| (label(tokenizer, id), finite(logprob).into())).collect())
        };
        let mut object = serializer.serialize_struct("TextLogprobs", 4)?;
        object.serialize_field("tokens", &List(tokens.iter().map(|token| label(tokenizer, token.id))))?;
        object.serialize_field("token_logprobs", &List(tokens.iter().map(chosen)))?;
        object.serialize_field("top_logprobs", &List(tokens.iter().map(alternatives)))?;
        object.serialize_field("text_offset", &List(tokens.iter().map(|token| token.text_offset)))?;
        object.end()
    }
}

/// A chat's form: an object for each token.
pub(super) struct ChatLogprobs<'a> {
    pub tokens: &'a [OutputToken],
    pub tokenizer: &'a Tokenizer,
}

impl Serialize for ChatLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { tokens, tokenizer } = *self;
        let entry = |id, logprob| TokenLogprob {
            token: label(tokenizer, id),
            logprob: finite(logprob),
            bytes: tokenizer.token_bytes(id),
        };
        let scored = tokens.iter().filter_map(|token| Some((token, token.logprobs.as_ref()?)));
        let content = scored.map(|(token, logprobs)| SampledLogprob {
            sampled: entry(token.id, logprobs.chosen),
            top_logprobs: logprobs.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect(),
        });
        let mut object = serializer.serialize_struct("ChatLogprobs", 2)?;
        object.serialize_field("content", &List(content))?;
        object.serialize_field("refusal", &())?;
        object.end()
    }
}

#[derive(Serialize)]
struct SampledLogprob {
    #[serde(flatten)]
    sampled: TokenLogprob,
    top_logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize)]
struct TokenLogprob {
    token: String,
    logprob: f64,
    bytes: Vec<u8>,
}

/// vLLM's `prompt_logprobs`: null for the prompt's first token, and then a map for each of the others.
pub(super) struct PromptLogprobs<'a> {
    pub scores: &'a [ScoredToken],
    pub alternatives: usize,
    pub tokenizer: &'a Tokenizer,
}

impl Serialize for PromptLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let positions = self.scores.iter().map(|scored| Some(PositionLogprobs { prompt: self, scored }));
        serializer.collect_seq(std::iter::once(None).chain(positions))
    }
}

/// A map from token ids to their logprobs. The prompt's own token comes first, and then the likeliest others.
struct PositionLogprobs<'a> {
    prompt: &'a PromptLogprobs<'a>,
    scored: &'a ScoredToken,
}

impl Serialize for PositionLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { prompt, scored } = *self;
        let entry = |((id, logprob), rank): ((u32, f32), u32)| {
            (id, RankedLogprob { logprob: finite(logprob), rank, decoded_token: label(prompt.tokenizer, id) })
        };
        let own = ((scored.id, scored.logprobs.chosen), scored.rank);
        let likeliest = scored.logprobs.top.iter().copied().zip(1..).take(prompt.alternatives);
        let others = likeliest.filter(|&((id, _), _)| id != scored.id);
        serializer.collect_map(std::iter::once(own).chain(others).map(entry))
    }
}

#[derive(Serialize)]
struct RankedLogprob {
    logprob: f64,
    rank: u32,
    decoded_token: String,
}

/// An iterator's items as a JSON list.
struct List<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// Labels are the keys of a map, so tokens with no text of their own must still differ.
fn label(tokenizer: &Tokenizer, id: u32) -> String {
    match String::from_utf8(tokenizer.token_bytes(id)) {
        Ok(text) if text.is_empty() => format!("token_id:{id}"),
        Ok(text) => text,
        Err(partial) => format!("bytes:{}", partial.as_bytes().escape_ascii()),
    }
}

/// JSON has no infinity. The floor is OpenAI's stand-in for it.
fn finite(logprob: f32) -> f64 {
    logprob.max(-9999.0).into()
}
