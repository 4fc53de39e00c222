//! Takes reports from an engine's own processes, and feeds them to a [`Monitor`](crate::Monitor).
//!
//! `docs/protocol.md` gives the lines. Each connection has a thread, which reads and checks them.
//! A rank's spans go straight to the monitor; all else goes through the one `Watched` engine.

mod clock;
mod connection;
mod health;
mod listener;
mod parse;
mod requests;
mod seats;
#[cfg(test)]
mod tests;
mod timetable;
mod watched;

pub use health::EngineState;
pub use listener::{WatchConfig, Watcher};
