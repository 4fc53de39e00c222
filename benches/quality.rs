//! How far int8, int4 and quantized files move a trained model's predictions for real text.
//!
//!     cargo bench --bench quality -- MODEL_FOLDER TEXT_FILE [QUANTIZED_MODEL | PEER.logits ...]
//!
//! It writes the windows' tokens to `target/quality-tokens.txt`, a line for each. A peer's file has the
//! logits that follow each of those tokens, as f32.

#[path = "../tests/common/divergence.rs"]
mod divergence;

use anyhow::{Context, Result, ensure};
use divergence::{Predictions, mean_divergence, predict};
use stepwatch::Model;
use stepwatch::backend::cpu::Quantize;
use stepwatch::text::Tokenizer;

const WINDOWS: usize = 8;
const WINDOW_TOKENS: usize = 256;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let folder = arguments.next().context("give a model's folder")?;
    let text = std::fs::read_to_string(arguments.next().context("give a file of text")?)?;
    let tokens = Tokenizer::open(&folder)?.encode(&text, usize::MAX)?;
    ensure!(tokens.len() >= WINDOWS * WINDOW_TOKENS, "the text has only {} tokens", tokens.len());
    let parts = tokens.chunks_exact(tokens.len() / WINDOWS).take(WINDOWS);
    let windows: Vec<&[u32]> = parts.map(|part| &part[..WINDOW_TOKENS]).collect();
    let line = |window: &&[u32]| window.iter().map(u32::to_string).collect::<Vec<_>>().join(" ") + "\n";
    std::fs::write("target/quality-tokens.txt", windows.iter().map(line).collect::<String>())?;

    let model = Model::open(&folder)?;
    let exact = predict(&model, None, &windows).logits;
    let report = |name: &str, rounded: Predictions| {
        let nats = mean_divergence(&exact, &rounded.logits);
        println!("{name}: {nats:.5} nats, in {:.0} MB", rounded.weight_bytes as f64 / 1e6);
    };
    for quantize in [Quantize::Int8, Quantize::Int4] {
        report(&quantize.to_string(), predict(&model, Some(quantize), &windows));
    }
    let (peers, files): (Vec<String>, Vec<String>) = arguments.partition(|path| path.ends_with(".logits"));
    for file in files {
        report(&file, predict(&Model::open(&file)?, None, &windows));
    }
    for peer in peers {
        let bytes = std::fs::read(&peer).with_context(|| peer.clone())?;
        let rows = bytes.chunks(exact[0].len() * size_of::<f32>());
        let logits: Vec<Vec<f32>> =
            rows.map(|row| row.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect()).collect();
        println!("{peer}: {:.5} nats", mean_divergence(&exact, &logits));
    }
    Ok(())
}
