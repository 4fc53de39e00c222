//! What a rank and a step loop measure, and the channels that carry it away.
//!
//! A rank writes a [`Timeline`] as it works and hands it to its [`RankRecorder`]. Nothing on that
//! path locks, allocates or wakes a thread. This module knows nothing of models or devices.

mod channel;
mod lockstep;
mod phase;
mod sampled;
mod snapshot;
mod step;
mod timeline;

pub use channel::RankRecorder;
pub(crate) use channel::{RankDetails, RankInbox, RankReport, allocating_rank_channel, rank_channel};
pub(crate) use lockstep::{Lockstep, LockstepGroup, LockstepReport};
pub use phase::{Activity, Phase, UnknownPhase};
pub(crate) use sampled::{SampledLayers, Sampling};
pub use snapshot::Snapshot;
pub use step::{DecodeStepTiming, StepForecast, StepKind, StepReport, StepShape};
pub(crate) use step::{GraphMode, null_as_default};
pub use timeline::{Span, Timeline};

/// What `SMILE_DECODE_PROFILE` asks for: `1` is on, `0` is off, and anything else has no opinion.
pub fn profiling_from_env() -> Option<bool> {
    match std::env::var("SMILE_DECODE_PROFILE").ok()?.trim() {
        "1" => Some(true),
        "0" => Some(false),
        _ => None,
    }
}
