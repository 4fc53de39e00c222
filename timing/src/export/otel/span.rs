//! One request as a span, in the words of OpenTelemetry's GenAI conventions where they have any.

use std::time::{Duration, SystemTime};

use opentelemetry::trace::{Span, SpanContext, SpanKind, Status, TraceContextExt, TraceFlags, Tracer};
use opentelemetry::{Array, Context, KeyValue, Value};

use crate::requests::record::{EndedRequest, RequestRecord};
use crate::requests::timeline::Outcome;
use crate::requests::trace_context::TraceContext;
use crate::units::seconds;

/// For a request that came as tokens, through no API.
const DEFAULT_OPERATION: &str = "text_completion";

/// Starts and ends the span, at the times that the request did.
pub(super) fn record<T: Tracer>(tracer: &T, request: &EndedRequest, model: &str) -> T::Span {
    let EndedRequest { info, record, .. } = request;
    let operation = info.operation.unwrap_or(DEFAULT_OPERATION);
    let after = |ns| SystemTime::from(record.arrived) + Duration::from_nanos(ns);
    let mut span = tracer
        .span_builder(format!("{operation} {model}").trim_end().to_owned())
        .with_kind(SpanKind::Server)
        .with_start_time(record.arrived)
        .start_with_context(tracer, &info.trace.as_ref().map_or_else(Context::new, remote_parent));
    if span.is_recording() {
        span.set_attributes(conventional_attributes(request, operation, model));
        span.set_attributes(own_attributes(record));
        if let Some(ttft_ns) = record.ttft_ns {
            span.add_event_with_timestamp("first_token", after(ttft_ns), Vec::new());
        }
        // An invalid request is its client's error, and not the server's.
        if ended_as(record, &[Outcome::Error, Outcome::Rejected]) {
            span.set_status(Status::error(record.explanation.clone()));
        }
    }
    span.end_with_timestamp(after(record.e2e_ns));
    span
}

fn ended_as(record: &RequestRecord, outcomes: &[Outcome]) -> bool {
    outcomes.iter().any(|outcome| record.outcome == outcome.name())
}

/// Each choice's outcome, in the order of their ends. Choices that only echo have the request's.
fn finish_reasons(request: &EndedRequest) -> Vec<String> {
    let mut ends: Vec<_> =
        request.timelines.iter().filter(|timeline| timeline.is_choice).filter_map(|timeline| timeline.ended).collect();
    ends.sort_by_key(|&(_, at)| at);
    let mut reasons: Vec<String> = ends.iter().map(|(outcome, _)| outcome.name().to_owned()).collect();
    reasons.resize(request.record.choices as usize, request.record.outcome.clone());
    reasons
}

fn remote_parent(trace: &TraceContext) -> Context {
    let flags = TraceFlags::default().with_sampled(trace.is_sampled);
    let state = trace.state.parse().unwrap_or_default();
    let parent = SpanContext::new(trace.trace_id.into(), trace.parent_id.into(), flags, true, state);
    Context::new().with_remote_span_context(parent)
}

fn conventional_attributes(request: &EndedRequest, operation: &'static str, model: &str) -> Vec<KeyValue> {
    let EndedRequest { info, record, .. } = request;
    let was_taken = !ended_as(record, &[Outcome::Rejected, Outcome::Invalid]);
    let has_failed = !was_taken || ended_as(record, &[Outcome::Error]);
    let model = (!model.is_empty()).then(|| text(model));
    let usage = |tokens| was_taken.then(|| integer(tokens));
    present([
        ("gen_ai.operation.name", Some(operation.into())),
        ("gen_ai.provider.name", Some("stepwatch".into())),
        ("gen_ai.request.model", model.clone()),
        ("gen_ai.request.choice.count", (record.choices != 1).then(|| integer(record.choices))),
        ("gen_ai.request.max_tokens", info.max_tokens.map(|tokens| integer(tokens as u64))),
        ("gen_ai.request.stream", info.is_streamed.then_some(true.into())),
        ("gen_ai.response.id", record.response_id.as_deref().filter(|_| was_taken).map(text)),
        ("gen_ai.response.model", model.filter(|_| was_taken)),
        ("gen_ai.response.finish_reasons", was_taken.then(|| texts(&finish_reasons(request)))),
        (
            "gen_ai.response.time_to_first_chunk",
            record.ttft_ns.filter(|_| info.is_streamed).map(|ns| seconds(ns).into()),
        ),
        ("gen_ai.usage.input_tokens", usage(record.prompt_tokens)),
        ("gen_ai.usage.cache_read.input_tokens", usage(record.cached_tokens)),
        ("gen_ai.usage.output_tokens", usage(record.output_tokens)),
        ("error.type", has_failed.then(|| text(&record.outcome))),
    ])
}

fn own_attributes(record: &RequestRecord) -> Vec<KeyValue> {
    let mut attributes = present([
        ("stepwatch.request_id", Some(text(&record.id))),
        ("stepwatch.outcome", Some(text(&record.outcome))),
        ("stepwatch.tier", Some(text(&record.tier))),
        ("stepwatch.ttft_ns", record.ttft_ns.map(integer)),
        ("stepwatch.max_itl_ns", record.max_itl_ns.map(integer)),
        ("stepwatch.missed", (!record.missed.is_empty()).then(|| texts(&record.missed))),
        ("stepwatch.cause", record.cause.map(|cause| cause.name().into())),
        ("stepwatch.factor", Some(record.factor.name().into())),
        ("stepwatch.rank", record.rank.map(|rank| integer(rank as u64))),
        ("stepwatch.process", record.process.as_deref().map(text)),
        ("stepwatch.phase", record.phase.as_deref().map(text)),
        ("stepwatch.explanation", Some(text(&record.explanation))),
    ]);
    let parts = record.parts.iter().filter(|&(_, ns)| ns > 0);
    attributes.extend(parts.map(|(part, ns)| KeyValue::new(format!("stepwatch.part.{}_ns", part.name()), integer(ns))));
    attributes
}

fn present(attributes: impl IntoIterator<Item = (&'static str, Option<Value>)>) -> Vec<KeyValue> {
    attributes.into_iter().filter_map(|(key, value)| Some(KeyValue::new(key, value?))).collect()
}

fn integer(number: u64) -> Value {
    Value::I64(number.try_into().unwrap_or(i64::MAX))
}

fn text(text: &str) -> Value {
    text.to_owned().into()
}

fn texts(texts: &[String]) -> Value {
    Value::Array(Array::String(texts.iter().cloned().map(Into::into).collect()))
}
