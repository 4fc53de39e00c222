//! Tiers, `--hold-slos`, `--shed` and `bench --trace`.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::{COMPLETIONS, with};
use crate::process::{SLOW, Server, assert_fails, endless, fixture, greedy, output_of, reference, stepwatch};

fn short() -> Value {
    json!({"prompt": [1, 2, 3], "max_tokens": 3, "ignore_eos": true})
}

#[test]
fn each_tier_has_its_own_series_and_a_bound_key_cannot_leave_its_tier() {
    let slos = "--slo ttft<1h@99% --slo chat:ttft<1us@90% --slo chat:ttft<1h@99% --slo batch:e2e<1h@99%";
    let server = Server::start("qwen3", &format!("{slos} --api-key main --tier-key batch:low:key"));
    let tier_of = |key: &str, asked: Value| {
        let client = server.authorized(&format!("Bearer {key}")).with_id("tiered");
        client.post(COMPLETIONS, with(&short(), json!({"service_tier": asked}))).json();
        server.authorized("Bearer main").get("/debug/requests/tiered").json()["tier"].take()
    };
    for asked in [json!("auto"), json!("default"), json!("flex"), json!("a b\""), Value::Null] {
        assert_eq!(tier_of("main", asked), "default");
    }
    assert_eq!([tier_of("main", json!("chat")), tier_of("low:key", json!("chat"))], ["chat", "batch"]);
    assert_eq!(server.authorized("Bearer low:key").get("/debug/steps").status, 401);

    let events = |labels: &str| server.metric(&format!("slo_events_total{{{labels}}}"));
    assert_eq!(events(r#"result="good",slo="ttft""#), 5.0);
    assert_eq!(events(r#"result="bad",slo="ttft",tier="chat""#), 1.0);
    assert_eq!(events(r#"result="good",slo="ttft<3600s@99%",tier="chat""#), 1.0);
    assert_eq!(events(r#"result="good",slo="goodput",tier="batch""#), 1.0);
    server.wait_for_log("the SLO chat:ttft<1us@90% cannot be met");
    assert_eq!(server.metric(r#"slo_unmeetable{slo="ttft",tier="chat"}"#), 1.0);
    assert_eq!(server.metric(r#"slo_unmeetable{slo="ttft"}"#), 0.0);
    assert!(server.metric("step_prediction_error_ratio") > 0.0);
}

#[test]
fn chat_takes_the_place_of_batch_work_and_both_answers_stay_the_same() {
    let server = Server::start("qwen3", &format!("{SLOW} --max-batch 1 --hold-slos --slo chat:ttft<1m@99%"));
    let case = reference("qwen3", "len65");
    let mut batch = server.stream(COMPLETIONS, &greedy(&case));
    let mut chunks = vec![batch.next().unwrap()];
    let _holds_the_queue = server.send_and_wait(COMPLETIONS, &endless());
    let chat = server.post(COMPLETIONS, with(&greedy(&case), json!({"service_tier": "chat"}))).json();
    chunks.extend(batch);
    assert_eq!(chat["choices"][0]["token_ids"], case["output_ids"]);
    assert_eq!(crate::client::joined(&chunks, "/choices/0/token_ids"), case["output_ids"]);
    assert_eq!(server.metric("preemptions_total"), 1.0);
}

#[test]
fn a_request_that_cannot_be_in_time_is_shed_before_its_stream_begins_and_counts_as_bad() {
    let server = Server::start("qwen3", &format!("{SLOW} --max-batch 1 --hold-slos --shed --slo ttft<10s@99%"));
    let mut running = server.stream(COMPLETIONS, &endless());
    running.nth(10).unwrap();
    let refused = server.with_id("shed").post(COMPLETIONS, with(&short(), json!({"stream": true})));
    assert_eq!(refused.error(429)["type"], "rate_limit_error");
    let seconds: u32 = refused.headers["retry-after"].to_str().unwrap().parse().unwrap();
    assert!(seconds >= 35, "the running request has 3,990 steps of 10 ms to go, not {seconds} s");
    server.wait_for_outcomes("rejected", 1);
    assert_eq!(server.metric(r#"slo_events_total{result="bad",slo="ttft"}"#), 1.0);
    assert_eq!(server.get("/debug/requests/shed").json()["cause"], "refused");
}

#[test]
fn flags_that_can_do_nothing_are_refused() {
    let serve = |flags| stepwatch("serve", fixture("qwen3"), flags);
    assert_fails(&mut serve("--hold-slos"), &["--hold-slos", "--slo"]);
    assert_fails(&mut serve("--shed --slo ttft<1s@99%"), &["--shed", "--hold-slos"]);
    assert_fails(&mut serve("--tier-key secret"), &["TIER:KEY"]);
    assert_fails(&mut serve("--tier-key a:k --tier-key b:k"), &["two tiers"]);
    assert_fails(&mut serve("--tier-key glod:k --slo gold:ttft<1s@99%"), &["glod", "no SLO"]);
    assert_fails(&mut serve("--tier-key gold:k --slo gold:ttft<1s@99% --api-key k"), &["gold", "--api-key"]);
}

#[test]
fn a_replay_reports_goodput_and_a_search_ends_between_a_rate_that_holds_and_one_that_fails() {
    let folder = TempDir::new().unwrap();
    let trace = folder.path().join("trace.csv");
    let rows: String = (0..6).map(|second| format!("2023-11-16 18:15:0{second},40,8\n")).collect();
    fs::write(&trace, format!("TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}")).unwrap();
    let bench = |flags: &str| -> Value {
        let mut command = stepwatch("bench", fixture("qwen3"), &format!("{SLOW} --json --max-batch 1 {flags}"));
        serde_json::from_str(&output_of(command.arg("--trace").arg(&trace))).unwrap()
    };
    let run = bench("--rate 500 --slo e2e<1h@99% --slo ttft<1ms@50%")[0].take();
    assert_eq!([&run["requests"], &run["goodput"], &run["holds"]], [&json!(6), &json!(0.0), &json!(false)]);
    assert_eq!(run["objectives"], json!({"e2e<3600s@99%": 1.0, "ttft<1ms@50%": 0.0}));
    assert_eq!(run["misses_by_cause"].as_object().unwrap().values().flat_map(Value::as_u64).sum::<u64>(), 6);

    let runs = bench("--find-rate --shrink 2 --slo ttft<150ms@80%");
    let rates = |holds: bool| {
        runs.as_array().unwrap().iter().filter(move |run| run["holds"] == holds).flat_map(|run| run["rate"].as_f64())
    };
    let highest = rates(true).fold(0.0, f64::max);
    assert_eq!(runs[0]["highest_rate"], highest);
    assert!(rates(false).count() > 0 && rates(false).all(|rate| rate > highest), "{runs}");
}
