//! From a request to running generations. This tokenises, so it runs on a thread that may block.

use axum::http::StatusCode;

use super::choice::{Choice, OutputDecoder};
use super::request::{CompletionRequest, Prompt};
use super::stream::Completion;
use crate::server::error::ApiError;
use crate::server::intake::Intake;
use crate::server::state::AppState;
use crate::text::{ReasoningSplit, Tokenizer};
use crate::{Request, SubmitError};

/// OpenAI's default. A chat may fill the context.
const DEFAULT_COMPLETION_TOKENS: usize = 16;

/// Prompt tokens times `n`, since each choice has its own copy: 128 choices of 131,072 tokens.
const MAX_PROMPT_TOKENS: usize = 1 << 24;

/// Queues all of the request's choices, or none.
pub fn submit(state: &AppState, mut request: CompletionRequest, intake: &mut Intake) -> Result<Completion, ApiError> {
    let request = &mut request;
    let (tokenizer, originals) = validate(state, request)?;
    let decoder = OutputDecoder::new(tokenizer, request, &originals[0].stop_tokens);
    let mut requests = Vec::new();
    let mut choices = Vec::new();
    for original in &originals {
        let split = if request.is_chat() {
            ReasoningSplit::after_prompt(tokenizer, &original.prompt)
        } else {
            ReasoningSplit::Answering
        };
        for sibling in 0..request.n {
            let mut copy = engine_request(tokenizer, request, original.prompt.clone());
            copy.seed = request.seed.map(|seed| seed.wrapping_add(sibling as u64));
            copy.counts_prompt = sibling == 0;
            copy.stop_when = decoder.stop_when();
            choices.push(Choice::new(choices.len(), copy.counts_prompt, decoder.clone(), split.clone()));
            requests.push(copy);
        }
    }
    intake.info.prompt_tokens = Some(originals.iter().map(|original| original.prompt.len()).sum());
    intake.info.max_tokens = request.max_tokens;
    let generations = intake.submit(&state.engine, requests).map_err(|error| refusal(request, error))?;
    let prompts = originals.into_iter().map(|original| original.prompt).collect();
    Ok(Completion::new(prompts, request.n, choices.into_iter().zip(generations)))
}

/// One checked request for each prompt. Whatever can be refused is refused here, before anything is
/// copied for each choice.
fn validate<'a>(
    state: &'a AppState,
    request: &mut CompletionRequest,
) -> Result<(&'a Tokenizer, Vec<Request>), ApiError> {
    let (tokenizer, info) = state.loaded()?;
    state.check_model(request.model.as_deref().unwrap_or_default())?;
    let mut originals = Vec::new();
    let mut prompt_tokens = 0;
    for index in 0..request.prompts.len() {
        let prompt = encode(tokenizer, &mut request.prompts[index], info.max_context)?;
        let original = engine_request(tokenizer, request, prompt);
        original.check(info).map_err(|error| refusal(request, error))?;
        prompt_tokens += original.prompt.len() * request.n;
        if prompt_tokens > MAX_PROMPT_TOKENS {
            return Err(ApiError::invalid("n", format!("prompt tokens times n must be at most {MAX_PROMPT_TOKENS}")));
        }
        originals.push(original);
    }
    state.engine.check_room(request.choices()).map_err(|error| refusal(request, error))?;
    Ok((tokenizer, originals))
}

fn engine_request(tokenizer: &Tokenizer, request: &CompletionRequest, prompt: Vec<u32>) -> Request {
    let default_length = if request.is_chat() { usize::MAX } else { DEFAULT_COMPLETION_TOKENS };
    let max_tokens = request.max_tokens.or(tokenizer.default_max_tokens()).unwrap_or(default_length);
    let mut built = Request::new(prompt, max_tokens);
    built.sampling = request.sampling.clone();
    built.priority = request.priority;
    built.stop_tokens = request.stop.tokens.clone();
    if !request.stop.ignore_eos {
        built.stop_tokens.extend(tokenizer.stop_tokens());
    }
    built
}

/// Token ids are moved out of `prompt`, since they have yet to be checked and may be millions.
fn encode(tokenizer: &Tokenizer, prompt: &mut Prompt, context: usize) -> Result<Vec<u32>, ApiError> {
    match prompt {
        Prompt::Ids(ids) => Ok(std::mem::take(ids)),
        Prompt::Text(text) => tokenizer.encode(text, context).map_err(|cause| ApiError::invalid("prompt", cause)),
        Prompt::Chat { messages, variables } => {
            tokenizer.encode_chat(messages, variables, context).map_err(|cause| ApiError::invalid("messages", cause))
        }
    }
}

/// The engine's error, under the name that the API has for the field.
fn refusal(request: &CompletionRequest, error: SubmitError) -> ApiError {
    match error {
        SubmitError::Invalid { field, message } => {
            let param = match field {
                "prompt" if request.is_chat() => "messages",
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
