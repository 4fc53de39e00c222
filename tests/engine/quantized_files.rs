//! Files that llama.cpp's tools and compressed-tensors wrote, against the references of their originals.

use std::fs;

use stepwatch::backend::cpu::{Cpu, Precision};
use stepwatch::{Engine, Model, conformance};

use crate::config;
use crate::cpu::{INT8, cpu};
use crate::reference::{Reference, Tolerance, fixture};

fn open(file: &str, ranks: usize, precision: Precision) -> Cpu {
    cpu(&format!("quantized/{file}"), |options| (options.ranks, options.precision) = (ranks, precision))
}

fn assert_matches_original(file: &str, precision: Precision, tolerance: Tolerance) {
    let reference = Reference::read(file.split('-').next().unwrap());
    for ranks in [1, 2] {
        let engine = Engine::start(open(file, ranks, precision), config(|config| config.prefix_cache = false)).unwrap();
        reference.check(&engine, usize::MAX, tolerance, &format!("{file}, {ranks} ranks"));
    }
}

#[test]
fn an_unquantized_gguf_file_gives_its_original_s_tokens() {
    for file in ["llama-BF16-00002-of-00002.gguf", "qwen3_5_moe-BF16.gguf", "granitemoe-F32.gguf"] {
        assert_matches_original(file, Precision::F32, Tolerance::F32);
    }
}

#[test]
fn eight_bit_files_stay_as_near_their_originals_as_our_own_rounding() {
    for file in ["qwen3_5_text-Q8_0.gguf", "granitemoe-w8a8"] {
        assert_matches_original(file, Precision::Bf16, INT8);
    }
}

#[test]
fn quantized_files_conform_bit_for_bit() {
    for (file, ranks) in [("qwen2-mixed.gguf", 1), ("qwen2-fp8-block", 2), ("qwen2-w4a16-asym", 2)] {
        conformance::check(open(file, ranks, Precision::Bf16), 0.0).unwrap();
    }
}

#[test]
fn a_part_of_a_split_file_asks_for_the_others() {
    let folder = tempfile::tempdir().unwrap();
    for (name, cause) in [("llama.gguf", "part 1 of 2"), ("llama-00001-of-00002.gguf", "llama-00002-of-00002.gguf")] {
        fs::copy(fixture("quantized/llama-BF16-00001-of-00002.gguf"), folder.path().join(name)).unwrap();
        let error = Model::open(folder.path().join(name)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_folder_stands_for_its_only_gguf_file() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(fixture("quantized/qwen2-mixed.gguf"), folder.path().join("a.gguf")).unwrap();
    fs::write(folder.path().join("mmproj-F16.gguf"), "").unwrap();
    assert!(Model::open(folder.path()).unwrap().quantization().unwrap().contains("Q4_K"));
    fs::write(folder.path().join("b.gguf"), "").unwrap();
    assert!(Model::open(folder.path()).unwrap_err().to_string().ends_with("a.gguf, b.gguf"));
}

#[test]
fn other_quantizations_are_refused_by_name() {
    let original = fs::read_to_string(fixture("quantized/qwen2-w4a16-asym/config.json")).unwrap();
    let edits = [
        ("\"compressed-tensors\"", "\"awq\"", "quantized with \"awq\""),
        ("\"pack-quantized\"", "\"nvfp4-pack-quantized\"", "nvfp4-pack-quantized"),
        ("\"num_bits\": 4", "\"num_bits\": 3", "3-bit int weights"),
    ];
    let folder = tempfile::tempdir().unwrap();
    fs::copy(fixture("quantized/qwen2-w4a16-asym/model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    for (from, to, cause) in edits {
        fs::write(folder.path().join("config.json"), original.replace(from, to)).unwrap();
        let error = Model::open(folder.path()).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("use the model's bf16"), "{error}");
    }
}
