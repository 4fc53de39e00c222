//! Grammars at and past their budgets, and random ones.

mod round_trip;

use std::path::Path;
use std::sync::LazyLock;

use proptest::prelude::*;
use serde_json::{Map, Value, json};

use super::{COMPILE_STACK_BYTES, CompileBudget, Grammar, GrammarCompiler, OutputFormat};
use crate::text::{CallFormat, ReasoningSplit, Tokenizer, Tool, ToolChoice, ToolUse};

const VOCAB_SIZE: usize = 512;
const END_OF_TURN: u32 = 498;

static TOKENIZER: LazyLock<Tokenizer> =
    LazyLock::new(|| Tokenizer::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/qwen3")).unwrap());
static COMPILER: LazyLock<GrammarCompiler> = LazyLock::new(|| GrammarCompiler::new(&TOKENIZER, VOCAB_SIZE).unwrap());

/// Only the compile gets a large stack. Masks, clones and drops run on the test's own.
fn on_compile_thread<T: Send>(compile: impl FnOnce(&CompileBudget) -> T + Send) -> T {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(COMPILE_STACK_BYTES);
        thread.spawn_scoped(scope, || compile(&CompileBudget::new(&|| false))).unwrap().join().unwrap()
    })
}

fn compile(format: &OutputFormat) -> Result<Grammar, String> {
    on_compile_thread(|budget| COMPILER.answer(format, 1, budget))
}

fn one_tool(parameters: Value) -> ToolUse {
    let tool = Tool { name: "f".into(), parameters, is_strict: true, definition: Value::Null };
    ToolUse { offered: [tool].into(), choice: ToolChoice::Required, allowed: None, is_parallel: false }
}

fn compile_call(format: CallFormat, parameters: Value) -> Result<Grammar, String> {
    on_compile_thread(|budget| COMPILER.calls(format, &one_tool(parameters), None, 1, budget))
}

fn byte_token(byte: u8) -> Option<u32> {
    static TOKENS: LazyLock<[Option<u32>; 256]> = LazyLock::new(|| {
        std::array::from_fn(|byte| (0..VOCAB_SIZE as u32).find(|&token| TOKENIZER.token_bytes(token) == [byte as u8]))
    });
    TOKENS[usize::from(byte)]
}

fn merged(mut first: Value, second: Value) -> Value {
    first.as_object_mut().unwrap().extend(second.as_object().unwrap().clone());
    first
}

/// Whether `text` is a whole answer.
fn accepts(grammar: &Grammar, text: &str) -> Result<bool, String> {
    let mut guide = grammar.guide(ReasoningSplit::answering(), Box::new(|_| true));
    for byte in text.bytes() {
        let token = byte_token(byte).unwrap();
        if !guide.allowed()?.unwrap().allows(token) {
            return Ok(false);
        }
        guide.accept(token)?;
    }
    Ok(guide.allowed()?.unwrap().allows(END_OF_TURN))
}

#[track_caller]
fn assert_language(format: OutputFormat, accepted: &[&str], rejected: &[&str]) {
    let grammar = compile(&format).unwrap();
    accepted.iter().for_each(|text| assert_eq!(accepts(&grammar, text), Ok(true), "{text}"));
    rejected.iter().for_each(|text| assert_eq!(accepts(&grammar, text), Ok(false), "{text}"));
}

#[track_caller]
fn assert_refused(compiled: Result<Grammar, String>, cause: &str) {
    let error = compiled.err().unwrap_or_else(|| panic!("it compiled, but should fail with {cause:?}"));
    assert!(error.contains(cause), "{error:?} should have {cause:?}");
}

fn numbered(count: usize, value: impl Fn(usize) -> Value) -> Map<String, Value> {
    (0..count).map(|index| (format!("m{index}"), value(index))).collect()
}

fn reference(index: usize) -> Value {
    json!({"$ref": format!("#/$defs/m{index}")})
}

/// Definitions that each lead to the next, and end in an integer.
fn chain(count: usize, link: impl Fn(Value) -> Value) -> OutputFormat {
    let definition = |index| if index == count { json!({"type": "integer"}) } else { link(reference(index + 1)) };
    OutputFormat::Json(json!({"$ref": "#/$defs/m0", "$defs": numbered(count + 1, definition)}))
}

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|index| line(index) + "\n").collect()
}

#[test]
fn the_deepest_grammars_within_the_limits_compile() {
    let object = |next| json!({"type": "object", "properties": {"a": next}});
    assert_language(chain(3_000, object), &[r#"{"a": {"a": {}}}"#], &[r#"{"a": 1}"#]);
    let nested = |next| (0..30).fold(next, |inner, _| json!({"type": "array", "items": inner}));
    assert_language(chain(250, nested), &["[[[]]]"], &["[1]"]);

    let doubling =
        |next: Value| json!({"properties": {"a": merged(next.clone(), json!({"type": "object"})), "b": next}});
    assert_language(chain(40, doubling), &[r#"{"a": {"b": {}}}"#], &[r#"{"a": 1}"#]);

    let rules = lines(1_500, |index| format!("r{index} ::= \"a\" r{}", index + 1));
    let grammar = OutputFormat::Grammar(format!("root ::= r0\n{rules}r1500 ::= \"b\""));
    assert_language(grammar, &[&("a".repeat(1_500) + "b")], &["ab"]);
    let groups = lines(790, |index| format!("r{index}: {}r{}{}", "(".repeat(24), index + 1, ")".repeat(24)));
    assert_language(OutputFormat::Grammar(format!("start: r0\n{groups}r790: \"b\"")), &["b"], &["a"]);
    let rules = lines(18_000, |index| format!("r{index:x}:r{:x}", index + 1));
    assert_language(OutputFormat::Grammar(format!("start: r0\n{rules}r{:x}: \"b\"", 18_000)), &["b"], &["a"]);
    let terminals = lines(500, |index| format!("T{index}: \"a\" T{} | \"b\"", index + 1));
    let grammar = format!("start: W\nW: /[a-z]+/ & ~T0\n{terminals}T500: \"c\"");
    assert_language(OutputFormat::Grammar(grammar), &["aaz"], &["aab"]);
}

#[test]
fn a_grammar_past_a_budget_is_refused_with_the_cause() {
    let optional = |count| numbered(count, |_| json!({"type": "null"}));
    let doubled = lines(60, |index| format!("T{index}: T{0} T{0}", index + 1));
    let nested = lines(2_000, |index| format!("T{index}: \"a\" T{} | \"b\"", index + 1));
    let groups = lines(1_000, |index| format!("r{index}: {}r{}{}", "(".repeat(24), index + 1, ")".repeat(24)));
    let chained_pattern = json!({"type": "string", "minLength": 1, "pattern": "a?".repeat(20_000)});
    let patterns: Value = (0..30).map(|index| json!({"pattern": format!("a{index}")})).collect();
    let searched = |index| json!({"pattern": "^(ab)+$", "minLength": 110, "maxLength": 9_000 + index});
    let ranged = |index: u64| json!({"minimum": index + (1 << 50), "maximum": index + (1 << 52)});
    let divisors = json!({"allOf": [{"multipleOf": 86_400}, {"multipleOf": 1_000_000}]});
    let empty_intersection = r#"start: T
        T: "x" | "y" (/[ab]*a[ab]{40}/ & ~/[ab]*a[ab]{40}c?/)"#;
    for (format, cause) in [
        (OutputFormat::Regex("a?".repeat(60_000)), "too many optional parts"),
        (OutputFormat::Regex(r"\w".repeat(100_000)), "its regular expressions"),
        (OutputFormat::Regex(format!("(?i){}", r"[\s\S]".repeat(1_000))), "its regular expressions"),
        (OutputFormat::Json(chained_pattern.clone()), "too many optional parts"),
        (OutputFormat::Grammar(format!("start: %json {chained_pattern}")), "too many optional parts"),
        (OutputFormat::Json(json!({"properties": optional(5_000)})), "2000 optional properties"),
        (OutputFormat::Json(json!({"properties": optional(1_000), "minProperties": 2})), "minProperties"),
        (OutputFormat::Json(json!({"patternProperties": optional(1_000)})), "too large"),
        (OutputFormat::Json(json!({"type": "string", "allOf": patterns})), "too many patterns"),
        (OutputFormat::Json(json!({"prefixItems": Value::from_iter((0..4_000).map(searched))})), "too complex"),
        (OutputFormat::Json(json!({"anyOf": Value::from_iter((0..4_400).map(ranged))})), "too complex"),
        (OutputFormat::Json(json!({"uniqueItems": true})), "uniqueItems"),
        (OutputFormat::Json(json!({"multipleOf": 0.53})), "multipleOf 0.53"),
        (OutputFormat::Json(divisors), "multipleOf 86400 with 1000000"),
        (chain(40, |next| json!({"anyOf": [next, next]})), "its subschemas"),
        (chain(400, |next| (0..30).fold(next, |inner, _| json!({"items": inner}))), "10000 levels"),
        (OutputFormat::Json(json!({"type": "object", "$ref": "#"})), "circular $ref"),
        (OutputFormat::Grammar(format!("start: T0\n{doubled}T60: \"a\"")), "terminals expand"),
        (OutputFormat::Grammar(format!("start: T0\n{nested}T2000: \"a\"")), "512 levels"),
        (OutputFormat::Grammar(format!("start: r0\n{groups}r1000: \"b\"")), "20000 rules"),
        (OutputFormat::Grammar(format!("start: {}\na: \"x\"", "a? ".repeat(60_000))), "20000 rules"),
        (OutputFormat::Json(json!({"type": "string", "const": 1})), "no text can"),
        (OutputFormat::Json(json!({"multipleOf": 4_000_000_000_u32})), "multipleOf 4000000000"),
        (OutputFormat::Grammar(empty_intersection.into()), "too complex"),
        (OutputFormat::Grammar("start: a::0\na::_: a::incr(_) | \"x\"".into()), "parametric"),
    ] {
        assert_refused(compile(&format), cause);
    }
}

#[test]
fn schemas_as_generators_write_them_are_within_the_budgets() {
    let states = |prefix: usize| (0..200).map(|index| format!("{prefix}-{index}")).collect::<Vec<_>>();
    let part = |index: usize| json!({"type": "object", "properties": {format!("p{index}"): {"enum": states(index)}}});
    let inherited = json!({"allOf": (0..10).map(reference).collect::<Vec<_>>(), "$defs": numbered(10, part)});
    assert_language(OutputFormat::Json(inherited), &[r#"{"p3": "3-7"}"#], &[r#"{"p3": "4-7"}"#]);

    let node = json!({"$anchor": "node", "type": "object", "properties": {
        "a": {"allOf": [{"$ref": "#/$defs/List%5BNode%5D"}], "description": "as Pydantic 1 writes it"},
        "b": {"anyOf": [{"$ref": "#node"}, {"type": "null"}], "default": null},
        "c": {"$ref": "https://example.com/tree.json"},
    }});
    let tree = json!({"$id": "https://example.com/tree.json", "$ref": "#node", "$defs": {"List[Node]": node}});
    assert_language(OutputFormat::Json(tree), &[r#"{"a": {"b": {"c": {}}}}"#], &[r#"{"b": 1}"#]);

    let classes = ["[a-z]", "[A-Z]", r"\d", "[!?]"].map(|class| json!({"pattern": class}));
    let password = json!({"type": "string", "maxLength": 8, "allOf": classes});
    assert_language(OutputFormat::Json(password), &[r#""aB3!""#], &[r#""aB3""#]);

    let link = |next| json!({"$ref": format!("#/$defs/m{}", next % 20), "nullable": true, "x-order": 1});
    let model = |index: usize| json!({"type": "object", "properties": numbered(3, |step| link(index + step))});
    let open_api = json!({"$ref": "#/$defs/m0", "deprecated": true, "$defs": numbered(20, model)});
    assert_language(OutputFormat::Json(open_api), &[r#"{"m0": {"m2": {}}}"#], &[r#"{"m0": 1}"#]);

    let double = json!({"type": "number", "minimum": f64::MIN, "maximum": f32::MAX});
    assert_language(OutputFormat::Json(double), &["-12345678901234567.5", "0.25"], &[]);
    for cents in 1..=50 {
        let price = json!({"type": "number", "multipleOf": f64::from(cents) / 100.0});
        let multiple = (f64::from(3 * cents) / 100.0).to_string();
        let multiple = if cents % 10 == 0 { multiple } else { format!("{:.2}", f64::from(3 * cents) / 100.0) };
        assert_language(OutputFormat::Json(price), &[&multiple], &["0.001"]);
    }

    let wide = json!({"properties": numbered(700, |_| json!({"type": "null"})), "type": "object"});
    assert_language(OutputFormat::Json(wide), &[r#"{"m0": null, "m699": null}"#], &[]);
}

#[test]
fn a_tool_that_no_grammar_can_hold_is_the_only_one_that_takes_any_object() {
    let tool = |name: &str, property: Value| Tool {
        name: name.into(),
        parameters: json!({"type": "object", "properties": {"a": property}}),
        is_strict: false,
        definition: Value::Null,
    };
    let offered =
        [tool("held", json!({"enum": [1]})), tool("free", json!({"type": "array", "uniqueItems": true}))].into();
    let tools = ToolUse { offered, ..one_tool(Value::Null) };
    let grammar = on_compile_thread(|budget| COMPILER.calls(CallFormat::Llama, &tools, None, 1, budget)).unwrap();
    let allows = |name| accepts(&grammar, &format!(r#"{{"name": "{name}", "parameters": {{"a": 2}}}}"#));
    assert_eq!([allows("held"), allows("free")], [Ok(false), Ok(true)]);
}

#[test]
fn the_options_of_a_one_of_are_kept_apart_or_else_refused() {
    let answer = |options: Value| OutputFormat::Json(json!({"oneOf": options}));
    let needs = |name: &str| json!({"type": "object", "properties": {name: {"type": "null"}}, "required": [name]});
    assert_language(
        answer(json!([needs("a"), needs("b")])),
        &[r#"{"a": null}"#, r#"{"b": null}"#],
        &[r#"{"a": null, "b": null}"#],
    );
    let list = |kind: &str| json!({"type": "array", "items": {"type": kind}});
    assert_language(answer(json!([list("null"), list("integer")])), &["[null]", "[1]"], &["[]"]);
    let texts = json!([{"type": "string", "pattern": "a"}, {"type": "string", "maxLength": 1}]);
    assert_language(answer(texts), &[r#""ab""#, r#""b""#], &[r#""a""#, r#""bb""#]);
    assert_refused(compile(&answer(json!([{"type": "integer"}, {"type": "number"}]))), "use anyOf");
}

#[test]
fn a_range_of_fractions_has_just_the_numbers_between_its_bounds() {
    let bounds = [-85.0511, -1.0, -0.5, 0.0, 1e-6, 2.5e-5, 0.95, 1.0, 1.5, 99.99, 3e17];
    #[rustfmt::skip]
    let texts = [
        "-86", "-85.0511", "-85.0", "-1", "-0.50", "-0", "0", "0.0", "1e-06", "2e-05", "3e-05", "0.10", "0.9", "0.950", "0.951",
        "1", "1.0", "1.49", "1.5", "99.9", "100", "1e+16", "3e+17", "3.1e+17",
    ];
    for (index, &min) in bounds.iter().enumerate() {
        for (&max, keys) in bounds[index + 1..]
            .iter()
            .zip([["minimum", "exclusiveMaximum"], ["exclusiveMinimum", "maximum"]].iter().cycle())
        {
            let grammar = compile(&OutputFormat::Json(json!({"type": "number", keys[0]: min, keys[1]: max}))).unwrap();
            for text in texts {
                let number: f64 = text.parse().unwrap();
                let is_inside =
                    if keys[0] == "minimum" { min <= number && number < max } else { min < number && number <= max };
                assert_eq!(accepts(&grammar, text), Ok(is_inside), "{text} for {keys:?} {min} and {max}");
            }
        }
    }
    let tenths = json!({"type": "number", "multipleOf": 0.1, "exclusiveMinimum": 0, "exclusiveMaximum": 0.5});
    assert_language(OutputFormat::Json(tenths), &["0.1", "0.4"], &["0", "0.0", "0.5"]);
}

#[test]
fn a_record_with_listed_keys_has_no_comma_after_the_last() {
    let record = json!({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "required": ["a"]});
    assert_language(
        OutputFormat::Json(record),
        &[r#"{"a": 1, "b": 2}"#],
        &[r#"{"a": 1, "b": 2, "#, r#"{"a": 1, "c": 2}"#],
    );
}

#[test]
fn a_compile_stops_once_its_client_has_left() {
    let checks = std::cell::Cell::new(0);
    let leaves_midway = || checks.replace(checks.get() + 1) >= 10;
    assert_refused(
        COMPILER.answer(&OutputFormat::Regex("a+".into()), 1, &CompileBudget::new(&leaves_midway)),
        "client left",
    );
    assert_eq!(checks.get(), 11);
}

#[test]
fn a_mask_past_its_budget_in_time_or_memory_is_an_error() {
    let ambiguous = compile(&OutputFormat::Grammar("root ::= s\ns ::= s s | [a-z ]".into())).unwrap();
    let error = accepts(&ambiguous, &"a".repeat(5_000)).unwrap_err();
    assert!(error.contains("ambiguous: its tokens keep taking"), "{error}");
    let mut sibling = ambiguous.guide(ReasoningSplit::answering(), Box::new(|_| true));
    assert!(sibling.accept(TOKENIZER.token_id("a").unwrap()).is_err(), "the choices share one budget");

    let counted = OutputFormat::Regex("[a-z]{0,5000}".into());
    let for_choices = |choices| on_compile_thread(|budget| COMPILER.answer(&counted, choices, budget)).unwrap();
    assert_eq!(accepts(&for_choices(1), &"a".repeat(1_000)), Ok(true));
    let error = accepts(&for_choices(1_024), &"a".repeat(1_000)).unwrap_err();
    assert!(error.contains("512 KiB for each choice"), "{error}");

    let mut guide = for_choices(1).guide(ReasoningSplit::answering(), Box::new(|bytes| bytes == 0));
    let letter = TOKENIZER.token_id("a").unwrap();
    let error = (0..1_000).try_for_each(|_| guide.allowed().and_then(|_| guide.accept(letter))).unwrap_err();
    assert!(error.contains("no memory left"), "{error}");

    let words =
        OutputFormat::Choice((0..20_000_u32).map(|word| format!("{:08x}", word.wrapping_mul(2_654_435_761))).collect());
    assert_refused(on_compile_thread(|budget| COMPILER.answer(&words, 512, budget)), "1024 KiB for each choice");
}

#[test]
fn big_integers_are_exact_or_refused() {
    let range =
        |kind, min: Value, max: Value| OutputFormat::Json(json!({"type": kind, "minimum": min, "maximum": max}));
    assert_language(
        range("integer", i64::MIN.into(), i64::MAX.into()),
        &["0", "9223372036854775807", "-9223372036854770001"],
        &["9223372036854775808", "-9223372036854775809"],
    );
    assert_language(
        range("integer", 0.into(), u64::MAX.into()),
        &["9223372036854775807"],
        &["-1", "18446744073709551616"],
    );
    assert_language(range("number", i64::MIN.into(), i64::MAX.into()), &["1.5"], &["9223372036854775808"]);
    assert_language(range("integer", 0.into(), 999999999999999999_u64.into()), &["7"], &["1000000000000000000"]);
    assert_language(OutputFormat::Json(json!({"const": 9007199254740991_u64})), &["9007199254740991"], &[]);

    let id = 1234567890123456789_u64;
    assert_language(OutputFormat::Json(json!({"enum": [id]})), &["1234567890123456789"], &["1234567890123456800"]);
    for schema in [json!({"const": {"id": [1e20]}}), json!({"type": "integer", "minimum": id}), json!({"const": 1e30})]
    {
        assert_refused(compile(&OutputFormat::Json(schema.clone())), "beyond 2^53");
        assert_refused(compile_call(CallFormat::Hermes, json!({"properties": {"id": schema}})), "beyond 2^53");
    }
    let int64 = json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX});
    let call = compile_call(CallFormat::Xml, json!({"properties": {"id": {"enum": [id]}, "n": int64}})).unwrap();
    let parameters = format!("<parameter=id>\n{id}\n</parameter>\n<parameter=n>\n-5\n</parameter>\n");
    assert_eq!(accepts(&call, &format!("<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>")), Ok(true));
}

#[test]
fn thousands_of_choices_work_and_one_may_be_empty_or_start_another() {
    let choices = (0..12_000).map(|index| format!("c{index}")).chain([String::new(), "é \"/\\\n".into()]);
    assert_language(OutputFormat::Choice(choices.collect()), &["c1", "c11999", "", "é \"/\\\n"], &["c", "c12000"]);
}

#[test]
fn only_a_rule_defined_with_it_makes_a_grammar_gbnf() {
    for grammar in [
        "start: \"a::=b\"",
        "start: /a::=b/",
        "// not ::= GBNF\n# nor ::= this\nstart: \"a\" OP \"b\" // ::=\nOP: \"::=\"",
        "%import common.WS // ::=\nstart: \"a::=b\"",
        "# note: GBNF\r\n\r\nroot # note: \"a/b\"\r\n  ::= \"a::=b\"\r\n",
    ] {
        assert_language(OutputFormat::Grammar(grammar.into()), &["a::=b"], &["a"]);
    }
}

fn counts() -> impl Strategy<Value = Value> {
    prop::sample::select(vec![
        json!(0),
        json!(1),
        json!(3),
        json!(u32::MAX),
        json!(u64::MAX),
        json!(i64::MIN),
        json!(0.5),
    ])
}

fn schemas() -> impl Strategy<Value = Value> {
    let counted = vec![
        "minItems",
        "maxItems",
        "minLength",
        "maxLength",
        "minProperties",
        "minimum",
        "maximum",
        "multipleOf",
        "const",
    ];
    let leaves = prop_oneof![
        (0..3_usize).prop_map(reference),
        prop::sample::select(vec!["object", "array", "string", "integer"]).prop_map(|kind| json!({"type": kind})),
        prop::sample::select(vec![
            json!({"$ref": "#"}),
            json!({"enum": ["a", 1]}),
            json!({"pattern": "^a+$"}),
            json!(true)
        ]),
        (prop::sample::select(counted), counts()).prop_map(|(key, count)| json!({key: count})),
    ];
    leaves.prop_recursive(4, 16, 3, |inner| {
        (0..7, inner.clone(), inner).prop_map(|(kind, first, second)| match (kind, first, second) {
            (0, first, second) => json!({"anyOf": [first, second]}),
            (1, first, second) => json!({"allOf": [first, second]}),
            (2, first, second) => json!({"properties": {"a": first, "b": second}, "required": ["a"]}),
            (3, first, second) => json!({"prefixItems": [first], "items": second}),
            (4, first, second) => json!({"patternProperties": {"^a": first}, "additionalProperties": second}),
            (_, Value::Object(first), Value::Object(second)) => first.into_iter().chain(second).collect(),
            (_, first, _) => first,
        })
    })
}

fn grammar_texts() -> impl Strategy<Value = String> {
    #[rustfmt::skip]
    let pieces = prop::sample::select(vec![
        "\"a\"", "\"é\"", "a", "a", "B", " ", "|", "(a)", "*", "+", "?", "{2}", "{0,2000000000}", "[a-z]", "/a*/", ".",
        "(", ")", "\"", "/", "\\", "<", "é", "}", "#", "\n", "::=", ":", "~", "&", "%json {}", "%json", "%lark {", "_",
    ]);
    let body = || prop::collection::vec(pieces.clone(), 0..4).prop_map(|pieces| pieces.join(" "));
    (prop::sample::select(vec![("start", ":"), ("root", "::=")]), body(), body())
        .prop_map(|((root, is), first, second)| format!("{root} {is} a {first}\na {is} \"a\" {second}\nB {is} \"b\""))
}

/// A grammar either fails with a message, or gives masks whose tokens it then takes.
fn assert_sound(compiled: Result<Grammar, String>, picks: &[prop::sample::Index]) {
    let follow = |grammar: Grammar| {
        let mut guide = grammar.guide(ReasoningSplit::answering(), Box::new(|_| true));
        for pick in picks {
            let mask = guide.allowed()?.unwrap();
            let allowed: Vec<u32> = (0..VOCAB_SIZE as u32).filter(|&token| mask.allows(token)).collect();
            let token = *pick.get(&allowed);
            if TOKENIZER.stop_tokens().contains(&token) {
                break;
            }
            guide.accept(token).unwrap();
        }
        Ok(())
    };
    if let Err(error) = compiled.and_then(follow) {
        assert!(!error.contains("NoExtension"), "{error}");
        assert!(!error.is_empty() && !error.contains("panic") && !error.contains("within"), "{error}");
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(128))]

    #[test]
    fn any_schema_gives_masks_or_an_error(
        root in schemas(),
        definitions in prop::collection::vec(schemas(), 3),
        is_tool: bool,
        picks: [prop::sample::Index; 6],
    ) {
        let definitions = numbered(3, |index| definitions[index].clone());
        let schema = json!({"type": "object", "properties": {"a": root}, "required": ["a"], "$defs": definitions});
        let compiled = if is_tool { compile_call(CallFormat::Xml, schema) } else { compile(&OutputFormat::Json(schema)) };
        assert_sound(compiled, &picks);
    }

    #[test]
    fn any_lark_or_gbnf_gives_masks_or_an_error(text in grammar_texts(), picks: [prop::sample::Index; 6]) {
        assert_sound(compile(&OutputFormat::Grammar(text)), &picks);
    }
}
