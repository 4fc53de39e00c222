//! The forward pass, written once for every device, with the start of each phase marked.

use stepwatch_timing::Phase;

use super::weights::{Attention, DeltaNet, Layer, Mixer, Mlp, Store, Weights};
use crate::backend::BackendError;

type Done = Result<(), BackendError>;

/// The operations of one step on one rank. They pass their results through buffers that the
/// device owns, each with a row for each token:
///
/// - `stream`, the residual stream, which starts at zero;
/// - `branch`, what the last embedding, mixer or MLP gives to the stream. The next operation that
///   reads the stream adds it in first;
/// - `projected`, a mixer's input, laid out as its shape says;
/// - `mixed`, what a mixer or MLP projects back.
pub(crate) trait Device<S: Store> {
    /// Marks the start of `phase`.
    fn enter(&mut self, phase: Phase) -> Done;

    /// `branch = embedding_scale · table[token]`, or zero for a token that another rank holds.
    fn embed(&mut self, table: &S::Matrix) -> Done;

    /// Sums `branch` over the ranks.
    fn all_reduce(&mut self) -> Done;

    /// `projected = matrix · rms_norm(stream)`.
    fn project(&mut self, norm: &S::Vector, matrix: &S::Matrix) -> Done;

    /// `mixed = silu(gate · n) ⊙ (up · n)`, where `n = rms_norm(stream)`.
    fn project_gated(&mut self, norm: &S::Vector, gate_and_up: &S::Matrix) -> Done;

    /// `branch = matrix · mixed`.
    fn project_back(&mut self, matrix: &S::Matrix) -> Done;

    /// `branch` is the weighted sum of the MLPs that the router chooses for `rms_norm(stream)`. Of
    /// equal scores it takes the first.
    fn mix_experts(&mut self, norm: &S::Vector, mixture: &S::Mixture) -> Done;

    /// Norms and rotates queries and keys, caches keys and values, and attends causally into
    /// `mixed`, times `σ(gate)` if the model has gates.
    fn attend(&mut self, layer: &Attention<S>) -> Done;

    /// Convolves the channels of `projected` with their history, then applies `silu`.
    fn delta_conv(&mut self, layer: &DeltaNet<S>) -> Done;

    /// Scales keys to length 1 and queries to `1 / √key_dim`, and finds each value head's write
    /// strength `σ(b)` and decay `exp(−decay_rate · softplus(a + dt_bias))`.
    fn delta_gate(&mut self, layer: &DeltaNet<S>) -> Done;

    /// Advances the recurrent state token by token, and reads each token's output from it.
    fn delta_recur(&mut self, layer: &DeltaNet<S>) -> Done;

    /// `mixed = rms_norm(output) ⊙ silu(z)` for each value head.
    fn delta_norm(&mut self, layer: &DeltaNet<S>) -> Done;

    /// This rank's logits, `head · rms_norm(stream)`, for inputs that have a sample.
    fn head(&mut self, norm: &S::Vector, head: &S::Matrix) -> Done;
}

/// A forward pass up to the head.
pub(crate) fn decoder<S: Store, D: Device<S>>(device: &mut D, weights: &Weights<S>, ranks: usize) -> Done {
    embed(device, weights, ranks)?;
    weights.layers.iter().try_for_each(|each| layer(device, each, ranks))
}

pub(crate) fn embed<S: Store, D: Device<S>>(device: &mut D, weights: &Weights<S>, ranks: usize) -> Done {
    device.enter(Phase::Embed)?;
    device.embed(&weights.embedding)?;
    join(device, ranks)
}

pub(crate) fn layer<S: Store, D: Device<S>>(device: &mut D, layer: &Layer<S>, ranks: usize) -> Done {
    match &layer.mixer {
        Mixer::Attention(attention) => {
            device.enter(Phase::FullAttn)?;
            device.project(&layer.mixer_norm, &layer.mixer_in)?;
            device.attend(attention)?;
        }
        Mixer::DeltaNet(delta) => {
            device.enter(Phase::DeltaProj)?;
            device.project(&layer.mixer_norm, &layer.mixer_in)?;
            device.enter(Phase::DeltaConv)?;
            device.delta_conv(delta)?;
            device.enter(Phase::DeltaGate)?;
            device.delta_gate(delta)?;
            device.enter(Phase::DeltaRecurrent)?;
            device.delta_recur(delta)?;
            device.enter(Phase::DeltaOut)?;
            device.delta_norm(delta)?;
        }
    }
    device.project_back(&layer.mixer_out)?;
    join(device, ranks)?;

    device.enter(Phase::Mlp)?;
    match &layer.mlp {
        Mlp::Dense { gate_and_up, down } => {
            device.project_gated(&layer.mlp_norm, gate_and_up)?;
            device.project_back(down)?;
        }
        Mlp::Mixture(mixture) => device.mix_experts(&layer.mlp_norm, mixture)?,
    }
    join(device, ranks)
}

/// This rank's part of the logits. A device repeats it when a step asks for more of them than it has room for.
pub(crate) fn lm_head<S: Store, D: Device<S>>(device: &mut D, weights: &Weights<S>) -> Done {
    device.enter(Phase::LmHead)?;
    device.head(&weights.final_norm, weights.head())
}

fn join<S: Store, D: Device<S>>(device: &mut D, ranks: usize) -> Done {
    if ranks > 1 {
        device.enter(Phase::Nccl)?;
        device.all_reduce()?;
    }
    Ok(())
}
