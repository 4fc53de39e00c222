//! What the ranks of one model share.

use super::clock::DeviceMark;
use super::collectives::{Collectives, Rendezvous};
use super::driver::Gpu;
use super::options::CudaOptions;
use crate::Model;

pub struct Shared {
    pub model: Model,
    pub options: CudaOptions,
    /// `None` for a single rank.
    pub collectives: Option<Box<dyn Collectives>>,
    pub rendezvous: Rendezvous,
    pub marks: Vec<DeviceMark>,
    pub gpus: Vec<Gpu>,
}

impl Shared {
    pub fn abort(&self) {
        self.rendezvous.abort();
        self.collectives.iter().for_each(|collectives| collectives.abort());
    }
}
