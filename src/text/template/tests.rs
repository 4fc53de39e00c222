use serde_json::json;

use super::*;

fn render(source: &str, variables: serde_json::Value) -> Result<String, Error> {
    ChatTemplate::new(source, &[("eos_token".to_owned(), "</s>".to_owned())].into())?.render(&variables)
}

#[test]
fn tojson_writes_what_python_writes() {
    let value = json!({"x": {"z": "<é & 'b'>", "a": [1, null]}});
    assert_eq!(render("{{ x | tojson }}", value).unwrap(), r#"{"z": "<é & 'b'>", "a": [1, null]}"#);
    assert_eq!(render("{{ [1] | tojson(indent=4) }}", json!({})).unwrap(), "[\n    1\n]");
}

#[test]
fn has_what_published_templates_use() {
    let source = "\
{% macro shout(text, mark='!') %}{{ text.rstrip('.') ~ mark }}{% endmacro %}
{% set found = namespace(last=none) %}
{% for message in messages[::-1] %}
    {% if message.content is string and message.content.startswith('<') %}
        {% set found.last = loop.nextitem.content %}
        {% break %}
    {% endif %}
{% endfor %}
{{ shout(found.last) }}{{ bos_token }}{{ eos_token if tools is none and not missing }}{{ strftime_now('%%') }}";
    let messages = json!({"messages": [{"content": "a<b."}, {"content": "<c>"}, {"content": "d"}]});
    assert_eq!(render(source, messages).unwrap(), "a<b!</s>%");
}

#[test]
fn a_raised_exception_and_a_bad_time_format_are_errors() {
    assert_eq!(render("{{ raise_exception('No user') }}", json!({})).unwrap_err().detail(), Some("No user"));
    assert!(render("{{ strftime_now('%Q') }}", json!({})).is_err());
}

/// Each right side is what transformers renders.
#[test]
fn what_minijinja_does_otherwise_is_rendered_as_in_jinja() {
    let cases = [
        ("a\n  {% generation %}\nb\n  {% endgeneration %}\nc {%- generation -%} d {%+ endgeneration %}", "a\nb\ncd "),
        ("{{ '{% generation %}' }}{% generation %}{% set z = 1 %}{% endgeneration %}{{ z }}", "{% generation %}"),
        ("{{ tools is iterable }} {{ 'a' is sequence }} {{ {} is sequence }}", "False True True"),
        ("{{ 1e-5 }} {{ 1e16|string }} {{ [1e-7, 2.0]|tojson }}", "1e-05 1e+16 [1e-07, 2.0]"),
        ("{{ {'b': 'é', 'a': []}|tojson(true, sort_keys=true, separators=(',', ':')) }}", r#"{"a":[],"b":"\u00e9"}"#),
        ("{{ 'éab'.find('b') }} {{ 'abab'.index('a', 1) }} {{ 'a,b,c'.rsplit(',', 1) }}", "2 2 ['a,b', 'c']"),
        ("{{ ' a b  c '.split(maxsplit=1) }} {{ 'a:b'.partition(':')[2] }}", "['a', 'b  c '] b"),
        ("{{ ''|default('z', boolean=true) }} {{ '\x1ca '|trim }}", "z a"),
    ];
    for (source, expected) in cases {
        assert_eq!(render(source, json!({})).unwrap(), expected, "{source}");
    }
}

#[test]
fn loops_that_a_request_drives_are_limited_in_work_and_in_output() {
    let refusal = |source, variables| render(source, variables).unwrap_err().detail().unwrap().to_owned();
    let nested = "{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}";
    assert_eq!(refusal(nested, json!({"n": 4_000})), "they take it over 10000000 steps");
    let repeated = "{% for a in range(n) %}{{ text }}{% endfor %}";
    assert_eq!(refusal(repeated, json!({"n": 17, "text": "a".repeat(1 << 20)})), "they make it write over 16 MiB");
}
