//! A tensor-parallel, continuous-batching LLM decode engine that says where every step's time
//! went, by phase and by rank.
//!
//! | to | start at |
//! |---|---|
//! | run a model | [`Engine`], with a [`Model`] on [`backend::cpu::Cpu`] |
//! | run your own model code | [`backend::Backend`], and [`conformance`] to check it |
//! | time your own engine | [`Monitor`] and [`timing::Timeline`] |
//! | read the timings | [`Snapshot`], [`DecodeStepTiming`] and [`Monitor::recent_steps`] |
//!
//! The features `server`, `text`, `hub` and `cuda` each add the module of that name. The crate
//! installs no logger and no signal handler.

pub mod conformance;
mod device;
mod engine;
#[cfg(feature = "hub")]
pub mod hub;
mod model;
mod poll;
mod random;
mod scheduler;
#[path = "backend/mod.rs"]
mod seam;
#[cfg(feature = "server")]
pub mod server;
#[cfg(test)]
mod testing;
#[cfg(feature = "text")]
pub mod text;

pub mod backend {
    //! The seam between the engine and whatever runs the model.
    //!
    //! A [`BackendFactory`] makes a [`RankGroup`] at start-up and again after a rank fails. The group
    //! builds one [`Backend`] on each rank's own thread, so a backend need not be `Send`. Every rank
    //! then runs the same [`Step`]s in the same order. No tensor type crosses the seam.

    pub use crate::device::cpu;
    pub use crate::device::cpu::ops::Sampler;
    #[cfg(feature = "cuda")]
    pub use crate::device::cuda;
    pub use crate::seam::*;
}

/// What a rank and a step loop measure, from the `stepwatch-timing` crate.
pub mod timing {
    pub(crate) use stepwatch_timing::nanos;
    pub use stepwatch_timing::{
        Activity, DecodeStepTiming, Phase, RankRecorder, RemoteConfig, RemoteLoop, RemoteRank, Snapshot, Span,
        StepForecast, StepKind, StepReport, StepShape, ThreadWatch, Timeline, UnknownPhase, profiling_from_env,
    };
}

/// Metrics, objectives and explanations of steps, for stepwatch's engine or your own.
pub mod monitor {
    pub use stepwatch_timing::{
        Aggregator, Cause, CriticalPath, Digest, Event, EventKind, Indicator, Load, Monitor, MonitorConfig,
        MonitorError, Outcome, Overview, Part, Parts, PathPart, Period, RankRecord, RecordError, RecordReader, Refresh,
        RequestInfo, RequestLog, RequestRecord, Slo, SloError, Standing, StepClock, StepPredictor, StepRecord,
        StepRecorder, StepSummary, Tier, TierError, Timestamp, TraceContext, readable,
    };
}

pub use device::check;
pub use engine::{Engine, EngineConfig, EngineError, EngineInfo, Generation, Request, StopWhen, SubmitError, Token};
pub use model::{Model, ModelError};
pub use monitor::{Monitor, MonitorConfig};
pub use scheduler::{Constraint, Finish, Forced};
pub use stepwatch_timing::Health;
#[doc(hidden)]
pub use stepwatch_timing::parse_duration;
pub use timing::{DecodeStepTiming, Phase, Snapshot};

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;
