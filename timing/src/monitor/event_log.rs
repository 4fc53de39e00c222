//! An engine's latest events, which also go to the record.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::export::record::line::Line;
use crate::export::record::record_writer::RecordWriter;
use crate::lifecycle::{Event, KEPT_EVENTS};
use crate::sync::lock;

pub(super) struct EventLog {
    engine: String,
    recent: Mutex<VecDeque<Event>>,
    recorder: Option<Arc<RecordWriter>>,
}

impl EventLog {
    pub fn new(engine: String, recorder: Option<Arc<RecordWriter>>) -> Self {
        Self { engine, recent: Mutex::default(), recorder }
    }

    /// It never waits for the disk.
    pub fn note(&self, event: Event) {
        let event = Event { engine: self.engine.clone(), ..event };
        if let Some(recorder) = &self.recorder {
            recorder.write(Line::Event(event.clone().into()));
        }
        let mut recent = lock(&self.recent);
        if recent.len() == KEPT_EVENTS {
            recent.pop_front();
        }
        recent.push_back(event);
    }

    /// Oldest first.
    pub fn recent(&self) -> Vec<Event> {
        lock(&self.recent).iter().cloned().collect()
    }
}
