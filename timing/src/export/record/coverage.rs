//! What time a record or a server's memory covers, and how each run in a record ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::export::record::file::RecordFile;
use crate::export::record::request_header::LineSummary;
use crate::export::record::tally::{Counted, widened};
use crate::lifecycle::{Event, EventKind};
use crate::timestamp::Timestamp;

/// A process that is stopping may take this long to note the last request or event of another engine.
const END_SECONDS: u64 = 10;

/// What one source of a [`Digest`](crate::Digest) knows of. Outside that time there may have been misses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Coverage {
    /// The record's path, or the server's URL or name.
    pub name: String,
    /// Two sources with the same id have the same requests.
    pub id: String,
    /// Where the requests are kept.
    pub kind: CoverageKind,
    /// How far back it reaches, or `None` for a record that is empty.
    pub since: Option<Timestamp>,
    /// When it ends, or `None` if it goes on to the present.
    pub until: Option<Timestamp>,
    /// Whether it has any request, in any period. Without one, nothing was measured.
    pub has_requests: bool,
    /// Whether any SLO was set. Without one, no request can miss.
    pub has_slos: bool,
    /// Sentences on why it reaches no further, and on what it lacks.
    pub notes: Vec<String>,
}

impl Coverage {
    /// Whether `other` is of another process, which ran at the same time.
    pub(crate) fn ran_beside(&self, other: &Self) -> bool {
        let begins_within = |a: &Self, b: &Self| a.since.is_some_and(|since| b.until.is_none_or(|until| since < until));
        self.id != other.id && begins_within(self, other) && begins_within(other, self)
    }
}

/// Where a source keeps its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CoverageKind {
    /// In a record, which outlives the server.
    Record,
    /// In a server's memory.
    Memory,
}

/// What some lines of one run say of that run, whatever the period.
#[derive(Clone, Debug, Default)]
pub(crate) struct Activity {
    /// From the first arrival or event to the last end or event.
    pub span: Option<(Timestamp, Timestamp)>,
    /// When the first and the last of the lines were written.
    written: Option<(Timestamp, Timestamp)>,
    has_requests: bool,
    pub lacks_engines: bool,
    /// When each engine's latest request arrived, or its latest event was.
    engines: BTreeMap<Arc<str>, Timestamp>,
    /// When the process started, and under what name.
    start: Option<(Timestamp, Arc<str>)>,
    /// When the last event was, and the engine that it ended, if it did.
    last_event: Option<(Timestamp, Option<Arc<str>>)>,
}

impl Activity {
    pub fn add_request(&mut self, engine: Arc<str>, request: &LineSummary) {
        self.has_requests = true;
        self.add_line(engine, request.arrived, request.arrived.after(request.e2e_ns));
    }

    pub fn add_event(&mut self, engine: Arc<str>, event: &Event) {
        if event.is(EventKind::Start) && event.version.is_some() {
            self.start = Some((event.at, Arc::clone(&engine)));
        }
        if !event.is(EventKind::Stall) && !event.is(EventKind::Dropped) {
            let is_end = [EventKind::Stop, EventKind::Hang, EventKind::Failure].into_iter().any(|kind| event.is(kind));
            self.last_event = self.last_event.take().max(Some((event.at, is_end.then(|| Arc::clone(&engine)))));
        }
        self.add_line(engine, event.at, event.at);
    }

    pub fn add_span(&mut self, began: Timestamp, ended: Timestamp) {
        self.span = widened(self.span, Some((began, ended)));
    }

    pub fn add_all(&mut self, other: &Self) {
        self.span = widened(self.span, other.span);
        self.written = widened(self.written, other.written);
        self.has_requests |= other.has_requests;
        self.lacks_engines |= other.lacks_engines;
        other.engines.iter().for_each(|(engine, &latest)| self.add_engine(Arc::clone(engine), latest));
        self.start = self.start.take().or_else(|| other.start.clone());
        self.last_event = self.last_event.take().max(other.last_event.clone());
    }

    fn add_line(&mut self, engine: Arc<str>, began: Timestamp, written: Timestamp) {
        self.span = widened(self.span, Some((began, written)));
        self.written = widened(self.written, Some((written, written)));
        self.add_engine(engine, began);
    }

    fn add_engine(&mut self, engine: Arc<str>, at: Timestamp) {
        let latest = self.engines.entry(engine).or_insert(at);
        *latest = at.max(*latest);
    }

    /// The end of one engine is not the end of a watcher whose other engines went on.
    fn has_ended(&self) -> bool {
        let Some((at, Some(ended))) = &self.last_event else { return false };
        self.engines.iter().all(|(engine, latest)| engine == ended || latest.second() <= at.second() + END_SECONDS)
    }
}

/// The runs of one record, by their names.
#[derive(Default)]
pub(crate) struct Runs(BTreeMap<String, Run>);

#[derive(Default)]
struct Run {
    files: BTreeSet<Arc<RecordFile>>,
    activity: Activity,
}

impl Run {
    fn is_alive(&self) -> bool {
        !self.activity.has_ended() && self.files.iter().any(|file| file.is_being_written())
    }
}

impl Runs {
    pub fn add(&mut self, file: &Arc<RecordFile>, activity: &Activity) {
        let run = self.0.entry(file.run.clone()).or_default();
        run.files.insert(Arc::clone(file));
        run.activity.add_all(activity);
    }

    /// An event for each run that has no end, and that a later one replaced. Without a later one, the record could be
    /// a copy of one that is still being written.
    pub fn kills<'a>(&self, unfinished: impl Iterator<Item = &'a Counted>) -> Vec<Event> {
        let busy: BTreeSet<&String> = unfinished.filter_map(|request| Some(&request.lines.place()?.file.run)).collect();
        let kill = |(name, run): (&String, &Run)| {
            let (_, last_line) = run.activity.written.filter(|_| !run.activity.has_ended())?;
            let starts = self.0.values().filter_map(|other| other.activity.start.as_ref());
            let is_successor =
                |(at, engine): &&(Timestamp, Arc<str>)| *at > last_line && run.activity.engines.contains_key(engine);
            let (restarted, engine) = starts.filter(is_successor).min().filter(|_| !run.is_alive())?;
            let message = format!(
                "the process was killed or lost its machine: its last line is of {last_line}, and it was started again \
                 at {restarted}"
            );
            // An idle process writes nothing, so it may have lived until just before the next one started.
            let at = if busy.contains(name) { last_line } else { *restarted };
            Some(Event { at, engine: engine.to_string(), ..Event::new(EventKind::Killed, message) })
        };
        self.0.iter().filter_map(kill).collect()
    }

    pub fn coverage(&self, name: String) -> Coverage {
        let mut all = Activity::default();
        self.0.values().for_each(|run| all.add_all(&run.activity));
        let files = || self.0.values().flat_map(|run| &run.files);
        let is_alive = self.0.values().any(Run::is_alive);
        let first_run =
            self.0.values().filter(|run| run.activity.written.is_some()).min_by_key(|run| run.activity.written);
        let notes = [
            (
                first_run.is_some_and(|run| run.activity.start.is_none()),
                "It lacks the start of its first run; a record loses its oldest files at its limit.",
            ),
            (
                !is_alive && all.written.is_some() && !all.has_ended(),
                "It ends with no stop: its process was killed, or this is a copy of a record that was being written.",
            ),
            (all.lacks_engines, "Some of its requests name no engine, as in a record of version 0.1.0."),
        ];
        Coverage {
            name,
            id: files().min_by_key(|file| &file.path).map(|file| file.run.clone()).unwrap_or_default(),
            kind: CoverageKind::Record,
            since: all.written.map(|(first, _)| first),
            until: all.written.map(|(_, last)| last).filter(|_| !is_alive),
            has_requests: all.has_requests,
            has_slos: files().any(|file| file.has_slos),
            notes: notes.into_iter().filter(|&(holds, _)| holds).map(|(_, note)| note.to_owned()).collect(),
        }
    }
}
