//! A completion's `prompt`: a string, a list of token ids, or a list of either.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::fields::whole;
use crate::server::completion::Prompt;
use crate::server::http::ApiError;

/// Prompts times `n`.
pub(super) const MAX_CHOICES: usize = 512;

#[derive(Deserialize)]
#[serde(try_from = "serde_json::Number")]
struct TokenId(u32);

impl TryFrom<serde_json::Number> for TokenId {
    type Error = &'static str;

    fn try_from(number: serde_json::Number) -> Result<Self, Self::Error> {
        whole(&Value::Number(number)).map(Self).ok_or("not a token id")
    }
}

pub(super) fn read(json: Option<&RawValue>, n: usize) -> Result<Vec<Prompt>, ApiError> {
    let malformed = || ApiError::invalid("prompt", "must be a string, a list of token ids, or a list of either");
    let json = json.ok_or_else(malformed)?;
    let is_batch = json.get().strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['"', '[']));
    let prompts = if is_batch { serde_json::from_str(json.get()).map_err(|_| malformed())? } else { vec![json] };
    if prompts.len() * n > MAX_CHOICES {
        return Err(ApiError::invalid("prompt", format!("prompts times n must be at most {MAX_CHOICES}")));
    }
    prompts.iter().map(|json| one(json.get()).map_err(|_| malformed())).collect()
}

fn one(json: &str) -> serde_json::Result<Prompt> {
    if json.starts_with('"') {
        return serde_json::from_str(json).map(Prompt::Text);
    }
    let ids: Vec<TokenId> = serde_json::from_str(json)?;
    Ok(Prompt::Ids(ids.into_iter().map(|TokenId(id)| id).collect()))
}
