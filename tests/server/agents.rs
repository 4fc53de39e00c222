//! What agents send and get back, over a backend that recites a given text.

use serde_json::{Value, json};

use crate::client::{CHAT, COMPLETIONS, joined, with};
use crate::scripted::App;

const RESPONSES: &str = "/v1/responses";
const CALL: [&str; 4] =
    ["<tool_call>\n{\"name\": \"read\", \"arguments\": {\"input\": \"", "a\\n", "b", "\"}}\n</tool_call>"];

fn function() -> Value {
    json!({"name": "read", "parameters": {"properties": {"input": {"type": "string"}}}})
}

fn chat(more: Value) -> Value {
    let tools = json!([{"type": "function", "function": function()}]);
    with(&json!({"messages": [{"role": "user", "content": "a"}], "tools": tools, "enable_thinking": false}), more)
}

fn response(more: Value) -> Value {
    with(
        &json!({"input": "a", "tools": [with(&function(), json!({"type": "function"}))], "enable_thinking": false}),
        more,
    )
}

fn events(app: &App, request: Value) -> Vec<Value> {
    let stream = app.llm.post(RESPONSES, with(&request, json!({"stream": true}))).text;
    stream.lines().filter_map(|line| Some(serde_json::from_str(line.strip_prefix("data: ")?).unwrap())).collect()
}

fn deltas(events: &[Value], kind: &str) -> Vec<String> {
    events
        .iter()
        .filter(|event| event["type"] == kind)
        .map(|event| event["delta"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn a_calls_arguments_stream_as_they_come_in_both_apis() {
    let app = App::calling(&CALL);
    let arguments = r#"{"input":"a\nb"}"#;
    let chunks: Vec<Value> = app.llm.stream(CHAT, &chat(json!({}))).collect();
    let parts: Vec<&Value> = chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0")).collect();
    assert!(parts.len() > 4 && parts[0]["function"]["name"] == "read", "{parts:?}");
    assert!(parts[0]["id"].is_string() && parts[1..].iter().all(|part| part["id"].is_null() && part["index"] == 0));
    assert_eq!(joined(&chunks, "/choices/0/delta/tool_calls/0/function/arguments"), arguments);

    let events = events(&app, response(json!({})));
    let parts = deltas(&events, "response.function_call_arguments.delta");
    assert!(parts.len() > 4 && parts.concat() == arguments, "{parts:?}");
    assert_eq!(events.last().unwrap()["response"]["output"][0]["arguments"], arguments);
}

#[test]
fn a_call_that_a_stream_had_only_the_start_of_is_incomplete_and_is_taken_back_in_the_history() {
    let app = App::calling(&[CALL[0], &" a".repeat(100)]);
    let events = events(&app, response(json!({"max_output_tokens": 80})));
    let call = &events.last().unwrap()["response"]["output"][0];
    assert_eq!(json!([call["type"], call["status"]]), json!(["function_call", "incomplete"]));
    let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "half an emoji: HALF"});
    let again = response(json!({"input": [{"role": "user", "content": "a"}, call, result], "max_output_tokens": 1}));
    assert_eq!(app.llm.post(RESPONSES, again.to_string().replace("HALF", r"\ud83c")).status, 200);
}

#[test]
fn a_custom_tool_in_a_namespace_gets_its_text_and_its_calls_come_back() {
    let app = App::calling(&CALL);
    let tools = json!([
        {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "read"}]},
        {"type": "web_search", "external_web_access": false},
    ]);
    let events = events(&app, response(json!({"tools": tools})));
    assert_eq!(deltas(&events, "response.custom_tool_call_input.delta"), ["a", "\n", "b"]);
    let call = &events.last().unwrap()["response"]["output"][0];
    assert_eq!(
        json!([call["type"], call["namespace"], call["name"], call["input"]]),
        json!(["custom_tool_call", "files", "read", "a\nb"])
    );
    let result = json!({"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "ok"});
    app.llm
        .post(RESPONSES, response(json!({"tools": tools, "input": [{"role": "user", "content": "a"}, call, result]})))
        .json();
    app.llm.post(RESPONSES, response(json!({"tools": [{"type": "web_search"}]}))).error(400);
}

#[test]
fn a_reference_stands_for_an_item_that_was_stored_under_the_same_credential() {
    let app = App::calling(&["Some words."]);
    let item = |store: bool| app.llm.post(RESPONSES, response(json!({"store": store}))).json()["output"][0].take();
    let after = |item: &Value| {
        response(json!({"input": [{"role": "user", "content": "a"}, item, {"role": "user", "content": "b"}]}))
    };
    let reference = |item: &Value| after(&json!({"type": "item_reference", "id": item["id"]}));
    let stored = item(true);
    let prompt_tokens = |body| app.llm.post(RESPONSES, body).json()["usage"]["input_tokens"].take();
    assert_eq!(prompt_tokens(reference(&stored)), prompt_tokens(after(&stored)));
    assert_eq!(app.llm.post(RESPONSES, reference(&item(false))).error(400)["param"], "input[1].id");
    app.llm.authorized("Bearer other").post(RESPONSES, reference(&stored)).error(400);
}

#[test]
fn reasoning_is_not_the_answer_for_stops_or_in_usage() {
    let app = App::calling(&["X", "Y", "</think>", "a", "X", "b"]);
    let reply = app.llm.post(CHAT, chat(json!({"enable_thinking": true, "stop": "X"}))).json();
    let message = &reply["choices"][0]["message"];
    assert_eq!(json!([message["reasoning"], message["content"]]), json!(["XY", "a"]));
    assert_eq!(
        json!([reply["usage"]["completion_tokens"], reply["usage"]["completion_tokens_details"]]),
        json!([5, {"reasoning_tokens": 3}])
    );
}

#[test]
fn a_call_inside_the_reasoning_is_made_only_if_the_turn_ends_with_it() {
    for (ending, choice, has_called) in
        [("", "auto", true), ("", "required", true), ("\nNo.</think>Done.", "auto", false)]
    {
        let app = App::calling(&[&["X", "\n"], &CALL[..], &[ending]].concat());
        let reply = app.llm.post(CHAT, chat(json!({"enable_thinking": true, "tool_choice": choice}))).json();
        assert_eq!(reply["choices"][0]["finish_reason"] == "tool_calls", has_called, "{reply}");
        assert_eq!(
            reply["usage"]["completion_tokens_details"]["reasoning_tokens"].as_u64().unwrap() < 4,
            has_called,
            "{reply}"
        );
    }
}

#[test]
fn a_late_system_message_stays_where_it_is() {
    let app = App::calling(&["a"]);
    let prompt = |roles: &[&str]| {
        let messages: Value = roles.iter().map(|role| json!({"role": role, "content": format!("[{role}]")})).collect();
        let tokens =
            app.llm.post("/tokenize", json!({"messages": messages, "add_generation_prompt": false})).json()["tokens"]
                .take();
        app.llm.post("/detokenize", json!({"tokens": tokens})).json()["prompt"].as_str().unwrap().to_owned()
    };
    let earlier = prompt(&["system", "developer", "user", "assistant"]);
    assert_eq!(earlier, "system:[system]\n\n[developer];user:[user];assistant:[assistant];");
    assert_eq!(
        prompt(&["system", "developer", "user", "assistant", "developer", "user"]),
        earlier + "user:[developer]\n\n[user];"
    );
}

#[test]
fn text_that_is_held_back_for_a_stop_string_shifts_no_offset() {
    let server = crate::process::Server::start("qwen3", "");
    let request = json!({"prompt": "a", "max_tokens": 4, "logprobs": 0, "guided_regex": "xyzw+", "temperature": 0});
    let offsets = |stop| {
        server.post(COMPLETIONS, with(&request, json!({"stop": stop}))).json()["choices"][0]["logprobs"]["text_offset"]
            .take()
    };
    assert_eq!(offsets("xyq"), offsets("q"));
}
