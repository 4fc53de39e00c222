//! Quantized tensors against their makers' own decoders.

use std::collections::{HashMap, HashSet};
use std::fs;

use safetensors::SafeTensors;

use super::Model;

#[test]
fn every_quantized_tensor_reads_as_its_makers_decoder_has_it() {
    let checksums = fs::read("tests/fixtures/quantized/checksums.json").unwrap();
    let files: HashMap<String, HashMap<String, u32>> = serde_json::from_slice(&checksums).unwrap();
    assert_eq!(files.len(), 6);
    for (file, expected) in files {
        let model = Model::open(format!("tests/fixtures/quantized/{file}")).unwrap();
        let original =
            fs::read(format!("tests/fixtures/{}/model.safetensors", file.split('-').next().unwrap())).unwrap();
        let mut found = HashSet::new();
        for (name, view) in SafeTensors::deserialize(&original).unwrap().tensors() {
            let Ok(tensor) = model.checkpoint.reader().tensor(&name, view.shape()) else { continue };
            let weights: Vec<f32> = match *view.shape() {
                [rows, columns] => (0..rows).flat_map(|row| tensor.read_f32(row, 0..columns).unwrap()).collect(),
                _ => tensor.to_f32().unwrap(),
            };
            // Adding zero makes both zeros the same.
            found.insert(crc32fast::hash(&Vec::from_iter(
                weights.iter().flat_map(|weight| (weight + 0.0).to_le_bytes()),
            )));
        }
        let wrong = Vec::from_iter(expected.iter().filter(|(_, checksum)| !found.contains(checksum)));
        assert!(wrong.is_empty() && expected.len() >= 8, "{file}: {wrong:?}");
    }
}
