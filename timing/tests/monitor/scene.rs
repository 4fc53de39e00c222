//! One request beside steps whose times are made up.

use std::sync::Arc;

use stepwatch_timing::{Cause, Outcome, Part, Phase, RequestInfo, RequestLog, RequestRecord, StepKind};

use crate::rig::*;
use crate::scrape::Scrape;

pub const MS: u64 = 1_000 * US;

/// One request beside a rig's steps, on the rig's clock. A lone decode step takes 1.12 ms, each
/// further row 0.1 ms and each prompt token 0.05 ms.
pub struct Scene {
    pub rig: Rig,
    pub log: RequestLog,
}

impl Scene {
    /// The engine has run lone decode steps before the request arrives.
    pub fn new(ranks: usize, slos: &[&str]) -> Self {
        let mut rig = Rig::with(ranks, config(slos));
        rig.run(12, healthy);
        let log = rig.monitor.request(rig.next.started);
        Self { rig, log }
    }

    pub fn step(&mut self, part: Part, rows: usize, prompt_tokens: usize, delay: impl Fn(Place) -> u64) {
        self.log.enter(part, self.rig.next.started);
        self.rig.next.kind = match (rows, prompt_tokens) {
            (_, 0) => StepKind::Decode,
            (0, _) => StepKind::Prefill,
            _ => StepKind::Mixed,
        };
        self.rig.next.rows = rows + usize::from(prompt_tokens > 0);
        self.rig.next.tokens = rows + prompt_tokens;
        let work_ns = rows.saturating_sub(1) as u64 * 100 * US + prompt_tokens as u64 * 50 * US;
        self.rig.run(1, |place| delay(place) + if place.phase == Phase::FullAttn { work_ns } else { 0 });
    }

    pub fn wait(&mut self, part: Part, steps: usize, delay: impl Fn(Place) -> u64 + Copy) -> &mut Self {
        (0..steps).for_each(|_| self.step(part, 1, 0, delay));
        self
    }

    /// Prefills its prompt of `own` tokens in one step with `others`.
    pub fn prefill(&mut self, own: usize, others: usize) -> &mut Self {
        self.log.admitted(self.rig.next.started, own, 0);
        self.step(Part::Prefill, 0, own + others, healthy);
        self.token()
    }

    pub fn decode(&mut self, tokens: usize, rows: usize, delay: impl Fn(Place) -> u64 + Copy) -> &mut Self {
        for _ in 0..tokens {
            self.step(Part::Decode, rows, 0, delay);
            self.token();
        }
        self
    }

    pub fn token(&mut self) -> &mut Self {
        self.log.token(self.rig.next.started);
        self
    }

    pub fn end(&mut self, outcome: Outcome) -> RequestRecord {
        let now = self.rig.next.started;
        std::mem::replace(&mut self.log, self.rig.monitor.request(now)).finish(outcome, now);
        let record = self.rig.monitor.recent_requests(1).remove(0);
        assert_eq!(record.parts.total_ns(), record.e2e_ns);
        record
    }

    #[track_caller]
    pub fn expect(&mut self, cause: Cause, explanation: &str) -> RequestRecord {
        let record = self.end(Outcome::Stop);
        assert_eq!((record.cause, record.explanation.as_str()), (Some(cause), explanation));
        let query = format!("slo_misses_total slo={} cause={cause}", record.missed[0]);
        assert_eq!(Scrape::of(&self.rig.monitor).get(&query), 1.0);
        record
    }
}

pub fn everywhere(phase: Phase, ns: u64) -> impl Fn(Place) -> u64 + Copy {
    move |place| if place.phase == phase { ns } else { 0 }
}

pub fn named(id: &str) -> Arc<RequestInfo> {
    let mut info = RequestInfo::with_id(id).unwrap();
    info.response_id = Some(format!("cmpl-{id}"));
    Arc::new(info)
}
