//! The scheduler as a whole, against a simulated backend.

mod batching;
mod caching;
mod choices;
mod drafting;
mod holding;
mod simulation;
mod simulator;
mod traffic;
mod virtual_time;
