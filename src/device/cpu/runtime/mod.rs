//! What the kernels run on: a rank's threads and memory, and the collectives between ranks.

mod collective;
mod memory;
mod threads;

pub use collective::{Meeting, Seat};
pub use memory::{Buffer, Parts, nth, run};
pub use threads::Threads;
