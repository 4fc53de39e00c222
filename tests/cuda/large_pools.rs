//! Pools whose offsets do not fit in 32 bits.
//!
//! The conformance suite puts neighbouring pages and snapshots half a pool apart. The halves here are
//! whole multiples of 4 GiB, so a kernel that truncated an offset would write one over the other.

use std::sync::Arc;

use serde_json::json;
use stepwatch::backend::cuda::Cuda;
use stepwatch::backend::{Backend, BackendError, BackendFactory, Memory, PAGE_TOKENS, RankGroup, RankSetup};
use stepwatch::conformance;

use crate::stand_in::LARGE_DEVICE;
use crate::target::{Target, random_model};

/// Pages are 16 KiB each, so the pool is 16 GiB and its halves are 2^32 bf16 entries apart.
const PAGES: usize = 1 << 20;
/// Snapshots are 512 KiB each, so the pool is 8 GiB.
const SNAPSHOTS: usize = 1 << 14;

/// Builds every rank with those pools, whatever the engine asks for. It wraps a factory, or one of its groups.
#[derive(Clone)]
struct LargePools<T>(T);

impl BackendFactory for LargePools<Cuda> {
    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>, BackendError> {
        Ok(Arc::new(LargePools(self.0.group()?)))
    }
}

impl RankGroup for LargePools<Arc<dyn RankGroup>> {
    fn build(&self, setup: &RankSetup) -> Result<Box<dyn Backend>, BackendError> {
        let mut large = setup.clone();
        large.kv_tokens = Some(PAGES * PAGE_TOKENS);
        large.prefix_cache = true;
        // The backend keeps four snapshots for each row.
        large.max_batch = SNAPSHOTS / 4;
        large.step_tokens = large.max_batch;
        let backend = self.0.build(&large)?;
        assert_eq!(backend.info().memory, Memory::Hybrid { pages: PAGES, snapshots: SNAPSHOTS });
        Ok(backend)
    }
}

pub fn pages_and_states_beyond_4_gib_hold_their_own_numbers(target: Target) {
    let model = random_model(&json!({"model_type": "qwen3_5_text", "vocab_size": 101, "hidden_size": 16,
        "intermediate_size": 8, "num_hidden_layers": 2, "full_attention_interval": 2, "num_attention_heads": 2,
        "num_key_value_heads": 2, "head_dim": 128, "linear_num_key_heads": 1, "linear_num_value_heads": 8,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
        "tie_word_embeddings": true}));
    let mut options = target.options(&[if target == Target::Host { LARGE_DEVICE } else { 0 }]);
    options.graphs = false;
    conformance::check(LargePools(Cuda::new(model, options).unwrap()), 0.01).unwrap();
}
