//! Too many clients, and clients that leave or stop reading.

use serde_json::json;

use crate::client::{COMPLETIONS, with};
use crate::process::{SLOW, Server, endless, greedy, reference};

fn assert_all_is_free(server: &Server) {
    for gauge in ["requests_running", "requests_waiting", "kv_cache_usage_ratio", "state_slots_usage_ratio"] {
        server.wait_for_metric(gauge, 0);
    }
}

#[test]
fn a_client_that_leaves_is_cancelled_once_wherever_its_request_is() {
    let server = Server::start("qwen3_5", &format!("{SLOW} --max-batch 1 --step-tokens 1"));
    let streamed = with(&endless(), json!({"stream": true}));
    let in_mid_prefill = with(&streamed, json!({"prompt": vec![7; 4000]}));
    for (round, body) in [streamed, endless(), in_mid_prefill].iter().enumerate() {
        let running = server.send_and_wait(COMPLETIONS, body);
        server.wait_for_metric("requests_running", 1);
        let queued = server.send_and_wait(COMPLETIONS, body);
        server.wait_for_metric("requests_waiting", 1);
        drop(queued);
        server.wait_for_outcomes("cancelled", 2 * round + 1);
        drop(running);
        server.wait_for_outcomes("cancelled", 2 * round + 2);
        assert_all_is_free(&server);
    }
    server.wait_for_outcomes("length", 0);
}

#[test]
fn beyond_the_queue_requests_get_429_until_there_is_room() {
    let server = Server::start("qwen3", &format!("{SLOW} --max-batch 1 --max-queue 2"));
    let accepted = [(); 3].map(|()| server.send_and_wait(COMPLETIONS, &endless()));
    server.wait_for_metric("requests_running", 1);
    server.wait_for_metric("requests_waiting", 2);
    let short = json!({"prompt": "a", "max_tokens": 1});
    for stream in [false, true] {
        let refused = server.post(COMPLETIONS, with(&short, json!({"stream": stream})));
        assert_eq!(refused.error(429)["type"], "rate_limit_error");
        assert_eq!(refused.headers["retry-after"], "1");
    }
    server.wait_for_outcomes("rejected", 2);
    assert_eq!(server.get("/health").status, 200);
    drop(accepted);
    assert_all_is_free(&server);
    server.post(COMPLETIONS, short).json();
}

#[test]
fn more_choices_than_the_batch_and_the_queue_hold_get_400_since_no_retry_can_help() {
    let server = Server::start("qwen3", "--max-batch 2 --max-queue 2");
    assert_eq!(server.post(COMPLETIONS, json!({"prompt": "a", "n": 5})).error(400)["param"], "n");
    assert_eq!(server.post(COMPLETIONS, json!({"prompt": vec!["a"; 5]})).error(400)["param"], "prompt");
    server.wait_for_outcomes("invalid", 2);
    server.post(COMPLETIONS, json!({"prompt": "a", "n": 4})).json();
}

#[test]
fn a_lower_priority_number_leaves_the_queue_first() {
    let server = Server::start("qwen3", &format!("{SLOW} --max-batch 1"));
    let running = server.send_and_wait(COMPLETIONS, &with(&endless(), json!({"priority": -1000})));
    server.wait_for_metric("requests_running", 1);
    let _earlier = server.stream(COMPLETIONS, &endless());
    let favoured = server.stream(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 1, "priority": -1000}));
    drop(running);
    assert_eq!(favoured.count(), 1);
    assert!(server.metric("generated_tokens_total") < 4000.0, "the earlier request ran first");
}

#[test]
fn a_client_that_stops_reading_holds_up_neither_the_engine_nor_the_exit() {
    // Each chunk repeats the model's name, so this stream is 40 MB: more than sockets hold.
    let flags = format!("--max-batch 1 --drain-timeout 1s --served-model-name {}", "m".repeat(100_000));
    let mut server = Server::start("qwen3", &flags);
    let case = reference("qwen3", "len3");
    let _deaf = server.send_and_wait(COMPLETIONS, &with(&endless(), json!({"max_tokens": 400, "stream": true})));
    server.wait_for_outcomes("length", 1);
    assert_all_is_free(&server);
    assert_eq!(server.post(COMPLETIONS, greedy(&case)).json()["choices"][0]["text"], case["text"]);
    server.terminate();
    assert_eq!(server.exit_code(), Some(0));
}
