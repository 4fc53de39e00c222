//! What the release's snippets take for granted, under the paths that the release exported. `run` puts one snippet
//! in place of the comment at the end.

use std::sync::Arc;
use std::time::Instant;

use stepwatch::backend::cuda::DeviceClock;
use stepwatch::monitor::{Outcome, RequestInfo};
use stepwatch::timing::{StepKind, StepReport, Timeline};
use stepwatch::{Monitor, MonitorConfig, Phase};

/// Stands in for the user's stream, so that a snippet which never clones it runs with no GPU.
struct Stream;

impl Stream {
    fn clone(&self) -> Arc<cudarc::driver::CudaStream> {
        unreachable!("a snippet that needs a GPU is only compiled")
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (ranks, rank, step, rows, tokens) = (2, 0, 0, 1, 1);
    let (client_id, arrived, prompt_tokens, cached_tokens) = ("order-7", Instant::now(), 12, 0);
    let registry = prometheus::Registry::new();
    let monitor = Monitor::new(2, MonitorConfig::default())?;
    let recorder = monitor.rank(0);
    let mut timeline = Timeline::new(true);
    let stream = Stream;
    // FRAGMENT
    Ok(())
}
