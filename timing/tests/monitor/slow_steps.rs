//! The recent and the slowest steps, their trace and their log line.

use std::time::Duration;

use serde_json::{Value, json};
use stepwatch_timing::{Activity, Monitor, Outcome, Phase, StepForecast, StepKind};

use crate::rig::*;

fn slowest(monitor: &Monitor) -> Vec<Value> {
    serde_json::to_value(monitor.overview()).unwrap()["slowest"].as_array().unwrap().clone()
}

fn trace_events(monitor: &Monitor) -> Vec<Value> {
    serde_json::from_str::<Value>(&monitor.chrome_trace()).unwrap()["traceEvents"].as_array().unwrap().clone()
}

#[test]
fn a_step_serialises_with_the_fields_of_debug_steps() {
    let json = serde_json::to_value(Rig::new(2).run(1, healthy)).unwrap();
    let keys = |value: &Value| value.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ");
    assert_eq!(
        keys(&json),
        "step kind rows tokens prep_ns forward_ns slowest_rank_ns tp_barrier_ns logits_ns sample_ns profile \
         wall_ns critical_path ranks started_at"
    );
    assert_eq!(keys(&json["ranks"][1]), "rank forward_ns wait_ns blame_ns profile");
    assert_eq!((&json["kind"], &json["critical_path"]["mlp"]), (&json!("decode"), &json!(2 * PHASE)));
}

#[test]
fn a_slow_decode_outlives_slower_prefills_bigger_batches_and_the_ring() {
    let mut rig = Rig::new(2);
    rig.run(5, healthy);
    let incident = rig.run(1, slow(1, Phase::DeltaConv, 1_500 * US)).step;
    for (kind, rows, tokens) in [(StepKind::Prefill, 1, 512), (StepKind::Decode, 64, 64)] {
        rig.next.kind = kind;
        rig.next.rows = rows;
        rig.next.tokens = tokens;
        for step in 0..1_100 {
            rig.run(1, |place| if place.phase == Phase::Mlp { (50_000 + step % 13 * 1_000) * US } else { 0 });
        }
    }

    let recent = rig.monitor.recent_steps(usize::MAX);
    assert!(recent.len() == 2_048 && recent[0].step > incident);
    let slowest = slowest(&rig.monitor);
    assert_eq!(slowest.len(), 32);
    assert_eq!(slowest[0]["slow"]["step"], incident);
    assert_eq!(slowest[0]["cause"], "rank 1 was slow in delta_conv, which cost 1.50 ms");
    assert!(trace_events(&rig.monitor).iter().any(|event| event["name"] == format!("decode step {incident}")));
}

#[test]
fn causes_outside_a_rank_s_phases_are_named_too() {
    const DELAY: u64 = 9_000 * US;
    for (cause, expected) in [
        ("prep", "prep was slower than the baseline"),
        ("barrier", "barrier was slower than the baseline"),
        ("transfer", "nccl was slower than the baseline"),
        ("sample", "sample was slower than the baseline"),
        ("unprofiled", "the forward pass was slower than the baseline"),
        ("apply", "the step loop was slow in its own work between steps"),
    ] {
        let mut rig = Rig::new(2);
        rig.profiling = cause != "unprofiled";
        rig.run(5, healthy);
        let (mut report, mut timelines) = rig.reports(healthy);
        report.wall_ns += DELAY;
        match cause {
            "prep" => report.prep_ns += DELAY,
            "apply" => {}
            _ => report.round_trip_ns += DELAY,
        }
        match cause {
            "transfer" | "unprofiled" => timelines.iter_mut().for_each(|timeline| timeline.add(Phase::Nccl, DELAY)),
            "sample" => timelines[0].add(Activity::Sample, DELAY),
            _ => {}
        }
        rig.send((report, timelines));
        assert_eq!(slowest(&rig.monitor)[0]["cause"], format!("{expected}, which cost 9.00 ms"));
    }
}

#[test]
fn the_trace_has_a_track_for_each_rank_whose_collectives_end_together() {
    let mut rig = Rig::new(2);
    rig.run(3, slow(1, Phase::Mlp, 300 * US));
    let events = trace_events(&rig.monitor);
    let tracks: Vec<_> = events.iter().filter(|event| event["ph"] == "M").map(|event| &event["args"]["name"]).collect();
    assert_eq!(tracks, ["steps", "rank 0", "rank 1"]);

    let ns = |micros: &Value| (micros.as_f64().unwrap() * 1e3).round() as u64;
    let slices = |track: u64, name: &str| -> Vec<(u64, u64)> {
        let wanted = events.iter().filter(|event| event["tid"] == track && event["name"] == name);
        wanted.map(|event| (ns(&event["ts"]), ns(&event["ts"]) + ns(&event["dur"]))).collect()
    };
    let ends = |track| slices(track, "nccl").into_iter().map(|(_, end)| end).collect::<Vec<_>>();
    assert_eq!((ends(1).len(), ends(1)), (15, ends(2)));
    assert!(slices(2, "mlp").iter().all(|(start, end)| end - start == 400 * US));
    let step = slices(0, "decode step 2")[0];
    assert_eq!((slices(1, "embed")[2].0, slices(1, "sample")[2].1), (step.0 + PREP, step.1 - BARRIER - APPLY));
}

#[test]
fn a_burst_of_outliers_logs_one_line_with_the_rank_and_the_phase() {
    // Global, because tracing remembers that a call site had no listener on another test's thread.
    let file = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt().with_ansi(false).with_writer(std::sync::Mutex::new(file.reopen().unwrap())).init();
    tracing::callsite::rebuild_interest_cache();

    let mut rig = Rig::new(3);
    rig.next.step = 777_000;
    rig.run(20, healthy);
    rig.run(1, slow(0, Phase::Embed, 900 * US));
    rig.run(3, slow(2, Phase::FullAttn, 8_000 * US));

    let log = std::fs::read_to_string(file.path()).unwrap();
    let lines: Vec<&str> = log.lines().filter(|line| line.contains("step=7770")).collect();
    assert_eq!(lines.len(), 1, "{log}");
    let expected =
        "slow decode step: 9.12 ms, 8.1× the baseline; rank 2 was slow in full_attn, which cost 8.00 ms step=777021";
    assert!(lines[0].contains(expected), "{log}");
}

#[test]
fn the_prediction_error_is_that_of_the_scheduler_if_it_made_a_forecast() {
    let mut rig = Rig::new(1);
    let mut forecast = StepForecast::default();
    forecast.wall_ns = rig.run(5, healthy).wall_ns * 3 / 2;
    rig.next.forecast = Some(forecast);
    rig.run(20, healthy);
    let text = rig.monitor.metrics_text();
    let error = text.lines().find_map(|line| line.strip_prefix("stepwatch_step_prediction_error_ratio ")).unwrap();
    assert!((error.parse::<f64>().unwrap() - 0.5).abs() < 0.01, "{error}");
}

/// Forty slow steps would be the median of any recent window, and a second definition of "usual" would then call them normal.
#[test]
fn a_slow_step_and_the_request_that_waited_for_it_give_the_same_reason_for_as_long_as_it_lasts() {
    let mut rig = Rig::new(1);
    rig.next.started -= Duration::from_secs(10);
    rig.run(10, healthy);
    rig.run(40, slow(0, Phase::DeltaGate, 5_000 * US));
    let mut request = rig.monitor.request(rig.next.started);
    request.admitted(rig.next.started, 0, 0);
    request.token(rig.next.started);
    let last = rig.run(1, slow(0, Phase::DeltaGate, 12_000 * US));
    request.token(rig.next.started);
    request.finish(Outcome::Stop, rig.next.started);

    let reason = "delta_gate was slower than the baseline";
    let slowest = slowest(&rig.monitor).remove(0);
    assert_eq!(
        (&slowest["slow"]["step"], &slowest["cause"]),
        (&json!(last.step), &json!(format!("{reason}, which cost 12.0 ms")))
    );
    let explanation = rig.monitor.recent_requests(1).remove(0).explanation;
    assert!(explanation.contains(&format!("it lost 12.0 ms because {reason}")), "{explanation}");
}
