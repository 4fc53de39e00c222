//! The grammar's state for one choice of a request. The grammar applies only after the model's reasoning.

use std::sync::Arc;

use llguidance::toktrie::{SimpleVob, TokEnv};

use super::matcher::Matcher;
use crate::Constraint;
use crate::backend::TokenMask;
use crate::text::detokenizer::Detokenizer;
use crate::text::reasoning::{ChatText, ReasoningSplit};
use crate::text::tokenizer::Tokenizer;

pub(super) struct MaskVocabulary {
    pub tokenizer: Tokenizer,
    pub environment: TokEnv,
    /// The token with which the model may open its reasoning.
    pub think_token: Option<u32>,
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
}

impl Guide {
    pub fn new(matcher: Matcher, vocabulary: Arc<MaskVocabulary>, split: ReasoningSplit, reserve: Reserve) -> Self {
        let detokenizer = Detokenizer::new(&vocabulary.tokenizer).keep_tags(true);
        Self { reserved_bytes: matcher.bytes(), matcher, reserve, detokenizer, vocabulary, split }
    }

    fn reserve_growth(&mut self) -> Result<(), String> {
        let growth = self.matcher.bytes().saturating_sub(self.reserved_bytes);
        if !(self.reserve)(growth) {
            return Err("the server has no memory left for the grammar's state; try again shortly".into());
        }
        self.reserved_bytes += growth;
        Ok(())
    }

    /// The tokens that may come before the answer, beside those that start it.
    fn preamble(&self) -> &[u32] {
        match self.split {
            ReasoningSplit::Undecided(_) => self.vocabulary.think_token.as_slice(),
            ReasoningSplit::Closed => &self.vocabulary.blank_lines,
            ReasoningSplit::Reasoning(_) | ReasoningSplit::Answering => &[],
        }
    }
}

impl Constraint for Guide {
    fn allowed(&mut self) -> Result<Option<TokenMask>, String> {
        let trie = self.vocabulary.environment.tok_trie();
        let mut allowed = if matches!(self.split, ReasoningSplit::Reasoning(_)) {
            // Reasoning may use any token but a stop token, because the answer must still follow.
            let mut all = SimpleVob::alloc_ones(trie.vocab_size());
            trie.eos_tokens().iter().for_each(|&end| all.disallow_token(end));
            all
        } else {
            self.matcher.mask()?
        };
        self.preamble().iter().for_each(|&token| allowed.allow_token(token));
        self.reserve_growth()?;
        Ok(Some(TokenMask::new(allowed.as_slice())))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        let is_preamble = self.preamble().contains(&token);
        let tokens = match self.split {
            ReasoningSplit::Closed if is_preamble => Vec::new(),
            _ if is_preamble || matches!(self.split, ReasoningSplit::Reasoning(_)) => {
                let mut text = ChatText::default();
                self.split.push(&self.detokenizer.push(token), &mut text);
                if text.answer.is_empty() {
                    return Ok(());
                }
                // The token that closed the reasoning began the answer too.
                self.vocabulary.environment.tokenize(&text.answer)
            }
            _ => vec![token],
        };
        self.split = ReasoningSplit::Answering;
        self.matcher.consume(&tokens)
    }
}
