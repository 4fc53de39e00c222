//! Calls in each format, however the stream is cut.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{CallFormat, CallParser, Tool, ToolChoice, ToolUse};

fn parse(format: CallFormat, pieces: &[&str]) -> Value {
    let properties = json!({"s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": ["boolean", "null"]}});
    let tool = Tool {
        name: "f".into(),
        parameters: json!({"properties": properties}),
        is_strict: false,
        definition: Value::Null,
    };
    let tools = ToolUse { offered: [tool].into(), choice: ToolChoice::Auto, allowed: None, is_parallel: true };
    let mut parser = CallParser::new(format, tools);
    let mut text = String::new();
    let mut arguments = Vec::new();
    for (index, piece) in pieces.iter().enumerate() {
        let (more, calls) = parser.push(piece, index + 1 == pieces.len());
        text += &more;
        arguments.extend(calls.iter().map(|call| serde_json::from_str::<Value>(&call.arguments).unwrap()));
    }
    json!([text, arguments])
}

fn cases() -> Vec<(CallFormat, &'static str, Value)> {
    let calls = vec![
        (
            CallFormat::Hermes,
            "Sure é.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"</tool_call>\"}}\n</tool_call>\n<tool_call>{\"name\": \"f\"}</tool_call>\n",
            json!(["Sure é.", [{"s": "</tool_call>"}, {}]]),
        ),
        (CallFormat::Hermes, r#"<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}"#, json!(["", [{"n": 1}]])),
        (
            CallFormat::Hermes,
            r#"<tool_call>{"name": "f"</tool_call> <tool_call>{"name": "f"}</tool_call> done"#,
            json!([r#"<tool_call>{"name": "f"</tool_call> done"#, [{}]]),
        ),
        (
            CallFormat::Listed,
            r#"<tool_call>[{"name": "f", "arguments": {"n": 1}}, {"name": "f"}]</tool_call>"#,
            json!(["", [{"n": 1}, {}]]),
        ),
        (
            CallFormat::Llama,
            r#" {"name": "f", "parameters": {"n": 1}}; {"name": "f", "parameters": {}}"#,
            json!(["", [{"n": 1}, {}]]),
        ),
        (
            CallFormat::Xml,
            "<tool_call>\n<function=f>\n<parameter=s>\n12\n\n</parameter>\n<parameter=n>\n12\n</parameter>\n<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>",
            json!(["", [{"s": "12\n", "n": 12, "b": true}]]),
        ),
    ];
    let malformed = [
        (CallFormat::Hermes, "a < b <tool_ca"),
        (CallFormat::Hermes, " <tool_call>{\"name\": \"g\"}</tool_call> \n"),
        (CallFormat::Hermes, "<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"cut sh"),
        (CallFormat::Xml, "<tool_call><function=f><parameter=s>x</function></tool_call>"),
        (CallFormat::Llama, r#"{"answer": 4}"#),
        (CallFormat::Llama, r#"Try {"name": "f", "parameters": {}}"#),
    ];
    calls.into_iter().chain(malformed.map(|(format, text)| (format, text, json!([text, []])))).collect()
}

/// Work that grew with the square of an answer's length would take hours here.
#[test]
fn a_long_answer_is_read_once() {
    let repeats = 200_000;
    let start = r#"<tool_call>{"name": "f", "arguments": {"s": ""#;
    for piece in ["some words ", "</tool_call>"] {
        let pieces = [vec![" "; repeats], vec![start], vec![piece; repeats], vec![r#""}}</tool_call>"#]].concat();
        assert_eq!(parse(CallFormat::Hermes, &pieces), json!(["", [{"s": piece.repeat(repeats)}]]));
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(512))]

    #[test]
    fn any_output_gives_the_same_in_pieces_as_whole(
        format in prop::sample::select(vec![CallFormat::Hermes, CallFormat::Xml, CallFormat::Llama]),
        pieces in prop::collection::vec(prop::sample::select(vec![
            "<tool_call>", "</tool_call>", "<tool", "_call>", "</tool", r#"{"name": "f""#, r#", "arguments": {"s": ""#, "}",
            "\"", "\\", " ", "\n", "é", "[", "<function=f>", "</function>", "<parameter=s>", "</parameter>",
        ]), 1..16),
    ) {
        prop_assert_eq!(parse(format, &pieces), parse(format, &[&pieces.concat()]));
    }

    #[test]
    fn any_split_gives_the_same_calls_and_a_malformed_one_comes_back_as_text(
        (format, text, expected) in prop::sample::select(cases()),
        cuts in prop::collection::vec(any::<prop::sample::Index>(), 0..60),
    ) {
        let mut cuts: Vec<usize> = cuts.iter().map(|cut| text.floor_char_boundary(cut.index(text.len()))).chain([0, text.len()]).collect();
        cuts.sort_unstable();
        let pieces: Vec<&str> = cuts.windows(2).map(|ends| &text[ends[0]..ends[1]]).collect();
        prop_assert_eq!(parse(format, &pieces), expected);
    }
}
