//! The Responses API, with no state. Its request is respelt as a chat's, and its items are made of the same deltas.

mod items;
mod reply;
mod request;

pub(super) use reply::Reply;
pub(super) use request::{parse, rename_error_fields};
