//! What agents, harnesses and browsers send besides a plain chat.

use serde_json::{Value, json};

use crate::client::{CHAT, COMPLETIONS, read_to_close, with};
use crate::process::{Server, copy_of, greedy, reference, stepwatch};

#[test]
fn echo_scores_a_prompt_as_transformers_does() {
    let case = reference("qwen3_5", "len17");
    let prompt = [&case["prompt_ids"], &case["output_ids"]].map(|ids| ids.as_array().unwrap().clone()).concat();
    let request = json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 0});
    let reply = Server::start("qwen3_5", "").post(COMPLETIONS, request).json();
    let scores = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
    assert!(scores.len() == prompt.len() && scores[0].is_null(), "{reply}");
    for (score, expected) in scores[17..].iter().zip(case["logprobs"].as_array().unwrap()) {
        assert!((score.as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 5e-4, "{score} for {expected}");
    }
}

#[test]
fn prompt_logprobs_have_vllms_shape_and_agree_with_the_echo_of_every_choice() {
    let case = reference("qwen3_5", "len17");
    let prompt = [&case["prompt_ids"], &case["output_ids"]].map(|ids| ids.as_array().unwrap().clone()).concat();
    let server = Server::start("qwen3_5", "--step-tokens 8");
    for max_tokens in [0, 2] {
        let request = json!({
            "prompt": [prompt, [5]], "n": 2, "echo": true, "logprobs": 0, "prompt_logprobs": 2,
            "max_tokens": max_tokens, "ignore_eos": true,
        });
        let reply = server.post(COMPLETIONS, request).json();
        assert_eq!(reply["usage"]["completion_tokens"], 4 * max_tokens);
        let choices = reply["choices"].as_array().unwrap();
        assert!(choices.iter().all(|choice| choice["finish_reason"] == "length"), "{reply}");
        assert_eq!(choices[0]["prompt_logprobs"], choices[1]["prompt_logprobs"]);
        assert_eq!(choices[3]["prompt_logprobs"], json!([null]));

        let positions = choices[1]["prompt_logprobs"].as_array().unwrap();
        let echo = &choices[1]["logprobs"];
        assert!(positions.len() == prompt.len() && positions[0].is_null(), "{reply}");
        for (index, position) in positions.iter().enumerate().skip(1) {
            let own = &position[prompt[index].to_string()];
            assert_eq!(
                [&own["logprob"], &own["decoded_token"]],
                [&echo["token_logprobs"][index], &echo["tokens"][index]]
            );
            assert_eq!(echo["top_logprobs"][index].as_object().unwrap().len(), 1);
            let rank = |entry: &Value| entry["rank"].as_u64().unwrap();
            let mut ranks: Vec<u64> = position.as_object().unwrap().values().map(rank).collect();
            ranks.sort_unstable();
            assert_eq!(ranks, if rank(own) > 2 { vec![1, 2, rank(own)] } else { vec![1, 2] });
            assert!(index < 17 || rank(own) == 1, "the reference's output is greedy");
        }
    }
}

#[test]
fn a_chat_has_prompt_logprobs_at_its_top_level_and_a_stream_has_none() {
    let server = Server::start("qwen3", "");
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "prompt_logprobs": 0});
    let reply = server.post(CHAT, with(&chat, json!({"n": 2, "return_token_ids": true}))).json();
    let keys = |position: &Value| position.as_object().map(|entries| entries.keys().cloned().collect::<Vec<_>>());
    let scored: Vec<_> = reply["prompt_logprobs"].as_array().unwrap().iter().map(keys).collect();
    let later_ids = reply["prompt_token_ids"].as_array().unwrap()[1..].iter().map(|id| Some(vec![id.to_string()]));
    assert_eq!(scored, [None].into_iter().chain(later_ids).collect::<Vec<_>>());
    assert!(reply["choices"][0].get("prompt_logprobs").is_none());

    let chunks: Vec<Value> = server.stream(CHAT, &chat).collect();
    assert!(!chunks.is_empty() && chunks.iter().all(|chunk| chunk.get("prompt_logprobs").is_none()));
    let echo = json!({"prompt": [5, 6, 7], "echo": true, "logprobs": 1, "max_tokens": 0});
    let streamed = server.stream(COMPLETIONS, &echo).next().unwrap();
    assert_eq!(streamed["choices"], server.post(COMPLETIONS, &echo).json()["choices"]);
    let error = server.post("/v1/responses", json!({"input": "Hi", "prompt_logprobs": 0})).error(400);
    assert_eq!(error["param"], "prompt_logprobs");
}

#[test]
fn min_tokens_holds_a_stop_back_and_a_salt_keeps_prompts_apart() {
    let server = Server::start("qwen3", "");
    let eager = json!({"prompt": "a", "logit_bias": {"498": 100}, "min_tokens": 5});
    assert_eq!(server.post(COMPLETIONS, eager).json()["usage"]["completion_tokens"], 6);

    let cached = |salt: Value| {
        let request = with(&greedy(&reference("qwen3", "len65")), json!({"cache_salt": salt, "max_tokens": 1}));
        server.post(COMPLETIONS, request).json()["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    };
    assert_eq!([json!("a"), json!("b"), Value::Null, json!("a")].map(cached), [0, 0, 0, 64]);
}

#[test]
fn tokenize_and_detokenize_agree_with_transformers() {
    let server = Server::start("qwen3", "--max-context 999");
    let case = reference("qwen3", "chat");
    let reply = server.post("/tokenize", json!({"messages": case["messages"]})).json();
    assert_eq!(json!([reply["tokens"], reply["max_model_len"]]), json!([case["prompt_ids"], 999]));
    assert_eq!(server.post("/detokenize", json!({"tokens": reply["tokens"]})).json()["prompt"], case["prompt_text"]);
    server.post("/detokenize", json!({"tokens": [-1]})).error(400);
}

#[test]
fn reasoning_effort_and_several_instructions_reach_a_strict_template() {
    let folder = copy_of("qwen3");
    let template = folder.path().join("strict.jinja");
    let source = "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}\
                  {% endif %}{{ m.content }}|{% endfor %}{{ enable_thinking }}";
    std::fs::write(&template, source).unwrap();
    let server = Server::listening(stepwatch("serve", folder.path(), "--chat-template").arg(template)).ready();
    let messages = ["system", "developer", "user"].map(|role| json!({"role": role, "content": role}));
    for (effort, is_thinking) in [("none", "False"), ("high", "True")] {
        let request =
            json!({"messages": messages, "reasoning_effort": effort, "max_tokens": 1, "return_token_ids": true});
        let ids = server.post(CHAT, request).json()["prompt_token_ids"].take();
        let prompt = server.post("/detokenize", json!({"tokens": ids})).json()["prompt"].take();
        assert_eq!(prompt, format!("system\n\ndeveloper|user|{is_thinking}"));
    }
}

#[test]
fn a_response_has_the_chat_s_answer_and_keeps_no_state() {
    let server = Server::start("qwen3", "");
    let case = reference("qwen3", "chat");
    let request = json!({"input": case["messages"], "temperature": 0, "max_output_tokens": 32});
    let reply = server.post("/v1/responses", &request).json();
    assert_eq!(reply["output"][0]["content"][0]["text"], case["text"], "{reply}");
    assert_eq!(reply["usage"]["input_tokens"], case["prompt_ids"].as_array().unwrap().len());
    let stateful = with(&request, json!({"previous_response_id": "resp_1"}));
    assert_eq!(server.post("/v1/responses", stateful).error(400)["param"], "previous_response_id");
}

#[test]
fn only_an_allowed_origin_passes_a_preflight_which_needs_no_key() {
    let server = Server::start("qwen3", "--api-key k --allow-origin http://localhost:3000");
    for (origin, is_allowed) in [("http://localhost:3000", true), ("http://localhost:3001", false)] {
        let head = format!(
            "OPTIONS {CHAT} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nOrigin: {origin}\r\n\
             Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization\r\n\r\n"
        );
        let reply = read_to_close(server.send_raw(&head));
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
        assert_eq!(reply.contains(&format!("access-control-allow-origin: {origin}")), is_allowed, "{reply}");
    }
}

#[test]
fn vllm_s_dashboards_find_their_series() {
    let server = Server::start("qwen3", "--vllm-metrics");
    server.post(COMPLETIONS, json!({"prompt": "a", "max_tokens": 1})).json();
    server.wait_for_outcomes("length", 1);
    let text = server.get("/metrics").text;
    for name in ["request_success_total", "prefix_cache_hits_total", "prefix_cache_queries_total", "cache_config_info"]
    {
        assert!(text.contains(&format!("\nvllm:{name}{{")), "no {name}");
    }
}
