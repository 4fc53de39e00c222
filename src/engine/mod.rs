//! The public handle, and the actors behind it.
//!
//! A supervisor starts the scheduler's step loop, one actor for each rank, and the aggregator, each
//! on its own thread. One more thread delivers tokens.

mod aggregator;
mod config;
mod delivery;
mod error;
mod executor;
mod generation;
mod handle;
mod masks;
mod prompt_history;
mod rank;
mod rank_actors;
mod request;
mod shared;
mod status;
mod step_loop;
mod supervisor;

pub use config::{EngineConfig, EngineInfo};
pub use error::{EngineError, SubmitError};
pub use generation::Generation;
pub use handle::Engine;
#[cfg(feature = "server")]
pub(crate) use request::StopWhen;
pub use request::{Request, Token};
