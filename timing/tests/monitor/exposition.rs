//! What is exported, and that the docs say the same.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, UNIX_EPOCH};

use prometheus::core::Collector;
use prometheus::{IntCounter, Registry, TextEncoder};
use serde_json::json;
use stepwatch_timing::{Load, Monitor, MonitorConfig, Outcome, StepKind};

use crate::rig::*;
use crate::scrape::Scrape;
use crate::watched::{Engine, in_lockstep, sampled, watcher};

fn everything_on() -> MonitorConfig {
    let mut config = config(&["ttft<1s@99%"]);
    config.model = "tiny".into();
    config.vllm_metrics = true;
    config.process_start = Some(UNIX_EPOCH + Duration::from_millis(1_700_000_000_250));
    config
}

#[test]
fn the_docs_list_exactly_the_exported_families_with_their_types_and_labels() {
    let quoted = |cell: &str| cell.split('`').skip(1).step_by(2).map(String::from).collect::<BTreeSet<_>>();
    let mut documented = BTreeMap::new();
    for row in include_str!("../../../docs/metrics.md").lines() {
        if row.starts_with("| `stepwatch_") || row.starts_with("| `vllm:") {
            let cells: Vec<&str> = row.split('|').map(str::trim).collect();
            documented.insert(cells[1].trim_matches('`').to_owned(), (cells[2].to_owned(), quoted(cells[3])));
        }
    }

    let monitor = Monitor::new(2, everything_on()).unwrap();
    let watcher = watcher();
    for replica in [1, 0] {
        let mut engine = Engine::connect(&watcher, 1, json!({"replica": replica, "model": "tiny"}));
        let mut rank = sampled([1, 1], [1, 1]);
        rank["lockstep"] = in_lockstep(0, replica, 1)["lockstep"].take();
        rank["graph"] = json!("full");
        engine.step("k0", &[rank], json!({}));
        engine.leave();
    }
    let watched = watcher.fleet().engines().remove(0);
    monitor.writer().describe_cache(16, 64);
    let mut exported = BTreeMap::new();
    for family in watched.collect().into_iter().chain(monitor.collect()) {
        let kind = format!("{:?}", family.get_field_type()).to_lowercase();
        let labels = family.get_metric()[0].get_label().iter().map(|label| label.name().to_owned()).collect();
        exported.insert(family.name().to_owned(), (kind, labels));
    }
    assert_eq!(documented, exported);
    let described: BTreeSet<&String> = monitor.desc().into_iter().map(|desc| &desc.fq_name).collect();
    assert_eq!(described, exported.keys().collect());
}

#[test]
fn known_series_exist_from_the_start_and_at_zero() {
    let mut rig = Rig::with(2, everything_on());
    let fresh = Scrape::of(&rig.monitor);
    for (key, value) in &fresh.0 {
        let name = key.split('{').next().unwrap();
        match name {
            "recent_seconds" => assert!(value.is_nan(), "{key}"),
            "build_info" | "rank_info" | "rank_speed_ratio" | "slo_threshold_seconds" => assert_eq!(*value, 1.0),
            "start_time_seconds" => assert_eq!(*value, 1_700_000_000.25),
            "slo_objective_ratio" => assert_eq!(*value, 0.99),
            _ => assert_eq!(*value, 0.0, "{key}"),
        }
    }

    for kind in StepKind::ALL {
        for rows in [1, 2, 8, 9, 32, 33] {
            rig.next.kind = kind;
            rig.next.rows = rows;
            rig.run(1, healthy);
        }
    }
    rig.monitor.count_refusal(Outcome::Rejected);
    let used = Scrape::of(&rig.monitor);
    assert!(fresh.0.keys().eq(used.0.keys().filter(|key| !key.starts_with("shape_"))));
    let steps = |batch| used.get(&format!("step_seconds_count kind=mixed batch={batch}"));
    assert_eq!(["1", "2-8", "9-32", "33+"].map(steps), [1.0, 2.0, 2.0, 1.0]);
    assert_eq!(used.get("recent_seconds_count series=step"), 6.0, "decode steps only");
}

#[test]
fn it_joins_another_registry_beside_that_one_s_own_metrics() {
    let mut rig = Rig::with(2, everything_on());
    let registry = Registry::new_custom(None, Some([("pod".into(), "a".into())].into())).unwrap();
    registry.register(Box::new(IntCounter::new("theirs_total", "Theirs.").unwrap())).unwrap();
    registry.register(Box::new(rig.monitor.clone())).unwrap();
    let reports = rig.reports(healthy);
    rig.send(reports);
    let text = TextEncoder.encode_to_string(&registry.gather()).unwrap();
    assert!(text.contains("theirs_total{pod=\"a\"} 0\n"));
    assert!(text.contains("stepwatch_tp_barrier_seconds_count{kind=\"decode\",pod=\"a\"} 1\n"));
}

#[test]
fn vllm_s_names_carry_the_same_values_and_only_on_request() {
    assert!(!Monitor::new(1, MonitorConfig::default()).unwrap().metrics_text().contains("vllm:"));
    let monitor = Monitor::new(1, everything_on()).unwrap();
    let mut load = Load::default();
    load.running = 3;
    load.waiting = 5;
    load.kv_usage = 0.25;
    monitor.set_load(load);
    monitor.request(Instant::now()).token(Instant::now());
    let scrape = Scrape::of(&monitor);
    let names =
        ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "time_to_first_token_seconds_count"];
    assert_eq!(names.map(|name| scrape.get(&format!("vllm:{name} model_name=tiny"))), [3.0, 5.0, 0.25, 1.0]);
}

#[test]
fn names_of_models_and_devices_stay_inside_their_labels() {
    let mut config = config(&[]);
    config.model = "C:\\a \"b\"\nc".into();
    let monitor = Monitor::new(1, config).unwrap();
    monitor.writer().describe_rank(0, "old", None);
    monitor.writer().describe_rank(0, "H100 \"80GB\"", Some("GPU-1"));
    let text = monitor.metrics_text();
    assert!(text.contains(r#"stepwatch_build_info{model="C:\\a \"b\"\nc",version="#));
    let ranks: Vec<&str> = text.lines().filter(|line| line.starts_with("stepwatch_rank_info")).collect();
    assert_eq!(ranks, [r#"stepwatch_rank_info{device="H100 \"80GB\"",gpu_uuid="GPU-1",rank="0"} 1"#]);
}
