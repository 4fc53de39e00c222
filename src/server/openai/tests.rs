//! The request parser against generated bodies.

use axum::http::StatusCode;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use super::request::{self, MAX_CHOICES, MAX_STOP_BYTES, MAX_STOPS, ReplyOptions};
use super::responses;
use super::schema::Endpoint;
use crate::backend::Sampling;
use crate::server::completion::CompletionRequest;
use crate::server::http::ApiError;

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

#[test]
fn a_field_that_was_meant_to_shape_the_answer_is_refused_with_the_name_to_use() {
    use Endpoint::{Chat, Completions};
    for (endpoint, name, value, words) in [
        (Chat, "structured_output", json!({"choice": ["a"]}), "use structured_outputs"),
        (Chat, "temprature", json!(0), "use temperature"),
        (Chat, "maxTokens", json!(5), "use max_tokens"),
        (Chat, "top-p", json!(0.5), "use top_p"),
        (Chat, "stops", json!(["a"]), "use stop"),
        (Chat, "tool", json!([{}]), "use tools"),
        (Chat, "frequncy_penality", json!(1), "use frequency_penalty"),
        (Chat, "max_output_tokens", json!(5), "use max_tokens"),
        (Chat, "reasoning", json!({"effort": "low"}), "use reasoning_effort"),
        (Chat, "system", json!("Be brief."), "a system message"),
        (Chat, "stream_options", json!({"includeUsage": true}), "use stream_options.include_usage"),
        (Chat, "sampling_params", json!({"top_k": 1}), "top level"),
        (Chat, "logprob_token_ids", json!([1]), "not supported"),
        (Chat, "repetition_detection", json!({"max_pattern_size": 4}), "not supported"),
        (Chat, "kv_transfer_params", json!({"do_remote_decode": true}), "not supported"),
        (Chat, "request_id", json!("two words"), "visible ASCII"),
        (Completions, "top_logprobs", json!(5), "use logprobs"),
        (Completions, "tools", json!([{}]), "use /v1/chat/completions"),
        (Completions, "extra_body", json!({"prompt": "b"}), "top level"),
    ] {
        let mut body = plain_body();
        body[name] = value;
        let error = parse(endpoint, &body).expect_err(name);
        assert!(error.param.unwrap().starts_with(name) && error.message.contains(words), "{}", error.message);
    }
}

#[test]
fn the_fields_of_gateways_and_the_hints_of_clients_pass() {
    let names = "gateway_route models mode route provider transforms metadata store user speed top_n tags team \
        prompt_cache_key prompt_id safety_identifier prediction max_retries num_retries stream_timeout session_id \
        trace_id timeout usage cache caching spaces_between_special_tokens guided_decoding_backend max_input_tokens";
    for &endpoint in ENDPOINTS {
        let mut body = plain_body();
        names.split_whitespace().for_each(|name| body[name] = "x".into());
        assert_eq!(parse(endpoint, &body).unwrap(), parse(endpoint, &plain_body()).unwrap());
    }
}

#[test]
fn the_neutral_values_of_refused_fields_pass() {
    let body = json!({
        "prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}],
        "extra_body": {}, "structured_output": {"json": null}, "max_output_tokens": null, "logprob_token_ids": [],
        "repetition_detection": {"max_pattern_size": 0}, "kv_transfer_params": {"do_remote_decode": false},
        "request_id": "", "reasoning": {}, "text": {"format": {"type": "text"}}, "separate_reasoning": true,
    });
    for &endpoint in ENDPOINTS {
        assert_eq!(parse(endpoint, &body).unwrap(), parse(endpoint, &plain_body()).unwrap());
    }
}

#[test]
fn another_spelling_that_is_acted_on_gives_the_same_request() {
    let chat = |fields: Value| {
        let mut body = plain_body();
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        parse(Endpoint::Chat, &body).unwrap()
    };
    assert_eq!(chat(json!({"top_k": 9, "extra_body": {"top_k": 3, "gateway": 1}})), chat(json!({"top_k": 3})));
    assert_eq!(
        chat(json!({"enable_thinking": false})),
        chat(json!({"chat_template_kwargs": {"enable_thinking": false}}))
    );

    let respond = |name: &str, value: Value| {
        let body = json!({"input": "Hi", name: value}).to_string();
        let stored = responses::OwnItems { store: Default::default(), owner: None };
        responses::parse(body.as_bytes(), &Sampling::default(), stored)
            .map(|(request, ..)| request)
            .map_err(responses::rename_error_fields)
    };
    assert_eq!(respond("max_tokens", json!(5)).unwrap(), respond("max_output_tokens", json!(5)).unwrap());
    assert_eq!(
        respond("reasoning_effort", json!("low")).unwrap(),
        respond("reasoning", json!({"effort": "low"})).unwrap()
    );
    assert!(respond("instruction", json!("a")).unwrap_err().message.ends_with("use instructions"));
    assert_eq!(respond("max_output_tokens", json!(0)).unwrap_err().param.unwrap(), "max_output_tokens");
    assert_eq!(respond("n", json!(2)).unwrap_err().param.unwrap(), "n");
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
