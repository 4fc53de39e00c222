//! One request, explained.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::requests::cause::{CacheMiss, Cause, CauseTime, EvidenceKind};
use crate::requests::info::RequestInfo;
use crate::requests::part::Parts;
use crate::requests::timeline::{Outcome, RequestTimeline};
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
    /// The name of the engine that served it.
    #[serde(default)]
    pub engine: String,
    /// An [`Outcome`](crate::Outcome)'s name, or [`Self::RUNNING`].
    pub outcome: String,
    /// The tier whose SLOs judge it.
    pub tier: String,
    /// When it arrived.
    pub arrived: Timestamp,
    /// How many choices it has, over all its prompts.
    #[serde(default = "one_choice")]
    pub choices: u64,
    /// The length of its prompts, each counted once.
    pub prompt_tokens: u64,
    /// How many of those came from the prefix cache.
    pub cached_tokens: u64,
    /// The tokens generated for all its choices.
    pub output_tokens: u64,
    /// With speculation, the draft tokens that were verified for it.
    #[serde(default)]
    pub draft_tokens: u64,
    /// How many of those were accepted.
    #[serde(default)]
    pub accepted_tokens: u64,
    /// From its arrival to its first token, in the choice that waited longest for one.
    pub ttft_ns: Option<u64>,
    /// The longest gap between two tokens of a choice.
    pub max_itl_ns: Option<u64>,
    /// From its arrival to its end, or so far.
    pub e2e_ns: u64,
    /// What it was doing. They add up to `e2e_ns`.
    pub parts: Parts,
    /// The SLOs that it missed, by their `slo` labels, the worst miss first.
    pub missed: Vec<String>,
    /// The cause of the worst miss, if there was one.
    pub cause: Option<Cause>,
    /// What weighed most: the `cause`, or without a miss the same inference over its whole time.
    pub factor: Cause,
    /// What the `factor` rests on.
    pub evidence: Option<EvidenceKind>,
    /// If it missed an SLO or lost most of its time, every cause of a tenth or more of the lost time, the largest first.
    #[serde(default)]
    pub causes: Vec<CauseTime>,
    /// The process whose stall the `factor` is: `frontend`, `scheduler`, a rank such as `rank 2`, or `replica 1`.
    pub process: Option<String>,
    /// The rank that the `factor` names, if it names one.
    pub rank: Option<usize>,
    /// The phase, or other part of a step, that the `factor` names.
    pub phase: Option<String>,
    /// The innermost frames of the process that was overdue, each as `file:line function`.
    pub stack: Option<Arc<[String]>>,
    /// What the prefix cache could have served, and why it did not.
    pub cache: Option<CacheMiss>,
    /// Set if it arrived as a freeze of the frontend ended: how long it may have waited before that, unseen.
    pub may_have_waited_ns: Option<u64>,
    /// A sentence with figures.
    pub explanation: String,
    /// What to change about the `factor`, in the engine's own flags. It is empty for a request that only took the time that its
    /// answer needs. See [`advice`](Self::advice).
    #[serde(default)]
    pub remedies: Vec<String>,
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

    /// The record of a request from those of its choices, or `None` if there are none. Every reader
    /// gets its figures from this one rule:
    ///
    /// - Tokens are totals, as in a reply's `usage`.
    /// - `e2e_ns` and `parts` are those of the choice that ended last. The other latencies are the worst of any choice.
    /// - The request missed what any choice missed. It is explained by the slowest choice that missed
    ///   an SLO, or else by the slowest.
    /// - Its outcome is that of a choice that did not complete, or else of the one that ended last.
    pub(crate) fn merge(choices: &[Self]) -> Option<Self> {
        let slowest = choices.iter().max_by_key(|choice| choice.e2e_ns)?;
        // A choice that fails cancels the others, whose client did not leave.
        let has_failed = choices.iter().any(|choice| choice.outcome == Outcome::Error.name());
        let candidates = choices.iter().filter(|choice| !has_failed || choice.outcome != Outcome::Cancelled.name());
        let explained = candidates.max_by_key(|choice| explanation_rank(choice.cause, choice.e2e_ns))?;
        let total = |count: fn(&Self) -> u64| choices.iter().map(count).fold(0, u64::saturating_add);
        // Each choice carries the prompt tokens of the whole request.
        let prompt_tokens = choices.iter().map(|choice| choice.prompt_tokens).max()?;

        let incomplete = [Outcome::Error, Outcome::Rejected, Outcome::Invalid, Outcome::Cancelled].map(Outcome::name);
        let mut worst_first = [Self::RUNNING].into_iter().chain(incomplete);
        let outcome = worst_first.find(|&outcome| choices.iter().any(|choice| choice.outcome == outcome));

        let mut missed = explained.missed.clone();
        for label in choices.iter().flat_map(|choice| &choice.missed) {
            if !missed.contains(label) {
                missed.push(label.clone());
            }
        }
        Some(Self {
            outcome: outcome.unwrap_or(&slowest.outcome).to_owned(),
            choices: total(|choice| choice.choices),
            prompt_tokens,
            cached_tokens: total(|choice| choice.cached_tokens).min(prompt_tokens),
            output_tokens: total(|choice| choice.output_tokens),
            draft_tokens: total(|choice| choice.draft_tokens),
            accepted_tokens: total(|choice| choice.accepted_tokens),
            ttft_ns: choices.iter().filter_map(|choice| choice.ttft_ns).max(),
            max_itl_ns: choices.iter().filter_map(|choice| choice.max_itl_ns).max(),
            e2e_ns: slowest.e2e_ns,
            parts: slowest.parts,
            missed,
            cache: explained.cache.or(choices.iter().find_map(|choice| choice.cache)),
            ..explained.clone()
        })
    }
}

/// The choice for which this is highest explains its request.
pub(crate) fn explanation_rank(cause: Option<Cause>, e2e_ns: u64) -> (bool, u64) {
    (cause.is_some(), e2e_ns)
}

/// A record's line without `choices` is that of one choice.
fn one_choice() -> u64 {
    1
}

/// A request whose choices have all ended, as the sinks are given it.
#[derive(Debug)]
#[cfg_attr(not(feature = "otel"), expect(dead_code, reason = "only a span names the model and lists the choices"))]
pub(crate) struct EndedRequest<'a> {
    pub model: &'a str,
    pub info: &'a RequestInfo,
    pub record: &'a RequestRecord,
    pub timelines: &'a [RequestTimeline],
}
