//! From a request's id to its record, and to its line in the access log.

use std::io::Write;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::client::{Answer, CHAT, COMPLETIONS, Client, read_to_close, wait_for, with};
use crate::process::{SLOW, Server, endless, fixture, output_of, stepwatch};

fn id_of(answer: &Answer) -> &str {
    let mut ids = answer.headers.get_all("x-request-id").iter();
    let id = ids.next().expect("the reply has no id");
    assert_eq!(ids.next(), None);
    id.to_str().unwrap()
}

fn look_up(client: &Client, id: &str) -> Answer {
    let escaped: String = id.bytes().map(|byte| format!("%{byte:02X}")).collect();
    client.get(&format!("/debug/requests/{escaped}"))
}

#[track_caller]
fn wait_for_record(client: &Client, id: &str, outcome: &str) -> Value {
    let found = || Some(look_up(client, id)).filter(|answer| answer.status == 200).map(|answer| answer.json());
    wait_for(&format!("{id} to be {outcome}"), || found().filter(|record| record["outcome"] == outcome))
}

fn outcomes(records: impl IntoIterator<Item = Value>) -> Vec<Value> {
    records.into_iter().map(|record| json!([record["id"], record["outcome"]])).collect()
}

fn ended(client: &Client, query: &str) -> Vec<Value> {
    outcomes(client.get(&format!("/debug/requests{query}")).json().as_array().unwrap().clone())
}

/// A request's head, and the first byte of a body that is still to come.
fn begun(id: &str, rest: &str) -> String {
    let length = 1 + rest.len();
    format!(
        "POST {COMPLETIONS} HTTP/1.1\r\nX-Request-Id: {id}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{{"
    )
}

#[test]
fn an_id_of_any_visible_characters_comes_back_and_finds_its_request_as_the_bodys_id_does() {
    let server = Server::start("qwen3", "");
    let body = json!({"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": true, "n": 2});
    let longest = "x".repeat(128);
    let ids = ["a/b", "/%41?c=#<d>\"\\", "../../metrics", &longest];
    for id in ids {
        let answer = server.with_id(id).post(COMPLETIONS, &body);
        assert_eq!(id_of(&answer), id);
        let record = wait_for_record(&server, id, "length");
        assert_eq!(json!([record["id"], record["prompt_tokens"], record["output_tokens"]]), json!([id, 3, 4]));
        assert!(record["parts"]["intake"].as_u64().unwrap() > 0);
        assert_eq!(look_up(&server, answer.json()["id"].as_str().unwrap()).json()["id"], id);
        assert!(!server.get("/metrics").text.contains(id));
    }
    assert_eq!(server.get("/debug/requests/a/b").json()["id"], "a/b");
    assert_eq!(ended(&server, ""), ids.map(|id| json!([id, "length"])));
    assert_eq!(ended(&server, "?last=1"), [json!([longest, "length"])]);
    for unknown in ["a", "%FF"] {
        server.get(&format!("/debug/requests/{unknown}")).error(404);
    }

    for unusable in ["", "two words", "a\ttab", &"x".repeat(129)] {
        let answer = server.with_id(unusable).post(COMPLETIONS, with(&body, json!({"stream": true})));
        assert_eq!(id_of(&answer).len(), 32, "{unusable}");
        wait_for_record(&server, id_of(&answer), "length");
    }
}

#[test]
fn every_reply_has_an_id_and_each_refusal_is_recorded_under_it_once() {
    let server = Server::start("qwen3", &format!("{SLOW} --api-key k --max-batch 1 --max-queue 0"));
    let client = server.authorized("Bearer k");
    let short = json!({"prompt": "a", "max_tokens": 1});
    let _running = client.with_id("first").stream(COMPLETIONS, &endless());
    wait_for_record(&client, "first", "running");

    let refusals = [
        ("not-json", "{".to_owned(), 400, "invalid"),
        ("too-hot", with(&short, json!({"temperature": -1})).to_string(), 400, "invalid"),
        ("other-model", with(&short, json!({"model": "other"})).to_string(), 404, "invalid"),
        ("too-large", " ".repeat(5_000_000), 413, "invalid"),
        ("no-room", short.to_string(), 429, "rejected"),
    ];
    for (id, body, status, outcome) in &refusals {
        let answer = client.with_id(id).post(COMPLETIONS, body);
        assert_eq!((id_of(&answer), answer.status), (*id, *status));
        let record = wait_for_record(&client, id, outcome);
        assert_eq!(record["parts"]["intake"], record["e2e_ns"]);
    }

    let stranger = server.with_id("stranger");
    let with_key = client.with_id("stranger");
    for (answer, status) in [
        (stranger.post(COMPLETIONS, &short), 401),
        (stranger.get("/debug/requests"), 401),
        (stranger.get("/debug/requests/first"), 401),
        (stranger.get("/nowhere"), 404),
        (stranger.get("/health"), 200),
        (with_key.get("/v1/nowhere"), 404),
        (with_key.get(CHAT), 405),
    ] {
        assert_eq!((id_of(&answer), answer.status), ("stranger", status));
    }
    assert_eq!(ended(&client, ""), refusals.map(|(id, _, _, outcome)| json!([id, outcome])));
    server.wait_for_outcomes("invalid", 4);
    server.wait_for_outcomes("rejected", 1);
    server.wait_for_outcomes("cancelled", 0);

    server.terminate();
    server.wait_for_health(503);
    let answer = client.with_id("draining").post(COMPLETIONS, &short);
    assert_eq!((id_of(&answer), answer.status), ("draining", 503));
    wait_for_record(&client, "draining", "rejected");
}

#[test]
fn intake_counts_from_the_head_however_it_ends() {
    let server = Server::start("qwen3", "--max-connections 4");
    let good = r#""prompt": "a", "max_tokens": 1, "ignore_eos": true}"#;
    let mut uploads = [("served", good), ("bad", "]"), ("left", good)].map(|(id, rest)| {
        let socket = server.send_raw(&begun(id, rest));
        wait_for_record(&server, id, "running");
        (socket, rest)
    });
    let all_arrived = Instant::now();

    // They hold all the permits, so this one does not reach the routes.
    let answer = server.with_id("no-permit").post(COMPLETIONS, "{}");
    assert_eq!((id_of(&answer), answer.status), ("no-permit", 429));

    std::thread::sleep(Duration::from_millis(50));
    let waited_ns = all_arrived.elapsed().as_nanos() as u64;
    uploads[..2].iter_mut().for_each(|(socket, rest)| socket.write_all(rest.as_bytes()).unwrap());
    let [(served, _), (bad, _), left] = uploads;
    drop(left);
    assert!(read_to_close(served).starts_with("HTTP/1.1 200"));
    assert!(read_to_close(bad).starts_with("HTTP/1.1 400"));
    for (id, outcome) in [("served", "length"), ("bad", "invalid"), ("left", "cancelled")] {
        assert!(wait_for_record(&server, id, outcome)["parts"]["intake"].as_u64().unwrap() >= waited_ns, "{id}");
        server.wait_for_outcomes(outcome, 1);
    }
    wait_for_record(&server, "no-permit", "rejected");
    assert_eq!(ended(&server, "").len(), 4);
}

#[test]
fn the_access_log_on_standard_output_has_a_line_for_each_call_and_none_of_its_text() {
    const MARKER: &str = "xyzzyplugh";
    let mut output = tempfile::NamedTempFile::new().unwrap();
    let mut command = stepwatch("serve", fixture("qwen3"), "--access-log -");
    let mut server = Server::listening(command.stdout(output.reopen().unwrap())).ready();
    let chat = json!({"messages": [{"role": "user", "content": MARKER}], "max_tokens": 8, "ignore_eos": true});
    let answer = server.with_id("two").post(CHAT, with(&chat, json!({"n": 2, "stop": MARKER}))).json();
    wait_for_record(&server, "two", "length");
    let refused = server.with_id("bad").post(CHAT, with(&chat, json!({"model": MARKER})));
    assert!(refused.text.contains(MARKER));
    assert!(!server.get("/debug/requests").text.contains(MARKER));
    server.terminate();
    assert_eq!(server.exit_code(), Some(0));

    let text = std::io::read_to_string(&mut output).unwrap();
    assert!(!text.contains(MARKER));
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(outcomes(lines.clone()), [json!(["two", "length"]), json!(["bad", "invalid"])]);
    let logged = ["response_id", "operation", "choices", "prompt_tokens", "output_tokens"].map(|key| &lines[0][key]);
    assert_eq!(json!(logged), json!([answer["id"], "chat", 2, answer["usage"]["prompt_tokens"], 16]));
}

#[test]
fn a_request_has_one_account_which_agrees_with_its_usage_wherever_it_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let access_log = folder.path().join("access.log");
    let mut command = stepwatch("serve", fixture("qwen3"), "--record");
    let mut server = Server::listening(command.arg(folder.path()).arg("--access-log").arg(&access_log)).ready();
    let plain = json!({"prompt": vec![5; 40], "max_tokens": 10, "ignore_eos": true});
    let two_prompts = json!([vec![5; 40], vec![6; 7]]);
    let cases = [
        ("four", json!({"n": 4})),
        ("prompts", json!({"n": 3, "prompt": two_prompts})),
        ("echo", json!({"n": 2, "prompt": two_prompts, "echo": true, "logprobs": 1})),
        ("scored", json!({"n": 3, "max_tokens": 0, "echo": true, "logprobs": 1})),
        ("only-echo", json!({"n": 3, "max_tokens": 0, "echo": true})),
    ];
    let mut records = Vec::new();
    for (id, fields) in &cases {
        let answer = server.with_id(id).post(COMPLETIONS, with(&plain, fields.clone())).json();
        let record = look_up(&server, id).json();
        let usage = &answer["usage"];
        let cached = &usage["prompt_tokens_details"]["cached_tokens"];
        let choices = answer["choices"].as_array().unwrap().len();
        let keys = ["response_id", "outcome", "choices", "prompt_tokens", "cached_tokens", "output_tokens"];
        assert_eq!(
            json!(keys.map(|key| &record[key])),
            json!([answer["id"], "length", choices, usage["prompt_tokens"], cached, usage["completion_tokens"]]),
            "{id}"
        );
        records.push(record);
    }
    assert_eq!(server.get("/debug/requests").json(), json!(records));
    server.terminate();
    assert_eq!(server.exit_code(), Some(0));

    let logged = std::fs::read_to_string(access_log).unwrap();
    assert_eq!(logged.lines().count(), cases.len());
    for (line, record) in logged.lines().zip(&records) {
        let line: Value = serde_json::from_str(line).unwrap();
        assert_eq!(line, with(record, json!({"operation": "text_completion", "trace_id": null})));
        let mut why = std::process::Command::new(env!("CARGO_BIN_EXE_stepwatch"));
        why.env_clear().args(["why", record["id"].as_str().unwrap(), "--json", "--record"]).arg(folder.path());
        assert_eq!(serde_json::from_str::<Value>(&output_of(&mut why)).unwrap(), *record);
    }
}

#[test]
fn the_request_id_in_a_body_names_the_reply_and_finds_the_request_even_if_it_is_refused() {
    let server = Server::start("qwen3", "");
    let body = json!({"prompt": "a", "max_tokens": 1, "ignore_eos": true, "request_id": "order-17"});
    assert_eq!(server.post(COMPLETIONS, &body).json()["id"], "order-17");
    assert_eq!(look_up(&server, "order-17").json()["outcome"], "length");
    server.post(COMPLETIONS, with(&body, json!({"request_id": "order-18", "temperature": -1}))).error(400);
    assert_eq!(look_up(&server, "order-18").json()["outcome"], "invalid");
}
