//! How large an answer one request may ask for, and the memory that its parts take.

use super::request::{CompletionRequest, Prompt};
use crate::Request;
use crate::server::http::ApiError;
use crate::server::memory::size_of_json;
use crate::text::{OutputFormat, ToolUse};

/// The tokens of all choices, with those of echoes and `prompt_logprobs`, and each alternative counted as
/// one more. It allows 128 choices of 32,768 tokens, or one of 199,728 tokens with 20 alternatives.
const MAX_ANSWER_TOKENS: usize = 1 << 22;

/// The text of the prompts times `n`. Tokens do not bound it, since one can be very long.
const MAX_ECHO_BYTES: usize = 64 << 20;

/// The memory of one token and its text, while it waits for the client or is kept for a whole answer.
const TOKEN_BYTES: usize = 96;
/// The memory of one byte of a stop string, with its entry in the table that finds the string.
const STOP_BYTE_BYTES: usize = 1 + size_of::<usize>();

/// Refuses a request that could get an answer beyond the limits. One that sets no `max_tokens` has its
/// default cut to fit instead. `originals` has a request for each prompt, which fits in `context`.
pub(super) fn limit_answer(
    request: &CompletionRequest,
    originals: &mut [Request],
    context: usize,
) -> Result<(), ApiError> {
    if echo_text_bytes(request) > MAX_ECHO_BYTES {
        return Err(ApiError::invalid(
            "echo",
            format!("the prompts times n must be at most {} MiB", MAX_ECHO_BYTES >> 20),
        ));
    }
    let alternatives = request.sampling.logprobs.unwrap_or(0);
    // A chat's reply has `prompt_logprobs` once, and a completion's has it in every choice.
    let copies = if request.is_chat() { 1 } else { request.n };
    let scored = request.prompt_logprobs.map_or(0, |count| prompt_tokens(originals) * copies * (1 + count));
    if scored >= MAX_ANSWER_TOKENS {
        let problem = format!(
            "it would hold {scored} tokens and alternatives, and an answer may hold {MAX_ANSWER_TOKENS}; \
             ask for fewer choices, prompts or alternatives"
        );
        return Err(ApiError::invalid("prompt_logprobs", problem));
    }
    let allowed = (MAX_ANSWER_TOKENS - scored) / (1 + alternatives);
    let echoed = if request.echo { prompt_tokens(originals) * request.n } else { 0 };
    let longest =
        |original: &Request| request.max_tokens.unwrap_or(original.max_tokens).min(context - original.prompt.len());
    let asked = echoed + originals.iter().map(longest).sum::<usize>() * request.n;
    if asked <= allowed {
        return Ok(());
    }
    let left_for_each = allowed.saturating_sub(echoed) / request.choices();
    if request.max_tokens.is_none() && left_for_each > 0 {
        for original in originals {
            original.max_tokens = longest(original).min(left_for_each);
        }
        return Ok(());
    }
    let problem = format!(
        "the answer could hold {asked} tokens over its {} choices, and with {alternatives} alternatives in logprobs \
         it may hold {allowed}; ask for fewer choices, tokens or alternatives",
        request.choices()
    );
    Err(ApiError::invalid(if request.echo && left_for_each == 0 { "echo" } else { "max_tokens" }, problem))
}

/// The memory of one token of the request's answer.
pub(super) fn token_bytes(request: &CompletionRequest) -> usize {
    bytes_with_alternatives(request.sampling.logprobs.unwrap_or(0))
}

fn bytes_with_alternatives(count: usize) -> usize {
    TOKEN_BYTES + count * size_of::<(u32, f32)>()
}

/// The memory that the request holds from its start to its end, besides what it generates.
pub(super) fn fixed_bytes(request: &CompletionRequest, originals: &[Request]) -> usize {
    let stops = request.stop.strings.iter().map(String::len).sum::<usize>() * STOP_BYTE_BYTES;
    let tools = request.tools().map_or(0, tool_bytes);
    // An echo is kept once for each choice, and once more as their original.
    let echoes = if request.echo { prompt_tokens(originals) * (request.n + 1) * token_bytes(request) } else { 0 };
    let scores = prompt_tokens(originals) * request.scored_alternatives().map_or(0, bytes_with_alternatives);
    prompt_tokens(originals) * size_of::<u32>() + stops + tools + echoes + scores + echo_text_bytes(request)
}

/// The memory of a request that is parsed and not yet submitted, as it is while its grammar compiles.
pub fn parsed_bytes(request: &CompletionRequest) -> usize {
    let prompts = request.prompts.iter().map(|prompt| match prompt {
        Prompt::Text(text) => text.len(),
        Prompt::Ids(ids) => size_of_val(&ids[..]),
        Prompt::Chat(chat) => {
            let values = chat.messages.iter().chain(chat.variables.values());
            values.map(size_of_json).sum::<usize>() + tool_bytes(&chat.tools)
        }
    });
    let format = request.format.as_ref().map_or(0, |(_, format)| match format {
        OutputFormat::Json(schema) => size_of_json(schema),
        OutputFormat::Regex(text) | OutputFormat::Grammar(text) => text.len(),
        OutputFormat::Choice(choices) => choices.iter().map(|choice| size_of::<String>() + choice.len()).sum(),
    });
    prompts.sum::<usize>() + format
}

/// A tool keeps its parameters beside its definition.
fn tool_bytes(tools: &ToolUse) -> usize {
    tools.offered.iter().map(|tool| 2 * size_of_json(&tool.definition)).sum()
}

fn prompt_tokens(originals: &[Request]) -> usize {
    originals.iter().map(|original| original.prompt.len()).sum()
}

fn echo_text_bytes(request: &CompletionRequest) -> usize {
    let bytes = |prompt: &Prompt| match prompt {
        Prompt::Text(text) if request.echo => text.len(),
        _ => 0,
    };
    request.prompts.iter().map(bytes).sum::<usize>() * request.n
}
