//! Says where every step of a continuous-batching engine went, by phase and by rank, and why a
//! request was slow.
//!
//! Each rank writes a [`Timeline`], the step loop a [`StepReport`] and each request a [`RequestLog`].
//! A [`Monitor`] joins them into [`StepRecord`]s, [`RequestRecord`]s and Prometheus metrics.
//! An engine can also say what happens as [`EngineEvent`]s, through [`Monitor::writer`].
//! An engine in several processes reports to `stepwatch watch` with [`RemoteRank`] and [`RemoteLoop`].

mod backoff;
mod config;
mod description;
mod events;
mod explain;
mod export;
mod health;
mod lifecycle;
mod measure;
mod metrics;
mod monitor;
mod remote;
mod requests;
mod steps;
mod sync;
#[cfg(test)]
mod testing;
mod timestamp;
mod units;
mod watch;

pub use config::{MonitorConfig, MonitorError};
pub use description::Settings;
pub use events::stall::{Stack, Stall, StallKind};
pub use events::threads::ThreadWatch;
pub use events::writer::EventWriter;
pub use events::{Arrival, Batch, EngineEvent, RequestKey, Step};
pub use explain::predictor::StepPredictor;
pub use explain::shape_times::SlowReplica;
pub use export::record::coverage::{Coverage, CoverageKind};
pub use export::record::digest::{Digest, EngineCounts, Unanswered};
pub use export::record::file::RecordError;
pub use export::record::incident::{Incident, IncidentCause};
pub use export::record::reader::{RecordReader, StepSummary};
pub use export::record::request_header::Period;
pub use export::record::search::{Found, RequestQuery};
pub use export::record::timeline::TimelineBucket;
#[doc(hidden)]
pub use export::writer::Writer as QueuedWriter;
pub use health::{Hang, HangDetector, Health, Position, Positions};
pub use lifecycle::{Event, EventKind};
pub use measure::{
    Activity, DecodeStepTiming, Phase, RankRecorder, Snapshot, Span, StepForecast, StepKind, StepReport, StepShape,
    Timeline, UnknownPhase, profiling_from_env,
};
pub use monitor::aggregator::{Aggregator, Refresh};
pub use monitor::fleet::FleetReader;
pub use monitor::handle::Monitor;
pub use monitor::overview::Overview;
pub use monitor::reader::MonitorReader;
pub use monitor::writer::MonitorWriter;
pub use remote::link::RemoteConfig;
pub use remote::reporters::{RemoteLoop, RemoteRank};
pub use requests::budget::SloStatus;
pub use requests::cause::{CacheMiss, CacheMissReason, Cause, CauseTime, EvidenceKind};
pub use requests::info::RequestInfo;
pub use requests::log::RequestLog;
pub use requests::metrics::Load;
pub use requests::part::{Part, Parts};
pub use requests::record::RequestRecord;
pub use requests::slo::{Indicator, Slo, SloError};
pub use requests::tier::{Tier, TierError};
pub use requests::timeline::Outcome;
pub use requests::trace_context::TraceContext;
pub use steps::critical_path::{CriticalPath, PathPart};
pub use steps::record::{RankRecord, StepRecord};
pub use steps::recorder::{StepClock, StepRecorder};
pub use timestamp::Timestamp;
pub use units::{DurationError, Nanos, nanos, parse_duration, readable};
pub use watch::{WatchConfig, Watcher};

/// What `stepwatch whatif` reads from a record.
#[doc(hidden)]
pub mod replay {
    pub use crate::description::{MAX_BATCH_FLAGS, STEP_TOKENS_FLAGS};
    pub use crate::explain::step_costs::StepCosts;
    pub use crate::export::record::traffic::{OverheadParts, RecordedRequest, RecordedRun, Traffic, TrafficQuery};
}

/// Runs the README's example.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
