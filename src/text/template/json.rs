//! Python's `json.dumps`, which is transformers' `tojson`. The built-in filter escapes `<`, `>`, `&` and `'`.

use std::fmt::Write;

use minijinja::value::{Kwargs, Rest};
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

const MAX_INDENT: usize = 256;

struct Style {
    is_ascii: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    sorts_keys: bool,
}

pub fn tojson(value: &Value, positional: Rest<Value>, named: Kwargs) -> Result<String, Error> {
    let option = |index: usize, name: &str| -> Result<Value, Error> {
        Ok(named.get::<Option<Value>>(name)?.or(positional.get(index).cloned()).unwrap_or(Value::from(())))
    };
    let indent = option(1, "indent")?;
    let spaces = indent.as_usize().map(|width| " ".repeat(width.min(MAX_INDENT)));
    let indent = indent.as_str().map(str::to_owned).or(spaces);
    let separators = option(2, "separators")?;
    let separator = |index, default: &str| match separators.get_item_by_index(index) {
        Ok(given) if !given.is_undefined() => given.to_string(),
        _ => default.to_owned(),
    };
    let style = Style {
        is_ascii: option(0, "ensure_ascii")?.is_true(),
        comma: separator(0, if indent.is_some() { "," } else { ", " }),
        colon: separator(1, ": "),
        sorts_keys: option(3, "sort_keys")?.is_true(),
        indent,
    };
    let json =
        serde_json::to_value(value).map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))?;
    let mut text = String::new();
    style.write(&json, 0, &mut text);
    Ok(text)
}

impl Style {
    fn write(&self, value: &Json, depth: usize, out: &mut String) {
        match value {
            Json::Array(items) => {
                self.write_list(['[', ']'], items.iter().map(|item| (None, item)).collect(), depth, out)
            }
            Json::Object(fields) => {
                let mut entries: Vec<_> = fields.iter().map(|(key, field)| (Some(key.as_str()), field)).collect();
                if self.sorts_keys {
                    entries.sort_by_key(|&(key, _)| key);
                }
                self.write_list(['{', '}'], entries, depth, out);
            }
            Json::String(text) => self.write_string(text, out),
            Json::Number(number) if number.is_f64() => *out += &float(number.as_f64().unwrap_or_default()),
            other => *out += &other.to_string(),
        }
    }

    fn write_list(
        &self,
        [open, close]: [char; 2],
        entries: Vec<(Option<&str>, &Json)>,
        depth: usize,
        out: &mut String,
    ) {
        let new_line =
            |depth| self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        out.push(open);
        for (index, &(key, value)) in entries.iter().enumerate() {
            if index > 0 {
                *out += &self.comma;
            }
            *out += &new_line(depth + 1);
            if let Some(key) = key {
                self.write_string(key, out);
                *out += &self.colon;
            }
            self.write(value, depth + 1, out);
        }
        if !entries.is_empty() {
            *out += &new_line(depth);
        }
        out.push(close);
    }

    fn write_string(&self, text: &str, out: &mut String) {
        for character in Json::from(text).to_string().chars() {
            // The guard's mark must stay whole, to be taken out again.
            if !self.is_ascii || character < '\u{7f}' || character == crate::text::special::MARK {
                out.push(character);
                continue;
            }
            for unit in character.encode_utf16(&mut [0; 2]) {
                write!(out, "\\u{unit:04x}").expect("strings take any text");
            }
        }
    }
}

/// Rust and Python change to an exponent at the same sizes, but Python's has a sign and two digits.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e') {
        Some((digits, exponent)) => format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default()),
        None => text,
    }
}
