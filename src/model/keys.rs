//! Taking checked values out of `config.json`.

use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::config::Config;

/// A JSON object in which null counts as absent, and every error names its key.
#[derive(Clone, Copy)]
pub(super) struct Keys<'a>(pub &'a Value);

impl Keys<'_> {
    pub fn optional<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>, String> {
        serde_json::from_value(self.0[key].clone()).map_err(|cause| format!("{key}: {cause}"))
    }

    pub fn required<T: DeserializeOwned>(self, key: &str) -> Result<T, String> {
        self.optional(key)?.ok_or_else(|| format!("{key} is missing"))
    }

    pub fn flag(self, key: &str) -> Result<bool, String> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    pub fn size(self, key: &str, default: Option<usize>, range: RangeInclusive<usize>) -> Result<usize, String> {
        let size = self.optional(key)?.or(default).ok_or_else(|| format!("{key} is missing"))?;
        if !range.contains(&size) {
            return Err(format!("{key} is {size}; it must be from {} to {}", range.start(), range.end()));
        }
        Ok(size)
    }

    pub fn head_dim(self, key: &str, default: Option<usize>) -> Result<usize, String> {
        self.whole_vectors(key, default, Config::MAX_HEAD_DIM)
    }

    pub fn whole_vectors(self, key: &str, default: Option<usize>, most: usize) -> Result<usize, String> {
        match self.size(key, default, 16..=most)? {
            size if size.is_multiple_of(16) => Ok(size),
            size => Err(format!("{key} is {size}; it must be a multiple of 16")),
        }
    }

    pub fn positive(self, key: &str, default: Option<f64>) -> Result<f64, String> {
        match self.optional(key)?.or(default) {
            Some(number) if (number as f32).is_normal() && number > 0.0 => Ok(number),
            Some(number) => Err(format!("{key} is {number}; it must be positive and fit in 32 bits")),
            None => Err(format!("{key} is missing")),
        }
    }
}
