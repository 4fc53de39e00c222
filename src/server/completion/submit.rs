//! From a request to running generations: its grammar is compiled on the compile pool, and then it is submitted.

use std::sync::Arc;

use axum::http::StatusCode;

use super::budget;
use super::choice::{ChoiceDecoder, Echo, OutputDecoder};
use super::request::{CompletionRequest, Prompt};
use super::stream::Completion;
use crate::server::http::ApiError;
use crate::server::intake::Intake;
use crate::server::state::AppState;
use crate::text::{
    CallFormat, CallParser, CompileBudget, Grammar, GrammarCompiler, ReasoningSplit, TextError, Tokenizer, ToolUse,
};
use crate::{Request, SubmitError};

/// OpenAI's default. A chat may fill the context.
const DEFAULT_COMPLETION_TOKENS: usize = 16;

/// Prompt tokens times `n`, since each choice has its own copy: 128 choices of 131,072 tokens.
const MAX_PROMPT_TOKENS: usize = 1 << 24;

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

fn call_format(
    state: &AppState,
    tokenizer: &Tokenizer,
    request: &CompletionRequest,
) -> Result<Option<CallFormat>, ApiError> {
    let problem = match state.call_format(tokenizer) {
        _ if request.tools().is_none() => return Ok(None),
        None => {
            "the way that this model's template writes tool calls (if it is a known one, the server's --tool-call-format can name it)"
        }
        Some(format) if format == CallFormat::Listed || tokenizer.shows_tools() => return Ok(Some(format)),
        Some(_) => {
            "that --tool-call-format with a template that never shows the model its tools (the server can use the format listed, or another --chat-template)"
        }
    };
    Err(ApiError::unsupported("tools", problem))
}

fn grammar(
    state: &AppState,
    request: &CompletionRequest,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<Option<Grammar>, ApiError> {
    let (tokenizer, info) = state.loaded()?;
    let calls = call_format(state, tokenizer, request)?.zip(request.tools());
    let first_field = request.format.as_ref().map_or("tools", |(field, _)| field);
    let compiler = state.grammar_compiler.get_or_init(|| GrammarCompiler::new(tokenizer, info.vocab_size));
    let compiler = compiler.as_ref().map_err(|cause| ApiError::invalid(first_field, cause))?;
    let budget = CompileBudget::new(is_abandoned);
    let answer = request.format.as_ref().map(|(_, format)| format);
    // The answer's format is compiled alone first, so that an error in it names its own field.
    let grammar = answer.map(|format| compiler.answer(format, request.choices(), &budget)).transpose();
    let grammar = grammar.map_err(|cause| ApiError::invalid(first_field, cause))?;
    let Some((format, tools)) = calls else { return Ok(grammar) };
    let grammar = compiler.calls(format, tools, answer, request.choices(), &budget);
    grammar.map(Some).map_err(|cause| ApiError::invalid("tools", cause))
}

/// Queues all of the request's choices, or none. It tokenises, so it must run on a thread that may block.
pub fn submit(
    state: &AppState,
    mut request: CompletionRequest,
    grammar: Option<Grammar>,
    intake: &mut Intake,
) -> Result<Completion, ApiError> {
    let request = &mut request;
    let (tokenizer, originals) = validate(state, request, intake)?;
    let memory = intake.memory.clone();
    memory.grow(budget::fixed_bytes(request, &originals))?;
    memory.grow(grammar.as_ref().map_or(0, Grammar::guide_bytes) * request.choices())?;
    let token_bytes = budget::token_bytes(request);
    let call_format = call_format(state, tokenizer, request)?;
    let parser = |(format, tools): (_, &ToolUse)| {
        CallParser::new(format, tools.clone(), intake.info.is_streamed, grammar.is_some())
    };
    let calls = call_format.zip(request.tools()).map(parser);
    // A chat has only one prompt.
    let split = if request.is_chat() {
        ReasoningSplit::after_prompt(tokenizer, &originals[0].prompt, calls.is_some())
    } else {
        ReasoningSplit::answering()
    };
    let decoder = OutputDecoder::new(tokenizer, request, &originals[0].stop_tokens, split.clone());
    let echoes = echoes(tokenizer, request, &originals);
    let mut requests = Vec::new();
    let mut choices = Vec::new();
    let needs_engine = request.max_tokens != Some(0) || request.scored_alternatives().is_some();
    for (index, original) in originals.iter().enumerate().filter(|_| needs_engine) {
        for sibling in 0..request.n {
            let mut copy = engine_request(tokenizer, request, original.prompt.clone());
            copy.max_tokens = original.max_tokens;
            copy.seed = request.seed.map(|seed| seed.wrapping_add(sibling as u64));
            copy.counts_prompt = sibling == 0;
            copy.prompt_logprobs = original.prompt_logprobs.filter(|_| sibling == 0);
            copy.stop_when = decoder.stop_when();
            if let Some(grammar) = &grammar {
                intake.check_client()?;
                let memory = memory.clone();
                copy.constraint = Some(grammar.guide(split.clone(), Box::new(move |bytes| memory.grow(bytes).is_ok())));
            }
            let memory = memory.clone();
            copy.reserve_token = Some(Box::new(move || memory.grow(token_bytes)));
            let mut choice = ChoiceDecoder::new(choices.len(), copy.counts_prompt, decoder.clone(), calls.clone());
            choice.follow_echo(echoes.get(index).map_or(0, Echo::characters));
            choices.push(choice);
            requests.push(copy);
        }
    }

    intake.check_client()?;
    intake.info.prompt_tokens = Some(originals.iter().map(|original| original.prompt.len()).sum());
    intake.info.choices = request.choices();
    intake.info.max_tokens = request.max_tokens;
    let generations = intake.submit(&state.engine, requests).map_err(|error| refusal(request, error))?;
    let prompts = originals.into_iter().map(|original| original.prompt).collect();
    Ok(Completion::new(prompts, request.n, echoes, choices.into_iter().zip(generations).collect(), memory, token_bytes))
}

fn echoes(tokenizer: &Tokenizer, request: &CompletionRequest, originals: &[Request]) -> Vec<Echo> {
    let echo = |(prompt, original): (&Prompt, &Request)| Echo::new(tokenizer, request, prompt, &original.prompt);
    request.prompts.iter().zip(originals).filter(|_| request.echo).map(echo).collect()
}

/// One checked request for each prompt. Whatever can be refused is refused here, before anything is
/// copied for each choice.
fn validate<'a>(
    state: &'a AppState,
    request: &mut CompletionRequest,
    intake: &Intake,
) -> Result<(&'a Tokenizer, Vec<Request>), ApiError> {
    let (tokenizer, info) = state.loaded()?;
    state.check_model(request.model.as_deref().unwrap_or_default())?;
    if request.must_think && !tokenizer.can_think() {
        return Err(ApiError::unsupported("reasoning_effort", "reasoning with this model's template"));
    }
    let mut originals = Vec::new();
    let mut prompt_tokens = 0;
    for index in 0..request.prompts.len() {
        intake.check_client()?;
        let prompt = encode(state, &mut request.prompts[index], info.max_context)?;
        let original = engine_request(tokenizer, request, prompt);
        let is_too_long = original.prompt.len() >= info.max_model_len();
        original.check(info).map_err(|error| {
            let error = refusal(request, error);
            if is_too_long { error.for_context(info.max_model_len()) } else { error }
        })?;
        prompt_tokens += original.prompt.len() * request.n;
        if prompt_tokens > MAX_PROMPT_TOKENS {
            return Err(ApiError::invalid("n", format!("prompt tokens times n must be at most {MAX_PROMPT_TOKENS}")));
        }
        originals.push(original);
    }
    budget::limit_answer(request, &mut originals, info.max_model_len())?;
    state.engine.check_room(request.choices()).map_err(|error| refusal(request, error))?;
    Ok((tokenizer, originals))
}

fn engine_request(tokenizer: &Tokenizer, request: &CompletionRequest, prompt: Vec<u32>) -> Request {
    let default_length = if request.is_chat() { usize::MAX } else { DEFAULT_COMPLETION_TOKENS };
    let max_tokens = request.max_tokens.or(tokenizer.default_max_tokens()).unwrap_or(default_length);
    // An echo with no output and no logprobs is never submitted, but its prompt must pass the engine's checks.
    let min_output = usize::from(request.scored_alternatives().is_none());
    let mut built = Request::new(prompt, max_tokens.max(min_output));
    built.prompt_logprobs = request.scored_alternatives();
    built.min_tokens = request.min_tokens;
    built.cache_salt.clone_from(&request.cache_salt);
    built.sampling = request.sampling.clone();
    built.priority = request.priority;
    built.stop_tokens = request.stop.tokens.clone();
    // A grammar ends with one of those tokens, and allows nothing after it.
    if !request.stop.ignore_eos || request.needs_grammar() {
        built.stop_tokens.extend(tokenizer.stop_tokens());
    }
    built
}

/// Token ids are moved out of `prompt`, since they have yet to be checked and may be millions.
pub fn encode(state: &AppState, prompt: &mut Prompt, context: usize) -> Result<Vec<u32>, ApiError> {
    let (tokenizer, _) = state.loaded()?;
    let (param, encoded) = match prompt {
        Prompt::Ids(ids) => return Ok(std::mem::take(ids)),
        Prompt::Text(text) => ("prompt", tokenizer.encode(text, context)),
        Prompt::Chat(chat) => ("messages", chat.encode(tokenizer, state.call_format(tokenizer), context)),
    };
    encoded.map_err(|cause| match cause {
        TextError::TooLong { .. } => ApiError::invalid(param, cause).for_context(context),
        _ => ApiError::invalid(param, cause),
    })
}

/// The engine's error, under the name that the API has for the field.
fn refusal(request: &CompletionRequest, error: SubmitError) -> ApiError {
    match error {
        SubmitError::Invalid { field, message } => {
            let param = match field {
                "prompt" if request.is_chat() => "messages",
                "prompt_logprobs" if request.prompt_logprobs.is_none() => "echo",
                "requests" if request.n > 1 => "n",
                "requests" => "prompt",
                field => field,
            };
            ApiError::invalid(param, message)
        }
        SubmitError::Shed { retry_after } => ApiError::shed(error, retry_after),
        SubmitError::Overloaded => ApiError::new(StatusCode::TOO_MANY_REQUESTS, error),
        _ => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error),
    }
}
