//! Takes reports from an engine's own processes, and feeds them to a [`Monitor`](crate::Monitor).
//!
//! `docs/protocol.md` gives the lines. Each connection has a thread, which reads and checks them.
//! A rank's spans go straight to the monitor; all else goes through the one `WatchedEngine` engine.

mod clock;
mod connection;
mod engine;
mod health;
mod listener;
mod parse;
mod peers;
mod reorder;
mod requests;
#[cfg(test)]
mod tests;

pub use health::EngineState;
pub use listener::{WatchConfig, Watcher};
