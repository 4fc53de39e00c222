//! Folders as fine-tuning leaves them: each gives the answers of the clean one.

use std::collections::BTreeMap;
use std::fs;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use stepwatch::backend::cpu::{Cpu, CpuOptions};
use stepwatch::{Engine, Model, Request};
use tempfile::TempDir;

use crate::config;
use crate::reference::fixture;

type Tensors<'a> = BTreeMap<String, TensorView<'a>>;

/// A copy of a one-file fixture, with `settings` put in its config.
fn saved(name: &str, settings: Value, edit: impl FnOnce(&mut Tensors)) -> TempDir {
    let folder = TempDir::new().unwrap();
    let bytes = fs::read(fixture(name).join("model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().collect();
    edit(&mut tensors);
    safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors")).unwrap();
    let mut config: Value = serde_json::from_slice(&fs::read(fixture(name).join("config.json")).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn renamed(rename: impl Fn(&str) -> String) -> impl FnOnce(&mut Tensors) {
    move |tensors| *tensors = tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect()
}

fn start(folder: &TempDir) -> Result<Engine, String> {
    let cpu = Cpu::new(Model::open(folder.path()).unwrap(), CpuOptions::default()).unwrap();
    Engine::start(cpu, config(|_| ())).map_err(|error| error.to_string())
}

fn logits(folder: &TempDir) -> Vec<f32> {
    let mut request = Request::new(vec![5, 17, 300], 1);
    request.sampling.return_logits = true;
    start(folder).unwrap().submit(request).unwrap().wait().unwrap().remove(0).logits.unwrap()
}

fn clean(name: &str) -> Vec<f32> {
    logits(&saved(name, json!({}), |_| ()))
}

#[test]
fn a_stored_head_outranks_the_config_and_a_tied_pair_may_have_either_name_or_both() {
    assert!(logits(&saved("llama", json!({"tie_word_embeddings": true}), |_| ())) == clean("llama"));
    let head_alone = renamed(|name| name.replace("model.embed_tokens", "lm_head"));
    assert!(logits(&saved("qwen3", json!({}), head_alone)) == clean("qwen3"));
    let both = |tensors: &mut Tensors| {
        tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
    };
    assert!(logits(&saved("qwen3", json!({}), both)) == clean("qwen3"));
}

#[test]
fn the_decoder_is_found_under_any_prefix_and_an_unmerged_adapter_is_named() {
    let nested = renamed(|name| name.replace("language_model.", &"language_model.".repeat(3)));
    assert!(logits(&saved("qwen3_5_real_heads", json!({}), nested)) == clean("qwen3_5_real_heads"));
    assert!(logits(&saved("llama", json!({}), renamed(|name| format!("_orig_mod.{name}")))) == clean("llama"));
    assert!(logits(&saved("qwen3", json!({}), renamed(|name| name.replacen("model.", "", 1)))) == clean("qwen3"));
    let adapted = saved("llama", json!({}), renamed(|name| name.replace("q_proj", "q_proj.base_layer")));
    let error = start(&adapted).unwrap_err();
    assert!(error.contains("the nearest is model.layers.0.self_attn.q_proj.base_layer.weight"), "{error}");
}

#[test]
fn one_file_outranks_an_index_and_the_config_outranks_both() {
    let folder = saved("qwen3", json!({}), |_| ());
    fs::write(folder.path().join("model.safetensors.index.json"), r#"{"weight_map": {"a": "gone.safetensors"}}"#)
        .unwrap();
    assert!(logits(&folder) == clean("qwen3"));

    let folder = saved("qwen3", json!({"transformers_weights": "own.safetensors"}), |_| ());
    fs::rename(folder.path().join("model.safetensors"), folder.path().join("own.safetensors")).unwrap();
    fs::write(folder.path().join("model.safetensors"), "old").unwrap();
    assert!(logits(&folder) == clean("qwen3"));
}

#[test]
fn yarn_lengthens_the_context_that_a_model_card_leaves_as_it_was() {
    let yarn = json!({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}});
    assert_eq!(start(&saved("qwen3", yarn, |_| ())).unwrap().info().unwrap().max_context, 16_384);
}
