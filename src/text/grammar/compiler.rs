//! From what a request asks for to a grammar that is ready to give masks.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::json;

use super::calls;
use super::guide::{Guide, Vocabulary};
use super::lark::OutputFormat;
use crate::Constraint;
use crate::text::reasoning::{OPEN, ReasoningSplit};
use crate::text::tokenizer::Tokenizer;
use crate::text::tools::{CallFormat, ToolChoice, ToolUse};

const LARGEST_GRAMMAR: usize = 256 << 10;
/// llguidance's errors can quote the whole grammar.
const LONGEST_ERROR: usize = 600;

/// It takes a while to make, for a large vocabulary, and serves every request.
pub(crate) struct GrammarCompiler {
    factory: ParserFactory,
    vocabulary: Arc<Vocabulary>,
}

pub(crate) struct Grammar {
    matcher: Matcher,
    vocabulary: Arc<Vocabulary>,
}

impl Grammar {
    /// For one choice, whose output starts at `split`.
    pub fn guide(&self, split: ReasoningSplit) -> Box<dyn Constraint> {
        Box::new(Guide::new(self.matcher.deep_clone(), Arc::clone(&self.vocabulary), split))
    }
}

impl GrammarCompiler {
    pub fn new(tokenizer: &Tokenizer, vocab_size: usize) -> Result<Self, String> {
        let ids = 0..vocab_size as u32;
        let ends: Vec<u32> = tokenizer.stop_tokens().iter().copied().filter(|id| ids.contains(id)).collect();
        let first_end = *ends.first().ok_or("the model has no token that ends an answer")?;
        let spelling = |id| {
            let is_text = !ends.contains(&id) && (!tokenizer.is_special(id) || tokenizer.is_tag(id));
            let marker = (!is_text).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(tokenizer.token_bytes(id)).collect()
        };
        let spellings: Vec<Vec<u8>> = ids.clone().map(spelling).collect();
        let trie = TokTrie::from(&TokRxInfo::new(ids.end, first_end), &spellings).with_eos_tokens(&ends);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|cause| cause.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;

        let is_blank_lines = |id: &u32| matches!(&spellings[*id as usize][..], b"\n" | b"\n\n");
        let vocabulary = Vocabulary {
            tokenizer: tokenizer.clone(),
            opener: own_opener(tokenizer),
            blank_lines: ids.filter(is_blank_lines).collect(),
            environment,
        };
        Ok(Self { factory, vocabulary: Arc::new(vocabulary) })
    }

    /// Whether such a request needs a grammar.
    pub fn is_needed(answer: Option<&OutputFormat>, tools: &ToolUse) -> bool {
        answer.is_some() || tools.callable().any(|tool| tool.is_strict || tools.choice != ToolChoice::Auto)
    }

    pub fn answer(&self, format: &OutputFormat) -> Result<Grammar, String> {
        self.compile(format!("start: {}\n", format.to_lark()))
    }

    /// A tool that is not strict may have a schema that no grammar can hold. It then takes any object.
    pub fn calls(&self, format: CallFormat, tools: &ToolUse, answer: Option<&OutputFormat>) -> Result<Grammar, String> {
        let answer = answer.map(OutputFormat::to_lark);
        let all_enforced = self.compile(calls::grammar(format, tools, answer.as_deref(), |_| true));
        all_enforced.or_else(|_| self.compile(calls::grammar(format, tools, answer.as_deref(), |tool| tool.is_strict)))
    }

    fn compile(&self, lark: String) -> Result<Grammar, String> {
        if lark.len() > LARGEST_GRAMMAR {
            return Err(format!("it is too large: its grammar is over {} KiB", LARGEST_GRAMMAR >> 10));
        }
        let mut matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark)));
        match matcher.compute_mask_or_eos() {
            Ok(_) => Ok(Grammar { matcher, vocabulary: Arc::clone(&self.vocabulary) }),
            Err(cause) => Err(cause
                .to_string()
                .lines()
                .filter(|line| !line.contains(" | "))
                .collect::<Vec<_>>()
                .join(" ")
                .chars()
                .take(LONGEST_ERROR)
                .collect()),
        }
    }
}

/// The token with which the model opens its reasoning, if its template leaves that to it.
fn own_opener(tokenizer: &Tokenizer) -> Option<u32> {
    let variables = [("enable_thinking".into(), true.into())].into_iter().collect();
    let rendered = tokenizer.render(&[json!({"role": "user", "content": "Hello"})], &variables).ok()?;
    tokenizer.token_id(OPEN).filter(|_| tokenizer.can_think() && !rendered.text.trim_end().ends_with(OPEN))
}
