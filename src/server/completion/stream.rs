//! A running request's choices, as one stream.

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};

use super::choice::{Choice, Delta};
use super::echo::Echo;
use crate::server::memory::Reservation;
use crate::{EngineError, Finish, Generation};

/// Dropping it cancels the choices that have not ended.
pub struct Completion {
    /// Choice `i` continues prompt `i / n`.
    prompts: Vec<Vec<u32>>,
    n: usize,
    counts: TokenCounts,
    /// The echoes, which all come before any generated token.
    echoes: BoxStream<'static, Result<Delta, EngineError>>,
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
}

impl Completion {
    pub(super) fn new(
        prompts: Vec<Vec<u32>>,
        n: usize,
        echoes: Vec<Echo>,
        choices: impl Iterator<Item = (Choice, Generation)>,
        memory: Reservation,
        token_bytes: usize,
    ) -> Self {
        let running = stream::select_all(choices.map(|(mut choice, mut generation)| {
            let tokens = stream::poll_fn(move |context| generation.poll_next(context));
            tokens.map(move |token| Ok(choice.push(token?))).boxed()
        }));
        let counts = TokenCounts { prompt: prompts.iter().map(Vec::len).sum(), cached: 0, output: 0 };
        let finish = running.is_empty().then_some(Finish::Length);
        let for_each_choice = move |(prompt, echo): (usize, Result<Delta, EngineError>)| {
            stream::iter(
                (prompt * n..(prompt + 1) * n)
                    .map(move |index| echo.clone().map(|echo| Delta { index, finish, ..echo })),
            )
        };
        let echoes = stream::iter(echoes).then(Echo::scored).enumerate().flat_map(for_each_choice).fuse().boxed();
        Self { prompts, n, counts, echoes, running, memory, token_bytes }
    }

    pub fn prompt_of(&self, choice: usize) -> &[u32] {
        &self.prompts[choice / self.n]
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
        if let Some(echo) = self.echoes.next().await {
            return echo.map(Some);
        }
        let Some(delta) = self.running.next().await.transpose()? else { return Ok(None) };
        self.counts.cached += delta.cached_tokens;
        self.counts.output += delta.tokens.len();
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
