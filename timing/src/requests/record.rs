//! One request, explained.

use serde::{Deserialize, Serialize};

use crate::requests::cause::Cause;
use crate::requests::part::Parts;
use crate::timestamp::Timestamp;

/// Where one request's time went, and why. It serialises as `/debug/requests/ID`, and holds no text
/// of a prompt or an answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RequestRecord {
    /// Its id, which may be the client's own text.
    pub id: String,
    /// The id in the reply's body.
    pub response_id: Option<String>,
    /// An [`Outcome`](crate::Outcome)'s name, or [`Self::RUNNING`].
    pub outcome: String,
    /// The tier whose objectives judge it.
    pub tier: String,
    /// When it arrived.
    pub arrived: Timestamp,
    /// The prompt's length.
    pub prompt_tokens: u64,
    /// How many of those came from the prefix cache.
    pub cached_tokens: u64,
    /// The tokens generated.
    pub output_tokens: u64,
    /// From its arrival to its first token, if it got one.
    pub ttft_ns: Option<u64>,
    /// The longest gap between two of its tokens.
    pub max_itl_ns: Option<u64>,
    /// From its arrival to its end, or so far.
    pub e2e_ns: u64,
    /// What it was doing. They add up to `e2e_ns`.
    pub parts: Parts,
    /// The objectives that it missed, by their `slo` labels, the worst miss first.
    pub missed: Vec<String>,
    /// The cause of the worst miss, if there was one.
    pub cause: Option<Cause>,
    /// What weighed most: the `cause`, or without a miss the same inference over its whole time.
    pub factor: Cause,
    /// The rank that the `factor` names, if it names one.
    pub rank: Option<usize>,
    /// The phase, or other part of a step, that the `factor` names.
    pub phase: Option<String>,
    /// A sentence with figures.
    pub explanation: String,
}

impl RequestRecord {
    /// The `outcome` of a request that has not ended.
    pub const RUNNING: &str = "running";

    /// The `tier` of a request that is in no other.
    pub const DEFAULT_TIER: &str = "default";

    /// Whether `id` is its own or its reply's.
    pub fn has_id(&self, id: &str) -> bool {
        self.id == id || self.response_id.as_deref() == Some(id)
    }
}
