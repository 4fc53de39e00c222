//! What identifies a request.

use std::hash::{BuildHasher, RandomState};

/// What is known of a request as it arrives. The choices of one request share it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RequestInfo {
    /// The id that its client can quote. It may be the client's own text.
    pub id: String,
    /// The id in the reply's body, which finds the request too.
    pub response_id: Option<String>,
    /// The prompt's length, where that is known before admission.
    pub prompt_tokens: Option<usize>,
}

impl RequestInfo {
    /// The longest id that is kept.
    pub const MAX_ID_LEN: usize = 128;

    /// With the client's own `id`, if that is 1 to 128 visible ASCII characters.
    pub fn with_id(id: &str) -> Option<Self> {
        let is_valid = (1..=Self::MAX_ID_LEN).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
        is_valid.then(|| Self { id: id.to_owned(), ..Self::default() })
    }

    pub(crate) fn has_id(&self, id: &str) -> bool {
        self.id == id || self.response_id.as_deref() == Some(id)
    }
}

/// With a random id.
impl Default for RequestInfo {
    fn default() -> Self {
        let random = RandomState::new();
        let id = format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1));
        Self { id, response_id: None, prompt_tokens: None }
    }
}
