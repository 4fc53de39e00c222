//! A step loop and its requests, in a process of their own.

use std::io;
use std::time::Instant;

use crate::measure::StepReport;
use crate::remote::link::{Link, RemoteConfig};
use crate::remote::protocol::{Arrival, Position, Report, Step};
use crate::requests::life::Outcome;
use crate::requests::load::Load;

/// Reports a step loop's steps and requests to `stepwatch watch`, as a [`RemoteRank`](crate::RemoteRank)
/// does a rank's. A request is named by its id, which no other open request may have.
#[derive(Debug)]
pub struct RemoteLoop(Link);

impl RemoteLoop {
    /// For an engine whose `ranks` ranks all report too, or with 0 for one whose ranks do not.
    pub fn new(config: RemoteConfig, ranks: usize) -> io::Result<Self> {
        Link::open(config, None, ranks).map(Self)
    }

    /// Says that `report`'s step has begun, so that a hang in it can be seen.
    pub fn begin(&self, report: &StepReport) {
        let started = Some(self.0.reading(report.started));
        self.0.set_position(Position { step: report.step, started, ..Position::default() });
    }

    /// Reports a step that has ended.
    pub fn record(&self, report: StepReport) {
        let measured = |ns| (ns > 0).then_some(ns);
        self.0.send(Report::Step(Box::new(Step {
            step: report.step,
            kind: report.kind,
            rows: count(report.rows),
            tokens: count(report.tokens),
            started: self.0.reading(report.started),
            wall_ns: report.wall_ns,
            prep_ns: report.prep_ns,
            prep_hidden: Some(report.prep_hidden),
            round_trip_ns: report.round_trip_ns,
            logits_ns: measured(report.host_logits_ns),
            sample_ns: measured(report.host_sample_ns),
            decode_rows: report.decode_rows.map(count),
            decode_context: Some(report.decode_context),
            prompt_context: Some(report.prompt_context),
            prefill: None,
            decode: None,
            waiting: None,
        })));
        self.0.set_position(Position { step: report.step, done: Some(true), ..Position::default() });
    }

    /// Reports how busy the engine is.
    pub fn set_load(&self, load: Load) {
        let kv_usage = Some(load.kv_usage).filter(|usage| (0.0..=1.0).contains(usage));
        self.0.send(Report::Load { running: count(load.running), waiting: count(load.waiting), kv_usage });
    }

    /// A request arrived.
    pub fn arrived(&self, id: &str, at: Instant) {
        let arrival = Arrival { request: id.into(), at: self.0.reading(at), ..Arrival::default() };
        self.0.send(Report::Arrived(Box::new(arrival)));
    }

    /// It left the queue.
    pub fn admitted(&self, id: &str, at: Instant, prompt_tokens: usize, cached_tokens: usize) {
        self.0.send(Report::Admitted {
            request: id.into(),
            at: self.0.reading(at),
            prompt_tokens: count(prompt_tokens),
            cached_tokens: Some(count(cached_tokens)),
        });
    }

    /// Each of these requests got a token.
    pub fn tokens<'a>(&self, ids: impl IntoIterator<Item = &'a str>, at: Instant) {
        self.0.send(Report::Tokens { at: self.0.reading(at), requests: ids.into_iter().map(Into::into).collect() });
    }

    /// It was put back in the queue.
    pub fn preempted(&self, id: &str, at: Instant) {
        self.0.send(Report::Preempted { request: id.into(), at: self.0.reading(at) });
    }

    /// It ended.
    pub fn ended(&self, id: &str, outcome: Outcome, at: Instant) {
        self.0.send(Report::Ended { request: id.into(), at: self.0.reading(at), outcome });
    }
}

fn count(n: usize) -> u32 {
    n.try_into().unwrap_or(u32::MAX)
}
