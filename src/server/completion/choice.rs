//! One choice's tokens, turned into the text that the client is owed.

use std::sync::Arc;

use super::request::CompletionRequest;
use crate::backend::Logprobs;
use crate::text::{ChatText, Detokenizer, ReasoningSplit, StopMatcher, Tokenizer};
use crate::{Finish, StopWhen, Token};

/// Decodes a run of tokens up to a stop. Clones share the request's stops.
#[derive(Clone)]
pub(super) struct OutputDecoder {
    detokenizer: Detokenizer,
    stop_tokens: Arc<[u32]>,
    stop_strings: StopMatcher,
    include_stop_string: bool,
}

impl OutputDecoder {
    pub fn new(tokenizer: &Tokenizer, request: &CompletionRequest, stop_tokens: &[u32]) -> Self {
        Self {
            detokenizer: Detokenizer::new(tokenizer).skip_special_tokens(request.skip_special_tokens),
            stop_tokens: stop_tokens.into(),
            stop_strings: StopMatcher::new(request.stop.strings.clone()),
            include_stop_string: request.include_stop_string,
        }
    }

    /// A copy for the engine to consult, so that it stops on the right token however slowly the client reads.
    pub fn stop_when(&self) -> Option<StopWhen> {
        let mut copy = (!self.stop_strings.is_empty()).then(|| self.clone())?;
        Some(Box::new(move |id| copy.push(id, false).1))
    }

    /// The text that is now safe to send, and whether a stop string ended it.
    fn push(&mut self, id: u32, is_last: bool) -> (String, bool) {
        let mut text = if self.stop_tokens.contains(&id) { String::new() } else { self.detokenizer.push(id) };
        if is_last {
            text += &self.detokenizer.finish();
        }
        let scanned = self.stop_strings.push(&text);
        match scanned.stop {
            Some((stop, _)) if self.include_stop_string => (scanned.before + &stop, true),
            Some(_) => (scanned.before, true),
            None if is_last => (scanned.before + &self.stop_strings.finish(), false),
            None => (scanned.before, false),
        }
    }
}

pub(super) struct Choice {
    index: usize,
    counts_prompt: bool,
    decoder: OutputDecoder,
    split: ReasoningSplit,
    started: bool,
    characters: usize,
}

/// Some consecutive tokens of one choice: one in a stream's chunk, and all in a whole answer.
#[derive(Default)]
pub struct Delta {
    pub index: usize,
    pub is_first: bool,
    /// What this adds to the count of cached prompt tokens.
    pub cached_tokens: usize,
    pub text: ChatText,
    pub tokens: Vec<OutputToken>,
    pub finish: Option<Finish>,
}

pub struct OutputToken {
    pub id: u32,
    pub logprobs: Option<Logprobs>,
    /// The characters that the choice had released before this token.
    pub text_offset: usize,
}

impl Choice {
    pub fn new(index: usize, counts_prompt: bool, decoder: OutputDecoder, split: ReasoningSplit) -> Self {
        Self { index, counts_prompt, decoder, split, started: false, characters: 0 }
    }

    pub fn push(&mut self, token: Token) -> Delta {
        let is_first = !std::mem::replace(&mut self.started, true);
        let (decoded, _) = self.decoder.push(token.id, token.finish.is_some());
        let mut text = ChatText::default();
        self.split.push(&decoded, &mut text);
        if token.finish.is_some() {
            self.split.finish(&mut text);
        }
        let output = OutputToken { id: token.id, logprobs: token.logprobs, text_offset: self.characters };
        self.characters += decoded.chars().count();
        let cached_tokens = if is_first && self.counts_prompt { token.cached_tokens } else { 0 };
        Delta { index: self.index, is_first, cached_tokens, text, tokens: vec![output], finish: token.finish }
    }
}

impl Delta {
    pub(super) fn append(&mut self, next: Delta) {
        self.text.reasoning += &next.text.reasoning;
        self.text.answer += &next.text.answer;
        self.tokens.extend(next.tokens);
        self.finish = next.finish;
    }
}
