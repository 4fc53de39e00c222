//! What a request that is refused may cost.
#![cfg(target_os = "linux")]

use std::fs;

use serde_json::json;

use crate::client::{COMPLETIONS, with};
use crate::process::{SLOW, Server, copy_of, endless, read_json, stepwatch};

/// Less than any of these requests takes if it is copied for each choice, or read as JSON values.
const ALLOWED_MIB: usize = 48;

fn with_a_long_context(flags: &str) -> Server {
    let copy = copy_of("qwen3");
    let path = copy.path().join("config.json");
    fs::write(&path, with(&read_json(&path), json!({"max_position_embeddings": 140_000})).to_string()).unwrap();
    Server::listening(&mut stepwatch("serve", copy.path(), &format!("--kv-tokens 140000 {flags}"))).ready()
}

#[track_caller]
fn assert_refused_cheaply(server: &Server, body: &str, status: u16, words: &str) {
    let before = server.peak_mib();
    let error = server.post(COMPLETIONS, body).error(status);
    assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    let grown = server.peak_mib().saturating_sub(before);
    assert!(grown < ALLOWED_MIB, "{grown} MiB for {error}");
}

fn list(item: &str, len: usize) -> String {
    format!("[{}]", vec![item; len].join(","))
}

#[test]
fn a_bad_request_is_refused_before_it_is_multiplied() {
    let server = with_a_long_context("");
    let huge = list("1", 2_000_000);
    let long = list("1", 131_000);
    for (fields, words) in [
        (format!(r#""prompt": {huge}"#), "has 2000000 tokens"),
        (format!(r#""prompt": [[1], {huge}]"#), "has 2000000 tokens"),
        (format!(r#""prompt": {}"#, list("[1]", 1_000_000)), "at most 512"),
        (format!(r#""prompt": {}"#, list(&long, 4)), "prompt tokens times n"),
        (format!(r#""prompt": [{long}, [512]]"#), "outside the vocabulary"),
        (format!(r#""prompt": {long}, "temperature": -1"#), "0 or more"),
        (format!(r#""prompt": {long}, "logit_bias": {{"512": 1}}"#), "outside the vocabulary"),
        (format!(r#""prompt": "a", "stop_token_ids": {huge}"#), "over 100000 values"),
        (format!(r#""prompt": "a", "unknown": {}"#, list(r#"{"":1}"#, 500_000)), "over 100000 values"),
    ] {
        assert_refused_cheaply(&server, &format!(r#"{{"n": 128, {fields}}}"#), 400, words);
    }
    server.wait_for_outcomes("invalid", 9);
}

#[test]
fn a_good_request_that_has_no_room_is_refused_before_it_is_multiplied() {
    let server = with_a_long_context(&format!("{SLOW} --max-batch 1 --max-queue 127"));
    let _running = server.stream(COMPLETIONS, &endless());
    assert_refused_cheaply(
        &server,
        &format!(r#"{{"n": 128, "prompt": {}}}"#, list("1", 131_000)),
        429,
        "queue is full",
    );
    server.wait_for_outcomes("rejected", 1);
}
