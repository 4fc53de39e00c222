//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

use crate::backend::RankSetup;

/// A property test that runs the same `cases` every time.
pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}

/// The smallest setup of a rank that has no others.
pub(crate) fn lone_rank() -> RankSetup {
    RankSetup {
        is_rebuild: false,
        rank: 0,
        ranks: 1,
        max_batch: 1,
        step_tokens: 1,
        max_context: None,
        kv_tokens: None,
        prefix_cache: false,
        profile: false,
        faults: Vec::new(),
        progress: Default::default(),
    }
}
