//! The types of JSON values, as a set.

use std::ops::{BitAnd, BitOr};

use serde_json::Value;

use super::Keywords;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kinds(u8);

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(1 << 1);
    pub const INTEGER: Self = Self(1 << 2);
    /// A number that is no integer.
    pub const FRACTION: Self = Self(1 << 3);
    pub const NUMBER: Self = Self(Self::INTEGER.0 | Self::FRACTION.0);
    pub const STRING: Self = Self(1 << 4);
    pub const ARRAY: Self = Self(1 << 5);
    pub const OBJECT: Self = Self(1 << 6);
    pub const ALL: Self = Self((1 << 7) - 1);

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::INTEGER,
            Value::Number(_) => Self::FRACTION,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// Those that a schema's own `type`, `const` and `enum` leave.
    pub(super) fn of_schema(keywords: &Keywords) -> Result<Self, String> {
        let typed = match keywords.get("type") {
            None => Self::ALL,
            Some(Value::Array(names)) => {
                names.iter().try_fold(Self::NONE, |all, name| Self::named(name).map(|one| all | one))?
            }
            Some(name) => Self::named(name)?,
        };
        let listed = match keywords.get("enum") {
            None => Self::ALL,
            Some(Value::Array(values)) => values.iter().map(Self::of).fold(Self::NONE, BitOr::bitor),
            Some(_) => return Err("enum must be a list".into()),
        };
        Ok(typed & listed & keywords.get("const").map_or(Self::ALL, Self::of))
    }

    fn named(name: &Value) -> Result<Self, String> {
        Ok(match name.as_str() {
            Some("null") => Self::NULL,
            Some("boolean") => Self::BOOLEAN,
            Some("integer") => Self::INTEGER,
            Some("number") => Self::NUMBER,
            Some("string") => Self::STRING,
            Some("array") => Self::ARRAY,
            Some("object") => Self::OBJECT,
            _ => return Err(format!("{:.100} is not a type of JSON Schema", name.to_string())),
        })
    }

    pub fn overlaps(self, other: Self) -> bool {
        self & other != Self::NONE
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl BitAnd for Kinds {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Kinds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
