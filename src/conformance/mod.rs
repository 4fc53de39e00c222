//! Checks that any [`Backend`](crate::backend::Backend) can be put through, as ours are.
//!
//! They run made-up prompts greedily through real engines, so they build the model several times
//! and need a context of 64 tokens. Logits are compared if the backend honours
//! [`return_logits`](crate::backend::Sampling::return_logits), and otherwise tokens.
//!
//! `tolerance` is the relative L2 distance allowed between two rows of logits. Give 0 for a backend
//! that promises the same bits.

mod answers;
mod harness;
mod phases;

use std::sync::Arc;

use answers::{Answers, PROMPT_LENS, answers, compare, compare_prompt_logprobs, repeated_answer};
use harness::{Harness, TimesLog};
use phases::phases_add_up;

use crate::backend::{BackendFactory, Memory, PAGE_TOKENS};
use crate::engine::{Engine, EngineConfig};
use crate::sync::lock;

const CONTEXT: usize = 64;
/// Admits three of the short prompts, whose answers then need six pages.
const CROWDED_PAGES: usize = 5;

/// A check that a backend did not pass.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{check}: {cause}")]
#[non_exhaustive]
pub struct Failure {
    /// The property, such as "chunked equals whole".
    pub check: &'static str,
    /// What was seen instead.
    pub cause: String,
}

/// Checks that a reused slot equals a fresh one, batched equals alone, cached equals computed,
/// chunked equals whole, preempted equals undisturbed, and that phases add up to the time that passed. A
/// [multi-position](crate::backend::BackendInfo::multi_position) backend's prompt logprobs must equal those of decoding.
///
/// It makes sure of a cache hit and a preemption wherever the backend's [`Memory`] allows them.
pub fn check(factory: impl BackendFactory + Clone, tolerance: f32) -> Result<(), Failure> {
    let log = TimesLog::default();
    let harness = || Harness { inner: factory.clone(), log: Arc::clone(&log) };

    let engine = start(harness(), |config| {
        config.max_batch = 1;
        config.prefix_cache = false;
    })?;
    let alone = named("requests finish", answers(&engine))?;
    let same = |got: &Answers| compare(&alone, got, tolerance);
    let answers_the_same = |engine: &Engine| same(&answers(engine)?);
    let scores_the_same = |engine: &Engine| {
        named("prompt logprobs equal decoded ones", compare_prompt_logprobs(engine, &alone, tolerance))
    };
    named("a reused slot equals a fresh one", answers_the_same(&engine))?;
    engine.shutdown();

    let engine = start(harness(), |_| ())?;
    named("batched equals alone", answers_the_same(&engine))?;
    named("cached equals computed", answers_the_same(&engine).and_then(|()| same(&cached_answer(&engine)?)))?;
    scores_the_same(&engine)?;
    let is_paged = memory(&engine).pages().is_some();
    engine.shutdown();

    // With a budget of 3, rows of one, two and three tokens all occur.
    for step_tokens in [3, 23] {
        let engine = start(harness(), |config| config.step_tokens = step_tokens)?;
        named("chunked equals whole", answers_the_same(&engine))?;
        scores_the_same(&engine)?;
        engine.shutdown();
    }
    if is_paged {
        let engine = start(harness(), |config| config.kv_tokens = Some(CROWDED_PAGES * PAGE_TOKENS))?;
        named("preempted equals undisturbed", answers_the_same(&engine).and_then(|()| was_preempted(&engine)))?;
        engine.shutdown();
    }
    named("phases add up", phases_add_up(&lock(&log), factory.ranks()))
}

/// Checks that a model on several ranks gives what it gives on one.
pub fn check_sharding(whole: impl BackendFactory, sharded: impl BackendFactory, tolerance: f32) -> Result<(), Failure> {
    let answers_of = |engine: Engine| named("requests finish", answers(&engine).inspect(|_| engine.shutdown()));
    let expected = answers_of(start(whole, |_| ())?)?;
    named("sharded equals unsharded", compare(&expected, &answers_of(start(sharded, |_| ())?)?, tolerance))
}

fn named<T>(check: &'static str, result: Result<T, String>) -> Result<T, Failure> {
    result.map_err(|cause| Failure { check, cause })
}

fn start(factory: impl BackendFactory, adjust: impl FnOnce(&mut EngineConfig)) -> Result<Engine, Failure> {
    let mut config = EngineConfig {
        max_batch: PROMPT_LENS.len(),
        step_tokens: PROMPT_LENS.iter().sum::<usize>() * 2,
        max_context: Some(CONTEXT),
        kv_tokens: Some(2 * CONTEXT * PROMPT_LENS.len()),
        max_restarts: 0,
        profile: true,
        // The checks need requests to take a known number of steps.
        draft_depth: Some(0),
        ..EngineConfig::default()
    };
    adjust(&mut config);
    named("the engine starts", Engine::start(factory, config).map_err(|error| error.to_string()))
}

fn memory(engine: &Engine) -> Memory {
    engine.info().expect("a started engine is loaded").memory
}

fn cached_answer(engine: &Engine) -> Result<Answers, String> {
    let answers = repeated_answer(engine)?;
    let cannot_cache = matches!(memory(engine), Memory::Unpaged | Memory::Hybrid { snapshots: 0, .. });
    let was_hit = answers.values().flatten().any(|token| token.cached_tokens > 0);
    if was_hit || cannot_cache {
        return Ok(answers);
    }
    Err("a repeated prompt did not come from the cache, so nothing was checked".to_owned())
}

/// A pool smaller than the one asked for runs so few requests at once that they may all fit.
fn was_preempted(engine: &Engine) -> Result<(), String> {
    let metrics = engine.monitor().metrics_text();
    let count = metrics.lines().find_map(|line| line.strip_prefix("stepwatch_preemptions_total "));
    if count.is_some_and(|count| count != "0") || memory(engine).pages() < Some(CROWDED_PAGES) {
        return Ok(());
    }
    Err("no request was preempted, so nothing was checked".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Backend, BackendError, BackendInfo, Probe, RankSetup, Sampled, Step};

    struct Zeros;

    impl Backend for Zeros {
        fn info(&self) -> BackendInfo {
            BackendInfo { memory: Memory::Paged { pages: 64 }, ..BackendInfo::new(100, CONTEXT) }
        }

        fn run(&mut self, step: &Step, _: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
            Ok(step.samples().map(|_| Sampled::new(0)).collect())
        }
    }

    #[test]
    fn a_run_without_a_cache_hit_or_a_preemption_does_not_count() {
        let roomy_and_uncached = start(|_: &RankSetup| Ok(Zeros), |config| config.prefix_cache = false).unwrap();
        answers(&roomy_and_uncached).unwrap();
        assert!(cached_answer(&roomy_and_uncached).unwrap_err().contains("did not come from the cache"));
        assert!(was_preempted(&roomy_and_uncached).unwrap_err().contains("no request was preempted"));
    }
}
