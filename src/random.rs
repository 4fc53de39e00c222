//! Hashes, and random numbers as a pure function of a seed and an index, so that no generator's state has to
//! survive batching, preemption or a restart.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, RandomState};
use std::sync::LazyLock;

/// A hash that is the same in every run of this build.
pub(crate) fn stable_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// A hash whose key is this process's secret, so that nobody can find a value that collides with another's.
pub(crate) fn secret_hash(value: impl Hash) -> u128 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    u128::from(KEY.hash_one((0, &value))) << 64 | u128::from(KEY.hash_one((1, &value)))
}

/// Output `index` of a SplitMix64 stream. The seed is mixed first, so that neighbouring seeds do
/// not give shifted copies of one stream.
pub(crate) fn hash(seed: u64, index: u64) -> u64 {
    mix(mix(seed).wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// A number in `[0, 1)`.
pub(crate) fn uniform(seed: u64, index: u64) -> f32 {
    (hash(seed, index) >> 40) as f32 / (1 << 24) as f32
}

fn mix(bits: u64) -> u64 {
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}
