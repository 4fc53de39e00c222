//! Damaged and unsupported files, which are made by editing a real one.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use serde_json::json;

use super::Gguf;
use super::config::config;
use super::header::{Header, Value};
use crate::model::{Model, ModelError, open_source};
use crate::random;

static FILE: LazyLock<Vec<u8>> = LazyLock::new(|| fs::read("tests/fixtures/quantized/qwen3_5_moe-BF16.gguf").unwrap());

/// Where `text` first ends.
fn end_of(text: &str) -> usize {
    FILE.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len()
}

fn with(at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut file = FILE.clone();
    file[at..at + bytes.len()].copy_from_slice(bytes);
    file
}

/// Everything that is read of a file before its weights.
fn open(bytes: &[u8]) -> Result<(), ModelError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Model::open(&file)?;
    let source = open_source(file.path())?;
    ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]
        .iter()
        .try_for_each(|name| source.text(name).map(drop))
}

#[test]
fn what_cannot_run_is_refused_by_name() {
    let text_of = |key: &str| end_of(key) + size_of::<u32>() + size_of::<u64>();
    let type_of_embedding = end_of("token_embd.weight") + size_of::<u32>() + 2 * size_of::<u64>();
    let cases = [
        (with(0, b"PK"), "not a GGUF file"),
        (with(4, &[0, 0, 0, 3]), "big-endian"),
        (with(4, &[1]), "version 1"),
        (with(8, &[0xff; 8]), "tensors, where 65536 is the limit"),
        (with(24, &[0xff; 7]), "bytes of header"),
        (with(end_of("tokenizer.ggml.tokens") + 8, &[0xff; 5]), "entries of lists"),
        (with(text_of("general.architecture"), b"glm"), "\"glmn35moe\" is not supported"),
        (with(text_of("tokenizer.ggml.pre"), b"tekken"), "\"tekken\", and that way of splitting"),
        (with(type_of_embedding, &[11]), "Q3_K, which is not supported; use a file such as Q4_K_M"),
        (with(type_of_embedding, &[12]), "has shape [512, 64]"),
        (with(end_of("blk.0.attn_norm") - 4, b"gain"), "\"blk.0.attn_gain.weight\" is not one of"),
        (with(end_of("block_count") + size_of::<u32>(), &[2]), "block_count is 2, but there is a tensor \"blk.2."),
        (FILE[..FILE.len() - 64].to_vec(), "truncated"),
    ];
    open(&FILE).unwrap();
    for (bytes, cause) in cases {
        let error = open(&bytes).unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains('\n'), "{cause}: {error}");
    }
}

#[test]
fn keys_that_change_what_a_model_computes_are_followed_or_refused() {
    let with_key = |key: &str, value| {
        let mut file = Gguf::open(Path::new("tests/fixtures/quantized/qwen2-mixed.gguf")).unwrap();
        file.keys.0.insert(format!("qwen2.{key}"), value);
        config(&file.keys, &file.tensors.entries).map(|config| config["rope_scaling"].clone())
    };
    for key in ["rope.scaling.factor", "rope.scale_linear"] {
        assert_eq!(with_key(key, Value::Float(4.0)), Ok(json!({"rope_type": "linear", "factor": 4.0})));
    }
    assert_eq!(with_key("attention.sliding_window", Value::Integer(4096)), Ok(json!(null)));
    assert!(with_key("attention.sliding_window", Value::Integer(32)).unwrap_err().contains("sliding_window"));
    assert!(with_key("attention.causal", Value::Flag(false)).unwrap_err().contains("embedding"));
    assert!(with_key("pooling_type", Value::Integer(3)).unwrap_err().contains("embedding"));
}

#[test]
fn a_file_that_ends_anywhere_in_its_header_is_truncated() {
    for len in (0..end_of("output_norm.weight")).step_by(37) {
        let error = Header::read(&FILE[..len], len as u64).unwrap_err();
        assert!(error.contains("truncated"), "{len}: {error}");
    }
}

#[test]
fn a_damaged_header_never_panics() {
    let keys = 0..end_of("tokenizer.ggml.tokens") + 32;
    let tensors = end_of("tokenizer.ggml.eos_token_id")..end_of("blk.1.attn_norm");
    let mut refused = 0;
    for seed in 0..600 {
        let draw = |index| random::hash(seed, index) as usize;
        let part = [&keys, &keys, &tensors][draw(0) % 3];
        let damage: [&[u8]; 5] = [&[0], &[0; 4], &[0xff; 4], &[0xff, 0xff, 0xff, 0x7f], &[draw(1) as u8]];
        let bytes = with(part.start + draw(2) % part.len(), damage[draw(3) % damage.len()]);
        refused += usize::from(open(&bytes).is_err());
    }
    assert!((200..600).contains(&refused), "{refused}");
}
