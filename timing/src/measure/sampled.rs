//! Steps in which a rank timed only some of its layers, as it does on a GPU to keep the timing cheap.

use serde::{Deserialize, Serialize, Serializer};

use super::{Activity, Phase, Span};

/// The phases that a model has once in each of many layers.
pub(crate) const LAYER_PHASES: [Phase; 3] = [Phase::FullAttn, Phase::LinearAttn, Phase::Mlp];

/// For each of [`LAYER_PHASES`], how many layers were timed and how many there are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    full_attn: (u16, u16),
    linear_attn: (u16, u16),
    mlp: (u16, u16),
}

impl Sampling {
    fn counts(&self) -> [(u16, u16); LAYER_PHASES.len()] {
        [self.full_attn, self.linear_attn, self.mlp]
    }

    pub(crate) fn timed_layers(&self) -> u32 {
        self.counts().into_iter().map(|(timed, _)| u32::from(timed)).sum()
    }

    pub(crate) fn is_possible(&self) -> bool {
        self.counts().into_iter().all(|(timed, all)| timed <= all)
    }

    /// Whether the time of `phase` is that of only some layers or collectives.
    pub(crate) fn covers(phase: Phase) -> bool {
        !matches!(phase, Phase::Embed | Phase::LmHead)
    }

    /// The mean time of a layer in each phase.
    pub(crate) fn layers(&self, spans: &[Span]) -> SampledLayers {
        let layer = |index: usize| {
            let (layers, of) = self.counts()[index];
            let total_ns: u64 = times_of(spans, LAYER_PHASES[index]).sum();
            SampledLayer { layers, of, mean_ns: total_ns.checked_div(layers.into()).unwrap_or(0) }
        };
        SampledLayers(std::array::from_fn(layer))
    }

    /// What the other layers would take if each were like the median of those that were timed. The median keeps a delay
    /// in one layer from counting once for every layer. It serves to compare ranks, and is never shown as a phase's time.
    pub(crate) fn untimed_ns(&self, spans: &[Span]) -> u64 {
        let untimed = |(phase, (timed, all)): (Phase, (u16, u16))| {
            let mut times: Vec<u64> = times_of(spans, phase).collect();
            times.sort_unstable();
            let median_ns = times.get(times.len().checked_sub(1)? / 2)?;
            let layer_ns = (median_ns * times.len() as u64).checked_div(timed.into())?;
            Some(layer_ns.saturating_mul((all - timed).into()))
        };
        LAYER_PHASES.into_iter().zip(self.counts()).filter_map(untimed).fold(0, u64::saturating_add)
    }
}

fn times_of(spans: &[Span], phase: Phase) -> impl Iterator<Item = u64> {
    let is_of_phase = move |span: &&Span| matches!(span.activity, Activity::Phase(own) if own.top_level() == phase);
    spans.iter().filter(is_of_phase).map(|span| span.ns)
}

/// One phase of the layers that were timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct SampledLayer {
    pub layers: u16,
    /// How many such layers the model has.
    pub of: u16,
    pub mean_ns: u64,
}

/// It serialises as an object with a key for each phase that was timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SampledLayers([SampledLayer; LAYER_PHASES.len()]);

impl SampledLayers {
    pub fn iter(&self) -> impl Iterator<Item = (Phase, SampledLayer)> + use<> {
        LAYER_PHASES.into_iter().zip(self.0).filter(|(_, layer)| layer.layers > 0)
    }

    /// The time of `phase` if every layer were like the mean of those that were timed. It serves to choose among phases.
    pub fn extrapolated_ns(&self, phase: Phase) -> u64 {
        let layer = self.iter().find(|&(own, _)| own == phase);
        layer.map_or(0, |(_, layer)| layer.mean_ns.saturating_mul(layer.of.into()))
    }

    /// Each phase from whichever of the two it took longer in.
    pub fn max(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| std::cmp::max_by_key(self.0[index], other.0[index], |layer| layer.mean_ns)))
    }

    pub fn map(self, change: impl Fn(u64) -> u64) -> Self {
        Self(self.0.map(|layer| SampledLayer { mean_ns: change(layer.mean_ns), ..layer }))
    }

    /// The mean over several steps, or `None` without any.
    pub fn mean(steps: impl Iterator<Item = Self>) -> Option<Self> {
        let add = |(sum, count): (Self, u64), (step, _): (Self, u64)| {
            let total = |index: usize| sum.0[index].mean_ns + step.0[index].mean_ns;
            (Self(std::array::from_fn(|index| SampledLayer { mean_ns: total(index), ..step.0[index] })), count + 1)
        };
        let (sum, count) = steps.map(|step| (step, 1)).reduce(add)?;
        Some(sum.map(|ns| ns / count))
    }
}

impl Serialize for SampledLayers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(phase, layer)| (phase.name(), layer)))
    }
}
