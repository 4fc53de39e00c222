//! The span and the access log's line for each request. They are one sink, since the line names the span's trace.

use std::io;

use crate::config::{MonitorConfig, MonitorError};
use crate::export::access_log::AccessLog;
#[cfg(feature = "otel")]
use crate::export::otel::Spans;
use crate::export::sink::{EndedRequest, Sink};
use crate::metrics::catalog::Catalog;

pub(crate) struct Telemetry {
    access_log: Option<AccessLog>,
    #[cfg(feature = "otel")]
    spans: Option<Spans>,
}

impl Telemetry {
    /// `None` if neither is asked for.
    pub fn open(config: &MonitorConfig, catalog: &mut Catalog) -> Result<Option<Self>, MonitorError> {
        let lost_lines = catalog.count("access_log_dropped_total", "Access log lines that could not be written.");
        let open = |path| {
            AccessLog::open(path, lost_lines).map_err(|cause| MonitorError::AccessLog { path: path.into(), cause })
        };
        #[cfg_attr(not(feature = "otel"), expect(unused_variables, reason = "the metric is there in every build"))]
        let lost_spans = catalog.count("spans_dropped_total", "Spans that the collector did not take.");
        let telemetry = Self {
            access_log: config.access_log.as_deref().map(open).transpose()?,
            #[cfg(feature = "otel")]
            spans: config.traces.then(|| Spans::from_env(&config.model, lost_spans)).flatten(),
        };
        Ok(telemetry.is_used().then_some(telemetry))
    }

    fn is_used(&self) -> bool {
        #[cfg(feature = "otel")]
        if self.spans.is_some() {
            return true;
        }
        self.access_log.is_some()
    }

    /// Sends the request's span, if spans are sent, and gives the id of its trace.
    fn trace(&self, request: &EndedRequest) -> Option<u128> {
        #[cfg(feature = "otel")]
        if let Some(spans) = &self.spans {
            return Some(spans.offer(request));
        }
        request.info.trace.as_ref().map(|trace| trace.trace_id)
    }
}

impl Sink for Telemetry {
    fn request_ended(&self, request: &EndedRequest) {
        let trace_id = self.trace(request);
        if let Some(access_log) = &self.access_log {
            access_log.offer(request, trace_id);
        }
    }

    fn flush(&self) -> io::Result<()> {
        let flushed = self.access_log.as_ref().map_or(Ok(()), AccessLog::flush);
        #[cfg(feature = "otel")]
        if let Some(spans) = &self.spans {
            return flushed.and(spans.flush());
        }
        flushed
    }
}
