//! A GGUF file's keys, with errors that name them.

use std::collections::HashMap;

use super::header::Value;

#[derive(Debug)]
pub(super) struct Keys(pub HashMap<String, Value>);

pub(super) trait FromValue<'a>: Sized {
    fn from_value(value: &'a Value) -> Option<Self>;
}

impl FromValue<'_> for usize {
    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Integer(number) = value { (*number).try_into().ok() } else { None }
    }
}

impl FromValue<'_> for f64 {
    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Float(number) = value { Some(*number).filter(|number| number.is_finite()) } else { None }
    }
}

impl FromValue<'_> for bool {
    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Flag(flag) = value { Some(*flag) } else { usize::from_value(value).map(|number| number > 0) }
    }
}

impl<'a> FromValue<'a> for &'a str {
    fn from_value(value: &'a Value) -> Option<Self> {
        if let Value::Text(text) = value { Some(text) } else { None }
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    fn from_value(value: &'a Value) -> Option<Self> {
        if let Value::List(items) = value { items.iter().map(T::from_value).collect() } else { None }
    }
}

impl Keys {
    pub fn optional<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>, String> {
        let read = |value| T::from_value(value).ok_or_else(|| format!("{key} has a value of the wrong kind"));
        self.0.get(key).map(read).transpose()
    }

    pub fn required<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T, String> {
        self.optional(key)?.ok_or_else(|| format!("{key} is missing"))
    }
}
