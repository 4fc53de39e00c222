//! What it takes to replay a period of a record: its requests, and the settings and step costs of its engines.

use std::time::SystemTime;

use serde::Deserialize;

use crate::description::Settings;
use crate::explain::step_costs::StepCosts;
use crate::export::record::request_header::Period;
use crate::requests::cause::Cause;
use crate::requests::slo::Slo;
use crate::requests::tier::Tier;
use crate::requests::timeline::Outcome;
use crate::timestamp::Timestamp;
use crate::units::Nanos;

/// The part of a record to read.
#[derive(Clone, Debug, Default)]
pub struct TrafficQuery {
    /// When.
    pub period: Period,
    /// The engines' names, or none for all of them.
    pub engines: Vec<String>,
}

/// The requests of a period, and the engines that served them.
#[derive(Debug, Default)]
pub struct Traffic {
    /// Every run of every engine that was asked for.
    pub runs: Vec<RecordedRun>,
    /// Those that ended, in order of arrival. Some lie just outside the period.
    pub requests: Vec<RecordedRequest>,
    /// How many requests of the period are left out, because the record does not describe their engine.
    pub undescribed: u64,
}

/// One engine, from a start to the next.
#[derive(Clone, Debug)]
pub struct RecordedRun {
    /// The engine's name.
    pub name: String,
    /// Its model's.
    pub model: String,
    /// Such as `vllm 0.36.0`.
    pub software: String,
    /// What it was set to.
    pub settings: Settings,
    /// What its requests were judged by.
    pub slos: Vec<Slo>,
    /// When it began.
    pub started_at: Timestamp,
    /// `None` unless the record has the shapes of steps that prefilled and of steps that decoded.
    pub costs: Option<StepCosts>,
    /// How many steps it ran in the period.
    pub steps: u64,
    /// Whether most of its steps were planned while the one before ran.
    pub plans_ahead: bool,
    /// How many tokens of context its KV cache holds, going by its usage. A shared prefix counts for each request.
    pub kv_tokens: Option<usize>,
}

/// A request that has ended. Its fields are those of [`RequestRecord`](crate::RequestRecord).
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "a request's record documents them")]
pub struct RecordedRequest {
    /// Its index in [`Traffic::runs`].
    pub run: usize,
    pub is_in_period: bool,
    pub arrived: Timestamp,
    pub tier: Tier,
    pub outcome: Outcome,
    pub choices: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    pub accepted_tokens: usize,
    pub ttft_ns: Option<u64>,
    pub e2e_ns: u64,
    pub parts: OverheadParts,
    /// Whether it missed any SLO.
    pub has_missed: bool,
    /// Whether it missed one that is not on `itl`.
    pub has_missed_goodput: bool,
    pub cause: Option<Cause>,
}

impl RecordedRequest {
    /// How long after `earlier` it arrived.
    pub fn arrived_after(&self, earlier: &Self) -> Nanos {
        SystemTime::from(self.arrived).duration_since(earlier.arrived.into()).unwrap_or_default().into()
    }
}

/// The nanoseconds in those of a request's [parts](crate::Part) from which its time outside steps is found.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "each is named as its part is")]
pub struct OverheadParts {
    pub intake: u64,
    pub queued: u64,
    pub prefill: u64,
    pub delivery: u64,
    pub kv_transfer: u64,
}
