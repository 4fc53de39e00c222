//! A running request's choices, as one stream.

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, FuturesOrdered, SelectAll};
use futures_util::{FutureExt, StreamExt};

use super::choice::{ChoiceDecoder, Delta, Echo};
use crate::backend::ScoredToken;
use crate::server::memory::Reservation;
use crate::{EngineError, Generation};

/// Dropping it cancels the choices that have not ended.
pub struct Completion {
    /// Choice `i` continues prompt `i / n`.
    prompts: Vec<Vec<u32>>,
    n: usize,
    counts: TokenCounts,
    /// The logprobs of each prompt, which move to `scores` as they arrive. Those not asked for are empty.
    pending_scores: FuturesOrdered<BoxFuture<'static, Result<Vec<ScoredToken>, EngineError>>>,
    scores: Vec<Vec<ScoredToken>>,
    /// One for each prompt, or none. Every choice has its echo before any has a generated token.
    echoes: Vec<Echo>,
    echoed_choices: usize,
    running: SelectAll<BoxStream<'static, Result<Delta, EngineError>>>,
    /// Each token is charged to this as it is generated, at `token_bytes`.
    memory: Reservation,
    token_bytes: usize,
}

/// Each prompt counts once, whatever `n` is.
#[derive(Clone, Copy)]
pub struct TokenCounts {
    pub prompt: usize,
    pub cached: usize,
    pub output: usize,
    /// A part of `output`.
    pub reasoning: usize,
}

impl Completion {
    pub(super) fn new(
        prompts: Vec<Vec<u32>>,
        n: usize,
        echoes: Vec<Echo>,
        mut choices: Vec<(ChoiceDecoder, Generation)>,
        memory: Reservation,
        token_bytes: usize,
    ) -> Self {
        let first_choices = choices.iter_mut().step_by(n);
        let pending_scores = first_choices.map(|(_, generation)| generation.prompt_logprobs().boxed()).collect();
        let running = stream::select_all(choices.into_iter().map(|(mut choice, generation)| {
            let next = |mut generation: Generation| async move { Some((generation.next().await?, generation)) };
            stream::unfold(generation, next).map(move |token| Ok(choice.push(token?))).boxed()
        }));
        let counts = TokenCounts { prompt: prompts.iter().map(Vec::len).sum(), cached: 0, output: 0, reasoning: 0 };
        Self {
            prompts,
            n,
            counts,
            pending_scores,
            scores: Vec::new(),
            echoes,
            echoed_choices: 0,
            running,
            memory,
            token_bytes,
        }
    }

    pub fn prompt_of(&self, choice: usize) -> &[u32] {
        &self.prompts[choice / self.n]
    }

    /// The logprobs of the choice's prompt from its second token on, once a delta has been taken.
    pub fn scores_of(&self, choice: usize) -> &[ScoredToken] {
        self.scores.get(choice / self.n).map_or(&[], Vec::as_slice)
    }

    pub fn memory(&self) -> &Reservation {
        &self.memory
    }

    /// Gives back the memory of a delta that has been sent, and is not kept.
    pub fn release(&self, delta: &Delta) {
        self.memory.shrink(delta.tokens.len() * self.token_bytes);
    }

    /// The counts up to the last delta taken.
    pub fn counts(&self) -> TokenCounts {
        self.counts
    }

    /// The next token of any choice, or `None` when all have ended.
    pub async fn next(&mut self) -> Result<Option<Delta>, EngineError> {
        while let Some(scores) = self.pending_scores.next().await {
            self.scores.push(scores?);
        }
        let choice = self.echoed_choices;
        if let Some(echo) = self.echoes.get(choice / self.n) {
            self.echoed_choices += 1;
            return Ok(Some(echo.delta(choice, self.scores_of(choice))));
        }
        let Some(delta) = self.running.next().await.transpose()? else { return Ok(None) };
        self.counts.cached += delta.cached_tokens;
        self.counts.output += delta.tokens.len();
        self.counts.reasoning += delta.reasoning_tokens;
        Ok(Some(delta))
    }

    /// Waits for the end, and gives each choice as one delta, in order.
    pub async fn collect(&mut self) -> Result<Vec<Delta>, EngineError> {
        let empty = |index| Delta { index, is_first: true, ..Delta::default() };
        let mut choices: Vec<Delta> = (0..self.prompts.len() * self.n).map(empty).collect();
        while let Some(delta) = self.next().await? {
            choices[delta.index].append(delta);
        }
        Ok(choices)
    }
}
