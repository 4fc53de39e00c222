//! What a request's slowness can be put down to.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An inference from a request's parts, its steps, and what is usual for steps of their shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// Its own prompt, at the usual speed.
    LongPrompt,
    /// Its own answer, at the usual speed.
    LongAnswer,
    /// Steps that prefill other requests' prompts.
    OtherPrompts,
    /// The batch had no room for it.
    BatchFull,
    /// The KV pool had no room for it, or it was preempted.
    KvFull,
    /// Many rows or long contexts, at the usual speed for them.
    HeavySteps,
    /// One rank was slower than the others.
    SlowRank,
    /// The engine's threads were runnable and not running.
    CpuStarved,
    /// All ranks were slower than usual for the steps' shape.
    SlowSteps,
    /// The ranks were rebuilt after a failure.
    Restart,
    /// The engine did not take it.
    Refused,
    /// The evidence names no cause. A cause that only a later version knows is read as this.
    #[serde(other)]
    Unknown,
}

impl Cause {
    /// Every cause, in the order of the variants.
    pub const ALL: [Self; 12] = [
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

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::LongPrompt => ("long_prompt", "the prompt was long"),
            Self::LongAnswer => ("long_answer", "the answer was long"),
            Self::OtherPrompts => ("other_prompts", "steps were reading other requests' prompts"),
            Self::BatchFull => ("batch_full", "the batch was full"),
            Self::KvFull => ("kv_full", "the KV pool was full"),
            Self::HeavySteps => ("heavy_steps", "steps had many rows or long contexts"),
            Self::SlowRank => ("slow_rank", "a rank was slow"),
            Self::CpuStarved => ("cpu_starved", "the engine was starved of CPU"),
            Self::SlowSteps => ("slow_steps", "steps were slower than usual"),
            Self::Restart => ("restart", "the ranks were restarted"),
            Self::Refused => ("refused", "the engine refused requests"),
            Self::Unknown => ("unknown", "the evidence names no cause"),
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
