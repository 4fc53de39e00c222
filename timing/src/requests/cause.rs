//! What a request's slowness can be put down to.

use std::fmt;

use serde::{Deserialize, Serialize};

/// It is found from a request's parts, the stalls in its steps, and the baseline for those steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// Its own prompt, at the baseline speed.
    LongPrompt,
    /// Its own answer, at the baseline speed.
    LongAnswer,
    /// Steps that prefill other requests' prompts.
    OtherPrompts,
    /// The batch had no room for it.
    BatchFull,
    /// The KV cache had no room for it, or it was preempted.
    KvFull,
    /// Many rows or long contexts, at the baseline speed for them.
    HeavySteps,
    /// One rank was slower than the others.
    SlowRank,
    /// The engine's threads were runnable and not running.
    CpuStarved,
    /// All ranks were slower than the baseline for the steps' shape.
    SlowSteps,
    /// The ranks were rebuilt after a failure.
    Restart,
    /// The engine did not take it.
    Refused,
    /// A garbage collection stalled the scheduler or a rank.
    Gc,
    /// A kernel or a graph was compiled or captured while serving.
    Compile,
    /// A process did not run at all.
    Paused,
    /// The process that faces clients was stalled or slow, and the engine was not.
    Frontend,
    /// A grammar was being compiled, or its masks made.
    Grammar,
    /// The engine hung or died, which ended it.
    Failed,
    /// Most of its prompt had been seen lately, and was computed again.
    CacheMiss,
    /// It waited for its KV cache from another machine.
    KvTransfer,
    /// A device lowered its clocks.
    Throttled,
    /// This run is slower than an earlier one on the same shapes.
    Regression,
    /// This engine is slower than its peers on the same shapes.
    SlowReplica,
    /// Another data-parallel replica held up the steps that they take together.
    Lockstep,
    /// Another thread of the scheduler's or a rank's process held Python's global interpreter lock.
    Gil,
    /// The evidence names no cause. A cause that only a later version knows is read as this.
    #[serde(other)]
    Unknown,
}

impl Cause {
    /// Every cause, in the order of the variants.
    pub const ALL: [Self; 25] = [
        Self::LongPrompt,
        Self::LongAnswer,
        Self::OtherPrompts,
        Self::BatchFull,
        Self::KvFull,
        Self::HeavySteps,
        Self::SlowRank,
        Self::CpuStarved,
        Self::SlowSteps,
        Self::Restart,
        Self::Refused,
        Self::Gc,
        Self::Compile,
        Self::Paused,
        Self::Frontend,
        Self::Grammar,
        Self::Failed,
        Self::CacheMiss,
        Self::KvTransfer,
        Self::Throttled,
        Self::Regression,
        Self::SlowReplica,
        Self::Lockstep,
        Self::Gil,
        Self::Unknown,
    ];

    /// The value of the `cause` label, and its name in JSON.
    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// A clause for people, such as "the batch was full".
    pub fn clause(self) -> &'static str {
        self.words().1
    }

    /// What it rests on, or `None` for [`Cause::Unknown`].
    pub fn evidence(self) -> Option<EvidenceKind> {
        match self {
            Self::Unknown => None,
            Self::LongPrompt | Self::LongAnswer | Self::HeavySteps => Some(EvidenceKind::Inferred),
            Self::SlowSteps | Self::Regression | Self::SlowReplica => Some(EvidenceKind::Inferred),
            _ => Some(EvidenceKind::Measured),
        }
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::LongPrompt => ("long_prompt", "the prompt was long"),
            Self::LongAnswer => ("long_answer", "the answer was long"),
            Self::OtherPrompts => ("other_prompts", "steps were prefilling other requests' prompts"),
            Self::BatchFull => ("batch_full", "the batch was full"),
            Self::KvFull => ("kv_full", "the KV cache was full"),
            Self::HeavySteps => ("heavy_steps", "steps had many rows or long contexts"),
            Self::SlowRank => ("slow_rank", "a rank was slow"),
            Self::CpuStarved => ("cpu_starved", "the engine was starved of CPU"),
            Self::SlowSteps => ("slow_steps", "steps were slower than the baseline"),
            Self::Restart => ("restart", "the ranks were restarted"),
            Self::Refused => ("refused", "the engine refused requests"),
            Self::Gc => ("gc", "a process was collecting garbage"),
            Self::Compile => ("compile", "a process was compiling"),
            Self::Paused => ("paused", "a process was paused"),
            Self::Frontend => ("frontend", "the frontend was stalled or slow"),
            Self::Grammar => ("grammar", "a grammar was slow"),
            Self::Failed => ("failed", "the engine hung or died"),
            Self::CacheMiss => ("cache_miss", "the prefix cache missed"),
            Self::KvTransfer => ("kv_transfer", "the KV cache was slow to arrive"),
            Self::Throttled => ("throttled", "a device was throttled"),
            Self::Regression => ("regression", "this run is slower than an earlier one"),
            Self::SlowReplica => ("slow_replica", "the engine is slower than its peers"),
            Self::Lockstep => ("lockstep", "another replica held up the steps"),
            Self::Gil => ("gil", "another thread held the GIL"),
            Self::Unknown => ("unknown", "the evidence names no cause"),
        }
    }
}

/// What a cause rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EvidenceKind {
    /// Stalls, a request's parts, or the ranks' times in one step.
    Measured,
    /// A comparison with the baseline.
    Inferred,
}

/// The time that one cause accounts for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CauseTime {
    /// The cause.
    pub cause: Cause,
    /// Its time.
    pub ns: u64,
}

/// Prompt tokens that had been seen lately, and that the prefix cache did not serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheMiss {
    /// Why it did not.
    pub reason: CacheMissReason,
    /// The position, from 0, of the first token that had changed, or else of the first that was computed again.
    pub at_token: u32,
    /// About how many were computed again.
    pub lost_tokens: u32,
}

/// The reasons for a [`CacheMiss`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CacheMissReason {
    /// The prompt differs from the earlier one before the tokens that they share.
    Changed,
    /// The prefix is the same, and its KV cache had made room for others.
    Evicted,
    /// Its KV cache was there, but a hybrid model had saved no recurrent state to resume from.
    NoState,
}

impl fmt::Display for CacheMiss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { reason, at_token, lost_tokens } = self;
        write!(f, "{lost_tokens} prompt tokens that had been seen lately were computed again, since ")?;
        match reason {
            CacheMissReason::Changed => write!(f, "the prompt had changed at token {at_token}"),
            CacheMissReason::Evicted => write!(f, "the prefix cache had evicted them from token {at_token} on"),
            CacheMissReason::NoState => write!(f, "there was no recurrent state to resume from after token {at_token}"),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_has_one_name_in_labels_and_in_json() {
        for (index, cause) in Cause::ALL.into_iter().enumerate() {
            assert_eq!(serde_json::to_value(cause).unwrap(), cause.to_string());
            assert_eq!(cause as usize, index);
        }
    }
}
