//! Grammars and enforced calls on random weights, where only the mask can keep an answer valid.

use serde_json::{Value, json};

use crate::client::{CHAT, COMPLETIONS, joined, with};
use crate::process::{Server, copy_of, stepwatch};

fn schema() -> Value {
    json!({
        "type": "object", "required": ["unit", "days", "ok"], "additionalProperties": false,
        "properties": {
            "unit": {"type": "string", "enum": ["°C", "kelvin"]},
            "days": {"type": "array", "minItems": 3, "maxItems": 3, "items": {"type": "integer", "minimum": 1, "maximum": 31}},
            "ok": {"type": "boolean"},
        },
    })
}

#[track_caller]
fn assert_fits_schema(text: &Value) {
    let value: Value = serde_json::from_str(text.as_str().unwrap()).unwrap_or_else(|error| panic!("{error}: {text}"));
    let days = value["days"].as_array().unwrap();
    assert!(days.len() == 3 && days.iter().all(|day| (1..=31).contains(&day.as_u64().unwrap())), "{value}");
    assert!(["°C", "kelvin"].contains(&value["unit"].as_str().unwrap()) && value["ok"].is_boolean(), "{value}");
}

fn chat(more: Value) -> Value {
    with(&json!({"messages": [{"role": "user", "content": "a"}], "seed": 1, "max_tokens": 400}), more)
}

fn in_schema() -> Value {
    chat(json!({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema()}}}))
}

#[test]
fn a_schema_gives_the_same_valid_answers_through_preemption_and_restart() {
    let answers = |server: &Server| -> Vec<Value> {
        let reply = server.post(CHAT, with(&in_schema(), json!({"n": 6, "max_tokens": 100}))).json();
        reply["choices"].as_array().unwrap().iter().map(|choice| choice["message"]["content"].clone()).collect()
    };
    let calm = answers(&Server::start("qwen3", ""));
    calm.iter().for_each(assert_fits_schema);

    let troubled = Server::start("qwen3", "--kv-tokens 128 --inject panic,rank=0,step=9");
    assert_eq!(answers(&troubled), calm);
    assert!(troubled.metric("preemptions_total") > 0.0 && troubled.metric("rank_restarts_total") == 1.0);
}

#[test]
fn each_kind_of_constraint_holds_under_each_of_its_names() {
    let server = Server::start("qwen3", "");
    for constraint in [
        json!({"structured_outputs": {"choice": ["x1", "x2"]}}),
        json!({"structured_outputs": {"regex": "x[12]"}}),
        json!({"structured_outputs": {"grammar": "start: \"x\" (\"1\" | \"2\")"}}),
        json!({"grammar": "root ::= \"x\" digit\ndigit ::= [1-2]"}),
        json!({"guided_choice": ["x1", "x2"]}),
        json!({"regex": "x(1|2)"}),
    ] {
        let choice =
            server.post(COMPLETIONS, with(&json!({"prompt": "a"}), constraint.clone())).json()["choices"][0].take();
        assert!(["x1", "x2"].contains(&choice["text"].as_str().unwrap()), "{constraint}: {choice}");
        assert_eq!(choice["finish_reason"], "stop");
    }
}

#[test]
fn a_grammar_starts_after_the_reasoning() {
    let server = Server::start("qwen3", "");
    let thinking = json!({"chat_template_kwargs": {"enable_thinking": true}, "logit_bias": {"501": 5}, "n": 4});
    let reply = server.post(CHAT, with(&in_schema(), thinking)).json();
    let messages: Vec<&Value> = reply["choices"].as_array().unwrap().iter().map(|choice| &choice["message"]).collect();
    messages.iter().for_each(|message| assert_fits_schema(&message["content"]));
    assert!(messages.iter().any(|message| message["reasoning"].as_str().is_some_and(|text| text.len() > 3)), "{reply}");
}

#[test]
fn a_named_call_is_enforced_in_the_format_that_the_template_shows() {
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": schema()}});
    let named = json!({"type": "function", "function": {"name": "plan"}});
    let request = chat(json!({"tools": [tool("other"), tool("plan")], "tool_choice": named, "return_token_ids": true}));
    for (hint, start) in [
        ("tools <tool_call>", "<tool_call>\n{\"name\": \"plan\", \"arguments\": {"),
        ("tools <tool_call> <function= <parameter=", "<tool_call>\n<function=plan>\n<parameter=unit>\n"),
        ("tools <|start_header_id|> \"parameters\"", "{\"name\": \"plan\", \"parameters\": {"),
        ("", "<tool_call>[{\"name\": \"plan\""),
    ] {
        let folder = copy_of("qwen3");
        let template = format!("{{# {hint} #}}{{{{ messages[-1].content }}}}");
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        let server = Server::listening(&mut stepwatch("serve", folder.path(), "")).ready();
        let choice = server.post(CHAT, &request).json()["choices"][0].take();
        let written = server.post("/detokenize", json!({"tokens": choice["token_ids"]})).json();
        assert!(written["prompt"].as_str().unwrap().starts_with(start), "{written}");
        let call = &choice["message"]["tool_calls"][0]["function"];
        assert_eq!(json!([call["name"], choice["finish_reason"]]), json!(["plan", "tool_calls"]), "{choice}");
        assert_fits_schema(&call["arguments"]);

        let chunks: Vec<Value> = server.stream(CHAT, &request).collect();
        assert_eq!(joined(&chunks, "/choices/0/delta/tool_calls/0/function/arguments"), call["arguments"]);
    }
}

fn constrained(constraint: Value) -> Value {
    json!({"prompt": "a", "max_tokens": 8, "structured_outputs": constraint})
}

#[test]
fn deep_and_wide_grammars_are_answered_and_one_past_a_budget_gets_a_400() {
    let server = Server::start("qwen3", "");
    let link = |index: usize| json!({"$ref": format!("#/$defs/M{}", index % 400)});
    let model = |index: usize| json!({"type": "object", "properties": {"a": link(index + 1), "b": link(index * 7)}});
    let models: Value = (0..400).map(|index| (format!("M{index}"), model(index))).collect();
    let linked = server.post(COMPLETIONS, constrained(json!({"json": {"$ref": "#/$defs/M0", "$defs": models}}))).json();
    assert!(linked["choices"][0]["text"].as_str().unwrap().starts_with('{'), "{linked}");

    let choices: Vec<String> = (0..2_100).map(|index| format!("c{index}")).collect();
    let chosen = server.post(COMPLETIONS, constrained(json!({"choice": choices}))).json();
    assert!(choices.iter().any(|choice| chosen["choices"][0]["text"] == *choice), "{chosen}");

    let error = server.post(COMPLETIONS, constrained(json!({"regex": "a?".repeat(60_000)}))).error(400);
    assert_eq!(error["param"], "structured_outputs");
    assert!(error["message"].as_str().unwrap().contains("too many optional parts"), "{error}");
}

#[test]
fn a_mask_past_its_budget_ends_that_request_with_a_400() {
    let server = Server::start("qwen3", "");
    // The first mask is cheap. A later one runs out of the lexer's fuel, which does not depend on the machine's load.
    let regex = format!("~{}a{{200}}", "(a*b*)*".repeat(500));
    let error = server.post(COMPLETIONS, with(&constrained(json!({"regex": regex})), json!({"seed": 1}))).error(400);
    assert!(error["message"].as_str().unwrap().starts_with("the output could not be constrained"), "{error}");
    assert!(error["message"].as_str().unwrap().contains("too complex or ambiguous"), "{error}");
    server.post(COMPLETIONS, constrained(json!({"regex": "x"}))).json();
}
