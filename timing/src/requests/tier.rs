//! A class of requests with SLOs of its own.

use std::fmt;
use std::str::FromStr;

const MAX_NAME_BYTES: usize = 32;

/// A tier's name, such as `chat` or `batch`. `default` and `auto` name the default tier.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Tier {
    /// Inline, so that an [`Slo`](crate::Slo) stays `Copy`. The default tier's is empty.
    name: [u8; MAX_NAME_BYTES],
    len: u8,
}

impl Tier {
    /// Whether this is the tier of requests that are in no other.
    pub fn is_default(&self) -> bool {
        self.len == 0
    }

    /// Its name.
    pub fn name(&self) -> &str {
        if self.is_default() { "default" } else { self.label() }
    }

    /// The value of the `tier` label. Prometheus takes an empty one for none.
    pub(crate) fn label(&self) -> &str {
        str::from_utf8(&self.name[..self.len.into()]).expect("a name is ASCII")
    }
}

/// Text that cannot name a [`Tier`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0:?} cannot name a tier: use 1 to {MAX_NAME_BYTES} letters, digits, - and _")]
pub struct TierError(String);

/// Case and surrounding spaces do not matter.
impl FromStr for Tier {
    type Err = TierError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.trim().to_ascii_lowercase();
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return Err(TierError(text.into()));
        }
        let mut tier = Self::default();
        if !["default", "auto"].contains(&name.as_str()) {
            tier.name[..name.len()].copy_from_slice(name.as_bytes());
            tier.len = name.len() as u8;
        }
        Ok(tier)
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tier").field(&self.name()).finish()
    }
}
