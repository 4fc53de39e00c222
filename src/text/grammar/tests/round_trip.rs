//! The round trip of a call, in every format, with an independent validator as the judge.
//!
//! Valid arguments, as the template writes them, are allowed by the grammar and parsed back the same. Whatever the grammar
//! allows is parsed into valid arguments.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Map, Value, json};

use super::{END_OF_TURN, Grammar, accepts, byte_token, compile, compile_call, one_tool};
use crate::text::template::ChatTemplate;
use crate::text::tools::tests::collect;
use crate::text::{CallFormat, CallParser, OutputFormat, ReasoningSplit};

const FORMATS: [CallFormat; 4] = [CallFormat::Hermes, CallFormat::Xml, CallFormat::Llama, CallFormat::Listed];

/// A schema, and a value that fits it.
type Example = (Value, Value);

fn is_valid(schema: &Value, value: &Value) -> bool {
    let mut compiler = boon::Compiler::new();
    compiler.enable_format_assertions();
    compiler.add_resource("urn:schema", schema.clone()).unwrap();
    let mut schemas = boon::Schemas::new();
    let index = compiler.compile("urn:schema", &mut schemas).unwrap();
    schemas.validate(value, index).is_ok()
}

fn written(format: CallFormat, arguments: &Value) -> String {
    let source = match format {
        CallFormat::Hermes => "<tool_call>\n{\"name\": \"f\", \"arguments\": {{ arguments | tojson }}}\n</tool_call>",
        CallFormat::Llama => r#"{"name": "f", "parameters": {{ arguments | tojson }}}"#,
        CallFormat::Listed => {
            return format!("<tool_call>{}</tool_call>", json!([{"name": "f", "arguments": arguments}]));
        }
        CallFormat::Xml => {
            "<tool_call>\n<function=f>\n{% for key, value in arguments | items %}<parameter={{ key }}>\n\
             {{ value | tojson if value is mapping or (value is sequence and value is not string) else value | string }}\n\
             </parameter>\n{% endfor %}</function>\n</tool_call>"
        }
    };
    ChatTemplate::new(source, &BTreeMap::new()).unwrap().render(&json!({"arguments": arguments})).unwrap()
}

/// The arguments of the one call in `text`, which must be the same when streamed.
fn parsed(format: CallFormat, schema: &Value, text: &str) -> Value {
    let characters: Vec<&str> = text.split_inclusive(|_| true).collect();
    let [whole, streamed] = [false, true].map(|is_streamed| {
        let (rest, calls) = collect(CallParser::new(format, one_tool(schema.clone()), is_streamed, true), &characters);
        assert_eq!((rest.as_str(), calls.len()), ("", 1), "{text}");
        serde_json::from_str::<Value>(&calls[0]["f ".len()..]).unwrap_or_else(|error| panic!("{error}: {}", calls[0]))
    });
    assert_eq!(whole, streamed, "{text}");
    whole
}

fn texts() -> impl Strategy<Value = String> {
    #[rustfmt::skip]
    let pieces = select(vec![
        "a", "Zé", "🦀", " ", "\n", "\r\n", "\t", "\0", "\x7f", "\"", "'", "\\", "/", "<", ">", "&amp;", "12", "null", "True", "[", "{}",
        "x</parameter>", "\n</parameter>\nx", "<parameter=a>", "</function>", "</tool_call>", "<tool_call>", "\u{2028}",
    ]);
    prop::collection::vec(pieces, 0..5).prop_map(|pieces| pieces.concat())
}

fn strings() -> impl Strategy<Value = Example> {
    let with = |rules: Value, text: &str| (super::merged(json!({"type": "string"}), rules), Value::from(text));
    let by_length = move |text: String| {
        let length = text.chars().count();
        with(json!({"minLength": length.saturating_sub(1), "maxLength": length}), &text)
    };
    let of_format = select(vec![
        ("date", "2024-02-29"),
        ("date-time", "2026-12-31T23:59:59.5+01:00"),
        ("time", "08:00:00Z"),
        ("duration", "P1DT2H"),
        ("email", "a.b+c@example.org"),
        ("hostname", "a-b.example"),
        ("ipv4", "10.0.0.255"),
        ("ipv6", "fe80::1:2"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000"),
        ("uri", "https://example.org:80/a%20b?c=d#e"),
        ("file-path", "a b"),
    ]);
    prop_oneof![
        texts().prop_map(move |text| with(json!({}), &text)),
        texts().prop_map(by_length),
        texts().prop_map(move |text| with(json!({"pattern": "^ab", "maxLength": 99}), &format!("ab{text}"))),
        texts().prop_map(move |text| with(json!({"pattern": "[\\n\"]\\d"}), &format!("{text}\n7{text}"))),
        texts().prop_map(move |text| with(json!({"enum": ["other one", text]}), &text)),
        texts().prop_map(move |text| with(json!({"not": {"const": "b"}}), &text)),
        of_format.prop_map(move |(format, text)| with(json!({"format": format}), text)),
    ]
}

fn scalars() -> impl Strategy<Value = Example> {
    let fractions = || select(vec![0.0, 0.5, 1.0, 0.00001, 1.5e-7, 0.1234567890123456]);
    prop_oneof![
        4 => strings(),
        1 => any::<i64>().prop_map(|number| (json!({"type": "integer"}), number.into())),
        1 => (-3..40).prop_map(|number: i32| (json!({"type": "integer", "minimum": -9, "exclusiveMaximum": 120, "multipleOf": 3}), (3 * number).into())),
        1 => fractions().prop_map(|number| (json!({"type": "number", "minimum": 0, "maximum": 1}), number.into())),
        1 => fractions().prop_map(|number| (json!({"type": "number", "minimum": 0}), (number * 1e20).into())),
        1 => fractions().prop_map(|number| (json!({"enum": [number, u64::MAX, [1, {"a": null}]]}), number.into())),
        1 => any::<Option<bool>>().prop_map(|flag| (json!({"type": ["boolean", "null"]}), flag.into())),
    ]
}

/// Its members come in another order than the schema's, and some are left out.
fn objects(values: impl Strategy<Value = Example>) -> impl Strategy<Value = Example> {
    let names = Just(vec!["a", "ab", "é \"", "x>y", "type"]).prop_shuffle();
    let members = prop::collection::vec((values, 0..3), 0..4);
    (names, members, 0..5).prop_map(|(names, members, kind)| {
        let members: Vec<(&str, (Example, i32))> = names.into_iter().zip(members).collect();
        let properties: Map<_, _> =
            members.iter().map(|(name, ((schema, _), _))| (name.to_string(), schema.clone())).collect();
        let required: Vec<_> =
            members.iter().filter(|(_, (_, presence))| *presence == 0).map(|(name, _)| name).collect();
        let mut value: Value = members
            .iter()
            .rev()
            .filter(|(_, (_, presence))| *presence < 2)
            .map(|(name, ((_, value), _))| (*name, value.clone()))
            .collect();
        let plain = json!({"type": "object", "properties": properties, "required": required});
        let count = value.as_object().unwrap().len();
        let more = match kind {
            0 => json!({"additionalProperties": false}),
            1 => json!({"additionalProperties": false, "minProperties": count, "maxProperties": count}),
            2 => json!({"additionalProperties": {"type": "integer"}, "patternProperties": {"^k": {"type": "string"}}}),
            3 => return (json!({"allOf": [plain, {"propertyNames": {"maxLength": 4}}]}), value),
            _ => json!({}),
        };
        if kind == 2 {
            value = super::merged(json!({"k1": "5", "z": 5}), value);
        }
        (super::merged(plain, more), value)
    })
}

fn tagged_union(first: Example, second: Example) -> Example {
    let option =
        |tag: &str, schema: &Value| json!({"type": "object", "properties": {"v": schema, "tag": {"const": tag}}});
    (json!({"oneOf": [option("second", &second.0), option("first", &first.0)]}), json!({"v": first.1, "tag": "first"}))
}

fn values() -> impl Strategy<Value = Example> {
    scalars().prop_recursive(2, 8, 3, |inner| {
        let list = |((schema, value), count): (Example, usize)| (json!({"type": "array", "items": schema, "maxItems": 3}), vec![value; count].into());
        let tuple = |(first, second): (Example, Example)| {
            (json!({"type": "array", "prefixItems": [first.0, second.0], "items": false, "minItems": 1}), json!([first.1, second.1]))
        };
        let optional = |(schema, value): Example| {
            let is_like_null = ["null", "None"].iter().any(|word| value == *word);
            (json!({"anyOf": [{"not": {}}, schema, if is_like_null { json!(false) } else { json!({"type": "null"}) }]}), value)
        };
        prop_oneof![
            (inner.clone(), 0..4_usize).prop_map(list),
            (inner.clone(), inner.clone()).prop_map(tuple),
            inner.clone().prop_map(optional),
            (inner.clone(), inner.clone()).prop_map(|(first, second)| tagged_union(first, second)),
            objects(inner),
        ]
    })
}

fn arguments() -> impl Strategy<Value = Example> {
    let behind_reference =
        |(schema, value)| (json!({"allOf": [{"$ref": "#/$defs/it"}], "$defs": {"it": schema}}), value);
    prop_oneof![
        4 => objects(values()),
        1 => objects(values()).prop_map(behind_reference),
        1 => (values(), values()).prop_map(|(first, second)| tagged_union(first, second)),
    ]
}

/// Writes what it may of `wanted`, as a model does, and then tries to end. It is `None` if it has not ended soon after.
fn steered(grammar: &Grammar, wanted: &str, picks: &[Index]) -> Option<String> {
    let mut guide = grammar.guide(ReasoningSplit::answering(), Box::new(|_| true));
    let closers = "\"]}\n</parameter>\n</function>\n</tool_call>".bytes().cycle().take(200);
    let mut text: Vec<u8> = Vec::new();
    for (byte, pick) in wanted.bytes().chain(closers).zip(picks.iter().cycle()) {
        let mask = guide.allowed().unwrap_or_else(|error| panic!("{error} after {}", text.escape_ascii())).unwrap();
        let allowed: Vec<u8> =
            (0..=u8::MAX).filter(|&byte| byte_token(byte).is_some_and(|token| mask.allows(token))).collect();
        if mask.allows(END_OF_TURN) {
            return Some(String::from_utf8(text).unwrap());
        }
        let byte = if allowed.contains(&byte) { byte } else { *pick.get(&allowed) };
        guide.accept(byte_token(byte).unwrap()).unwrap();
        text.push(byte);
    }
    None
}

/// Each digit, and now and then a letter, becomes another.
fn garbled(text: &str, picks: &[Index]) -> String {
    let garble = |(character, pick): (char, &Index)| match character {
        '0'..='9' if pick.index(2) == 0 => *pick.get(&['0', '2', '3', '9', '-', '.']),
        _ if pick.index(24) == 0 => *pick.get(&['a', '"', ',', '\n', '1', '}', ':']),
        _ => character,
    };
    text.chars().zip(picks.iter().rev().cycle()).map(garble).collect()
}

proptest! {
    #![proptest_config(crate::testing::seeded(160))]

    #[test]
    fn valid_arguments_are_allowed_and_parsed_back_the_same((schema, value) in arguments(), format in select(&FORMATS[..])) {
        prop_assert!(is_valid(&schema, &value));
        let text = written(format, &value);
        prop_assert_eq!(accepts(&compile_call(format, schema.clone()).unwrap(), &text), Ok(true), "{}", text);
        prop_assert_eq!(parsed(format, &schema, &text), value, "{}", text);
    }
}

// These compute a mask for every byte, so they have fewer cases.
proptest! {
    #![proptest_config(crate::testing::seeded(64))]

    #[test]
    fn whatever_the_grammar_of_a_call_allows_is_valid(
        (schema, value) in arguments(),
        (_, other) in arguments(),
        format in select(&FORMATS[..]),
        picks in prop::collection::vec(any::<Index>(), 97),
    ) {
        let grammar = compile_call(format, schema.clone()).unwrap();
        for wanted in [written(format, &other), garbled(&written(format, &value), &picks)] {
            if let Some(text) = steered(&grammar, &wanted, &picks) {
                prop_assert!(is_valid(&schema, &parsed(format, &schema, &text)), "{}", text);
            }
        }
    }

    #[test]
    fn whatever_the_grammar_of_an_answer_allows_is_valid((schema, value) in values(), picks in prop::collection::vec(any::<Index>(), 97)) {
        let grammar = compile(&OutputFormat::Json(schema.clone())).unwrap();
        let wanted = ChatTemplate::new("{{ value | tojson }}", &BTreeMap::new()).unwrap().render(&json!({"value": value})).unwrap();
        if let Some(text) = steered(&grammar, &garbled(&wanted, &picks), &picks) {
            prop_assert!(is_valid(&schema, &serde_json::from_str(&text).unwrap()), "{}", text);
        }
    }
}
