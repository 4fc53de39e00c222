//! A fixture together with its draft head.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

pub fn with_draft_head(name: &str) -> TempDir {
    let fixtures = Path::new("tests/fixtures");
    let folder = tempfile::tempdir().unwrap();
    let copy = |from: String, to| fs::copy(fixtures.join(from), folder.path().join(to)).unwrap();
    copy(format!("{name}/config.json"), "config.json");
    copy(format!("{name}/model.safetensors"), "decoder.safetensors");
    copy(format!("draft_heads/{name}.safetensors"), "head.safetensors");
    let index = r#"{"weight_map": {"decoder": "decoder.safetensors", "head": "head.safetensors"}}"#;
    fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
    folder
}
