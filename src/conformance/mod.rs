//! Checks that any [`Backend`](crate::backend::Backend) can be put through, as ours are.
//!
//! They run made-up prompts greedily through real engines, so they build the model several times
//! and need a context of 64 tokens. Logits are compared if the backend honours
//! [`return_logits`](crate::backend::Sampling::return_logits), and otherwise tokens.
//!
//! `tolerance` is the relative L2 distance allowed between two rows of logits. Give 0 for a backend
//! that promises the same bits.

mod answers;
mod phases;

use answers::{PROMPT_LENS, answers, compare};
use phases::phases_add_up;

use crate::backend::{BackendFactory, Memory};
use crate::engine::{Engine, EngineConfig};

const CONTEXT: usize = 64;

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
/// chunked equals whole, preempted equals undisturbed, and that phases add up.
pub fn check(factory: impl BackendFactory + Clone, tolerance: f32) -> Result<(), Failure> {
    let engine = start(factory.clone(), |config| (config.max_batch, config.prefix_cache) = (1, false))?;
    let alone = named("requests finish", answers(&engine))?;
    let same = |engine: &Engine, check| named(check, answers(engine).and_then(|got| compare(&alone, &got, tolerance)));
    same(&engine, "a reused slot equals a fresh one")?;
    let paged = engine.info().is_some_and(|info| info.ranks[0].memory != Memory::Unpaged);
    engine.shutdown();

    let engine = start(factory.clone(), |_| ())?;
    same(&engine, "batched equals alone")?;
    same(&engine, "cached equals computed")?;
    named("phases add up", phases_add_up(&engine))?;
    engine.shutdown();

    // With a budget of 3, rows of one, two and three tokens all occur.
    for step_tokens in [3, 23] {
        let engine = start(factory.clone(), |config| config.step_tokens = step_tokens)?;
        same(&engine, "chunked equals whole")?;
        engine.shutdown();
    }
    if paged {
        let engine = start(factory, |config| config.kv_tokens = Some(CONTEXT + CONTEXT / 4))?;
        same(&engine, "preempted equals undisturbed")?;
        engine.shutdown();
    }
    Ok(())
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
        ..EngineConfig::default()
    };
    adjust(&mut config);
    named("the engine starts", Engine::start(factory, config).map_err(|error| error.to_string()))
}
