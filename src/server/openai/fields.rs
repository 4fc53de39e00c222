//! A JSON object in which null counts as absent and every error names its field.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::server::error::ApiError;

pub(super) struct Fields {
    /// The path to this object, with a dot at its end unless it is the whole body.
    prefix: String,
    map: Map<String, Value>,
}

impl Fields {
    pub fn top_level(map: Map<String, Value>) -> Self {
        Self { prefix: String::new(), map }
    }

    /// The object found at `path`.
    pub fn nested(path: String, value: Value) -> Result<Self, ApiError> {
        match value {
            Value::Object(map) => Ok(Self { prefix: path + ".", map }),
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
        self.map.swap_remove(name).filter(|value| !value.is_null())
    }

    pub fn take_if_false(&mut self, name: &str) -> bool {
        self.map.get(name) == Some(&Value::Bool(false)) && self.take(name).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.map.is_empty()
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
