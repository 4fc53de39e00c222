//! A prompt given back at the start of its choices, with its logprobs if those are asked for.

use super::choice::{Delta, OutputToken};
use super::request::{CompletionRequest, Prompt};
use crate::Finish;
use crate::backend::{Logprobs, ScoredToken};
use crate::text::{Detokenizer, Tokenizer};

/// A prompt that is given back at the start of each of its choices.
pub(super) struct Echo {
    delta: Delta,
    /// The number of alternatives in its logprobs, if it has any.
    alternatives: Option<usize>,
}

impl Echo {
    /// `ids` are the tokens of `prompt`. A prompt that was sent as text is echoed exactly as it was sent.
    pub fn new(tokenizer: &Tokenizer, request: &CompletionRequest, prompt: &Prompt, ids: &[u32]) -> Self {
        let text = if let Prompt::Text(text) = prompt { Some(text.as_str()) } else { None };
        let mut detokenizer = Detokenizer::new(tokenizer).skip_special_tokens(text.is_some());
        let finish = (request.max_tokens == Some(0)).then_some(Finish::Length);
        let mut delta = Delta { finish, ..Delta::default() };
        let mut text_offset = 0;
        for &id in ids {
            delta.tokens.push(OutputToken { id, logprobs: None, text_offset });
            let piece = detokenizer.push(id);
            text_offset += piece.chars().count();
            delta.text.answer += &piece;
        }
        delta.text.answer = text.map_or(delta.text.answer + &detokenizer.finish(), str::to_owned);
        Self { delta, alternatives: request.echo_logprobs() }
    }

    pub fn characters(&self) -> usize {
        self.delta.text.answer.chars().count()
    }

    /// The first delta of the choice `index`. `scores` starts at the prompt's second token.
    pub fn delta(&self, index: usize, scores: &[ScoredToken]) -> Delta {
        let mut delta = Delta { index, ..self.delta.clone() };
        let Some(alternatives) = self.alternatives else { return delta };
        for (token, scored) in delta.tokens[1..].iter_mut().zip(scores) {
            let top = scored.logprobs.top.iter().copied().take(alternatives).collect();
            token.logprobs = Some(Logprobs { chosen: scored.logprobs.chosen, top });
        }
        delta
    }
}
