//! Puts the other modules together. The `handle` is what engines and readers hold. The `pipeline` turns
//! reports into what is `published`, and the `aggregator` decides on which thread.

pub(crate) mod aggregator;
mod counters;
pub(crate) mod handle;
pub(crate) mod overview;
pub(crate) mod pipeline;
pub(crate) mod published;
mod rank_channels;
