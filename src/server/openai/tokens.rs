//! `/tokenize` and `/detokenize`, as vLLM has them.

use axum::response::Response;
use serde::Serialize;

use super::fields::{Document, Fields, from_json, whole};
use super::{request, unsupported};
use crate::server::completion::encode;
use crate::server::http::ApiError;
use crate::server::memory::Reservation;
use crate::server::state::AppState;
use crate::text::Detokenizer;

/// Clients tokenise a text to learn whether it fits, so this limit is larger than any context.
const MAX_TOKENS: usize = 1 << 20;

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

#[derive(Serialize)]
struct Detokenized {
    prompt: String,
}

pub(super) fn tokenize(state: &AppState, document: Document, memory: &Reservation) -> Result<Response, ApiError> {
    let (tokenizer, info) = state.loaded()?;
    let fields = &mut Fields::top_level(document.fields);
    state.check_model(&fields.string("model")?.unwrap_or_default())?;
    unsupported::refuse(fields)?;
    let add_special_tokens = fields.flag("add_special_tokens")?;
    let tokens = match document.prompt.filter(|json| json.get() != "null") {
        Some(json) => {
            let text: String = from_json(json.get()).map_err(|_| fields.invalid("prompt", "must be a string"))?;
            let ids = match add_special_tokens {
                Some(false) => {
                    tokenizer.refuse_if_too_long(&text, MAX_TOKENS).and_then(|()| tokenizer.ids(&text, false))
                }
                _ => tokenizer.encode(&text, MAX_TOKENS),
            };
            ids.map_err(|cause| fields.invalid("prompt", cause))?
        }
        None => {
            let effort = request::reasoning_effort(fields)?;
            encode(state, &mut request::chat(fields, effort.as_deref())?, MAX_TOKENS)?
        }
    };
    if tokens.len() > MAX_TOKENS {
        return Err(
            fields.invalid("prompt", format!("has {} tokens, and at most {MAX_TOKENS} are returned", tokens.len()))
        );
    }
    let spell = |&id: &u32| String::from_utf8_lossy(&tokenizer.token_bytes(id)).into_owned();
    let token_strs = fields.flag("return_token_strs")?.unwrap_or(false).then(|| tokens.iter().map(spell).collect());
    fields.refuse_misspelt()?;
    let max_model_len = info.max_model_len();
    Ok(memory.json_reply(&Tokenized { count: tokens.len(), max_model_len, tokens, token_strs })?)
}

pub(super) fn detokenize(state: &AppState, document: Document, memory: &Reservation) -> Result<Response, ApiError> {
    let (tokenizer, info) = state.loaded()?;
    let fields = &mut Fields::top_level(document.fields);
    state.check_model(&fields.string("model")?.unwrap_or_default())?;
    let known = |value| whole(&value).filter(|&id: &u32| (id as usize) < info.vocab_size);
    let tokens = fields.list("tokens", MAX_TOKENS, &format!("token ids below {}", info.vocab_size), known)?;
    fields.refuse_misspelt()?;
    let mut detokenizer = Detokenizer::new(tokenizer).skip_special_tokens(false);
    let mut prompt = tokens.into_iter().map(|id| detokenizer.push(id)).collect::<String>() + &detokenizer.finish();
    if tokenizer.prepends_space() && prompt.starts_with(' ') {
        prompt.remove(0);
    }
    Ok(memory.json_reply(&Detokenized { prompt })?)
}
