//! RoPE's frequencies, and the ways of stretching them over a longer context.

use std::f64::consts::TAU;

use super::config::Config;
use super::keys::Keys;

pub(super) struct Rope {
    pub frequencies: Vec<f32>,
    /// Multiplies the rotated entries.
    pub scale: f32,
    pub context: usize,
}

impl Rope {
    /// `positions` is the config's `max_position_embeddings`. With `is_partial`, only part of a head turns.
    pub fn read(text: Keys, head_dim: usize, positions: usize, is_partial: bool) -> Result<Self, String> {
        // Older files keep theta at the top level and the rest under `rope_scaling`, which transformers
        // prefers when a file has both.
        let parameters = Keys(&text.0["rope_parameters"]);
        let rope = if text.0["rope_scaling"].is_object() { Keys(&text.0["rope_scaling"]) } else { parameters };
        let number = |key, default| {
            let outer = text.positive(key, Some(default))?;
            rope.positive(key, Some(parameters.positive(key, Some(outer))?))
        };
        let share = if is_partial { number("partial_rotary_factor", 0.25)? } else { 1.0 };
        let rotated = (head_dim as f64 * share) as usize;
        if rotated > head_dim || !rotated.is_multiple_of(2) {
            return Err(format!("partial_rotary_factor {share} must select an even part of head_dim {head_dim}"));
        }
        let plain = Plain { theta: number("rope_theta", 10_000.0)?, rotated: rotated as f64, positions };
        let original = || {
            const KEY: &str = "original_max_position_embeddings";
            text.positive(KEY, Some(rope.positive(KEY, Some(positions as f64))?))
        };

        match rope.optional::<String>("rope_type")?.or(rope.optional("type")?).as_deref() {
            // Dynamic scaling starts only past `positions`, where the context ends.
            None | Some("default" | "dynamic") => Ok(plain.slowed(1.0, |_, _| 1.0)),
            Some("linear") => Ok(plain.slowed(rope.positive("factor", None)?, |_, _| 0.0)),
            Some("llama3") => plain.llama3(rope, original()?),
            Some("yarn") => plain.yarn(rope, original()?),
            Some(other) => {
                Err(format!("rope type {other:?} is not supported; default, linear, dynamic, llama3 and yarn are"))
            }
        }
    }
}

/// RoPE before any scaling.
struct Plain {
    theta: f64,
    rotated: f64,
    positions: usize,
}

impl Plain {
    /// Divides the frequencies by `factor`, but for the share of each that is `kept`, by its pair and its value.
    fn slowed(&self, factor: f64, kept: impl Fn(f64, f64) -> f64) -> Rope {
        let frequency = |pair: usize| {
            let plain = self.theta.powf(-2.0 * pair as f64 / self.rotated);
            let kept = kept(pair as f64, plain).clamp(0.0, 1.0);
            (plain * (kept + (1.0 - kept) / factor)) as f32
        };
        Rope {
            frequencies: (0..self.rotated as usize / 2).map(frequency).collect(),
            scale: 1.0,
            context: self.positions,
        }
    }

    fn llama3(&self, rope: Keys, original: f64) -> Result<Rope, String> {
        let low = rope.positive("low_freq_factor", None)?;
        let high = rope.positive("high_freq_factor", None)?;
        if high <= low {
            return Err(format!("high_freq_factor ({high}) must be above low_freq_factor ({low})"));
        }
        Ok(self
            .slowed(rope.positive("factor", None)?, |_, frequency| (original * frequency / TAU - low) / (high - low)))
    }

    fn yarn(&self, rope: Keys, original: f64) -> Result<Rope, String> {
        let factor = rope.positive("factor", Some(self.positions as f64 / original))?;
        // For these keys, 0 means absent.
        let given = |key| rope.optional::<f64>(key).map(|number| number.filter(|&number| number > 0.0));

        let pair_that_turns = |turns: f64| self.rotated * (original / (turns * TAU)).ln() / (2.0 * self.theta.ln());
        let mut first = pair_that_turns(given("beta_fast")?.unwrap_or(32.0)).max(0.0);
        let mut last = pair_that_turns(given("beta_slow")?.unwrap_or(1.0)).min(self.rotated - 1.0);
        if rope.optional("truncate")?.unwrap_or(true) {
            first = first.floor();
            last = last.ceil();
        }
        let ramp = if first == last { 0.001 } else { last - first };

        let growth = |weight: f64| 1.0 + 0.1 * weight * factor.ln().max(0.0);
        let implied = match (given("mscale")?, given("mscale_all_dim")?) {
            (Some(weight), Some(of_all)) => growth(weight) / growth(of_all),
            _ => growth(1.0),
        };
        Ok(Rope {
            scale: rope.positive("attention_factor", Some(implied))? as f32,
            // Qwen's model cards turn YaRN on and leave `max_position_embeddings` as it was.
            context: ((original * factor) as usize).clamp(self.positions, Config::MAX_CONTEXT),
            ..self.slowed(factor, |pair, _| 1.0 - (pair - first) / ramp)
        })
    }
}
