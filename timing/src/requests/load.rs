use prometheus::Gauge;
use serde::Serialize;

use crate::metrics::catalog::Catalog;

/// How busy the engine is. Usage leaves out cache entries that can be evicted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Load {
    /// Requests in the batch.
    pub running: usize,
    /// Requests in the queue.
    pub waiting: usize,
    /// The share of the KV cache in use, from 0 to 1.
    pub kv_usage: f64,
    /// The share of the recurrent-state slots in use, from 0 to 1.
    pub state_usage: f64,
}

#[derive(Debug)]
pub(crate) struct LoadGauges {
    running: Gauge,
    waiting: Gauge,
    kv_usage: Gauge,
    state_usage: Gauge,
}

impl LoadGauges {
    pub fn new(catalog: &mut Catalog) -> Self {
        Self {
            running: catalog.gauge("requests_running", "Requests in the batch."),
            waiting: catalog.gauge("requests_waiting", "Requests in the queue."),
            kv_usage: catalog.gauge("kv_cache_usage_ratio", "The share of the KV cache that requests hold."),
            state_usage: catalog.gauge("state_slots_usage_ratio", "The share of the state slots that requests hold."),
        }
    }

    pub fn set(&self, load: Load) {
        self.running.set(load.running as f64);
        self.waiting.set(load.waiting as f64);
        self.kv_usage.set(load.kv_usage);
        self.state_usage.set(load.state_usage);
    }

    pub fn get(&self) -> Load {
        Load {
            running: self.running.get() as usize,
            waiting: self.waiting.get() as usize,
            kv_usage: self.kv_usage.get(),
            state_usage: self.state_usage.get(),
        }
    }
}
