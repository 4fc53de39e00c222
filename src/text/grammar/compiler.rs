//! From what a request asks for to a grammar that is ready to give masks.

use std::collections::HashSet;
use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use serde_json::json;

use super::format::OutputFormat;
use super::guide::{Guide, MaskVocabulary, Reserve};
use super::matcher::{MaskTimer, Matcher, describe, without_panic};
use super::rules::Rules;
use super::{CompileBudget, calls, regex_cost};
use crate::Constraint;
use crate::text::reasoning::{CLOSE, OPEN, ReasoningSplit};
use crate::text::tokenizer::Tokenizer;
use crate::text::tools::{CallFormat, Tool, ToolChoice, ToolUse};

/// Room for the most optional properties that an object may have.
const MAX_ITEMS_IN_ROW: usize = 10_000;
const MAX_SYMBOLS: usize = 200_000;
const MAX_FIRST_BYTE_FUEL: u64 = 4_000_000;
/// The memory of all the matchers of one request.
const MAX_REQUEST_BYTES: usize = 512 << 20;

/// Compiles grammars for one vocabulary. It is slow to build, so all requests share one.
pub(crate) struct GrammarCompiler {
    factory: ParserFactory,
    timer: MaskTimer,
    vocabulary: Arc<MaskVocabulary>,
}

pub(crate) struct Grammar {
    matcher: Matcher,
    vocabulary: Arc<MaskVocabulary>,
}

impl Grammar {
    /// The memory that each guide takes at its start.
    pub fn guide_bytes(&self) -> usize {
        self.matcher.bytes()
    }

    /// The constraint for one choice of a request, whose output starts in the state `split`.
    pub fn guide(&self, split: ReasoningSplit, reserve: Reserve) -> Box<dyn Constraint> {
        Box::new(Guide::new(self.matcher.deep_clone(), Arc::clone(&self.vocabulary), split, reserve))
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
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_items_in_row = MAX_ITEMS_IN_ROW;
        limits.max_grammar_size = MAX_SYMBOLS;
        let timer = MaskTimer::start().map_err(|cause| cause.to_string())?;

        let is_blank_lines = |id: &u32| matches!(&spellings[*id as usize][..], b"\n" | b"\n\n");
        let vocabulary = MaskVocabulary {
            tokenizer: tokenizer.clone(),
            think_token: think_token(tokenizer),
            end_of_reasoning: tokenizer.token_id(CLOSE),
            blank_lines: ids.filter(is_blank_lines).collect(),
            environment,
        };
        Ok(Self { factory, timer, vocabulary: Arc::new(vocabulary) })
    }

    /// Whether calls of these tools need a grammar, even where the answer has no format.
    pub fn is_needed_for(tools: &ToolUse) -> bool {
        let is_restricted = tools.choice != ToolChoice::Auto || tools.allowed.is_some();
        tools.callable().any(|tool| tool.is_strict || is_restricted)
    }

    /// `choices` is how many guides will share the request's memory.
    pub fn answer(&self, format: &OutputFormat, choices: usize, budget: &CompileBudget) -> Result<Grammar, String> {
        let mut rules = Rules::new();
        let start = format.to_lark(&mut rules)?;
        self.compile(rules.finish(&start), choices, budget)
    }

    /// A tool that is not strict may have a schema that no grammar can hold. That tool alone then takes any object.
    pub fn calls(
        &self,
        format: CallFormat,
        tools: &ToolUse,
        answer: Option<&OutputFormat>,
        choices: usize,
        budget: &CompileBudget,
    ) -> Result<Grammar, String> {
        let compile = |tools: &ToolUse, answer: Option<&OutputFormat>, is_enforced: &dyn Fn(&Tool) -> bool| {
            budget.check()?;
            let mut rules = Rules::new();
            let answer = answer.map(|answer| answer.to_lark(&mut rules)).transpose()?;
            let start = calls::start(&mut rules, format, tools, answer.as_deref(), is_enforced)?;
            self.compile(rules.finish(&start), choices, budget)
        };
        let whole = compile(tools, answer, &|_| true);
        if whole.is_ok() || tools.callable().all(|tool| tool.is_strict) {
            return whole;
        }
        let compiles_alone = |tool: &&Tool| {
            let alone = ToolUse { choice: ToolChoice::Named(tool.name.clone()), ..tools.clone() };
            tool.is_strict || compile(&alone, None, &|_| true).is_ok()
        };
        let enforced: HashSet<&str> = tools.callable().filter(compiles_alone).map(|tool| tool.name.as_str()).collect();
        // Schemas that each compile can still be too much together.
        compile(tools, answer, &|tool| enforced.contains(tool.name.as_str()))
            .or_else(|_| compile(tools, answer, &|tool| tool.is_strict))
    }

    /// Each stage is bounded by the checks before it, and the compile can stop between any two.
    fn compile(&self, lark: String, choices: usize, budget: &CompileBudget) -> Result<Grammar, String> {
        budget.check()?;
        let parser = without_panic(|| {
            let source = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark));
            let environment = Arc::clone(&self.vocabulary.environment);
            let (rules, lexer) =
                source.to_internal(Some(environment), self.factory.limits().clone()).map_err(describe)?;
            self.check_lexer(&lexer, budget)?;
            self.factory.create_parser_from_init_default(GrammarInit::Internal(rules, lexer)).map_err(describe)
        })?;
        budget.check()?;
        let mut matcher = Matcher::new(parser, self.timer.clone(), MAX_REQUEST_BYTES / choices.max(1));
        matcher.mask()?;
        Ok(Grammar { matcher, vocabulary: Arc::clone(&self.vocabulary) })
    }

    /// llguidance tries each first byte of its lexer with no limit on fuel. This tries them with one.
    fn check_lexer(&self, lexer: &LexerSpec, budget: &CompileBudget) -> Result<(), String> {
        regex_cost::derivative_terms(lexer.regex_builder.exprset())?;
        budget.check()?;
        let mut automaton = lexer.to_regex_vec(&mut self.factory.limits().clone()).map_err(describe)?;
        automaton.set_fuel(MAX_FIRST_BYTE_FUEL);
        let start = automaton.initial_state(&lexer.all_lexemes());
        for byte in 0..=u8::MAX {
            budget.check()?;
            automaton.transition(start, byte);
            if let Some(cause) = automaton.get_error() {
                return Err(describe(cause));
            }
        }
        Ok(())
    }
}

/// The token with which the model opens its reasoning, if its template leaves that to it.
fn think_token(tokenizer: &Tokenizer) -> Option<u32> {
    let variables = [("enable_thinking".into(), true.into())].into_iter().collect();
    let rendered = tokenizer.render(&[json!({"role": "user", "content": "Hello"})], &variables).ok()?;
    tokenizer.token_id(OPEN).filter(|_| tokenizer.can_think() && !rendered.text.trim_end().ends_with(OPEN))
}
