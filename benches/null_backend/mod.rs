//! A backend that takes no time.

use stepwatch::backend::{Backend, BackendError, BackendInfo, Memory, Probe, Sampled, Step};

pub struct NullBackend;

impl Backend for NullBackend {
    fn info(&self) -> BackendInfo {
        let mut info = BackendInfo::new(1000, 4096);
        info.memory = Memory::Paged { pages: 1 << 14 };
        info
    }

    fn run(&mut self, step: &Step, _: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        Ok(step.samples().map(|(row, _)| Sampled::new(row.slot)).collect())
    }
}
