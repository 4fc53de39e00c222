//! Whether the phases that a backend marks account for its time.

use crate::engine::Engine;
use crate::timing::Phase;

/// A backend may mark no phases, or DeltaNet as a whole; what it does mark must be complete.
pub fn phases_add_up(engine: &Engine) -> Result<(), String> {
    for step in engine.monitor().recent_steps(usize::MAX) {
        for rank in &step.ranks {
            let profile = rank.profile.unwrap_or_default();
            let parts: u64 = Phase::DELTA.iter().map(|&phase| profile.get(phase)).sum();
            let fault = if ![0, rank.forward_ns].contains(&profile.total_ns()) {
                "part of the forward pass is in no phase"
            } else if ![0, profile.linear_attn_ns].contains(&parts) {
                "DeltaNet's five phases do not add up to linear_attn"
            } else if engine.info().is_some_and(|info| info.ranks.len() == 1) && profile.nccl_ns > 0 {
                "a lone rank spent time in nccl"
            } else {
                continue;
            };
            return Err(format!("{fault} in step {}: {profile:?}", step.step));
        }
    }
    Ok(())
}
