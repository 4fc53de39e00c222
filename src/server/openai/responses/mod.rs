//! The Responses API. Its request is respelt as a chat's, and its items are made of the same deltas.

mod call;
mod items;
mod reply;
mod request;
mod store;
mod tools;

pub(super) use reply::Reply;
pub(super) use request::{parse, rename_error_fields};
pub(super) use store::{ItemStore, OwnItems};
