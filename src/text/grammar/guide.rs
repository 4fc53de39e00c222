//! The grammar's state for one choice of a request. The grammar applies only after the model's reasoning.

use std::sync::Arc;

use llguidance::toktrie::{SimpleVob, TokEnv};

use super::matcher::Matcher;
use crate::Constraint;
use crate::backend::TokenMask;
use crate::text::detokenizer::Detokenizer;
use crate::text::reasoning::{ChatText, ReasoningSplit, Stage};
use crate::text::tokenizer::Tokenizer;

pub(super) struct MaskVocabulary {
    pub tokenizer: Tokenizer,
    pub environment: TokEnv,
    /// The token with which the model may open its reasoning.
    pub think_token: Option<u32>,
    pub end_of_reasoning: Option<u32>,
    pub blank_lines: Vec<u32>,
}

/// Asks for this many more bytes for a guide that has grown, and says whether there were any.
pub(crate) type Reserve = Box<dyn Fn(usize) -> bool + Send>;

pub(super) struct Guide {
    matcher: Matcher,
    reserve: Reserve,
    reserved_bytes: usize,
    vocabulary: Arc<MaskVocabulary>,
    detokenizer: Detokenizer,
    split: ReasoningSplit,
    /// Follows a call that began inside the reasoning, for as long as the model could end its turn with that.
    early_call: Option<Matcher>,
}

impl Guide {
    pub fn new(matcher: Matcher, vocabulary: Arc<MaskVocabulary>, split: ReasoningSplit, reserve: Reserve) -> Self {
        let detokenizer = Detokenizer::new(&vocabulary.tokenizer).keep_tags(true);
        Self { reserved_bytes: matcher.bytes(), matcher, reserve, detokenizer, vocabulary, split, early_call: None }
    }

    fn reserve_growth(&mut self) -> Result<(), String> {
        let bytes = self.matcher.bytes() + self.early_call.as_ref().map_or(0, Matcher::bytes);
        let growth = bytes.saturating_sub(self.reserved_bytes);
        if !(self.reserve)(growth) {
            return Err("the server has no memory left for the grammar's state; try again shortly".into());
        }
        self.reserved_bytes += growth;
        Ok(())
    }

    /// Reasoning may use any token but a stop token, because the answer must still follow. A call in it is held to the
    /// grammar, and once that is whole the model may end its turn or reason on.
    fn reasoning_mask(&mut self) -> Result<SimpleVob, String> {
        let trie = self.vocabulary.environment.tok_trie();
        let mut all = SimpleVob::alloc_ones(trie.vocab_size());
        let Some(early_call) = &mut self.early_call else {
            trie.eos_tokens().iter().for_each(|&end| all.disallow_token(end));
            return Ok(all);
        };
        let mut mask = early_call.mask()?;
        self.vocabulary.end_of_reasoning.into_iter().for_each(|token| mask.allow_token(token));
        Ok(if mask.is_allowed(trie.eos_token()) { all } else { mask })
    }

    /// Text that the grammar does not allow shows that the call was only a part of the reasoning.
    fn follow_early_call(&mut self, token: u32, was_in_call: bool) {
        let (mut matcher, tokens) = match (self.split.stage(), self.early_call.take()) {
            (Stage::EarlyCall, _) if !was_in_call => {
                (self.matcher.deep_clone(), self.vocabulary.environment.tokenize(&self.split.early_call()))
            }
            (Stage::EarlyCall, Some(matcher)) => (matcher, vec![token]),
            _ => return,
        };
        self.early_call = matcher.consume(&tokens).is_ok().then_some(matcher);
    }

    /// The tokens that may come before the answer, beside those that start it.
    fn preamble(&self) -> &[u32] {
        match self.split.stage() {
            Stage::Undecided => self.vocabulary.think_token.as_slice(),
            Stage::Closed => &self.vocabulary.blank_lines,
            Stage::Reasoning | Stage::EarlyCall | Stage::Answering => &[],
        }
    }
}

impl Constraint for Guide {
    fn allowed(&mut self) -> Result<Option<TokenMask>, String> {
        let mut allowed = if self.split.is_reasoning() { self.reasoning_mask()? } else { self.matcher.mask()? };
        self.preamble().iter().for_each(|&token| allowed.allow_token(token));
        self.reserve_growth()?;
        Ok(Some(TokenMask::new(allowed.as_slice())))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        let is_preamble = self.preamble().contains(&token);
        let tokens = match self.split.stage() {
            Stage::Closed if is_preamble => Vec::new(),
            _ if is_preamble || self.split.is_reasoning() => {
                let was_in_call = self.split.stage() == Stage::EarlyCall;
                let mut text = ChatText::default();
                self.split.push(&self.detokenizer.push(token), &mut text);
                self.follow_early_call(token, was_in_call);
                if text.answer.is_empty() {
                    return Ok(());
                }
                // The token that closed the reasoning began the answer too.
                self.vocabulary.environment.tokenize(&text.answer)
            }
            _ => vec![token],
        };
        self.split = ReasoningSplit::answering();
        self.matcher.consume(&tokens)
    }
}
