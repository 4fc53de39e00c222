//! What a request that is refused may cost.
#![cfg(target_os = "linux")]

use std::fs;

use serde_json::json;

use crate::client::{CHAT, COMPLETIONS, with};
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
        (format!(r#""prompt": {}, "echo": true, "logprobs": 20"#, list("1", 8_000)), "may hold 199728"),
        (format!(r#""prompt": {}, "prompt_logprobs": 20"#, list("1", 8_000)), "would hold 21504000"),
        (format!(r#""prompt": "a", "guided_json": "{huge}""#), "over 100000 values"),
        (r#""prompt": "a", "max_tokens": 100000"#.to_owned(), "may hold 4194304"),
        (format!(r#""prompt": "a", "cache_salt": "{}""#, "s".repeat(1 << 20)), "at most 1024 bytes"),
        (format!(r#""prompt": "a", "stop_token_ids": {huge}"#), "over 100000 values"),
        (format!(r#""prompt": "a", "unknown": {}"#, list(r#"{"":1}"#, 500_000)), "over 100000 values"),
    ] {
        assert_refused_cheaply(&server, &format!(r#"{{"n": 128, {fields}}}"#), 400, words);
    }
    server.wait_for_outcomes("invalid", 14);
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

#[test]
fn json_inside_the_arguments_of_calls_is_counted_before_it_is_parsed() {
    let server = Server::start("qwen3", "");
    let call = json!({"function": {"name": "f", "arguments": list("1", 60_000)}});
    let messages = vec![json!({"role": "assistant", "tool_calls": [call]}); 2];
    let error = server.post(CHAT, json!({"messages": messages})).error(400);
    assert_eq!(error["param"], "messages[1].tool_calls[0].function.arguments");
}

#[test]
fn the_logprobs_of_a_whole_answer_take_little_more_memory_than_its_text() {
    let server = Server::start("qwen3", "");
    let before = server.peak_mib();
    let body = json!({"prompt": vec![7; 300], "echo": true, "logprobs": 20, "n": 128, "max_tokens": 0});
    let answer = server.post(COMPLETIONS, body);
    assert_eq!(answer.status, 200);
    let grown = server.peak_mib() - before;
    assert!(grown < 3 * (answer.text.len() >> 20), "{grown} MiB for {} bytes", answer.text.len());
}
