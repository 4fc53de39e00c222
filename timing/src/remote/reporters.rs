//! A step loop and a rank, each in a process of its own.

use std::io;

use crate::events::writer::{Destination, EventWriter};
use crate::health::Position;
use crate::measure::{Activity, Timeline};
use crate::remote::link::{Link, RemoteConfig};
use crate::remote::protocol::{MAX_SPANS, Message, ProcessMessage, Spans};

/// Reports a step loop's steps and requests to `stepwatch watch`, as a [`RemoteRank`] does a rank's.
pub type RemoteLoop = EventWriter<Link>;

impl RemoteLoop {
    /// For an engine whose `ranks` ranks all report too, or with 0 for one whose ranks do not.
    pub fn new(config: RemoteConfig, ranks: usize) -> io::Result<Self> {
        Link::open(config, None, ranks).map(Self)
    }
}

/// Reports one rank's steps to `stepwatch watch`. No method waits for the watcher: what it cannot
/// take is dropped and counted. Dropping this sends what is left, and waits a second at most.
///
/// ```no_run
/// use stepwatch_timing::{Phase, RemoteConfig, RemoteRank};
///
/// let mut rank = RemoteRank::new(RemoteConfig::new("127.0.0.1:7070"), 1, 2)?;
/// rank.begin(0);
/// rank.enter(Phase::Mlp);
/// rank.enter(Phase::Nccl);
/// rank.end();
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct RemoteRank {
    link: Link,
    timeline: Timeline,
    position: Position,
}

impl RemoteRank {
    /// It connects in the background, and fails only if no thread can be started.
    pub fn new(config: RemoteConfig, rank: usize, ranks: usize) -> io::Result<Self> {
        let link = Link::open(config, Some(rank), ranks)?;
        Ok(Self { link, timeline: Timeline::new(true), position: Position::default() })
    }

    /// Starts on the step that the loop gave this number.
    pub fn begin(&mut self, step: u64) {
        self.timeline.clear();
        self.position = Position { step, ..Position::default() };
        self.link.set_position(self.position);
    }

    /// Ends the open span and starts `activity`, on the host's clock.
    pub fn enter(&mut self, activity: impl Into<Activity>) {
        let activity = activity.into();
        self.timeline.enter(activity);
        self.position.activity = Some(activity);
        self.position.progress += u64::from(activity.is_collective());
        self.link.set_position(self.position);
    }

    /// Appends a span that another clock measured, such as a GPU's.
    pub fn add(&mut self, activity: impl Into<Activity>, ns: u64) {
        self.timeline.add(activity, ns);
    }

    /// Reports the step, with its first 2,048 spans.
    pub fn end(&mut self) {
        self.timeline.close();
        let spans = self.timeline.spans().iter().take(MAX_SPANS).map(|span| (span.activity, span.ns));
        let spans = Spans { step: Some(self.position.step), spans: spans.collect(), ..Spans::default() };
        self.link.enqueue(Message::OfProcess(ProcessMessage::Spans(spans)));
        self.link.set_position(Position { done: true, ..self.position });
    }
}
