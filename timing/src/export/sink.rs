//! The seam for whatever takes requests out of the process as they end.

use std::io;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use crate::requests::info::RequestInfo;
use crate::requests::life::Life;
use crate::requests::record::RequestRecord;

/// A request whose choices have all ended.
#[derive(Debug)]
pub(crate) struct EndedRequest<'a> {
    pub info: &'a RequestInfo,
    pub record: &'a RequestRecord,
    #[cfg_attr(not(feature = "otel"), expect(dead_code, reason = "only a span lists the choices"))]
    pub lives: &'a [Life],
}

/// A destination for ended requests.
pub(crate) trait Sink: Send + Sync {
    /// Called by the aggregator once for each request. It must not block: what cannot be
    /// queued is dropped and counted.
    fn request_ended(&self, request: &EndedRequest);

    /// Waits, for a few seconds at most, until what is queued has left.
    fn flush(&self) -> io::Result<()>;
}

/// The sinks of one monitor.
#[derive(Clone, Default)]
pub(crate) struct Sinks(Vec<Arc<dyn Sink>>);

/// A sink only passes records on, so a panic can leave nothing half changed for a caller to see.
impl RefUnwindSafe for Sinks {}

impl FromIterator<Arc<dyn Sink>> for Sinks {
    fn from_iter<I: IntoIterator<Item = Arc<dyn Sink>>>(sinks: I) -> Self {
        Self(sinks.into_iter().collect())
    }
}

impl Sinks {
    pub fn request_ended(&self, request: &EndedRequest) {
        self.0.iter().for_each(|sink| sink.request_ended(request));
    }

    /// Flushes them all, and gives the first failure.
    pub fn flush(&self) -> io::Result<()> {
        let results: Vec<io::Result<()>> = self.0.iter().map(|sink| sink.flush()).collect();
        results.into_iter().collect()
    }
}
