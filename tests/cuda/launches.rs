//! What a decode step launches.

use serde_json::Value;
use stepwatch::backend::BackendFactory;
use stepwatch::backend::cuda::Cuda;
use stepwatch::{Engine, Model, Request};

use crate::model::odd_hybrid;
use crate::stand_in::{STAND_IN, private_device};
use crate::target::{Target, fixture, greedy, prompt, random_model, small_config};

pub fn decode_steps_replay_graphs_unless_told_not_to() {
    for (graphs, launches) in [(true, 4), (false, 0)] {
        let device = private_device();
        let mut options = Target::Host.options(&[device]);
        options.graphs = graphs;
        let engine = Engine::start(Cuda::new(fixture("llama"), options).unwrap(), small_config()).unwrap();
        greedy(&engine, 4, 5).unwrap();
        assert_eq!(STAND_IN.graph_launches(device), launches);
    }
}

/// The launches depend on the layers and the hidden size. The other sizes are small, for the host's sake.
fn with_layers_of(shape: &str) -> Model {
    let real: Value =
        serde_json::from_slice(&std::fs::read(format!("benches/shapes/{shape}/config.json")).unwrap()).unwrap();
    let mut config = odd_hybrid();
    for key in ["hidden_size", "num_hidden_layers", "layer_types"] {
        config[key] = real["text_config"][key].clone();
    }
    random_model(&config)
}

pub fn a_decode_step_takes_five_launches_a_layer() {
    for (shape, layers, max_launches) in [("qwen3.5-0.8b", 24, 130), ("qwen3.5-4b", 32, 170)] {
        let device = private_device();
        let mut config = small_config();
        config.max_batch = 1;
        config.step_tokens = 1;
        greedy(&Target::Host.start(with_layers_of(shape), &[device], config), 1, 1).unwrap();
        let launches = STAND_IN.last_graph_nodes(device);
        assert_eq!(launches, 5 * layers + 8, "{shape}");
        assert!(launches <= max_launches);
    }
}

pub fn a_decode_step_through_cublas_takes_eight_launches_a_layer() {
    let device = private_device();
    let engine = Target::Host.start(fixture("qwen3_5_text"), &[device], small_config());
    for generation in engine.submit_all((1..=5).map(|len| Request::new(prompt(len), 2)).collect()).unwrap() {
        generation.wait().unwrap();
    }
    assert_eq!(STAND_IN.last_graph_nodes(device), 8 * 4 + 9);
}

pub fn progress_marks_can_be_left_out() {
    for progress_marks in [true, false] {
        let mut options = Target::Host.options(&[private_device()]);
        options.progress_marks = progress_marks;
        let cuda = Cuda::new(fixture("qwen3_5_text"), options).unwrap();
        assert_eq!(cuda.group().unwrap().mark(0).is_some(), progress_marks);
        assert_eq!(greedy(&Engine::start(cuda, small_config()).unwrap(), 4, 3).unwrap().len(), 3);
    }
}
