//! The request parser against generated bodies.

use axum::http::StatusCode;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use super::endpoint::Endpoint;
use super::prompts::MAX_CHOICES;
use super::request::{self, MAX_STOP_BYTES, MAX_STOPS, ReplyOptions};
use crate::backend::Sampling;
use crate::server::completion::CompletionRequest;
use crate::server::error::ApiError;

const ENDPOINTS: &[Endpoint] = &[Endpoint::Completions, Endpoint::Chat];

/// Options, each with a value that asks for nothing.
fn neutral_options() -> Vec<(String, Value)> {
    let options = json!({
        "n": 1, "best_of": 1, "temperature": 0, "top_k": -1, "top_p": 1, "min_p": 0.0, "seed": -1, "priority": 0,
        "repetition_penalty": 1.0, "frequency_penalty": 0, "presence_penalty": 0, "length_penalty": 1.0,
        "logit_bias": {}, "logprobs": false, "top_logprobs": 0, "stop": [], "stop_token_ids": [], "ignore_eos": false,
        "min_tokens": 0, "stream": false, "stream_options": {"include_usage": false}, "return_token_ids": false,
        "skip_special_tokens": true, "include_stop_str_in_output": false, "chat_template_kwargs": {},
        "echo": false, "suffix": "", "tools": [], "tool_choice": "none", "response_format": {"type": "text"},
        "structured_outputs": {}, "parallel_tool_calls": false, "grammar": "", "lora_path": "",
        "modalities": ["text"], "use_beam_search": false, "user": "a", "max_tokens": null, "model": null,
    });
    options.as_object().unwrap().clone().into_iter().collect()
}

fn plain_body() -> Value {
    json!({"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]})
}

fn parse(endpoint: Endpoint, body: &Value) -> Result<(CompletionRequest, ReplyOptions), ApiError> {
    request::parse(endpoint, body.to_string().as_bytes(), &Sampling::default())
}

fn any_json() -> impl Strategy<Value = Value> {
    let word = || select(&["role", "content", "type", "text", "user", "tool", "7", "", "é"][..]);
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (-2..200i64).prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        word().prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 24, 4, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((word(), inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

fn any_field() -> impl Strategy<Value = String> {
    let options = neutral_options().into_iter().map(|(name, _)| name).collect::<Vec<_>>();
    prop_oneof![3 => select(options), 1 => select(&["prompt", "messages"][..]).prop_map(String::from)]
}

proptest! {
    #![proptest_config(crate::testing::seeded(1024))]

    #[test]
    fn any_value_is_read_within_the_limits_or_refused_by_name(
        endpoint in select(ENDPOINTS),
        name in any_field(),
        value in any_json(),
    ) {
        let mut body = plain_body();
        body[&name] = value;
        match parse(endpoint, &body) {
            Ok((request, _)) => {
                prop_assert!((1..=MAX_CHOICES).contains(&request.choices()));
                prop_assert!(request.max_tokens != Some(0) && request.sampling.logprobs <= Some(Sampling::MAX_LOGPROBS));
                prop_assert!(request.stop.strings.len() <= MAX_STOPS);
                prop_assert!(request.stop.strings.iter().all(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len())));
            }
            Err(error) => {
                prop_assert_eq!(error.status, StatusCode::BAD_REQUEST);
                prop_assert!(error.param.unwrap().starts_with(&name) && error.message.starts_with(&name));
            }
        }
    }

    #[test]
    fn nulls_and_neutral_values_change_nothing(
        endpoint in select(ENDPOINTS),
        options in subsequence(neutral_options(), 0..20),
        null in any::<bool>(),
    ) {
        let mut body = plain_body();
        for (name, value) in options {
            body[name] = if null { Value::Null } else { value };
        }
        prop_assert_eq!(parse(endpoint, &body).unwrap(), parse(endpoint, &plain_body()).unwrap());
    }

    #[test]
    fn a_body_cut_short_is_refused(endpoint in select(ENDPOINTS), end: prop::sample::Index, value in any_json()) {
        let mut body = plain_body();
        body["metadata"] = value;
        let body = body.to_string().into_bytes();
        let error = request::parse(endpoint, &body[..end.index(body.len())], &Sampling::default()).unwrap_err();
        prop_assert_eq!(error.status, StatusCode::BAD_REQUEST);
    }
}
