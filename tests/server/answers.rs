//! What well-formed requests get.

use std::fs;

use serde_json::{Value, json};

use crate::client::{CHAT, COMPLETIONS, joined, with};
use crate::process::{Server, copy_of, fixture, greedy, reference, stepwatch};

fn chat(case: &Value) -> Value {
    json!({"messages": case["messages"], "max_tokens": 32, "temperature": 0, "return_token_ids": true})
}

fn assert_close(given: &Value, expected: &Value) {
    assert!((given.as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 5e-4, "{given} is not {expected}");
}

#[test]
fn completions_and_chats_give_the_reference_text_streamed_or_not() {
    for model in ["llama", "qwen3_5"] {
        let server = Server::start(model, "");
        for name in ["len1", "len17", "len65", "stop", "chat"] {
            let case = reference(model, name);
            let (path, body, whole_text, chunk_text) = match name {
                "chat" => (CHAT, chat(&case), "/choices/0/message/content", "/choices/0/delta/content"),
                _ => (COMPLETIONS, greedy(&case), "/choices/0/text", "/choices/0/text"),
            };
            let (tokens, finish) = case["stop_index"].as_u64().map_or((32, "length"), |index| (index + 1, "stop"));
            let whole = server.post(path, &body).json();
            assert_eq!(whole.pointer(whole_text), Some(&case["text"]), "{model} {name}");
            assert_eq!(whole["choices"][0]["finish_reason"], finish);
            assert_eq!(whole["usage"]["completion_tokens"], tokens);
            assert_eq!(whole["usage"]["prompt_tokens"], case["prompt_ids"].as_array().unwrap().len());

            let chunks: Vec<Value> = server.stream(path, &body).collect();
            assert_eq!(joined(&chunks, chunk_text), case["text"]);
            assert_eq!(joined(&chunks, "/choices/0/token_ids"), whole["choices"][0]["token_ids"]);
        }
    }
}

#[test]
fn a_stream_has_one_chunk_a_token_with_the_role_on_the_first_and_the_finish_on_the_last() {
    let server = Server::start("qwen3", "");
    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let body = with(&chat(&reference("qwen3", "chat")), json!({"max_completion_tokens": 3, "stream_options": options}));
    let chunks: Vec<Value> = server.stream(CHAT, &body).collect();
    let seen = chunks.iter().map(|chunk| {
        let choice = &chunk["choices"][0];
        let tokens = choice["token_ids"].as_array().map(Vec::len);
        json!([tokens, choice["delta"]["role"], choice["finish_reason"], chunk["usage"]["completion_tokens"]])
    });
    let expected =
        json!([[1, "assistant", null, 1], [1, null, null, 2], [1, null, "length", 3], [null, null, null, 3]]);
    assert_eq!(Value::from_iter(seen), expected);
    assert!(chunks.iter().all(|chunk| chunk["id"] == chunks[0]["id"] && chunk["object"] == "chat.completion.chunk"));
}

#[test]
fn two_choices_count_their_prompt_once() {
    let server = Server::start("qwen3", "");
    let body = json!({
        "prompt": [5, 6, 7], "n": 2, "max_tokens": 5, "ignore_eos": true, "stream_options": {"include_usage": true},
    });
    let mut chunks: Vec<Value> = server.stream(COMPLETIONS, &body).collect();
    let last = chunks.pop().unwrap();
    assert_eq!(last["choices"], json!([]));
    let cached = json!({"cached_tokens": 0});
    let usage =
        json!({"prompt_tokens": 3, "completion_tokens": 10, "total_tokens": 13, "prompt_tokens_details": cached});
    assert_eq!(last["usage"], usage);
    assert_eq!(chunks.iter().filter(|chunk| chunk["choices"][0]["index"] == 1).count(), 5);
    server.wait_for_outcomes("length", 2);
    assert_eq!((server.metric("prompt_tokens_total"), server.metric("generated_tokens_total")), (3.0, 10.0));
}

#[test]
fn several_prompts_give_their_choices_in_order() {
    let server = Server::start("qwen2", "");
    let [first, second] = ["len3", "len17"].map(|name| reference("qwen2", name));
    let body = with(&greedy(&first), json!({"prompt": [first["prompt_ids"], second["prompt_ids"]], "n": 2}));
    let answer = server.post(COMPLETIONS, body).json();
    for (index, case) in [&first, &first, &second, &second].into_iter().enumerate() {
        let choice = &answer["choices"][index];
        assert_eq!((&choice["index"], &choice["token_ids"]), (&json!(index), &case["output_ids"]));
        assert_eq!(choice["prompt_token_ids"], case["prompt_ids"]);
    }
    assert_eq!(answer["usage"]["prompt_tokens"], 20);
    let texts = server.post(COMPLETIONS, json!({"prompt": ["a", "b"], "ignore_eos": true})).json();
    assert_eq!(texts["usage"]["completion_tokens"], 32, "16 tokens each is the default");
}

#[test]
fn logprobs_are_those_of_the_reference() {
    let server = Server::start("qwen3", "");
    let case = reference("qwen3", "chat");
    let completion = server.post(COMPLETIONS, with(&greedy(&case), json!({"logprobs": 5}))).json();
    let completion = &completion["choices"][0]["logprobs"];
    let answer = server.post(CHAT, with(&chat(&case), json!({"logprobs": true, "top_logprobs": 5}))).json();
    let entries = answer["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!(entries.len(), 32);
    for (step, entry) in entries.iter().enumerate() {
        assert_close(&entry["logprob"], &case["logprobs"][step]);
        assert_close(&completion["token_logprobs"][step], &case["logprobs"][step]);
        assert_eq!(completion["tokens"][step], entry["token"]);
        for rank in 0..5 {
            let alternative = &entry["top_logprobs"][rank];
            assert_close(&alternative["logprob"], &case["top_logprobs"][step][rank]);
            assert_close(
                &completion["top_logprobs"][step][alternative["token"].as_str().unwrap()],
                &alternative["logprob"],
            );
        }
    }
    let bytes: Vec<u8> = serde_json::from_value(joined(entries, "/bytes")).unwrap();
    assert_eq!(*String::from_utf8_lossy(&bytes), case["text"]);
}

#[test]
fn a_seeded_request_is_the_same_beside_unseeded_ones() {
    let server = Server::start("qwen3_5", "");
    let unseeded = json!({"prompt": "Once", "max_tokens": 24, "ignore_eos": true, "return_token_ids": true});
    let tokens = |seed: i64| {
        server.post(COMPLETIONS, with(&unseeded, json!({"seed": seed}))).json()["choices"][0]["token_ids"].take()
    };
    let alone = tokens(7);
    let _neighbours = server.send_and_wait(COMPLETIONS, &with(&unseeded, json!({"n": 7, "max_tokens": 4000})));
    server.wait_for_metric("requests_running", 7);
    assert_eq!(tokens(7), alone);
    assert_ne!(tokens(8), alone);
}

#[test]
fn each_sampling_option_reaches_the_sampler() {
    let server = Server::start("qwen3", "");
    let case = reference("qwen3", "chat");
    let tokens =
        |options| server.post(COMPLETIONS, with(&greedy(&case), options)).json()["choices"][0]["token_ids"].take();
    for near_greedy in [
        json!({"temperature": 1e-30}),
        json!({"temperature": 1, "top_p": 1e-9}),
        json!({"temperature": 1, "top_k": 1}),
        json!({"temperature": 1, "min_p": 1}),
    ] {
        assert_eq!(tokens(near_greedy), case["output_ids"]);
    }
    // This reference repeats itself.
    for penalty in ["repetition_penalty", "frequency_penalty", "presence_penalty"] {
        assert_ne!(tokens(json!({penalty: 2})), case["output_ids"], "{penalty}");
    }
    assert_eq!(tokens(json!({"logit_bias": {"70": 100}, "max_tokens": 3})), json!([70, 70, 70]));
    assert_eq!(tokens(json!({"logit_bias": {"70": 100}, "stop_token_ids": [70]})), json!([70]));
}

#[test]
fn defaults_come_from_the_generation_config() {
    let copy = copy_of("qwen3");
    let case = reference("qwen3", "len17");
    fs::write(copy.path().join("generation_config.json"), r#"{"top_k": 1, "max_new_tokens": 32}"#).unwrap();
    let server = Server::listening(&mut stepwatch("serve", copy.path(), "")).ready();
    let answer = server.post(COMPLETIONS, json!({"prompt": case["prompt_ids"], "top_k": null})).json();
    assert_eq!(answer["choices"][0]["text"], case["text"]);
}

#[test]
fn qwen3_5_without_a_generation_config_stops_at_the_end_of_its_turn() {
    let copy = copy_of("qwen3_5");
    fs::remove_file(copy.path().join("generation_config.json")).unwrap();
    let server = Server::listening(&mut stepwatch("serve", copy.path(), "")).ready();
    let body = with(&chat(&reference("qwen3_5", "chat")), json!({"logit_bias": {"498": 100}}));
    let choice = server.post(CHAT, body).json()["choices"][0].take();
    assert_eq!((&choice["token_ids"], &choice["finish_reason"]), (&json!([498]), &json!("stop")));
}

#[test]
fn every_text_part_reaches_the_template() {
    let server = Server::start("qwen3", "");
    let prompt = |role: &str, content: Value| {
        let body = json!({"messages": [{"role": role, "content": content}], "max_tokens": 1, "return_token_ids": true});
        server.post(CHAT, body).json()["prompt_token_ids"].as_array().unwrap().clone()
    };
    let parts = json!([{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]);
    assert_eq!(prompt("developer", parts), prompt("system", json!("one\ntwo")));
}

#[test]
fn usage_reports_the_prefix_cache_unless_it_is_off() {
    let body = greedy(&reference("qwen3_5", "len200"));
    for (flags, hits) in [("", true), ("--no-prefix-cache", false)] {
        let server = Server::start("qwen3_5", flags);
        let cached =
            || server.post(COMPLETIONS, &body).json()["usage"]["prompt_tokens_details"]["cached_tokens"].take();
        assert_eq!(cached(), 0);
        assert_eq!(cached().as_u64().unwrap() >= 128, hits);
    }
}

#[test]
fn the_model_is_listed_and_answers_to_both_its_names() {
    let server = Server::start("llama", "--served-model-name acme/chat --max-context 64");
    let root = fixture("llama");
    let card = server.get("/v1/models").json()["data"][0].take();
    assert_eq!(json!([card["id"], card["root"], card["max_model_len"]]), json!(["acme/chat", root, 64]));
    assert_eq!(server.get("/v1/models/acme/chat").json(), card);
    for name in [json!("acme/chat"), json!(root.join("")), Value::Null] {
        assert_eq!(server.post(COMPLETIONS, json!({"model": name, "prompt": "a"})).json()["model"], "acme/chat");
    }
    let error = server.post(COMPLETIONS, json!({"model": "gpt-4", "prompt": "a"})).error(404);
    assert_eq!((&error["param"], &error["code"]), (&json!("model"), &json!("model_not_found")));
}

#[test]
fn a_request_as_people_type_it_gives_the_same_answer() {
    let server = Server::start("llama", "");
    let case = reference("llama", "len3");
    let unused = json!({
        "max_tokens": 32.0, "min_tokens": 32, "ignore_eos": true, "n": null, "stop": "", "logprobs": null, "seed": null,
        "tools": [], "echo": false, "best_of": 1, "top_k": -1, "stream_options": null, "user": "u", "x_trace": {"a": 1},
    });
    let typed = format!("\u{feff}{:#}\n", with(&greedy(&case), unused)).replace('\n', "\r\n");
    assert_eq!(server.post(COMPLETIONS, typed).json()["choices"][0]["text"], case["text"]);
}
