//! The ranks of one model, as the engine builds and aborts them.

use std::sync::Arc;

use super::clock::DeviceMark;
use super::driver::Result;
use super::rank::Rank;
use super::shared::Shared;
use crate::Model;
use crate::backend::{Backend, Mark, RankGroup, RankSetup};

pub struct Group {
    pub shared: Arc<Shared>,
    pub model: Model,
}

impl RankGroup for Group {
    fn build(&self, setup: &RankSetup) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Rank::new(&self.shared, &self.model, setup).inspect_err(|_| self.abort())?))
    }

    fn abort(&self) {
        self.shared.abort();
    }

    fn mark(&self, rank: usize) -> Option<Mark> {
        self.shared.progress_mark(rank).map(DeviceMark::read)
    }
}
