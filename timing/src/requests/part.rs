//! The parts that divide a request's life.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// What a request was doing. A step counts whole towards each request that it concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Part {
    /// Being read, templated and tokenised.
    Intake,
    /// Waiting, because the batch was full.
    QueuedBatch,
    /// Waiting for KV pages or a state slot.
    QueuedMemory,
    /// Waiting, admitted or not, while steps prefill other prompts.
    QueuedPrompts,
    /// Waiting for another reason, or an unknown one.
    Queued,
    /// In steps that prefill its prompt.
    Prefill,
    /// In decode steps.
    Decode,
    /// Decoding in steps that also prefill other requests' prompts.
    BesidePrefill,
    /// Between a preemption and its next token, recomputation included.
    Preempted,
    /// Between a rank's failure and its next token.
    Restart,
    /// Between its last step's end and the handing on of that token.
    Delivery,
    /// Left out of steps, because its grammar or the mask for its next token was not ready.
    Grammar,
    /// Waiting for its KV cache from another machine.
    KvTransfer,
}

impl Part {
    /// Every part, in the order of the variants.
    pub const ALL: [Self; 13] = [
        Self::Intake,
        Self::QueuedBatch,
        Self::QueuedMemory,
        Self::QueuedPrompts,
        Self::Queued,
        Self::Prefill,
        Self::Decode,
        Self::BesidePrefill,
        Self::Preempted,
        Self::Restart,
        Self::Delivery,
        Self::Grammar,
        Self::KvTransfer,
    ];

    /// The value of the `part` label, and its key in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Intake => "intake",
            Self::QueuedBatch => "queued_batch",
            Self::QueuedMemory => "queued_memory",
            Self::QueuedPrompts => "queued_prompts",
            Self::Queued => "queued",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::BesidePrefill => "beside_prefill",
            Self::Preempted => "preempted",
            Self::Restart => "restart",
            Self::Delivery => "delivery",
            Self::Grammar => "grammar",
            Self::KvTransfer => "kv_transfer",
        }
    }
}

/// Nanoseconds in each [`Part`], by which it is indexed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Parts([u64; Part::ALL.len()]);

impl Parts {
    /// Each part and its nanoseconds.
    pub fn iter(&self) -> impl Iterator<Item = (Part, u64)> + use<> {
        Part::ALL.into_iter().zip(self.0)
    }

    /// The sum of the parts.
    pub fn total_ns(&self) -> u64 {
        self.0.iter().fold(0, |sum, &ns| sum.saturating_add(ns))
    }

    pub(crate) fn add(&mut self, other: &Self) {
        other.iter().for_each(|(part, ns)| self[part] = self[part].saturating_add(ns));
    }

    /// What has been added since `earlier`.
    pub(crate) fn since(&self, earlier: &Self) -> Self {
        Self(Part::ALL.map(|part| self[part].saturating_sub(earlier[part])))
    }
}

impl Index<Part> for Parts {
    type Output = u64;

    fn index(&self, part: Part) -> &u64 {
        &self.0[part as usize]
    }
}

impl IndexMut<Part> for Parts {
    fn index_mut(&mut self, part: Part) -> &mut u64 {
        &mut self.0[part as usize]
    }
}

impl Serialize for Parts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

/// A part that is not listed took no time, and one that is not known is skipped, so that
/// records of earlier and later versions both read.
impl<'de> Deserialize<'de> for Parts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let listed = BTreeMap::<String, u64>::deserialize(deserializer)?;
        Ok(Self(Part::ALL.map(|part| listed.get(part.name()).copied().unwrap_or(0))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_written_under_their_names_and_read_back() {
        let mut parts = Parts::default();
        Part::ALL.into_iter().zip(1..).for_each(|(part, ns)| parts[part] = ns);
        let json = serde_json::to_value(parts).unwrap();
        assert!(Part::ALL.into_iter().zip(1..).all(|(part, ns)| json[part.name()] == ns));
        assert_eq!(serde_json::from_value::<Parts>(json).unwrap(), parts);
        assert_eq!(serde_json::from_str::<Parts>(r#"{"decode": 7}"#).unwrap().total_ns(), 7);
    }
}
