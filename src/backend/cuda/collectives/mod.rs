//! How ranks exchange their results, and wait for each other.

mod exchange;
mod interface;
mod nccl;
mod nccl_library;
mod rendezvous;

pub use exchange::Exchange;
pub use interface::Collectives;
pub use nccl::Nccl;
pub use nccl_library::NcclLibrary;
pub use rendezvous::Rendezvous;
