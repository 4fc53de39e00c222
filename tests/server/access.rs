//! Who may ask, and what never leaves a request.

use serde_json::{Value, json};

use crate::client::{Answer, CHAT, COMPLETIONS, Client, with};
use crate::process::{Server, assert_fails, copy_of, fixture, stepwatch};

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

#[test]
fn the_prefix_cache_is_shared_only_under_one_credential_even_if_nobody_checks_it() {
    let server = Server::start("qwen3", "");
    let cached = |client: &Client, salt: Value| {
        let body = json!({"prompt": (5..105).collect::<Vec<_>>(), "max_tokens": 1, "cache_salt": salt});
        client.post(COMPLETIONS, body).json()["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    };
    let callers = [
        (server.authorized("Bearer ann"), Value::Null),
        (server.authorized("Bearer bob"), Value::Null),
        (server.authorized("Bearer bob"), json!("a project")),
        (server.authorized("Basic Y2F0Og=="), Value::Null),
        (server.with_header("x-api-key", "dan"), Value::Null),
        (server.authorized("Bearer ann").with_header("api-key", "eve"), Value::Null),
        (Client::clone(&server), json!("ann")),
        (Client::clone(&server), Value::Null),
    ];
    for (index, (client, salt)) in callers.iter().enumerate() {
        assert_eq!([cached(client, salt.clone()), cached(client, salt.clone())], [0, 96], "caller {index}");
    }
    assert_eq!(cached(&server.authorized("bearer  ann"), Value::Null), 96);
}

#[test]
fn a_tier_that_has_a_key_is_reached_only_with_it() {
    let server = Server::start("qwen3", "--slo gold:ttft<1h@99%,open:ttft<1h@99% --tier-key gold:au");
    let ask = |client: &Client, tier: &str| {
        client.with_id("tiered").post(COMPLETIONS, json!({"prompt": "a", "max_tokens": 1, "service_tier": tier}))
    };
    let last_tier = || server.get("/debug/requests/tiered").json()["tier"].take();
    for stranger in [&*server, &server.authorized("Bearer mistyped")] {
        assert_eq!(ask(stranger, " Gold").error(403)["param"], "service_tier");
        assert_eq!(last_tier(), "default");
        ask(stranger, "open").json();
        assert_eq!(last_tier(), "open");
    }
    ask(&server.authorized("Bearer au"), "auto").json();
    assert_eq!(last_tier(), "gold");

    let closed = Server::start("qwen3", "--slo ttft<1h@99% --tier-key default:k");
    ask(&closed, "no-such-tier").error(401);
    ask(&closed.authorized("Bearer k"), "auto").json();
}

#[test]
fn with_no_key_on_loopback_other_sites_are_refused_and_told_the_flag() {
    let server = Server::start("qwen3", "--allow-origin http://localhost:3000 --allow-host https://llm.example:8443/");
    let post = |client: Client| client.post(COMPLETIONS, json!({"prompt": "a", "max_tokens": 1}));
    let refusal = |answer: Answer| answer.error(403)["message"].as_str().unwrap().to_owned();
    for origin in ["https://shop.example", "null", "http://localhost:3001", "http://localhost.shop.example"] {
        assert!(refusal(post(server.with_header("origin", origin))).contains("--allow-origin"), "{origin}");
    }
    for host in ["shop.example:8000", "localhost.shop.example", "127.0.0.1.shop.example", "192.0.2.1"] {
        let rebound = server.with_header("host", host).with_header("origin", &format!("http://{host}"));
        assert!(refusal(rebound.get("/debug/events")).contains("--allow-host"), "{host}");
        assert_eq!(server.with_header("host", host).get("/metrics").status, 403);
    }
    post(server.with_header("origin", "http://localhost:3000")).json();
    for host in ["localhost:9000", "LOCALHOST.", "[::1]:8000", "app.localhost", "llm.example"] {
        post(server.with_header("host", host).with_header("origin", &format!("https://{host}"))).json();
    }

    let keyed = Server::start("qwen3", "--api-key k");
    post(keyed.authorized("Bearer k").with_header("host", "llm.example").with_header("origin", "app://editor")).json();
}

#[test]
fn routes_that_need_no_key_show_no_paths() {
    let folder = copy_of("qwen3");
    let parent = folder.path().parent().unwrap().join("").display().to_string();
    let name = folder.path().file_name().unwrap().to_str().unwrap();
    let flags = "--api-key k --vllm-metrics --inject panic,rank=0,step=1 --exit-grace 1h";
    let server = Server::listening(&mut stepwatch("serve", folder.path(), flags)).ready();
    assert!(server.get("/metrics").text.contains(&format!("model=\"{name}\"")));

    // The restart after the panic finds no weights, and its error names the file.
    std::fs::write(folder.path().join("model.safetensors"), "").unwrap();
    server.authorized("Bearer k").post(COMPLETIONS, json!({"prompt": "a", "max_tokens": 4})).error(500);
    assert!(server.authorized("Bearer k").get("/debug/events").text.contains("model.safetensors"));
    assert!(server.wait_for_health(503).contains("/debug/events"));
    for path in ["/", "/health", "/live", "/metrics"] {
        let text = server.get(path).text;
        assert!(!text.contains(&parent), "{path}: {text}");
    }
}
