//! What the kernels run on: a rank's threads and memory, and the collectives between ranks.

mod collective;
mod memory;
mod threads;

pub use collective::{Communicator, RankHandle};
pub use memory::{Buffer, DisjointRows, nth, range_at};
pub use threads::ThreadPool;
