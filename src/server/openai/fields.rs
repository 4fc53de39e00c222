//! Reading a request's JSON: the whole body as a [`Document`], and then each object's [`Fields`].

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use axum::http::StatusCode;
use regex::{Captures, Regex};
use serde::de::{DeserializeOwned, Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::server::http::ApiError;

/// The most JSON values in a body, besides its prompt.
pub(super) const MAX_VALUES: usize = 100_000;
/// A longer name cannot be a misspelling of any field of ours, so it is not compared with them.
const MAX_NAME_BYTES: usize = 64;
/// Gateways add these fields, which must not be taken for misspellings of ours.
const GATEWAY_FIELDS: [&str; 1] = ["models"];

/// A JSON object in which null counts as absent and every error names its field.
pub(super) struct Fields {
    /// The path to this object, with a dot at its end unless it is the whole body.
    prefix: String,
    map: Map<String, Value>,
    /// Every name that has been asked for, whether or not it was there.
    known: Vec<String>,
}

impl Fields {
    pub fn top_level(map: Map<String, Value>) -> Self {
        Self { prefix: String::new(), map, known: Vec::new() }
    }

    /// The object found at `path`.
    pub fn nested(path: String, value: Value) -> Result<Self, ApiError> {
        match value {
            Value::Object(map) => Ok(Self { prefix: path + ".", map, known: Vec::new() }),
            _ => Err(ApiError::invalid(&path, "must be an object")),
        }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn invalid(&self, name: &str, problem: impl fmt::Display) -> ApiError {
        ApiError::invalid(&self.path(name), problem)
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.known.push(name.to_owned());
        self.take_foreign(name)
    }

    /// Takes a field of another server, whose name is never offered as the one that was meant.
    pub fn take_foreign(&mut self, name: &str) -> Option<Value> {
        self.map.swap_remove(name).filter(|value| !value.is_null())
    }

    pub fn take_if_false(&mut self, name: &str) -> bool {
        self.map.get(name) == Some(&Value::Bool(false)) && self.take(name).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.map.is_empty()
    }

    /// Refuses a field that was not taken and whose name is nearly that of one that was asked for. Call it last.
    pub fn refuse_misspelt(&self) -> Result<(), ApiError> {
        let known: Vec<(&String, String)> = self.known.iter().map(|name| (name, letters(name))).collect();
        for (name, value) in &self.map {
            if name.len() > MAX_NAME_BYTES || is_blank(value) || GATEWAY_FIELDS.contains(&name.as_str()) {
                continue;
            }
            let given = letters(name);
            let near = known.iter().filter_map(|(meant, known)| Some((typos(&given, known)?, meant)));
            if let Some((_, meant)) = near.min() {
                return Err(ApiError::misnamed(&self.path(name), &self.path(meant)));
            }
        }
        Ok(())
    }

    /// The fields not taken.
    pub fn into_rest(self) -> Map<String, Value> {
        self.map
    }

    fn read<T>(
        &mut self,
        name: &str,
        kind: &str,
        read: impl FnOnce(Value) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        self.take(name)
            .map(|value| read(value).ok_or_else(|| self.invalid(name, format!("must be {kind}"))))
            .transpose()
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>, ApiError> {
        self.read(name, "true or false", |value| value.as_bool())
    }

    pub fn number(&mut self, name: &str) -> Result<Option<f32>, ApiError> {
        self.read(name, "a number", |value| Some(value.as_f64()? as f32))
    }

    pub fn string(&mut self, name: &str) -> Result<Option<String>, ApiError> {
        self.read(name, "a string", |value| serde_json::from_value(value).ok())
    }

    pub fn integer<T: TryFrom<i128>>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        self.read(name, "a whole number that fits in 64 bits", |value| whole(&value))
    }

    pub fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, ApiError> {
        let kind = match range.end() {
            &usize::MAX => format!("a whole number, at least {}", range.start()),
            end => format!("a whole number from {} to {end}", range.start()),
        };
        self.read(name, &kind, |value| whole(&value).filter(|count| range.contains(count)))
    }

    /// An absent object reads as an empty one.
    pub fn object(&mut self, name: &str) -> Result<Fields, ApiError> {
        Self::nested(self.path(name), self.take(name).unwrap_or_else(|| Map::new().into()))
    }

    /// Up to `max_items` items, of which a single one may come without the brackets.
    pub fn list<T>(
        &mut self,
        name: &str,
        max_items: usize,
        items: &str,
        read: impl FnMut(Value) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        let list = self.read(name, &format!("a list of at most {max_items} {items}"), |value| match value {
            Value::Array(list) if list.len() > max_items => None,
            Value::Array(list) => list.into_iter().map(read).collect(),
            single => [single].into_iter().map(read).collect(),
        });
        Ok(list?.unwrap_or_default())
    }
}

/// Languages with one number type, and config files read as floats, write 16 as `16.0`.
pub(super) fn whole<T: TryFrom<i128>>(value: &Value) -> Option<T> {
    let number = value.as_number()?;
    let from_float = || number.as_f64().filter(|float| float.fract() == 0.0).map(|float| float as i128);
    number.as_i128().or_else(from_float)?.try_into().ok()
}

/// Whether there is nothing in `value` but nulls and empty strings, lists and objects.
pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_blank),
        _ => false,
    }
}

/// A name without its case and separators, so that `maxTokens` and `max-tokens` are the same.
fn letters(name: &str) -> String {
    name.chars().filter(|character| character.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The edits from `given` to `known`, if they are few enough for a slip. A short name is one edit from
/// many real words, such as `model` from `mode`, so only its plural or singular counts.
fn typos(given: &str, known: &str) -> Option<usize> {
    let allowed = match known.len() {
        12.. => 2,
        6.. => 1,
        2.. if given.trim_end_matches('s') == known.trim_end_matches('s') => 1,
        _ => 0,
    };
    if given.len().abs_diff(known.len()) > allowed {
        return None;
    }
    Some(strsim::osa_distance(given, known)).filter(|&edits| edits <= allowed)
}

/// A body's JSON, read in memory that is in proportion to its size.
///
/// A `Value` takes 72 bytes, and two bytes of JSON can spell one. So the prompt, which may be
/// millions of token ids, is left as text, and the other values are counted before they are built.
#[derive(Default)]
pub(super) struct Document<'a> {
    pub prompt: Option<&'a RawValue>,
    pub fields: Map<String, Value>,
}

impl<'a> Document<'a> {
    /// The content type is not looked at, because `curl -d` sends the wrong one. serde_json refuses
    /// nesting deeper than 128.
    pub fn parse(body: &'a [u8]) -> Result<Self, ApiError> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let unreadable = |cause| format!("the body cannot be read as a JSON object: {cause}");
        let mut document: Self =
            serde_json::from_slice(body).map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, unreadable(cause)))?;
        document.merge_extra_body();
        Ok(document)
    }

    /// OpenAI's SDK moves the fields of its `extra_body` argument to the top level, over any that are
    /// there. Other clients send the argument as it is. One with a prompt is left to be refused.
    fn merge_extra_body(&mut self) {
        if let Some(Value::Object(extra)) = self.fields.get_mut("extra_body")
            && !extra.contains_key("prompt")
        {
            let extra = std::mem::take(extra);
            self.fields.extend(extra);
        }
    }
}

impl<'a> Deserialize<'a> for Document<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'a> Visitor<'a> for Document<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut entries: M) -> Result<Self, M::Error> {
        let mut values = 0;
        while let Some((name, json)) = entries.next_entry::<String, &RawValue>()? {
            if name == "prompt" {
                self.prompt = Some(json);
                continue;
            }
            values += count_values(json.get());
            if values > MAX_VALUES {
                return Err(Error::custom(format!("it has over {MAX_VALUES} values besides the prompt")));
            }
            self.fields.insert(name, from_json(json.get()).map_err(Error::custom)?);
        }
        Ok(self)
    }
}

/// Reads half of a surrogate pair as U+FFFD. JSON allows one, and JavaScript leaves one where it cuts a string in an emoji.
pub(super) fn from_json<T: DeserializeOwned>(json: &str) -> serde_json::Result<T> {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r"\\\\|\\u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}|(\\u[dD][89a-fA-F][[:xdigit:]]{2})",
        )
        .expect("the expression is valid")
    });
    let replaced = |escape: &Captures| escape.get(1).map_or(&escape[0], |_| r"\ufffd").to_owned();
    serde_json::from_str(json).or_else(|_| serde_json::from_str(&ESCAPE.replace_all(json, replaced)))
}

/// The values in valid JSON, with an empty list or object counted twice.
pub(super) fn count_values(json: &str) -> usize {
    let mut count = 1;
    let mut in_string = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_counted_and_punctuation_in_strings_is_not() {
        assert_eq!(count_values(r#"[1, {"a,": "[\",{\\", "b": [2]}]"#), 6);
    }
}
