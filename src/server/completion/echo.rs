//! A prompt given back at the start of its choices, with its logprobs if those are asked for.
//!
//! A backend gives logits only where it samples. So the prompt is scored by a request of its own,
//! which starts from the first token and is forced to generate the rest.

use super::choice::{Delta, OutputToken};
use crate::text::{Detokenizer, Tokenizer};
use crate::{EngineError, Forced, Generation, Request};

pub(super) struct Echo {
    delta: Delta,
    pub scoring: Option<Generation>,
}

impl Echo {
    /// `text` is the prompt as it was sent, unless that was ids.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], text: Option<&str>) -> Self {
        let mut detokenizer = Detokenizer::new(tokenizer).skip_special_tokens(text.is_some());
        let mut delta = Delta::default();
        let mut text_offset = 0;
        for &id in prompt {
            delta.tokens.push(OutputToken { id, logprobs: None, text_offset });
            let piece = detokenizer.push(id);
            text_offset += piece.chars().count();
            delta.text.answer += &piece;
        }
        delta.text.answer = text.map_or(delta.text.answer + &detokenizer.finish(), str::to_owned);
        Self { delta, scoring: None }
    }

    /// `None` for a prompt of one token, which nothing predicts.
    pub fn scoring_request(prompt: &[u32], alternatives: usize) -> Option<Request> {
        let (&first, rest) = prompt.split_first().filter(|(_, rest)| !rest.is_empty())?;
        let mut request = Request::new(vec![first], rest.len());
        request.sampling.logprobs = Some(alternatives);
        request.constraint = Some(Box::new(Forced::new(rest.into())));
        request.counts_prompt = false;
        request.is_choice = false;
        Some(request)
    }

    pub fn characters(&self) -> usize {
        self.delta.text.answer.chars().count()
    }

    pub async fn scored(mut self) -> Result<Delta, EngineError> {
        if let Some(scoring) = self.scoring {
            let scores = scoring.collect().await?;
            self.delta.tokens[1..].iter_mut().zip(scores).for_each(|(token, score)| token.logprobs = score.logprobs);
        }
        Ok(self.delta)
    }
}
