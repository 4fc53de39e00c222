//! What made a request slow, or what went wrong in a period, from a record or from a running server.

mod remote;
mod report;
pub mod time;

use anyhow::{Context, Result};
use stepwatch_timing::{Digest, Period, RecordReader, RequestRecord};

pub use self::remote::Remote;
pub use self::report::{DigestReport, RequestReport};

pub enum Source {
    Record(RecordReader),
    Server(Remote),
}

impl Source {
    pub fn find(&self, id: &str, period: Period) -> Result<RequestRecord> {
        let (found, limit) = match self {
            Self::Record(record) => (record.find(id, period)?, "the record loses its oldest files at its limit"),
            Self::Server(server) => {
                (server.find(id, period)?, "a server keeps its latest 10,000 until it stops; try --record")
            }
        };
        found.with_context(|| format!("no request{} has the id {id}; {limit}", time::describe(period)))
    }

    pub fn digest(&self, period: Period) -> Result<Digest> {
        match self {
            Self::Record(record) => Ok(record.digest(period)?),
            Self::Server(server) => server.digest(period),
        }
    }
}
