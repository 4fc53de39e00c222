//! The scheduler as a whole, against a simulated backend.

mod batching;
mod caching;
mod choices;
mod simulation;
mod traffic;
