//! Damaged model folders: each gets one line that names the file and the cause.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::client::COMPLETIONS;
use crate::process::{Server, assert_fails, copy_of, fixture, read_json, stepwatch};

const SHARD: &str = "model.safetensors-00002-of-00002.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";

/// Damages one file of a fixture, which both a server and a one-off command must then refuse.
#[track_caller]
fn assert_refused(model: &str, file: &str, damage: impl FnOnce(&Path), cause: &str) {
    let copy = copy_of(model);
    damage(&copy.path().join(file));
    assert_fails(&mut stepwatch("serve", copy.path(), ""), &[file, cause]);
    assert_fails(&mut stepwatch("generate", copy.path(), "Hi"), &[file, cause]);
}

fn write(text: &str) -> impl FnOnce(&Path) {
    move |path| fs::write(path, text).unwrap()
}

fn remove(path: &Path) {
    fs::remove_file(path).unwrap();
}

fn edit_bytes(change: impl FnOnce(&mut Vec<u8>)) -> impl FnOnce(&Path) {
    |path| {
        let mut bytes = fs::read(path).unwrap();
        change(&mut bytes);
        fs::write(path, bytes).unwrap();
    }
}

fn set(pointer: &str, value: Value) -> impl FnOnce(&Path) {
    move |path| {
        let mut json = read_json(path);
        *json.pointer_mut(pointer).unwrap() = value;
        fs::write(path, json.to_string()).unwrap();
    }
}

#[test]
fn damaged_weights() {
    assert_refused("qwen3_5", SHARD, edit_bytes(|bytes| bytes.truncate(bytes.len() / 2)), "truncated");
    assert_refused("qwen3_5", SHARD, write(""), "truncated");
    assert_refused("qwen3_5", SHARD, remove, "No such file");
    assert_refused("qwen3_5", SHARD, write(LFS_POINTER), "Git LFS pointer");
    assert_refused("qwen3_5", INDEX, write(r#"{"weight_map": {"a": "../b.safetensors"}}"#), "outside");
    assert_refused("qwen3", "model.safetensors", remove, "not found");
    let nan = |bytes: &mut Vec<u8>| bytes.iter_mut().rev().take(64).for_each(|byte| *byte = 0xff);
    assert_refused("qwen3", "model.safetensors", edit_bytes(nan), "NaN");
}

#[test]
fn damaged_configs() {
    assert_refused("qwen3", "config.json", remove, "No such file");
    assert_refused("qwen3", "config.json", write("{\"model_type\": "), "not valid JSON");
    assert_refused("qwen3", "config.json", set("/intermediate_size", json!(64)), "has shape");
    assert_refused("qwen3", "config.json", set("/hidden_size", json!(1u64 << 40)), "hidden_size");
    assert_refused("qwen3", "config.json", set("/num_attention_heads", json!(0)), "num_attention_heads");
    assert_refused("qwen3", "config.json", set("/model_type", json!("gpt2")), "not supported");
}

#[test]
fn damaged_text_files() {
    assert_refused("qwen3", "tokenizer.json", remove, "No such file");
    assert_refused("qwen3", "tokenizer.json", write(LFS_POINTER), "Git LFS pointer");
    assert_refused("qwen3", "tokenizer.json", edit_bytes(|bytes| bytes.truncate(500)), "EOF");
    assert_refused("qwen3", "generation_config.json", set("/eos_token_id", json!("</s>")), "eos_token_id");
    assert_refused("qwen3_5", "chat_template.jinja", write("{% for %}"), "syntax error");
    assert_refused("qwen3_5", "chat_template.jinja", write(""), "is empty");
}

#[test]
fn a_path_that_is_no_folder() {
    assert_fails(&mut stepwatch("serve", "./missing", ""), &["./missing", "no such folder"]);
    assert_fails(
        &mut stepwatch("serve", fixture("qwen3").join("config.json"), ""),
        &["not a GGUF file", "the folder that holds"],
    );
}

#[test]
fn random_weights_need_only_a_config() {
    let folder = tempfile::TempDir::new().unwrap();
    fs::copy(fixture("qwen3_5").join("config.json"), folder.path().join("config.json")).unwrap();
    let server = Server::listening(&mut stepwatch("serve", folder.path(), "--random-weights")).ready();
    let answer = server.post(COMPLETIONS, json!({"prompt": "Hi", "max_tokens": 2, "logit_bias": {"300": 100}})).json();
    assert_eq!(json!([answer["choices"][0]["text"], answer["usage"]["prompt_tokens"]]), json!([" 300 300", 2]));
}
