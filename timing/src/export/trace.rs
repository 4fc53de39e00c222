//! Steps as Chrome trace events: a track for the step loop, and one for each rank.

use std::borrow::Cow;
use std::time::Instant;

use serde::Serialize;
use serde_json::{Value, json};

use crate::measure::Span;
use crate::steps::critical_path::PathPart;
use crate::steps::recent::TracedStep;
use crate::units::nanos;

const STEP_TRACK: usize = 0;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Trace {
    display_time_unit: &'static str,
    trace_events: Vec<TraceEvent>,
}

#[derive(Serialize)]
struct TraceEvent {
    name: Cow<'static, str>,
    ph: &'static str,
    pid: u32,
    tid: usize,
    /// Microseconds, as is `dur`.
    ts: f64,
    dur: f64,
    #[serde(skip_serializing_if = "Value::is_null")]
    args: Value,
}

impl TraceEvent {
    fn slice(name: impl Into<Cow<'static, str>>, track: usize, start_ns: u64, ns: u64) -> Self {
        let ts = start_ns as f64 / 1e3;
        let dur = ns as f64 / 1e3;
        Self { name: name.into(), ph: "X", pid: 1, tid: track, ts, dur, args: Value::Null }
    }

    fn track_name(track: usize, name: &str) -> Self {
        Self { ph: "M", args: json!({ "name": name }), ..Self::slice("thread_name", track, 0, 0) }
    }
}

/// Ranks report durations and no timestamps, so their place within a step is inferred: the first
/// starts at dispatch, and all leave their first collective together.
pub(crate) fn chrome_trace(steps: &[TracedStep], ranks: usize, origin: Instant) -> String {
    let mut events = vec![TraceEvent::track_name(STEP_TRACK, "steps")];
    events.extend((0..ranks).map(|rank| TraceEvent::track_name(rank + 1, &format!("rank {rank}"))));
    // Where each rank's latest slice ends. Viewers drop slices that overlap without nesting.
    let mut ends = vec![0; ranks];

    for TracedStep { record, reports } in steps {
        let start = nanos(record.started - origin);
        let name = format!("{} step {}", record.kind.name(), record.step);
        let path = record.critical_path;
        let args =
            json!({ "step": record.step, "rows": record.rows, "tokens": record.tokens, "critical_path_ns": path });
        events.push(TraceEvent { args, ..TraceEvent::slice(name, STEP_TRACK, start, record.wall_ns) });
        let prep_ns = path[PathPart::Prep];
        if prep_ns > 0 {
            events.push(TraceEvent::slice("prep", STEP_TRACK, start, prep_ns));
        }

        let longest_lead = reports.iter().map(|report| lead_ns(&report.spans)).max().unwrap_or(0);
        for (rank, (report, end)) in reports.iter().zip(&mut ends).enumerate() {
            *end = (start + prep_ns + longest_lead - lead_ns(&report.spans)).max(*end);
            for span in &report.spans {
                events.push(TraceEvent::slice(span.activity.name(), rank + 1, *end, span.ns));
                *end += span.ns;
            }
        }
    }
    serde_json::to_string(&Trace { display_time_unit: "ns", trace_events: events }).expect("events are plain data")
}

/// The time until a rank left its first collective, or zero if it had none.
fn lead_ns(spans: &[Span]) -> u64 {
    let first = spans.iter().position(|span| span.activity.is_collective());
    first.map_or(0, |first| spans[..=first].iter().map(|span| span.ns).sum())
}
