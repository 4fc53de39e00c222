//! The senders' ends of the ranks' channels, which are made anew for another engine.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crossbeam_channel::{Receiver, Sender, unbounded};

use crate::measure::{RankInbox, RankRecorder, rank_channel};
use crate::sync::lock;

pub(crate) struct RankChannels {
    recorders: Mutex<Vec<RankRecorder>>,
    capacity: usize,
    dropped: Arc<AtomicU64>,
    pipeline: Sender<Vec<RankInbox>>,
}

impl RankChannels {
    /// The receiver is the pipeline's.
    pub fn new(capacity: usize, dropped: Arc<AtomicU64>) -> (Self, Receiver<Vec<RankInbox>>) {
        let (pipeline, new_ranks) = unbounded();
        (Self { recorders: Mutex::default(), capacity, dropped, pipeline }, new_ranks)
    }

    pub fn open(&self, ranks: usize) -> Vec<RankInbox> {
        let (recorders, inboxes) = (0..ranks).map(|_| rank_channel(self.capacity, Arc::clone(&self.dropped))).unzip();
        *lock(&self.recorders) = recorders;
        inboxes
    }

    pub fn replace(&self, ranks: usize) {
        self.pipeline.send(self.open(ranks)).expect("the pipeline lives as long as its monitor");
    }

    pub fn recorder(&self, rank: usize) -> RankRecorder {
        lock(&self.recorders)[rank].clone()
    }

    pub fn count(&self) -> usize {
        lock(&self.recorders).len()
    }

    pub fn count_dropped(&self, n: u64) {
        self.dropped.fetch_add(n, Ordering::Relaxed);
    }
}
