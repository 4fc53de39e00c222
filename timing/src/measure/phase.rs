use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A part of the forward pass. A mixer or MLP includes its input norm and excludes the all-reduce
/// after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Phase {
    /// The embedding lookup.
    Embed,
    /// A full-attention mixer.
    FullAttn,
    /// A linear-attention mixer. The five `Delta*` phases divide it.
    LinearAttn,
    /// An MLP.
    Mlp,
    /// A collective inside the forward pass, on any device, waiting included.
    Nccl,
    /// The final norm and the vocabulary projection.
    LmHead,
    /// DeltaNet's input norm and projections.
    DeltaProj,
    /// DeltaNet's causal convolution.
    DeltaConv,
    /// DeltaNet's query and key normalisation, write strength and decay.
    DeltaGate,
    /// DeltaNet's state update and read-out.
    DeltaRecurrent,
    /// DeltaNet's gated norm and output projection.
    DeltaOut,
}

impl Phase {
    /// The phases that add up to a rank's forward time.
    pub const TOP_LEVEL: [Phase; 6] =
        [Self::Embed, Self::FullAttn, Self::LinearAttn, Self::Mlp, Self::Nccl, Self::LmHead];

    /// The phases that add up to [`Phase::LinearAttn`].
    pub const DELTA: [Phase; 5] =
        [Self::DeltaProj, Self::DeltaConv, Self::DeltaGate, Self::DeltaRecurrent, Self::DeltaOut];

    /// Every phase, top-level ones first.
    pub fn all() -> impl Iterator<Item = Phase> + Clone {
        Self::TOP_LEVEL.into_iter().chain(Self::DELTA)
    }

    /// The top-level phase that this one is, or is part of.
    pub fn top_level(self) -> Phase {
        if Self::DELTA.contains(&self) { Self::LinearAttn } else { self }
    }

    /// The name used in metrics, traces and flags: its [`Snapshot`](super::Snapshot) field
    /// without `_ns`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Embed => "embed",
            Self::FullAttn => "full_attn",
            Self::LinearAttn => "linear_attn",
            Self::Mlp => "mlp",
            Self::Nccl => "nccl",
            Self::LmHead => "lm_head",
            Self::DeltaProj => "delta_proj",
            Self::DeltaConv => "delta_conv",
            Self::DeltaGate => "delta_gate",
            Self::DeltaRecurrent => "delta_recurrent",
            Self::DeltaOut => "delta_out",
        }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is not one of [`Phase::name`]'s.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0:?} is not a phase; use one of {names}", names = Phase::all().map(Phase::name).collect::<Vec<_>>().join(", "))]
pub struct UnknownPhase(String);

impl FromStr for Phase {
    type Err = UnknownPhase;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::all().find(|phase| phase.name() == name).ok_or_else(|| UnknownPhase(name.to_owned()))
    }
}

/// Anything that a rank spends time on during a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activity {
    /// One phase of the forward pass.
    Phase(Phase),
    /// The forward pass undivided, as it is recorded when profiling is off.
    Forward,
    /// The collective that brings the ranks' logits together, waiting included.
    Gather,
    /// Extracting or copying logits rows, without waiting for other ranks.
    Logits,
    /// Choosing the tokens.
    Sample,
    /// Proposing draft tokens for the next step to verify.
    Draft,
}

impl Activity {
    /// The commonest first, since a watcher looks up millions of names a second.
    const ALL: [Self; 16] = [
        Self::Phase(Phase::Nccl),
        Self::Phase(Phase::Mlp),
        Self::Phase(Phase::FullAttn),
        Self::Phase(Phase::LinearAttn),
        Self::Forward,
        Self::Phase(Phase::DeltaProj),
        Self::Phase(Phase::DeltaConv),
        Self::Phase(Phase::DeltaGate),
        Self::Phase(Phase::DeltaRecurrent),
        Self::Phase(Phase::DeltaOut),
        Self::Phase(Phase::Embed),
        Self::Phase(Phase::LmHead),
        Self::Gather,
        Self::Logits,
        Self::Sample,
        Self::Draft,
    ];

    /// Whether this is part of the forward pass.
    pub fn is_forward(self) -> bool {
        matches!(self, Self::Phase(_) | Self::Forward)
    }

    /// Whether ranks wait for each other in it. All ranks pass the same collectives in order.
    pub fn is_collective(self) -> bool {
        matches!(self, Self::Phase(Phase::Nccl) | Self::Gather)
    }

    /// The name used in traces and messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Phase(phase) => phase.name(),
            Self::Forward => "forward",
            Self::Gather => "gather",
            Self::Logits => "logits",
            Self::Sample => "sample",
            Self::Draft => "draft",
        }
    }
}

impl From<Phase> for Activity {
    fn from(phase: Phase) -> Self {
        Self::Phase(phase)
    }
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Serialize for Activity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Activity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

        let Name(name) = Name::deserialize(deserializer)?;
        let unknown = || format!("{}, or forward, gather, logits, sample or draft", UnknownPhase(name.to_string()));
        Self::ALL.into_iter().find(|activity| activity.name() == name).ok_or_else(|| de::Error::custom(unknown()))
    }
}
