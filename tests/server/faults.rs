//! Ranks that panic or hang, and an aggregator that fails.

use serde_json::{Value, json};

use crate::client::{COMPLETIONS, joined, wait_for, with};
use crate::process::{Server, endless, greedy, reference};

#[test]
fn a_stream_goes_on_through_panics_with_no_token_lost_or_repeated() {
    let server = Server::start("qwen3_5", "--tp 2 --inject panic,rank=1,step=5 --inject panic,rank=0,step=20");
    let case = reference("qwen3_5", "len17");
    let chunks: Vec<Value> = server.stream(COMPLETIONS, &greedy(&case)).collect();
    assert_eq!(joined(&chunks, "/choices/0/token_ids"), case["output_ids"]);
    assert_eq!(joined(&chunks, "/choices/0/text"), case["text"]);
    server.wait_for_metric("rank_restarts_total", 2);
    server.wait_for_outcomes("length", 1);
    server.wait_for_metric("generated_tokens_total", 32);
    server.wait_for_health(200);
    server.wait_for_log("rank 1 failed");
    server.wait_for_log("panicked at");
}

#[test]
fn past_the_bound_on_restarts_requests_get_errors_and_the_process_fails() {
    let faults = "--inject panic,rank=0,step=2;panic,rank=0,step=8";
    let mut server = Server::start("qwen3", &format!("{faults} --max-restarts 1 --exit-grace 600s"));
    let error = server.post(COMPLETIONS, endless()).error(500);
    assert!(error["message"].as_str().unwrap().contains("restarts"), "{error}");
    server.wait_for_outcomes("error", 1);
    assert_eq!([server.get("/health").status, server.get("/live").status], [503, 503]);
    server.post(COMPLETIONS, endless()).error(503);
    server.terminate();
    assert_eq!(server.exit_code(), Some(1), "a signal ends the grace, but does not hide the failure");
}

#[test]
fn a_hang_is_named_to_streams_probes_and_the_log_while_metrics_answer() {
    let server = Server::start("qwen3_5", "--tp 2 --inject hang,rank=1,step=3 --step-timeout 3s --exit-grace 600s");
    let mut chunks = server.stream(COMPLETIONS, &endless());
    assert_eq!(chunks.by_ref().take(3).filter(|chunk| chunk["choices"].is_array()).count(), 3);
    assert_eq!(server.get("/metrics").status, 200);

    let rest: Vec<Value> = chunks.collect();
    let culprit = "rank 1 is stuck in mlp";
    assert_eq!((rest.len(), &rest[0]["error"]["message"]), (1, &json!(culprit)));
    assert_eq!(server.wait_for_health(503).trim(), culprit);
    assert_eq!(server.get("/live").status, 503);
    server.wait_for_outcomes("error", 1);
    server.wait_for_log(culprit);
}

#[test]
fn after_a_hang_the_process_exits_by_itself() {
    let mut server = Server::start("qwen3", "--inject hang,rank=0,step=1 --step-timeout 1s --exit-grace 100ms");
    let _request = server.send_and_wait(COMPLETIONS, &endless());
    assert_eq!(server.exit_code(), Some(1));
    assert!(server.log().lines().last().unwrap().starts_with("error: rank 0 is stuck"));
}

#[test]
fn a_step_longer_than_the_timeout_is_no_hang_while_it_makes_progress() {
    // Eight layers make the step last 4 s.
    let server = Server::start("qwen3_5", "--inject slow,rank=0,phase=mlp,us=500000 --step-timeout 3s");
    server.post(COMPLETIONS, with(&endless(), json!({"max_tokens": 1}))).json();
    assert_eq!(server.get("/health").status, 200);
}

#[test]
fn decoding_and_counting_outlive_the_aggregator() {
    let server = Server::start("qwen3", "--inject aggregator,step=4");
    let case = reference("qwen3", "len17");
    let complete = || assert_eq!(server.post(COMPLETIONS, greedy(&case)).json()["choices"][0]["text"], case["text"]);
    complete();
    server.wait_for_log("the aggregator failed");
    complete();
    server.wait_for_outcomes("length", 2);
    server.wait_for_metric("generated_tokens_total", 64);
    wait_for("the last step", || (server.get("/debug/steps?last=1").json()[0]["step"] == 63).then_some(()));
    // Only a step that was half joined at that moment is lost.
    let missing = 64 - server.get("/debug/steps?last=64").json().as_array().unwrap().len();
    wait_for("any loss to be counted", || (server.metric("timing_dropped_total") >= missing as f64).then_some(()));
}
