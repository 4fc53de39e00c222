//! Requests as OpenTelemetry spans. `settings` reads the variables, `span` describes a request,
//! `exporter` queues its span, and `client` carries batches of them to the collector.

mod client;
mod exporter;
mod settings;
mod span;

pub(crate) use exporter::Spans;
