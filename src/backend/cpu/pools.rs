//! Sizing a rank's KV cache and state snapshots to the memory that there is.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::ops::KvCache;
use super::options::Precision;
use crate::backend::{Memory, PAGE_TOKENS, RankSetup};
use crate::model::Config;

/// What the pools take by default, over all ranks, where memory is plentiful. The prefix cache fills them in time.
const KV_BYTES: usize = 4 << 30;
const SNAPSHOT_BYTES: usize = 2 << 30;
const MAX_SNAPSHOTS: usize = 64;
/// The minimum tokens in the default KV cache, for a machine whose memory the weights already fill.
const MIN_TOKENS: usize = 512;

/// The bytes that this process could still take, within its container's limit and the machine's.
pub fn available_memory() -> usize {
    let Ok(mut system) = System::new() else { return usize::MAX };
    system.refresh_memory();
    let pid = sysinfo::get_current_pid().ok();
    let itself = ProcessesToUpdate::Some(pid.as_slice());
    system.refresh_processes_specifics(itself, false, ProcessRefreshKind::nothing());
    // This is the tightest limit of the process's cgroup and its ancestors, in cgroup v1 or v2.
    let cgroup = pid.and_then(|pid| system.process(pid)?.cgroup_limits());
    // The cgroup's `free_memory` counts the page cache as used, so the resident memory is subtracted instead.
    let within_limit = cgroup.map_or(u64::MAX, |cgroup| cgroup.total_memory.saturating_sub(cgroup.rss));
    system.available_memory().min(within_limit) as usize
}

/// `spare` is this rank's share of the memory, less its weights. By default the pools take at most half
/// of that, and leave the rest to activations, running sequences' states and requests.
/// A `drafter` has as many pages as the model.
pub fn pool_sizes(
    config: &Config,
    drafter: Option<&Config>,
    setup: &RankSetup,
    precision: Precision,
    spare: usize,
) -> Memory {
    let token_entries = config.kv_entries_per_token() + drafter.map_or(0, Config::kv_entries_per_token);
    let token_bytes = (token_entries * KvCache::element_bytes(precision)).max(1);
    let state_bytes = config.state_entries_per_slot() * size_of::<f32>();
    let budget = spare / 2;
    let affordable = (SNAPSHOT_BYTES / setup.ranks).min(budget / 3).checked_div(state_bytes);
    let snapshots = affordable.map(|count| if setup.prefix_cache { count.min(MAX_SNAPSHOTS) } else { 0 });

    let max_context = setup.max_context.unwrap_or(config.max_context).next_multiple_of(PAGE_TOKENS);
    let wanted = (KV_BYTES / setup.ranks / token_bytes).clamp(max_context, setup.max_batch * max_context);
    let fitting = (budget - snapshots.unwrap_or(0) * state_bytes) / token_bytes;
    let pages = setup.kv_tokens.unwrap_or(wanted.min(fitting.max(MIN_TOKENS))).div_ceil(PAGE_TOKENS);
    snapshots.map_or(Memory::Paged { pages }, |snapshots| Memory::Hybrid { pages, snapshots })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Model;
    use crate::testing::lone_rank;

    #[test]
    fn the_pools_hold_a_whole_context_if_half_of_the_spare_memory_does() {
        const MIB: usize = 1 << 20;
        // A token takes 32 KiB and a state 50 MiB. The context is 8 GiB.
        let model = Model::random("benches/shapes/qwen3.5-4b").unwrap();
        let setup = RankSetup { prefix_cache: true, ..lone_rank() };
        let sizes = |spare| pool_sizes(model.config(), None, &setup, Precision::Bf16, spare);
        assert_eq!(sizes(64 << 30).pages(), Some(262_144 / PAGE_TOKENS));
        assert_eq!(sizes(256 * MIB), Memory::Hybrid { pages: 128 * 32 / PAGE_TOKENS, snapshots: 0 });
        assert_eq!(sizes(0).pages(), Some(MIN_TOKENS / PAGE_TOKENS));

        let Memory::Hybrid { pages, snapshots } = sizes(2048 * MIB) else { panic!("it is a hybrid") };
        assert_eq!(snapshots, 6);
        assert!((1000 * MIB..=1024 * MIB).contains(&(pages * PAGE_TOKENS * (32 << 10) + snapshots * 50 * MIB)));
    }
}
