use serde::{Deserialize, Serialize};

use super::Phase;

macro_rules! snapshot {
    ($($phase:ident $ns:ident $ms:ident $what:literal;)*) => {
        /// One rank's time in each [`Phase`] of one step, summed over the layers.
        ///
        /// ```
        /// use stepwatch_timing::Snapshot;
        ///
        /// let mut merged = Snapshot { mlp_ns: 2_900_000, nccl_ns: 100, ..Snapshot::default() };
        /// merged.max_with(&Snapshot { mlp_ns: 5, nccl_ns: 700, ..Snapshot::default() });
        /// merged.max_with(None);
        /// assert_eq!((merged.mlp_ms(), merged.nccl_ns), (2, 700));
        /// ```
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub struct Snapshot {
            $(#[doc = concat!("Nanoseconds in ", $what, ".")] pub $ns: u64,)*
        }

        impl Snapshot {
            $(
                #[doc = concat!("Whole milliseconds in ", $what, ", truncated.")]
                pub fn $ms(&self) -> u64 {
                    self.$ns / 1_000_000
                }
            )*

            /// Nanoseconds in `phase`.
            pub fn get(&self, phase: Phase) -> u64 {
                match phase {
                    $(Phase::$phase => self.$ns,)*
                }
            }

            fn field(&mut self, phase: Phase) -> &mut u64 {
                match phase {
                    $(Phase::$phase => &mut self.$ns,)*
                }
            }
        }
    };
}

snapshot! {
    Embed embed_ns embed_ms "the embedding lookup";
    FullAttn full_attn_ns full_attn_ms "full-attention mixers";
    LinearAttn linear_attn_ns linear_attn_ms "linear-attention (DeltaNet) mixers";
    Mlp mlp_ns mlp_ms "MLPs";
    Nccl nccl_ns nccl_ms "the forward pass's collectives, waiting included";
    LmHead lm_head_ns lm_head_ms "the final norm and the vocabulary projection";
    DeltaProj delta_proj_ns delta_proj_ms "DeltaNet's input norm and projections";
    DeltaConv delta_conv_ns delta_conv_ms "DeltaNet's causal convolution";
    DeltaGate delta_gate_ns delta_gate_ms "DeltaNet's gates";
    DeltaRecurrent delta_recurrent_ns delta_recurrent_ms "DeltaNet's recurrence";
    DeltaOut delta_out_ns delta_out_ms "DeltaNet's gated norm and output projection";
}

impl Snapshot {
    /// A snapshot with no time in any phase.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the larger of each field. Takes `&other` or an `Option` of it, and ignores `None`.
    ///
    /// The result bounds each phase from above and is not a breakdown: ranks wait for a slow one
    /// inside the all-reduce, so its delay appears in its own phase and again in `nccl_ns`.
    pub fn max_with<'a>(&mut self, other: impl Into<Option<&'a Snapshot>>) {
        let Some(other) = other.into() else { return };
        for phase in Phase::all() {
            let field = self.field(phase);
            *field = other.get(phase).max(*field);
        }
    }

    /// Adds time to `phase`, and to `linear_attn_ns` too if the phase is one of DeltaNet's five.
    pub fn add(&mut self, phase: Phase, ns: u64) {
        *self.field(phase) = self.get(phase).saturating_add(ns);
        if phase.top_level() != phase {
            self.add(phase.top_level(), ns);
        }
    }

    pub(crate) fn map(mut self, change: impl Fn(u64) -> u64) -> Self {
        for phase in Phase::all() {
            *self.field(phase) = change(self.get(phase));
        }
        self
    }

    /// The same with no time in the phases that are not `wanted`.
    pub(crate) fn only(mut self, wanted: impl Fn(Phase) -> bool) -> Self {
        Phase::all().filter(|&phase| !wanted(phase)).for_each(|phase| *self.field(phase) = 0);
        self
    }

    /// The sum of the six top-level phases: for one rank's snapshot, its forward time.
    pub fn total_ns(&self) -> u64 {
        Phase::TOP_LEVEL.iter().fold(0, |sum, &phase| sum.saturating_add(self.get(phase)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn max_with_takes_each_field_from_whichever_side_is_larger() {
        let mut rising = Snapshot::new();
        let mut falling = Snapshot::new();
        for (phase, ns) in Phase::all().zip(0..) {
            *rising.field(phase) = ns;
            *falling.field(phase) = 10 - ns;
        }
        rising.max_with(&Some(falling));
        let merged: Vec<u64> = Phase::all().map(|phase| rising.get(phase)).collect();
        assert_eq!(merged, [10, 9, 8, 7, 6, 5, 6, 7, 8, 9, 10]);
    }

    #[test]
    fn delta_phases_count_once_in_the_total() {
        let mut snapshot = Snapshot::new();
        snapshot.add(Phase::DeltaConv, 1_999_999);
        snapshot.add(Phase::DeltaOut, 1);
        snapshot.add(Phase::Mlp, 5);
        assert_eq!((snapshot.delta_conv_ms(), snapshot.linear_attn_ms()), (1, 2));
        assert_eq!(snapshot.total_ns(), 2_000_005);
    }

    #[test]
    fn json_fields_are_the_phase_names() {
        let json = serde_json::to_value(Snapshot::new()).unwrap();
        let fields: Vec<String> = json.as_object().unwrap().keys().cloned().collect();
        assert_eq!(fields, Phase::all().map(|phase| format!("{phase}_ns")).collect::<Vec<_>>());
    }
}
