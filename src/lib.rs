//! A tensor-parallel, continuous-batching LLM decode engine that says where every step's time
//! went, by phase and by rank.
//!
//! | to | start at |
//! |---|---|
//! | run a model | [`Engine`], with a [`Model`] on [`backend::cpu::Cpu`] |
//! | run your own model code | [`backend::Backend`], and [`conformance`] to check it |
//! | time your own engine | [`Monitor`] and [`timing::Timeline`] |
//! | read the timings | [`Snapshot`], [`DecodeStepTiming`] and [`timing::MonitorReader`] |
//!
//! The features `server`, `text`, `hub` and `cuda` each add the module of that name, and `http` adds the part of
//! `server` that needs no tokenizer. The crate installs no logger and no signal handler.
//!
//! Items that are hidden from this reference exist only for the `stepwatch` binary and its tests, and may change in
//! any release.

pub mod backend;
mod config_error;
pub mod conformance;
mod engine;
#[cfg(feature = "hub")]
pub mod hub;
mod model;
mod random;
mod scheduler;
#[cfg(feature = "http")]
pub mod server;
mod sync;
#[cfg(test)]
mod testing;
#[cfg(feature = "text")]
pub mod text;

pub use config_error::ConfigError;
pub use engine::{Engine, EngineConfig, EngineError, EngineInfo, Generation, Request, SubmitError, Token};
pub use model::{Model, ModelError};
#[doc(hidden)]
pub use scheduler::simulator;
pub use scheduler::{Constraint, Finish, Forced};
pub use stepwatch_timing as timing;
pub use stepwatch_timing as monitor;
pub use stepwatch_timing::{DecodeStepTiming, Health, Monitor, MonitorConfig, Phase, Snapshot};

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;
