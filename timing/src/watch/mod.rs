//! Takes reports from an engine's own processes, and feeds them to a [`Monitor`](crate::Monitor).
//!
//! `docs/protocol.md` gives the lines. Each connection has a thread, which reads and checks them and
//! hands them to the one `WatchedEngine`.

mod connection;
mod engine;
mod listener;
mod parse;
mod peers;
mod reorder;
#[cfg(test)]
mod tests;

pub use listener::{WatchConfig, Watcher};
