//! A body's JSON, read in memory that is in proportion to its size.
//!
//! A `Value` takes 72 bytes, and two bytes of JSON can spell one. So the prompt, which may be
//! millions of token ids, is left as text, and the other values are counted before they are built.

use std::fmt;

use axum::http::StatusCode;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::server::http::ApiError;

pub(super) const MAX_VALUES: usize = 100_000;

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
            self.fields.insert(name, serde_json::from_str(json.get()).map_err(Error::custom)?);
        }
        Ok(self)
    }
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
