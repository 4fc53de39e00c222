//! What every API dialect translates to and from: one [`CompletionRequest`] goes in through
//! [`submit()`], and one stream of [`Delta`]s comes out of a [`Completion`].

mod budget;
mod choice;
mod request;
mod stream;
mod submit;

pub(super) use budget::parsed_bytes;
pub(super) use choice::{Delta, OutputToken};
pub(super) use request::{CompletionRequest, Prompt, StopConditions};
pub(super) use stream::{Completion, TokenCounts};
pub(super) use submit::{compile, encode, submit};
