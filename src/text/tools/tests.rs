//! Calls in each format, however the stream is cut.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{CallFormat, CallParser, CallPart, Tool, ToolChoice, ToolUse};

fn tools() -> ToolUse {
    let text = json!({"type": "string"});
    let properties = json!({
        "s": text, "n": {"type": "integer"}, "b": {"type": ["boolean", "null"]}, "list": {"type": "array", "items": text},
        "either": {"anyOf": [{"type": "integer", "minimum": 10}, text]}, "mode": {"enum": ["None", "on", null]},
    });
    let option =
        |kind: &str| json!({"properties": {"id": {"type": kind}, "kind": {"const": kind}}, "required": ["kind"]});
    let schemas =
        [("f", json!({"properties": properties})), ("union", json!({"oneOf": [option("string"), option("integer")]}))];
    let tool = |(name, parameters): (&str, Value)| Tool {
        name: name.into(),
        parameters,
        is_strict: false,
        definition: Value::Null,
    };
    ToolUse { offered: schemas.map(tool).into(), choice: ToolChoice::Auto, allowed: None, is_parallel: true }
}

/// The text, and each call as `name arguments`, with an ellipsis if it never ended.
pub(in crate::text) fn collect(mut parser: CallParser, pieces: &[&str]) -> (String, Vec<String>) {
    let mut text = String::new();
    let mut calls: Vec<String> = Vec::new();
    for (index, piece) in pieces.iter().enumerate() {
        let (more, parts) = if index + 1 == pieces.len() { parser.finish(piece, false) } else { parser.push(piece) };
        text += &more;
        for CallPart { index, name, arguments, is_last } in parts {
            calls.extend(name.map(|name| format!("{name} …")));
            assert_eq!((index + 1, calls[index].pop()), (calls.len(), Some('…')));
            calls[index] += &(arguments + if is_last { "" } else { "…" });
        }
    }
    (text, calls)
}

fn parse(format: CallFormat, is_streamed: bool, pieces: &[&str]) -> Value {
    json!(collect(CallParser::new(format, tools(), is_streamed, false), pieces))
}

fn xml(name: &str, values: &[(&str, &str)]) -> String {
    let parameters: String =
        values.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).collect();
    format!("<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>")
}

fn json_cases() -> Vec<(CallFormat, &'static str, Value)> {
    use CallFormat::{Hermes, Listed, Llama};
    vec![
        (
            Hermes,
            "Sure é.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"</tool_call>\"}}\n</tool_call>\n<tool_call>{\"name\": \"f\"}</tool_call>\n",
            json!(["Sure é.", [r#"f {"s":"</tool_call>"}"#, "f {}"]]),
        ),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}"#, json!(["", [r#"f {"n":1}"#]])),
        (
            Hermes,
            r#"<tool_call>{"arguments": {"n": 1.50}, "name": "g"}</tool_call> ok"#,
            json!([" ok", [r#"g {"n":1.50}"#]]),
        ),
        (
            Hermes,
            "<tool_call>{'name': 'f', 'arguments': {'s': 'a\nb',}\n</tool_call>",
            json!(["", [r#"f {"s":"a\nb"}"#]]),
        ),
        (Listed, r#"<tool_call>[{"name": "f", "arguments": {}]</tool_call>"#, json!(["", ["f {}"]])),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": {}}}</tool_call>"#, json!(["", ["f {}"]])),
        (
            Hermes,
            r#"<tool_call>{"name": "f"</tool_call> <tool_call>{"name": "f"}</tool_call> done"#,
            json!([r#"<tool_call>{"name": "f"</tool_call> done"#, ["f {}"]]),
        ),
        (
            Listed,
            r#"<tool_call>[{"name": "f", "arguments": {"n": 1}}, {"name": "f"}]</tool_call>"#,
            json!(["", [r#"f {"n":1}"#, "f {}"]]),
        ),
        (
            Llama,
            r#" {"name": "f", "parameters": {"n": 1}}; {"name": "g", "parameters": {}}"#,
            json!(["", [r#"f {"n":1}"#, "g {}"]]),
        ),
    ]
}

fn xml_cases() -> Vec<(String, Value)> {
    let whole = xml("f", &[("s", "a"), ("n", "5")]);
    let tagged = "x</parameter>y\n</parameter>\nz\n<parameter=other>\n</function>\n</tool_call>\n<parameter=s>";
    let calls = [
        (xml("f", &[("s", "12\n"), ("n", "12"), ("b", "True")]), r#"f {"s":"12\n","n":12,"b":true}"#.to_owned()),
        (xml("f", &[("n", "123456789012345678901234567890")]), r#"f {"n":123456789012345678901234567890}"#.into()),
        (xml("f", &[("n", ""), ("b", ""), ("s", ""), ("list", "['a']")]), r#"f {"b":null,"s":"","list":["a"]}"#.into()),
        (xml("f", &[("either", "5"), ("mode", "None")]), r#"f {"either":"5","mode":"None"}"#.into()),
        (xml("f", &[("either", "50"), ("mode", "\"on\"")]), r#"f {"either":50,"mode":"on"}"#.into()),
        (xml("f", &[("s", tagged)]), format!("f {}", json!({"s": tagged}))),
        (xml("union", &[("id", "7"), ("kind", "string")]), r#"union {"kind":"string","id":"7"}"#.into()),
        (xml("union", &[("id", "7"), ("kind", "integer")]), r#"union {"kind":"integer","id":7}"#.into()),
        (xml("unknown", &[("a", "7"), ("b", "007")]), r#"unknown {"a":7,"b":"007"}"#.into()),
    ];
    let slips = [
        whole.replacen("</parameter>\n", "", 1),
        whole.replace("5\n</parameter>", "5"),
        whole.replace("<tool_call>\n", ""),
        whole.replace("</function>\n", ""),
        whole.replace("\n</tool_call>", ""),
        whole.replace('\n', ""),
        whole.replace("=s>", "=\"s\">"),
    ];
    let plain = r#"f {"s":"a","n":5}"#;
    let slips = slips.into_iter().flat_map(|slip| {
        [
            (format!("Look.\n{slip}"), json!(["Look.", [plain]])),
            (format!("{slip}\n{whole}"), json!(["", [plain, plain]])),
        ]
    });
    calls.into_iter().map(|(text, call)| (text, json!(["", [call]]))).chain(slips).collect()
}

fn cases() -> Vec<(CallFormat, String, Value)> {
    let texts = [
        (CallFormat::Hermes, "a < b <tool_ca"),
        (CallFormat::Hermes, "Use <tool_call> tags. \n"),
        (CallFormat::Xml, "Write <function=f> and\n<function=not a name>"),
        (CallFormat::Llama, r#"{"name": "Ann"}"#),
        (CallFormat::Llama, r#" {"name": "f", "age": 4}"#),
        (CallFormat::Llama, r#"Try {"name": "f", "parameters": {}}"#),
    ];
    let of_json = json_cases().into_iter().chain(texts.map(|(format, text)| (format, text, json!([text, []]))));
    let of_xml = xml_cases().into_iter().map(|(text, expected)| (CallFormat::Xml, text, expected));
    of_json.map(|(format, text, expected)| (format, text.to_owned(), expected)).chain(of_xml).collect()
}

#[test]
fn a_call_gives_the_same_whole_and_a_character_at_a_time_streamed_or_not() {
    for (format, text, expected) in cases() {
        let characters: Vec<&str> = text.split_inclusive(|_| true).collect();
        for (is_streamed, pieces) in
            [(false, &[text.as_str()][..]), (true, &[text.as_str()]), (false, &characters), (true, &characters)]
        {
            assert_eq!(parse(format, is_streamed, pieces), expected, "{text}");
        }
    }
}

#[test]
fn a_call_that_goes_wrong_is_text_unless_a_stream_has_had_its_start() {
    for (format, text, start) in [
        (CallFormat::Hermes, r#"<tool_call>{"name": "f", "arguments": {"s": "cut sh"#, r#"f {"s":"cut sh…"#),
        (CallFormat::Hermes, r#"<tool_call>{"name": "f", "arguments": {"n": 1 2}}</tool_call>"#, r#"f {"n":1…"#),
        (CallFormat::Xml, "<tool_call>\n<function=f>\n<parameter=s>\ncut short", r#"f {"s":"cut short…"#),
        (CallFormat::Xml, "<tool_call>\n<function=f>\n<parameter=list>\n[\"a\", \"b", r#"f {"list":["a","b…"#),
    ] {
        assert_eq!(parse(format, false, &[text]), json!([text, []]));
        assert_eq!(parse(format, true, &[text]), json!(["", [start]]));
    }
}

#[test]
fn a_call_that_is_cut_off_after_a_value_is_not_taken_for_whole() {
    let text = "<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n";
    assert_eq!(
        CallParser::new(CallFormat::Xml, tools(), false, false).finish(text, true),
        (text.to_owned(), Vec::new())
    );
}

/// Work that grew with the square of an answer's length would take hours here.
#[test]
fn a_long_answer_is_read_once() {
    let repeats = 200_000;
    for (format, start, end) in [
        (CallFormat::Hermes, r#"<tool_call>{"name": "f", "arguments": {"s": ""#, r#""}}</tool_call>"#),
        (CallFormat::Xml, "<tool_call>\n<function=f>\n<parameter=s>\n", "\n</parameter>\n</function>\n</tool_call>"),
    ] {
        for (piece, is_streamed) in [("some words ", true), ("</function></tool_call>", false), (" ", false)] {
            let pieces = [vec![" "; repeats], vec![start], vec![piece; repeats], vec![end]].concat();
            assert!(
                parse(format, is_streamed, &pieces)
                    == json!(["", [format!("f {}", json!({"s": piece.repeat(repeats)}))]])
            );
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(4096))]

    #[test]
    fn any_output_gives_the_same_in_pieces_as_whole_and_every_call_that_ends_is_an_object(
        format in prop::sample::select(vec![CallFormat::Hermes, CallFormat::Xml, CallFormat::Llama]),
        is_streamed: bool,
        pieces in prop::collection::vec(prop::sample::select(vec![
            "<tool_call>", "</tool_call>", "<tool", "_call>", "</tool", r#"{"name": "f""#, r#", "arguments": {"s": ""#, "}",
            "\"", "\\", " ", "\n", "é", "[", "]", "<function=f>", "</function>", "<parameter=s>", "</parameter>", "1",
            "<tool_call>\n<function=f>\n<parameter=list>\n", r#"<tool_call>{"name": "f", "arguments": {"#, "\n<parameter=n>",
        ]), 1..16),
    ) {
        let parsed = parse(format, is_streamed, &pieces);
        prop_assert_eq!(&parsed, &parse(format, is_streamed, &[&pieces.concat()]));
        for call in parsed[1].as_array().unwrap().iter().filter_map(Value::as_str) {
            let arguments = serde_json::from_str::<Value>(call.split_once(' ').unwrap().1);
            prop_assert!(arguments.is_ok_and(|arguments| arguments.is_object()) || (is_streamed && call.ends_with('…')), "{}", call);
        }
    }
}
