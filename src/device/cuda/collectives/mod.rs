//! How ranks exchange their results, and wait for each other.

mod call;
pub mod exchange;
pub mod nccl;
mod rendezvous;

pub use call::{Call, CollectiveKernels, Collectives};
pub use rendezvous::Rendezvous;
