//! A request, the checks that stand between it and the scheduler, and the tokens that answer it.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::mem::take;
use std::sync::Arc;
use std::time::Instant;

use stepwatch_timing::RequestInfo;

use super::config::EngineInfo;
use super::error::{EngineError, SubmitError};
use crate::backend::{Logprobs, Sampling, ScoredToken};
use crate::random::secret_hash;
use crate::scheduler::{Constrained, Constraint, Finish, RequestId, Sequence};

/// Decides, token by token, whether a request has said enough.
pub(crate) type StopWhen = Box<dyn FnMut(u32) -> bool + Send>;

/// Makes room for one more token that waits for its reader. An error ends the request.
pub(crate) type ReserveToken = Box<dyn FnMut() -> Result<(), EngineError> + Send>;

/// Tokens to continue, and how.
#[non_exhaustive]
pub struct Request {
    /// At least one token.
    pub prompt: Vec<u32>,
    /// The most tokens to generate, cut to what the context leaves. `usize::MAX` asks for as many
    /// as the context and the KV cache allow. It may be 0 with `prompt_logprobs`:
    /// the prompt is then prefilled, and the generation ends with no token.
    pub max_tokens: usize,
    /// How tokens are chosen. Greedy by default.
    pub sampling: Sampling,
    /// Asks for [`Generation::prompt_logprobs`](crate::Generation::prompt_logprobs), with this many alternatives
    /// at each position. The prompt is then computed in full, since the prefix cache holds no logits. It
    /// needs a [multi-position](crate::backend::BackendInfo::multi_position) backend.
    pub prompt_logprobs: Option<usize>,
    /// Makes sampling repeatable: each draw derives from this and the token's position.
    pub seed: Option<u64>,
    /// Tokens that end the request. The one met is delivered too.
    pub stop_tokens: Vec<u32>,
    /// No stop token is chosen among this many first tokens.
    pub min_tokens: usize,
    /// Limits which tokens may be chosen.
    pub constraint: Option<Box<dyn Constraint>>,
    /// Only requests with the same salt, or with none, find each other's prompts in the prefix cache.
    pub cache_salt: Option<String>,
    /// Lower is admitted first and preempted last.
    pub priority: i64,
    /// The request's latencies count from here.
    pub arrived: Instant,
    /// The id under which [`find_request`](crate::timing::MonitorReader::find_request) finds it; a random
    /// one by default. The choices of one request share it, and `arrived` too.
    pub info: Option<Arc<RequestInfo>>,
    /// Whether the prompt adds to the token counters. It is off for a prompt's further choices, which may also
    /// have a `max_tokens` of 0.
    pub(crate) counts_prompt: bool,
    pub(crate) reserve_token: Option<ReserveToken>,
    /// Sees each token before it is delivered, and ends the request on it by returning true. It
    /// runs off the step loop, on a thread that all requests share, so it must not block.
    pub stop_when: Option<StopWhen>,
}

impl Request {
    /// A greedy request that arrives now and stops only at `max_tokens`.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self {
            prompt,
            max_tokens,
            sampling: Sampling::default(),
            prompt_logprobs: None,
            seed: None,
            stop_tokens: Vec::new(),
            min_tokens: 0,
            constraint: None,
            cache_salt: None,
            priority: 0,
            arrived: Instant::now(),
            info: None,
            counts_prompt: true,
            reserve_token: None,
            stop_when: None,
        }
    }

    /// Whether an engine with `info` could ever run this request. Submitting checks the same.
    pub(crate) fn check(&self, info: &EngineInfo) -> Result<(), SubmitError> {
        self.max_len(info)?;
        check_tokens("prompt", self.prompt.iter().copied(), info)?;
        check_tokens("logit_bias", self.sampling.logit_bias.iter().map(|&(token, _)| token), info)?;
        check_sampling(&self.sampling)?;
        check_alternatives("prompt_logprobs", self.prompt_logprobs)?;
        match info.ranks.iter().find(|rank| !rank.multi_position) {
            Some(rank) if self.prompt_logprobs.is_some() => {
                let cause = "it computes logits only for the last position of a row";
                invalid("prompt_logprobs", format!("the backend \"{}\" cannot score a prompt: {cause}", rank.device))
            }
            _ => Ok(()),
        }
    }

    /// Checks the request, and moves what the scheduler needs out of it.
    pub(super) fn take_sequence(&mut self, id: RequestId, info: &EngineInfo) -> Result<Sequence, SubmitError> {
        self.check(info)?;
        let max_len = self.max_len(info)?;
        self.sampling.logit_bias = merged(&self.sampling.logit_bias);

        let mut sequence = Sequence::new(id, take(&mut self.prompt), max_len, take(&mut self.sampling));
        sequence.priority = self.priority;
        sequence.seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(id));
        sequence.stop_tokens = take(&mut self.stop_tokens);
        // A stop token outside the vocabulary is never chosen, and `min_tokens` could not give it a bias.
        sequence.stop_tokens.retain(|&token| (token as usize) < info.vocab_size);
        sequence.set_min_tokens(self.min_tokens);
        sequence.cache_salt = self.cache_salt.as_deref().map(secret_hash);
        sequence.takes_masks = info.ranks.iter().all(|rank| rank.masks);
        sequence.penalises_carried = info.ranks.iter().all(|rank| rank.penalises_carried);
        if let Some(alternatives) = self.prompt_logprobs {
            sequence.score_prompt(alternatives);
        }
        sequence.constrained = self.constraint.take().map(|constraint| Constrained::new(constraint, info.vocab_size));
        Ok(sequence)
    }

    /// The length at which the sequence ends. It fits in the pool, so it can never block the queue.
    fn max_len(&self, info: &EngineInfo) -> Result<usize, SubmitError> {
        let len = self.prompt.len();
        let context = info.max_context;
        let pool = info.kv_tokens;
        let wanted = len.saturating_add(self.max_tokens).min(context);
        if len == 0 {
            invalid("prompt", "the prompt is empty".to_owned())
        } else if self.max_tokens == 0 && self.prompt_logprobs.is_none() && self.counts_prompt {
            invalid("max_tokens", "max_tokens must be at least 1".to_owned())
        } else if len >= context {
            invalid("prompt", format!("the prompt has {len} tokens, but the context holds {context}, output included"))
        } else if len >= pool {
            invalid("prompt", format!("the prompt has {len} tokens, but the KV cache holds {pool}, output included"))
        } else if wanted > pool && self.max_tokens != usize::MAX {
            invalid("max_tokens", format!("prompt and output need {wanted} tokens, but the KV cache holds {pool}"))
        } else {
            Ok(wanted.min(pool))
        }
    }
}

/// One generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Set if [`Sampling::logprobs`](crate::backend::Sampling::logprobs) asked.
    pub logprobs: Option<Logprobs>,
    /// Set if [`Sampling::return_logits`](crate::backend::Sampling::return_logits) asked.
    pub logits: Option<Vec<f32>>,
    /// Set on the last token.
    pub finish: Option<Finish>,
    /// How many of the prompt's tokens came from the prefix cache, or from a request that was
    /// submitted with this one.
    pub cached_tokens: usize,
}

pub(super) type TokenResult = Result<Token, EngineError>;

pub(super) type ScoresResult = Result<Vec<ScoredToken>, EngineError>;

/// Leaves the prompt out, so that it cannot reach a log.
impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("prompt_len", &self.prompt.len())
            .field("max_tokens", &self.max_tokens)
            .field("sampling", &self.sampling)
            .finish_non_exhaustive()
    }
}

fn invalid<T>(field: &'static str, message: String) -> Result<T, SubmitError> {
    Err(SubmitError::Invalid { field, message })
}

fn check_tokens(
    field: &'static str,
    mut tokens: impl Iterator<Item = u32>,
    info: &EngineInfo,
) -> Result<(), SubmitError> {
    match tokens.find(|&token| token as usize >= info.vocab_size) {
        Some(token) => invalid(field, format!("token id {token} is outside the vocabulary of {}", info.vocab_size)),
        None => Ok(()),
    }
}

fn check_sampling(sampling: &Sampling) -> Result<(), SubmitError> {
    let options = [
        ("temperature", sampling.temperature, 0.0..=f32::MAX, "0 or more"),
        ("top_p", sampling.top_p, 0.0..=1.0, "from 0 to 1"),
        ("min_p", sampling.min_p, 0.0..=1.0, "from 0 to 1"),
        ("repetition_penalty", sampling.repetition_penalty, f32::MIN_POSITIVE..=f32::MAX, "more than 0"),
        ("frequency_penalty", sampling.frequency_penalty, -2.0..=2.0, "from -2 to 2"),
        ("presence_penalty", sampling.presence_penalty, -2.0..=2.0, "from -2 to 2"),
    ];
    let biases = sampling.logit_bias.iter().map(|&(_, bias)| ("logit_bias", bias, f32::MIN..=f32::MAX, "finite"));
    if let Some((field, value, _, rule)) =
        options.into_iter().chain(biases).find(|(_, value, range, _)| !range.contains(value))
    {
        return invalid(field, format!("{field} must be {rule}, not {value}"));
    }
    check_alternatives("logprobs", sampling.logprobs)
}

fn check_alternatives(field: &'static str, alternatives: Option<usize>) -> Result<(), SubmitError> {
    match alternatives {
        Some(count) if count > Sampling::MAX_LOGPROBS => {
            invalid(field, format!("at most {} alternatives can be returned, not {count}", Sampling::MAX_LOGPROBS))
        }
        _ => Ok(()),
    }
}

/// One entry for each token, in id order, so that a device can apply them in parallel.
fn merged(biases: &[(u32, f32)]) -> Vec<(u32, f32)> {
    let mut sums = BTreeMap::new();
    biases.iter().for_each(|&(token, bias)| *sums.entry(token).or_default() += bias);
    sums.into_iter().collect()
}
