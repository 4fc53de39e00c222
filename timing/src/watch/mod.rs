//! Takes reports from engines' own processes, and feeds each engine's to a [`Monitor`](crate::Monitor) of its own.
//!
//! `docs/protocol.md` gives the lines. Each connection has a thread, which reads and checks them and
//! hands them to the `WatchedEngine` that the `Registry` chose for it.

mod connection;
mod engine;
mod given;
mod listener;
mod parse;
mod peers;
mod registry;
mod reorder;
#[cfg(test)]
mod tests;

pub use listener::{WatchConfig, Watcher};
