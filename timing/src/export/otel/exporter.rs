//! The SDK's batching, with a count of what it loses and a short wait at the end.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, io, thread};

use opentelemetry::trace::{Span, TracerProvider};
use opentelemetry::{InstrumentationScope, Key};
use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, SdkTracer, SdkTracerProvider, SpanData, SpanExporter, SpanProcessor,
};
use prometheus::IntCounter;

use super::client::Client;
use super::settings::Settings;
use super::span;
use crate::requests::record::EndedRequest;

/// All that a collector which hangs can add to an exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Spans {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Spans {
    /// `None` unless the variables ask for traces. A platform often sets them for all its programs,
    /// so those that cannot be honoured are logged, and stop nothing.
    pub fn from_env(dropped: IntCounter) -> Option<Self> {
        let settings = Settings::read(|name| env::var(name).ok()).transpose()?;
        let spans = settings.and_then(|settings| Self::new(&settings, dropped));
        spans.inspect_err(|problem| tracing::error!("no traces will be sent: {problem}")).ok()
    }

    fn new(settings: &Settings, dropped: IntCounter) -> Result<Self, String> {
        let otlp = opentelemetry_otlp::SpanExporter::builder()
            .with_http()
            .with_http_client(Client::new(settings.timeout))
            .with_protocol(Protocol::HttpBinary)
            .with_timeout(settings.timeout)
            .build()
            .map_err(|error| error.to_string())?;
        let counts = Arc::new(QueueCounts { queued: AtomicUsize::new(0), capacity: settings.queued_spans, dropped });
        let batches = BatchSpanProcessor::new(
            Counted { inner: otlp, counts: Arc::clone(&counts) },
            BatchConfigBuilder::default().with_max_queue_size(counts.capacity).build(),
        );
        let provider = SdkTracerProvider::builder()
            .with_span_processor(Counted { inner: batches, counts })
            .with_resource(resource())
            .build();
        let scope = InstrumentationScope::builder("stepwatch").with_version(env!("CARGO_PKG_VERSION")).build();
        tracing::info!("sending a span for each request over OTLP");
        Ok(Self { tracer: provider.tracer_with_scope(scope), provider })
    }

    /// Queues the request's span if it is sampled, and gives the id of its trace.
    pub fn offer(&self, request: &EndedRequest) -> u128 {
        let span = span::record(&self.tracer, request, request.model);
        u128::from_be_bytes(span.span_context().trace_id().to_bytes())
    }

    pub fn flush(&self) -> io::Result<()> {
        // The SDK's own wait cannot be shortened.
        let (done, flushed) = crossbeam_channel::bounded(1);
        let provider = self.provider.clone();
        thread::Builder::new()
            .name("stepwatch-flush".into())
            .spawn(move || done.send(provider.force_flush()).is_ok())?;
        match flushed.recv_timeout(FLUSH_TIMEOUT) {
            Ok(Ok(())) => Ok(()),
            _ => Err(io::Error::other(format!("the collector did not take the last spans within {FLUSH_TIMEOUT:?}"))),
        }
    }
}

/// Left to itself, the provider would wait five seconds for the collector. Its thread goes on sending.
impl Drop for Spans {
    fn drop(&mut self) {
        let _ = self.provider.shutdown_with_timeout(Duration::ZERO);
    }
}

/// What the variables say, with our name in place of the SDK's `unknown_service`.
fn resource() -> Resource {
    let detected = Resource::builder().build();
    let name = detected.get(&Key::from_static_str("service.name"));
    if name.is_some_and(|name| !name.as_str().starts_with("unknown_service")) {
        return detected;
    }
    Resource::builder().with_service_name("stepwatch").build()
}

/// The SDK tells nobody of a span that finds its queue full, so the queue's length is kept here too.
#[derive(Debug)]
struct QueueCounts {
    queued: AtomicUsize,
    capacity: usize,
    dropped: IntCounter,
}

/// One end of the SDK's queue.
#[derive(Debug)]
struct Counted<T> {
    inner: T,
    counts: Arc<QueueCounts>,
}

impl SpanProcessor for Counted<BatchSpanProcessor> {
    fn on_start(&self, _: &mut opentelemetry_sdk::trace::Span, _: &opentelemetry::Context) {}

    fn on_end(&self, span: SpanData) {
        let QueueCounts { queued, capacity, dropped } = &*self.counts;
        match queued.fetch_update(Ordering::AcqRel, Ordering::Acquire, |len| (len < *capacity).then_some(len + 1)) {
            Ok(_) => self.inner.on_end(span),
            Err(_) => dropped.inc(),
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.inner.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.inner.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}

impl SpanExporter for Counted<opentelemetry_otlp::SpanExporter> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let len = batch.len();
        self.counts.queued.fetch_sub(len, Ordering::AcqRel);
        self.inner.export(batch).await.inspect_err(|_| self.counts.dropped.inc_by(len as u64))
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}
