//! From a request to running generations. This tokenises, so it runs on a thread that may block.

use std::time::Instant;

use axum::http::StatusCode;

use super::choice::{Choice, OutputDecoder};
use super::request::{CompletionRequest, Prompt};
use super::stream::Completion;
use crate::server::error::ApiError;
use crate::server::state::AppState;
use crate::text::{ReasoningSplit, Tokenizer};
use crate::{Request, SubmitError};

/// OpenAI's default. A chat may fill the context.
const DEFAULT_COMPLETION_TOKENS: usize = 16;

/// Queues all of the request's choices, or none. A refusal is counted once.
pub fn submit(state: &AppState, request: &CompletionRequest, arrived: Instant) -> Result<Completion, ApiError> {
    let (requests, choices, prompts) =
        prepare(state, request, arrived).inspect_err(|error| state.count_refusal(error))?;
    let generations = state.engine.submit_all(requests).map_err(|error| refusal(request, error))?;
    Ok(Completion::new(prompts, request.n, choices.into_iter().zip(generations)))
}

fn prepare(
    state: &AppState,
    request: &CompletionRequest,
    arrived: Instant,
) -> Result<(Vec<Request>, Vec<Choice>, Vec<Vec<u32>>), ApiError> {
    let (tokenizer, info) = state.loaded()?;
    state.check_model(request.model.as_deref().unwrap_or_default())?;
    let encode = |prompt| encode(tokenizer, prompt, info.max_context);
    let prompts = request.prompts.iter().map(encode).collect::<Result<Vec<_>, _>>()?;

    let mut stop_tokens = request.stop.tokens.clone();
    if !request.stop.ignore_eos {
        stop_tokens.extend(tokenizer.stop_tokens());
    }
    let decoder = OutputDecoder::new(tokenizer, request, &stop_tokens);
    let default_length = if request.is_chat() { usize::MAX } else { DEFAULT_COMPLETION_TOKENS };
    let max_tokens = request.max_tokens.or(tokenizer.default_max_tokens()).unwrap_or(default_length);

    let mut requests = Vec::new();
    let mut choices = Vec::new();
    for prompt in &prompts {
        let split =
            if request.is_chat() { ReasoningSplit::after_prompt(tokenizer, prompt) } else { ReasoningSplit::Answering };
        for sibling in 0..request.n {
            let mut choice = Request::new(prompt.clone(), max_tokens);
            choice.sampling = request.sampling.clone();
            choice.seed = request.seed.map(|seed| seed.wrapping_add(sibling as u64));
            choice.stop_tokens = stop_tokens.clone();
            choice.priority = request.priority;
            choice.arrived = arrived;
            choice.counts_prompt = sibling == 0;
            choice.stop_when = decoder.stop_when();
            choices.push(Choice::new(choices.len(), choice.counts_prompt, decoder.clone(), split.clone()));
            requests.push(choice);
        }
    }
    Ok((requests, choices, prompts))
}

fn encode(tokenizer: &Tokenizer, prompt: &Prompt, context: usize) -> Result<Vec<u32>, ApiError> {
    match prompt {
        Prompt::Ids(ids) => Ok(ids.clone()),
        Prompt::Text(text) => tokenizer.encode(text, context).map_err(|cause| ApiError::invalid("prompt", cause)),
        Prompt::Chat { messages, variables } => {
            tokenizer.encode_chat(messages, variables, context).map_err(|cause| ApiError::invalid("messages", cause))
        }
    }
}

fn refusal(request: &CompletionRequest, error: SubmitError) -> ApiError {
    match error {
        SubmitError::Invalid { field: "prompt", message } if request.is_chat() => {
            ApiError::invalid("messages", message)
        }
        SubmitError::Invalid { field, message } => ApiError::invalid(field, message),
        SubmitError::Overloaded => ApiError::new(StatusCode::TOO_MANY_REQUESTS, error),
        _ => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error),
    }
}
