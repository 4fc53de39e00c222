//! The quick form of `benches/quality.rs`.
#![cfg(feature = "text")]

use stepwatch::Model;
use stepwatch::backend::cpu::Quantize;
use stepwatch::text::Tokenizer;

use crate::divergence::{mean_divergence, predict};

#[test]
#[ignore = "needs SmolLM2-135M-Instruct in the folder STEPWATCH_SMOLLM2"]
fn external_rounding_moves_smollm2_s_predictions_little() {
    let folder = std::env::var("STEPWATCH_SMOLLM2").unwrap();
    let model = Model::open(&folder).unwrap();
    let tokens = Tokenizer::open(&folder).unwrap().encode(include_str!("../../LICENSE"), usize::MAX).unwrap();
    let windows: Vec<&[u32]> = tokens.chunks(32).step_by(4).take(16).collect();
    let exact = predict(&model, None, &windows);
    let bf16_bytes = 2.0 * 134_515_008.0;
    // The limits are a fifth above the measured divergences.
    for (quantize, max_nats, max_bits) in [(Quantize::Int8, 0.009, 8.5), (Quantize::Int4, 0.3, 5.2)] {
        let rounded = predict(&model, Some(quantize), &windows);
        let nats = mean_divergence(&exact.logits, &rounded.logits);
        let bits = 16.0 * rounded.weight_bytes as f64 / bf16_bytes;
        assert!(nats > 0.0 && nats < max_nats && bits <= max_bits, "{quantize}: {nats} nats at {bits} bits a weight");
    }
}
