//! How far rounding moves a model's predictions for a text.

use stepwatch::backend::cpu::{Cpu, CpuOptions, Kernels, Precision, Quantize};
use stepwatch::{Engine, EngineConfig, Forced, Model, Request};

pub struct Predictions {
    /// For each window, after each of its tokens.
    pub logits: Vec<Vec<f32>>,
    pub weight_bytes: u64,
}

pub fn predict(model: &Model, quantize: Option<Quantize>, windows: &[&[u32]]) -> Predictions {
    let mut options = CpuOptions::default();
    options.quantize = quantize;
    options.precision = if quantize.is_some() { Precision::Bf16 } else { Precision::F32 };
    // One family, so that the figures are the same on any x86 processor.
    options.kernels = Kernels::available().into_iter().find(|&kernels| kernels == Kernels::Avx2);
    let engine = Engine::start(Cpu::new(model.clone(), options).unwrap(), EngineConfig::default()).unwrap();
    let request = |window: &&[u32]| {
        let mut request = Request::new(window[..1].to_vec(), window.len());
        request.sampling.return_logits = true;
        request.constraint = Some(Box::new(Forced::new(window[1..].to_vec())));
        request
    };
    let generations = engine.submit_all(windows.iter().map(request).collect()).unwrap();
    let tokens = generations.into_iter().flat_map(|generation| generation.wait().unwrap());
    Predictions {
        logits: tokens.map(|token| token.logits.unwrap()).collect(),
        weight_bytes: engine.info().unwrap().ranks[0].traffic.weight_bytes,
    }
}

/// The mean KL divergence of `rounded` from `exact`, in nats.
pub fn mean_divergence(exact: &[Vec<f32>], rounded: &[Vec<f32>]) -> f64 {
    assert_eq!(exact.len(), rounded.len());
    exact.iter().zip(rounded).map(|(exact, rounded)| divergence(exact, rounded)).sum::<f64>() / exact.len() as f64
}

/// No trained model's logits overflow the exponential of an f64.
fn divergence(exact: &[f32], rounded: &[f32]) -> f64 {
    let mut exact_total = 0.0;
    let mut rounded_total = 0.0;
    let mut weighted_gap = 0.0;
    for index in 0..exact.len() {
        let odds = f64::from(exact[index]).exp();
        exact_total += odds;
        rounded_total += f64::from(rounded[index]).exp();
        weighted_gap += odds * f64::from(exact[index] - rounded[index]);
    }
    weighted_gap / exact_total + (rounded_total / exact_total).ln()
}
