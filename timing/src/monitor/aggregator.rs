//! Who runs the pipeline: an actor that has taken it, or else whoever reads.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender, bounded};

use crate::events::threads::PauseDetector;
use crate::monitor::pipeline::{CollectMode, Pipeline, Published};
use crate::sync::lock;

/// Once an aggregator has published nothing for this long, readers make do with what is there.
const SILENCE: Duration = Duration::from_secs(1);
/// Between a reader's attempts while an aggregator is being replaced.
const RETRY: Duration = Duration::from_millis(1);

type Mailbox = Arc<dyn Fn(Refresh) + Send + Sync>;

enum Collector {
    Readers(Box<Pipeline>),
    Aggregator(Mailbox),
}

/// The pipeline, or the way to its owner.
#[derive(Clone)]
pub(crate) struct PipelineSlot(Arc<Mutex<Collector>>);

impl PipelineSlot {
    pub fn new(pipeline: Pipeline) -> Self {
        Self(Arc::new(Mutex::new(Collector::Readers(Box::new(pipeline)))))
    }

    pub fn take(&self, mailbox: Mailbox) -> Option<Aggregator> {
        let mut owner = lock(&self.0);
        match std::mem::replace(&mut *owner, Collector::Aggregator(mailbox)) {
            Collector::Readers(pipeline) => Some(Aggregator {
                pipeline: Some(pipeline),
                slot: self.clone(),
                pauses: PauseDetector::new(Aggregator::PERIOD),
            }),
            taken => {
                *owner = taken;
                None
            }
        }
    }

    /// Brings `published` up to date with everything sent so far, unless the aggregator is stuck.
    pub fn refresh(&self, mode: CollectMode, published: &Mutex<Published>) {
        loop {
            let mut owner = lock(&self.0);
            let mailbox = match &mut *owner {
                Collector::Aggregator(mailbox) => Arc::clone(mailbox),
                Collector::Readers(pipeline) => {
                    let lines = pipeline.collect(mode, || None);
                    drop(owner);
                    lines.write();
                    return;
                }
            };
            drop(owner);

            let deadline = lock(published).at + SILENCE;
            if Instant::now() >= deadline {
                return;
            }
            let (done, answer) = bounded(1);
            mailbox(Refresh { mode, done });
            match answer.recv_deadline(deadline) {
                Ok(()) | Err(RecvTimeoutError::Timeout) => return,
                Err(RecvTimeoutError::Disconnected) => std::thread::sleep(RETRY),
            }
        }
    }
}

/// A reader's request for current figures. Give it to [`Aggregator::answer`].
#[derive(Debug)]
pub struct Refresh {
    mode: CollectMode,
    done: Sender<()>,
}

/// The join and the histograms, taken out of a [`Monitor`](crate::Monitor) to be an actor's own
/// state. Readers then see only what it publishes.
///
/// Dropping it, after a panic too, gives them back for a successor to take.
pub struct Aggregator {
    /// `None` only while it is dropped.
    pipeline: Option<Box<Pipeline>>,
    slot: PipelineSlot,
    pauses: PauseDetector,
}

impl Aggregator {
    /// How often [`collect`](Self::collect) should run.
    pub const PERIOD: Duration = Duration::from_millis(20);

    /// Takes in the waiting reports, and publishes the result.
    pub fn collect(&mut self) {
        self.run(CollectMode::Collect, || ());
    }

    /// Collects for a reader, who is waiting.
    pub fn answer(&mut self, refresh: Refresh) {
        // A reader that has given up is not told.
        self.run(refresh.mode, || refresh.done.send(()).unwrap_or_default());
    }

    /// The number of the step that the step loop reported last.
    pub fn latest_step(&self) -> Option<u64> {
        self.pipeline.as_ref()?.latest_step()
    }

    fn run(&mut self, mode: CollectMode, published: impl FnOnce()) {
        let Some(pipeline) = &mut self.pipeline else { return };
        let lines = pipeline.collect(mode, || self.pauses.check());
        published();
        if lines.write() {
            // A log that blocks is no pause.
            self.pauses.check();
        }
    }
}

impl Drop for Aggregator {
    fn drop(&mut self) {
        if let Some(pipeline) = self.pipeline.take() {
            *lock(&self.slot.0) = Collector::Readers(pipeline);
        }
    }
}

impl fmt::Debug for Aggregator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Aggregator").field("latest_step", &self.latest_step()).finish_non_exhaustive()
    }
}
