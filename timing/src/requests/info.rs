//! What identifies a request.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use crate::requests::tier::Tier;
use crate::requests::trace_context::TraceContext;

/// What is known of a request as it arrives. The choices of one request share it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RequestInfo {
    /// The id that its client can quote. It may be the client's own text.
    pub id: String,
    /// The id in the reply's body, which finds the request too.
    pub response_id: Option<String>,
    /// Whose SLOs judge it. One that the monitor was not told of counts as the default tier.
    pub tier: Tier,
    /// The length of all its prompts, where that is known before admission.
    pub prompt_tokens: Option<usize>,
    /// How many choices the request has, 1 by default. It ends when that many have ended, or one is refused.
    pub choices: usize,
    /// What was asked for, as OpenTelemetry's `gen_ai.operation.name`: `chat` or `text_completion`.
    pub operation: Option<&'static str>,
    /// The client's limit on each choice's length.
    pub max_tokens: Option<usize>,
    /// Whether the reply is a stream.
    pub is_streamed: bool,
    /// The caller's trace, which the request's span joins.
    pub trace: Option<TraceContext>,
    /// How much of its intake went in waiting for its body, which is not the server's time.
    pub upload: Duration,
    /// How much of its intake went in compiling its grammar.
    pub grammar_compile: Duration,
    /// The frontend that reported its arrival, where a watcher has told them apart, and otherwise 0.
    pub(crate) frontend: u64,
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
        Self {
            id,
            response_id: None,
            tier: Tier::default(),
            prompt_tokens: None,
            choices: 1,
            operation: None,
            max_tokens: None,
            is_streamed: false,
            trace: None,
            upload: Duration::ZERO,
            grammar_compile: Duration::ZERO,
            frontend: 0,
        }
    }
}
