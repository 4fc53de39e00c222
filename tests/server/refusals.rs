//! What bad requests get, and that their neighbours do not notice.

use serde_json::{Value, json};

use crate::client::{CHAT, COMPLETIONS, joined, with};
use crate::process::{SLOW, Server, greedy, reference};

#[test]
fn a_bad_field_is_named_counted_once_and_never_scheduled() {
    let server = Server::start("qwen3", "");
    let message = |content: Value| json!([{"role": "user", "content": content}]);
    let plain = json!({"prompt": "a", "messages": message(json!("a"))});
    let image = json!([{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}]);
    let cases = [
        (COMPLETIONS, json!({"top_k": 0.5}), "top_k", "whole number"),
        (COMPLETIONS, json!({"temperature": -1}), "temperature", "0 or more"),
        (COMPLETIONS, json!({"temperature": "hot"}), "temperature", "a number"),
        (COMPLETIONS, json!({"top_p": 1e300}), "top_p", "from 0 to 1"),
        (COMPLETIONS, json!({"presence_penalty": 3}), "presence_penalty", "from -2 to 2"),
        (COMPLETIONS, json!({"max_tokens": 0}), "max_tokens", "at least 1"),
        (COMPLETIONS, json!({"prompt": null}), "prompt", "must be a string"),
        (COMPLETIONS, json!({"prompt": ""}), "prompt", "empty"),
        (COMPLETIONS, json!({"prompt": [1, -1]}), "prompt", "token ids"),
        (COMPLETIONS, json!({"prompt": [[1], [512]]}), "prompt", "512"),
        (COMPLETIONS, json!({"logit_bias": {"512": 1}}), "logit_bias", "512"),
        (COMPLETIONS, json!({"n": 129}), "n", "128"),
        (COMPLETIONS, json!({"n": 128, "prompt": vec!["a"; 5]}), "prompt", "512"),
        (COMPLETIONS, json!({"stop": vec!["a"; 65]}), "stop", "64"),
        (COMPLETIONS, json!({"stop": "a".repeat(1025)}), "stop", "1024"),
        (COMPLETIONS, json!({"logprobs": 21}), "logprobs", "20"),
        (COMPLETIONS, json!({"prompt_logprobs": -1}), "prompt_logprobs", "20"),
        (CHAT, json!({"prompt_logprobs": 1, "stream": true}), "prompt_logprobs", "stream"),
        (COMPLETIONS, json!({"min_tokens": 3, "max_tokens": 2}), "min_tokens", "2"),
        (COMPLETIONS, json!({"lora_path": "a"}), "lora_path", "not supported"),
        (COMPLETIONS, json!({"regex": "("}), "regex", "unclosed"),
        (COMPLETIONS, json!({"regex": "a", "grammar": "start: \"a\""}), "grammar", "only one"),
        (CHAT, json!({"echo": true}), "echo", "not supported"),
        (CHAT, json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs", "20"),
        (CHAT, json!({"messages": []}), "messages", "at least one"),
        (CHAT, json!({"messages": [{"role": "robot", "content": "a"}]}), "messages", "Unknown role: robot"),
        (CHAT, json!({"messages": message(image)}), "messages[0].content[1].type", "not supported"),
        (CHAT, json!({"tools": [{"type": "function"}]}), "tools[0].function.name", "1 to 128"),
        (CHAT, json!({"tool_choice": "required"}), "tool_choice", "no tool"),
        (CHAT, json!({"json_schema": {"type": "array", "uniqueItems": true}}), "json_schema", "uniqueItems"),
        (CHAT, json!({"guided_choice": vec!["a".repeat(1000); 300]}), "guided_choice", "too large"),
    ];
    for (path, change, param, words) in &cases {
        let error = server.post(path, with(&plain, change.clone())).error(400);
        assert_eq!(error["param"], *param, "{error}");
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
    server.wait_for_outcomes("invalid", cases.len());
    assert_eq!(server.get("/debug/steps").json(), json!([]));
}

#[test]
fn broken_bodies_and_wrong_routes_get_errors_in_the_same_shape() {
    let server = Server::start("qwen3", "");
    let deep = format!(r#"{{"prompt": "a", "x": {}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    for body in ["", "{'prompt': 'a'}", "[]", &deep] {
        assert!(server.post(COMPLETIONS, body).error(400)["message"].as_str().unwrap().contains("JSON"));
    }
    server.get(CHAT).error(405);
    server.post("/v1/embeddings", "{}").error(404);
}

#[test]
fn a_prompt_must_leave_room_for_one_token() {
    let server = Server::start("qwen3", "--max-context 64");
    let ask = |len: usize| server.post(COMPLETIONS, json!({"prompt": vec![7; len], "ignore_eos": true}));
    let answer = ask(63).json();
    assert_eq!(
        json!([answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]]),
        json!([1, "length"])
    );
    for len in [64, 65] {
        let error = ask(len).error(400);
        let message = error["message"].to_string();
        assert!(
            error["code"] == "context_length_exceeded" && message.contains("maximum context length is 64"),
            "{error}"
        );
        assert!(message.contains(&format!("has {len} tokens")) && message.contains("holds 64"), "{message}");
    }
}

#[test]
fn huge_and_bad_requests_leave_a_running_stream_as_it_was() {
    let server = Server::start("qwen3", SLOW);
    let case = reference("qwen3", "len17");
    let huge = |bytes: usize| json!({"messages": [{"role": "user", "content": "word ".repeat(bytes / 5)}]}).to_string();
    let over_the_body = huge(5_000_000);
    let over_the_context = huge(4_000_000);
    let stream = server.stream(COMPLETIONS, &greedy(&case));
    server.post(COMPLETIONS, json!({"prompt": "a", "temperature": -1})).error(400);
    server.post(CHAT, over_the_body).error(413);
    let error = server.post(CHAT, over_the_context).error(400);
    assert!(error["message"].as_str().unwrap().contains("at least"), "it was tokenised to the end: {error}");
    assert_eq!(joined(&stream.collect::<Vec<_>>(), "/choices/0/token_ids"), case["output_ids"]);
}
