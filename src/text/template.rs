//! Chat templates, rendered as transformers renders them.

use std::fmt::Write as _;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

/// It has no file extension, which leaves HTML escaping off.
const NAME: &str = "chat_template";

pub(super) struct ChatTemplate {
    environment: Environment<'static>,
    #[cfg(feature = "server")]
    pub source: String,
}

impl ChatTemplate {
    pub fn new(source: &str, bos_token: Option<String>, eos_token: Option<String>) -> Result<Self, Error> {
        if source.trim().is_empty() {
            return Err(Error::new(ErrorKind::SyntaxError, "the chat template is empty"));
        }
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", tojson);
        environment.add_global("add_generation_prompt", true);
        // Templates ask whether these are none, which an undefined value is not.
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        for (name, token) in [("bos_token", bos_token), ("eos_token", eos_token)] {
            if let Some(token) = token {
                environment.add_global(name, token);
            }
        }
        // Jinja reads every line ending as a newline, so a file saved on Windows gives the same prompt.
        environment.add_template_owned(NAME, source.trim_start_matches('\u{feff}').replace("\r\n", "\n"))?;
        Ok(Self {
            environment,
            #[cfg(feature = "server")]
            source: source.into(),
        })
    }

    /// `variables` is an object with at least `messages`.
    pub fn render(&self, variables: &serde_json::Value) -> Result<String, Error> {
        self.environment.get_template(NAME)?.render(Serde(variables))
    }
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("{format:?} is not a time format")))?;
    Ok(text)
}

/// Python's `json.dumps(ensure_ascii=False)`. The built-in filter escapes `<`, `>`, `&` and `'`.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut json = Vec::new();
    let written = match options.get::<Option<u8>>("indent")? {
        Some(width) => {
            let indent = vec![b' '; width.into()];
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    };
    written.map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))?;
    Ok(String::from_utf8_lossy(&json).into_owned())
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(source: &str, variables: serde_json::Value) -> Result<String, Error> {
        ChatTemplate::new(source, None, Some("</s>".to_owned()))?.render(&variables)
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
}
