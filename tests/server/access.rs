//! Who may ask, and what never leaves a request.

use serde_json::{Value, json};

use crate::client::{CHAT, COMPLETIONS, with};
use crate::process::{Server, assert_fails, fixture, stepwatch};

#[test]
fn the_key_guards_v1_and_debug_and_nothing_else() {
    let mut command = stepwatch("serve", fixture("qwen3"), "");
    let server = Server::listening(command.env("STEPWATCH_API_KEY", "sesame\n")).ready();
    assert!(server.log().contains("listening on http://127.0.0.1:"));

    let wrong =
        ["Bearer sesam", "Bearer sesame2", "Bearer ", "sesame", "Basic sesame"].map(|key| server.authorized(key));
    for stranger in wrong.iter().chain([&*server]) {
        assert_eq!(stranger.post(COMPLETIONS, json!({"prompt": "a"})).error(401)["code"], "invalid_api_key");
        for path in ["/v1/models", "/v1/nothing", "/debug/steps", "/debug/trace"] {
            stranger.get(path).error(401);
        }
    }
    for key in ["Bearer sesame", "bearer  sesame"] {
        server.authorized(key).post(COMPLETIONS, json!({"prompt": "a"})).json();
        server.authorized(key).get("/debug/steps").json();
    }
    for path in ["/", "/health", "/live", "/metrics"] {
        assert_eq!(server.get(path).status, 200, "{path}");
    }
    assert!(!server.log().contains("sesame"));
}

#[test]
fn an_empty_key_does_not_open_the_server() {
    let output = stepwatch("serve", "missing", "").env("STEPWATCH_API_KEY", "").output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("the key is empty"));
}

#[test]
fn a_port_in_use_is_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    assert_fails(stepwatch("serve", fixture("qwen3"), "--port").arg(&port), &["cannot listen", &port, "in use"]);
}

#[test]
fn no_prompt_or_output_reaches_the_log_the_metrics_or_the_traces() {
    let flags = "--log-level trace --log-format json --inject panic,rank=0,step=2 --vllm-metrics";
    let server = Server::start("qwen3", flags);
    let secret = "XYZZY";
    // Token 48 is `Q`.
    let body = json!({"prompt": secret, "max_tokens": 8, "logit_bias": {"48": 100}, "user": secret, "stop": secret});
    assert_eq!(server.post(COMPLETIONS, &body).json()["choices"][0]["text"], "QQQQQQQQ");
    server.post(COMPLETIONS, with(&body, json!({"model": secret}))).error(404);
    server.post(CHAT, json!({"messages": [{"role": secret, "content": secret}]})).error(400);
    server.post(COMPLETIONS, secret).error(400);

    server.wait_for_log("injected panic");
    let log = server.log();
    let pages = ["/", "/metrics", "/debug/steps", "/debug/trace"].map(|path| server.get(path).text);
    for text in pages.iter().chain([&log]) {
        assert!(!text.contains(secret) && !text.contains("QQQ"), "{text}");
    }
    for line in log.lines() {
        assert!(serde_json::from_str::<Value>(line).is_ok_and(|event| event["message"].is_string()), "{line}");
    }
}
