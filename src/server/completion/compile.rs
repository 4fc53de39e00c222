//! A request's grammar, compiled on the pool before the request is submitted.

use std::sync::Arc;

use super::request::CompletionRequest;
use crate::server::http::ApiError;
use crate::server::state::AppState;
use crate::text::{Budget, CallFormat, Grammar, GrammarCompiler, Tokenizer};

/// Gives the request back with its grammar. Dropping this future stops the compile.
pub async fn compile(
    state: &Arc<AppState>,
    request: CompletionRequest,
) -> Result<(CompletionRequest, Option<Grammar>), ApiError> {
    state.check_model(request.model.as_deref().unwrap_or_default())?;
    let shared = Arc::clone(state);
    let compiled = state.compile_pool.run(move |is_abandoned| {
        let grammar = grammar(&shared, &request, is_abandoned)?;
        Ok((request, grammar))
    });
    compiled.await?
}

pub(super) fn call_format(tokenizer: &Tokenizer, request: &CompletionRequest) -> Result<Option<CallFormat>, ApiError> {
    let unknown = || ApiError::unsupported("tools", "the way that this model's template writes tool calls");
    request.tools().map(|_| CallFormat::of(tokenizer).ok_or_else(unknown)).transpose()
}

fn grammar(
    state: &AppState,
    request: &CompletionRequest,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<Option<Grammar>, ApiError> {
    let (tokenizer, info) = state.loaded()?;
    let calls = call_format(tokenizer, request)?.zip(request.tools());
    let first_field = request.format.as_ref().map_or("tools", |(field, _)| field);
    let compiler = state.grammar_compiler.get_or_init(|| GrammarCompiler::new(tokenizer, info.vocab_size));
    let compiler = compiler.as_ref().map_err(|cause| ApiError::invalid(first_field, cause))?;
    let budget = Budget::new(is_abandoned);
    let answer = request.format.as_ref().map(|(_, format)| format);
    // The answer's format is compiled alone first, so that an error in it names its own field.
    let grammar = answer.map(|format| compiler.answer(format, request.choices(), &budget)).transpose();
    let grammar = grammar.map_err(|cause| ApiError::invalid(first_field, cause))?;
    let Some((format, tools)) = calls else { return Ok(grammar) };
    let grammar = compiler.calls(format, tools, answer, request.choices(), &budget);
    grammar.map(Some).map_err(|cause| ApiError::invalid("tools", cause))
}
