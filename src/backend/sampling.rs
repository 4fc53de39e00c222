//! How a token is to be chosen, and the choice.

use std::sync::Arc;
use std::time::Duration;

/// A request's sampling options. The default is greedy.
///
/// They apply in this order, as in vLLM: bias, the repetition penalty, the frequency and presence
/// penalties, temperature, `min_p`, `top_k`, `top_p`. Tokens that tie at a cut-off all stay.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. Below 0.00001, the likeliest token with the lowest id wins.
    pub temperature: f32,
    /// Keeps the likeliest `top_k` tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens that hold this share of what is left; 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens at least this share as likely as the likeliest; 0 keeps all.
    pub min_p: f32,
    /// Divides the positive logits of tokens in the prompt or output, and multiplies the negative.
    pub repetition_penalty: f32,
    /// Subtracted from a token's logit for each time that it is in the output.
    pub frequency_penalty: f32,
    /// Subtracted from a token's logit if it is in the output.
    pub presence_penalty: f32,
    /// Added to the logits of these tokens. A backend sees each token once, in id order.
    pub logit_bias: Vec<(u32, f32)>,
    /// Asks for [`Logprobs`] with this many alternatives.
    pub logprobs: Option<usize>,
    /// Asks for each whole row of logits.
    pub return_logits: bool,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
            logprobs: None,
            return_logits: false,
        }
    }
}

impl Sampling {
    /// Temperatures under this are greedy: dividing by them would overflow.
    const GREEDY_BELOW: f32 = 1e-5;

    /// The most alternatives that `logprobs` may ask for.
    pub const MAX_LOGPROBS: usize = 20;

    /// These options, with a bias that keeps each of `tokens` from being chosen.
    pub(crate) fn banning(&self, tokens: impl Iterator<Item = u32>) -> Self {
        let mut logit_bias: Vec<(u32, f32)> =
            tokens.map(|token| (token, f32::MIN)).chain(self.logit_bias.iter().copied()).collect();
        logit_bias.sort_by_key(|&(token, _)| token);
        logit_bias.dedup_by_key(|&mut (token, _)| token);
        Self { logit_bias, ..self.clone() }
    }

    /// Whether the choice involves no chance.
    pub fn is_greedy(&self) -> bool {
        self.temperature < Self::GREEDY_BELOW
    }

    /// Whether the choice depends on the tokens so far.
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.frequency_penalty != 0.0 || self.presence_penalty != 0.0
    }
}

/// Everything needed to choose one token, so that backends keep no sampling state and no generator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// The request's options.
    pub options: Arc<Sampling>,
    /// A number in `[0, 1)` derived from the request's seed and the position. The token chosen is
    /// the first, in id order, at which the kept probabilities add up to more than this.
    pub draw: f32,
    /// The distinct tokens of the sequence in id order, if there are penalties. It is complete, except on
    /// a backend that [penalises a carried token](super::BackendInfo::penalises_carried) itself.
    pub seen: Vec<SeenToken>,
    /// The only tokens that may be chosen. It is set only for a backend that [takes masks](super::BackendInfo::masks).
    pub allowed: Option<TokenMask>,
    /// The next token, where the prompt already gives it. Nothing is chosen: the result is this token, with
    /// its [`logprobs`](Sampled::logprobs) and [`rank`](Sampled::rank). Only a
    /// [multi-position](super::BackendInfo::multi_position) backend sees it.
    pub target: Option<u32>,
}

impl Sample {
    pub(crate) fn new(options: Arc<Sampling>, draw: f32) -> Self {
        Self { options, draw, seen: Vec::new(), allowed: None, target: None }
    }

    /// This sample, with the penalties that it has once `drafts` follow the tokens that `first` has seen.
    pub(crate) fn following(&self, first: &Self, drafts: &[u32]) -> Self {
        let mut history = PenaltyHistory(first.seen.clone());
        if self.options.has_penalties() {
            drafts.iter().for_each(|&token| history.push(token));
        }
        Self { seen: history.0, ..self.clone() }
    }
}

/// The tokens of one sequence, as its penalties need them.
#[derive(Debug)]
pub(crate) struct PenaltyHistory(Vec<SeenToken>);

impl PenaltyHistory {
    pub fn new(prompt: &[u32]) -> Self {
        let mut distinct = prompt.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        Self(distinct.into_iter().map(|token| SeenToken { token, generated: 0 }).collect())
    }

    pub fn seen(&self) -> &[SeenToken] {
        &self.0
    }

    /// Counts an output token.
    pub fn push(&mut self, token: u32) {
        match self.0.binary_search_by_key(&token, |seen| seen.token) {
            Ok(index) => self.0[index].generated += 1,
            Err(index) => self.0.insert(index, SeenToken { token, generated: 1 }),
        }
    }
}

/// A token of a sequence's prompt or output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeenToken {
    /// Its id.
    pub token: u32,
    /// How often it is in the output; 0 if it is only in the prompt.
    pub generated: u32,
}

/// A chosen token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampled {
    /// Its id, or [`Self::NO_TOKEN`].
    pub token: u32,
    /// Set if [`Sampling::logprobs`] asked.
    pub logprobs: Option<Logprobs>,
    /// The model's own logits, before bias and penalties, if [`Sampling::return_logits`] asked.
    pub logits: Option<Vec<f32>>,
    /// Set for a [`Sample::target`], as [`ScoredToken::rank`] defines it.
    pub rank: Option<u32>,
    pub(crate) verification: Option<Box<Verification>>,
}

impl Sampled {
    /// Stands for the token when the logits were not finite. That request alone ends in an error.
    /// Carried into the next step, it may be read as any token: that row's result is discarded.
    pub const NO_TOKEN: u32 = u32::MAX;

    /// A token with no logprobs, logits or rank.
    pub fn new(token: u32) -> Self {
        Self { token, logprobs: None, logits: None, rank: None, verification: None }
    }

    /// The result of a [`Sample::target`]. It is `None` if the backend left a part of that out.
    pub(crate) fn into_scored(self) -> Option<ScoredToken> {
        Some(ScoredToken { id: self.token, logprobs: self.logprobs?, rank: self.rank? })
    }
}

/// The drafts of one row, and what the model made of each.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Verification {
    /// The index of the drafter in [`Depths`](super::Depths).
    pub drafter: usize,
    pub drafts: Vec<u32>,
    /// Entry `i` is the choice that follows the drafts up to and including `i`.
    pub results: Vec<Sampled>,
    /// This row's share of the drafter's time.
    pub drafting: Duration,
    /// Whether a model made the drafts, at a cost that the step's shape must show.
    pub is_by_model: bool,
}

/// A token of a prompt, with how likely the model found it after the tokens before it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ScoredToken {
    /// Its id.
    pub id: u32,
    /// Its logprob, and the likeliest tokens at its position.
    pub logprobs: Logprobs,
    /// Its place among all tokens in the order of [`Logprobs::top`]. The likeliest has rank 1.
    pub rank: u32,
}

/// Natural logs of the model's own probabilities, before bias, penalties and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The logprob of the chosen token.
    pub chosen: f32,
    /// The likeliest tokens, best first, and the lower id first among equals.
    pub top: Vec<(u32, f32)>,
}

/// A set of token ids. Clones share it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenMask(Arc<[u32]>);

impl TokenMask {
    /// Token `id` is allowed if bit `id % 32` of word `id / 32` is set. Those beyond the words are not.
    pub fn new(words: impl Into<Arc<[u32]>>) -> Self {
        Self(words.into())
    }

    /// A mask that allows only `id`.
    pub fn only(id: u32) -> Self {
        Self((0..=id / 32).map(|word| if word == id / 32 { 1 << (id % 32) } else { 0 }).collect())
    }

    /// The bits, in the layout that [`new`](Self::new) takes.
    pub fn words(&self) -> &[u32] {
        &self.0
    }

    /// Whether `id` is in the set.
    pub fn allows(&self, id: u32) -> bool {
        self.0.get(id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 1)
    }

    /// Sets the logits of all other tokens to negative infinity.
    pub fn apply(&self, logits: &mut [f32]) {
        let words = self.0.iter().copied().chain(std::iter::repeat(0));
        for (logits, word) in logits.chunks_mut(32).zip(words).filter(|&(_, word)| word != u32::MAX) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word & 1 << bit == 0 { f32::NEG_INFINITY } else { *logit };
            }
        }
    }
}
