//! The breakdown of a step that adds up.

use std::ops::Index;

use serde::{Serialize, Serializer};

use crate::measure::{DecodeStepTiming, Phase, Snapshot, StepReport};

/// One part of a [`CriticalPath`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PathPart {
    /// A top-level phase, on whichever rank held the others up. `nccl` is transfer alone.
    Phase(Phase),
    /// Host work before dispatch, unless it ran under the previous step.
    Prep,
    /// Dispatch and join.
    Barrier,
    /// Extracting, gathering or copying logits.
    Logits,
    /// Choosing the tokens.
    Sample,
    /// Proposing draft tokens.
    Draft,
    /// Whatever the rest leaves of the wall time. Without profiling, that includes the forward pass.
    Other,
}

impl PathPart {
    /// Every part, in the order in which it is exported.
    pub const ALL: [Self; 12] = [
        Self::Phase(Phase::Embed),
        Self::Phase(Phase::FullAttn),
        Self::Phase(Phase::LinearAttn),
        Self::Phase(Phase::Mlp),
        Self::Phase(Phase::Nccl),
        Self::Phase(Phase::LmHead),
        Self::Prep,
        Self::Barrier,
        Self::Logits,
        Self::Sample,
        Self::Draft,
        Self::Other,
    ];

    /// The value of the `phase` label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Phase(phase) => phase.name(),
            Self::Prep => "prep",
            Self::Barrier => "barrier",
            Self::Logits => "logits",
            Self::Sample => "sample",
            Self::Draft => "draft",
            Self::Other => "other",
        }
    }
}

impl From<Phase> for PathPart {
    fn from(phase: Phase) -> Self {
        Self::Phase(phase)
    }
}

/// The work that a step had to wait for, with nothing counted twice. Index it by [`PathPart`] for
/// nanoseconds; DeltaNet's five phases are not on it, and read zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CriticalPath([u64; PathPart::ALL.len()]);

impl CriticalPath {
    pub(crate) fn new(phases: &Snapshot, timing: &DecodeStepTiming, draft_ns: u64, host: &StepReport) -> Self {
        let measured = |part| match part {
            PathPart::Phase(phase) => phases.get(phase),
            PathPart::Prep if !host.prep_hidden => timing.prep_ns,
            PathPart::Barrier => timing.tp_barrier_ns,
            PathPart::Logits => timing.logits_ns,
            PathPart::Sample => timing.sample_ns,
            PathPart::Draft => draft_ns,
            PathPart::Prep | PathPart::Other => 0,
        };
        let other_ns = host.wall_ns.saturating_sub(PathPart::ALL.into_iter().map(measured).sum());
        Self(PathPart::ALL.map(|part| if part == PathPart::Other { other_ns } else { measured(part) }))
    }

    /// Each part and its nanoseconds.
    pub fn parts(&self) -> impl Iterator<Item = (PathPart, u64)> + use<> {
        PathPart::ALL.into_iter().zip(self.0)
    }

    /// Each part's name and nanoseconds.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        self.parts().map(|(part, ns)| (part.name(), ns))
    }

    /// The sum of the parts. Ranks leave a collective slightly apart, so it can exceed the wall time.
    pub fn total_ns(&self) -> u64 {
        self.0.iter().sum()
    }

    /// The nanoseconds of the part called `name`, or zero if there is none.
    pub fn get(&self, name: &str) -> u64 {
        self.iter().find(|&(part, _)| part == name).map_or(0, |(_, ns)| ns)
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, ns)| *sum += ns);
    }

    pub(crate) fn map(self, change: impl Fn(u64) -> u64) -> Self {
        Self(self.0.map(change))
    }

    pub(crate) fn divided_by(self, steps: u64) -> Self {
        Self(self.0.map(|ns| ns / steps.max(1)))
    }
}

impl<P: Into<PathPart>> Index<P> for CriticalPath {
    type Output = u64;

    fn index(&self, part: P) -> &u64 {
        let part = part.into();
        PathPart::ALL.iter().position(|&known| known == part).map_or(&0, |index| &self.0[index])
    }
}

impl Serialize for CriticalPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}
