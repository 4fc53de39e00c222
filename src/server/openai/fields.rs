//! A JSON object in which null counts as absent and every error names its field.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::server::http::ApiError;

/// A longer name is near none of ours.
const MAX_NAME_BYTES: usize = 64;
/// Gateways' own fields whose names are close to ours.
const GATEWAY_FIELDS: [&str; 1] = ["models"];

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

    pub fn invalid(&self, name: &str, problem: impl std::fmt::Display) -> ApiError {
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

    /// Up to `most` items, of which a single one may come without the brackets.
    pub fn list<T>(
        &mut self,
        name: &str,
        most: usize,
        items: &str,
        read: impl FnMut(Value) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        let list = self.read(name, &format!("a list of at most {most} {items}"), |value| match value {
            Value::Array(list) if list.len() > most => None,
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
