//! The forward pass, held to transformers, to the CPU backend and to itself.

use serde_json::{Value, json};
use stepwatch::backend::cpu::{Cpu, CpuOptions};
use stepwatch::backend::cuda::Cuda;
use stepwatch::{Engine, EngineError, Model, Request, conformance};

use crate::edited::with_edited_matrices;
use crate::reference::{Reference, Tolerance};
use crate::target::{Target, fixture, prompt, random_model, small_config};

const FIXTURES: [&str; 6] = ["llama", "qwen2", "qwen3", "qwen3_5", "qwen3_5_real_heads", "qwen3_5_text"];

/// Two bf16 runs may differ as much as either may from the reference.
const ROUNDING: f32 = Tolerance::BF16.worst_distance as f32;

/// Each run is (devices, graphs, how many of the eight cases run at once). Batches of up to 4 use
/// our own products and larger ones cuBLAS; those of 3 and 5 to 7 are padded.
///
/// The host is slow, so there the fixtures take the two runs in turn. Over the three tests below,
/// each still meets 1, 2 and 4 ranks, both kinds of collective, and graphs both on and off.
fn check_references(target: Target, runs: [(&[usize], bool, usize); 2]) {
    for (index, name) in FIXTURES.into_iter().enumerate() {
        let reference = Reference::read(name);
        for &(devices, graphs, at_once) in if target == Target::Host { &runs[index % 2..][..1] } else { &runs } {
            let mut options = target.options(devices);
            let mut config = small_config();
            options.graphs = graphs;
            config.step_tokens = 320;
            let engine = Engine::start(Cuda::new(fixture(name), options).unwrap(), config).unwrap();
            let what = format!("{name} on {devices:?}, graphs {graphs}, {at_once} at once");
            reference.check(&engine, at_once, Tolerance::BF16, &what);
        }
    }
}

pub fn references_on_one_rank(target: Target) {
    check_references(target, [(&[0], false, 7), (&[0], true, 5)]);
}

pub fn references_on_a_shared_card(target: Target) {
    check_references(target, [(&[0, 0], true, 8), (&[0, 0, 0, 0], false, 8)]);
}

pub fn references_over_nccl(target: Target) {
    target.load_libraries();
    let devices = &[0, 1, 2, 3][..if Cuda::device_count().unwrap() < 4 { 2 } else { 4 }];
    check_references(target, [(devices, true, 8), (&[1, 0], false, 8)]);
}

/// Long prompts give an expert more than one tile of tokens, and three cases at once leave a padding row.
fn check_experts(target: Target, names: [&str; 2], devices: &[usize]) {
    let mut config = small_config();
    config.step_tokens = 96;
    for name in names {
        let engine = target.start(fixture(name), devices, config.clone());
        Reference::read(name).check(&engine, 3, Tolerance::BF16, name);
    }
}

pub fn experts_match_their_references(target: Target) {
    check_experts(target, ["granitemoe", "qwen3_5_moe"], &[0]);
}

pub fn experts_match_their_references_on_several_ranks(target: Target) {
    check_experts(target, ["qwen3_moe", "qwen3_5_moe_text"], &[0, 0]);
}

/// Nothing here is a multiple of what the kernels like, and every optional bias is present.
pub fn odd_llama() -> Value {
    json!({"model_type": "llama", "vocab_size": 203, "hidden_size": 304, "intermediate_size": 22,
        "num_hidden_layers": 1, "num_attention_heads": 10, "num_key_value_heads": 1, "head_dim": 80,
        "attention_bias": true, "mlp_bias": true})
}

pub fn odd_hybrid() -> Value {
    json!({"model_type": "qwen3_5_text", "vocab_size": 101, "hidden_size": 48, "intermediate_size": 10,
        "num_hidden_layers": 2, "full_attention_interval": 2, "num_attention_heads": 2, "head_dim": 16,
        "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 48,
        "linear_value_head_dim": 16, "linear_conv_kernel_dim": 3, "tie_word_embeddings": true})
}

fn check_odd_shapes(target: Target, devices: &[usize]) {
    for model in [odd_llama(), odd_hybrid()].iter().map(random_model) {
        let cpu = Cpu::new(model.clone(), CpuOptions::default()).unwrap();
        conformance::check_sharding(cpu, target.cuda(model.clone(), devices), 0.01).unwrap();
        conformance::check(target.cuda(model, devices), 0.01).unwrap();
    }
}

pub fn odd_shapes_on_one_rank(target: Target) {
    check_odd_shapes(target, &[0]);
}

pub fn odd_shapes_on_two_ranks(target: Target) {
    check_odd_shapes(target, &[0, 0]);
}

/// The long row's attention takes the most splits that there can be, and the others' one each.
pub fn a_long_context_beside_short_ones_matches_the_cpu(target: Target) {
    const LONG: u32 = 4200;
    let mut shape = odd_hybrid();
    shape["max_position_embeddings"] = json!(2 * LONG);
    shape["layer_types"] = json!(["full_attention", "linear_attention"]);
    let model = random_model(&shape);
    let mut config = small_config();
    config.step_tokens = 512;
    config.kv_tokens = Some(2 * LONG as usize);

    let logits = |engine: Engine| -> Vec<Vec<f32>> {
        let request = |len, tokens| {
            let mut request = Request::new(prompt(len), tokens);
            request.sampling.return_logits = true;
            // So that both devices go on with the same token.
            request.sampling.logit_bias = vec![(7, 100.0)];
            request
        };
        let generations = engine.submit_all(vec![request(3, 14), request(40, 14), request(LONG, 3)]).unwrap();
        generations
            .into_iter()
            .flat_map(|generation| generation.wait().unwrap())
            .map(|token| token.logits.unwrap())
            .collect()
    };
    let expected =
        logits(Engine::start(Cpu::new(model.clone(), CpuOptions::default()).unwrap(), config.clone()).unwrap());
    for (index, (expected, got)) in
        expected.iter().zip(logits(target.start(model, &[target.own_device()], config))).enumerate()
    {
        let error: f32 = expected.iter().zip(got).map(|(expected, got)| (expected - got).powi(2)).sum();
        let distance = (error / expected.iter().map(|expected| expected.powi(2)).sum::<f32>()).sqrt();
        assert!(distance < 0.01, "output {index} is {distance} from the CPU's");
    }
}

pub fn a_hybrid_conforms(target: Target) {
    conformance::check(target.cuda(fixture("qwen3_5_text"), &[0]), ROUNDING).unwrap();
}

pub fn a_hybrid_is_the_same_on_four_ranks(target: Target) {
    let cuda = |devices| target.cuda(fixture("qwen3_5_text"), devices);
    conformance::check_sharding(cuda(&[0]), cuda(&[0, 0, 0, 0]), ROUNDING).unwrap();
}

/// A copy of a fixture in which `token` alone overflows the first layer's state.
fn overflowing_on(token: usize) -> Model {
    with_edited_matrices("qwen3_5_text", |name, width, weights| {
        for (row, first) in weights.iter_mut().step_by(width).enumerate() {
            let value = match name {
                "model.embed_tokens.weight" if row == token => 100.0,
                "model.embed_tokens.weight" => 0.0,
                "model.layers.0.linear_attn.in_proj_qkv.weight" => 3e38,
                _ => return,
            };
            *first = half::bf16::from_f32(value).to_le_bytes();
        }
    })
}

pub fn a_request_that_overflows_fails_alone_and_leaves_nothing_behind(target: Target) {
    const POISON: u32 = 511;
    let mut config = small_config();
    config.max_batch = 4;
    config.kv_tokens = Some(64);
    config.prefix_cache = false;
    let engine = target.start(overflowing_on(POISON as usize), &[0], config);
    let run = |prompts: Vec<Vec<u32>>| -> Vec<_> {
        let generations = engine.submit_all(prompts.into_iter().map(|prompt| Request::new(prompt, 4)).collect());
        let ids = |tokens: Vec<stepwatch::Token>| tokens.iter().map(|token| token.id).collect::<Vec<_>>();
        generations.unwrap().into_iter().map(|generation| generation.wait().map(ids)).collect()
    };

    let healthy = vec![prompt(1), prompt(2), prompt(3)];
    let expected = run(healthy.clone());
    assert!(expected.iter().all(Result::is_ok));
    let mixed = run([healthy.clone(), vec![vec![5, POISON]]].concat());
    assert_eq!((&mixed[..3], &mixed[3]), (&expected[..], &Err(EngineError::NotFinite)));
    assert!(run(vec![vec![POISON; 9]; 4]).iter().all(Result::is_err));
    // Every page and slot now holds NaN, and so does the row that is padding in a batch of three.
    assert_eq!(run(healthy), expected);
}
