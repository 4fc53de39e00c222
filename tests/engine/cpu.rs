//! The CPU backend against the references, and against itself under any traffic.

use half::bf16;
use stepwatch::backend::cpu::{Cpu, CpuOptions, Kernels, Precision, Quantize};
use stepwatch::{Engine, EngineConfig, Model, Phase, Request, SubmitError, Token, conformance};

use crate::edited::with_edited_matrices;
use crate::reference::{Reference, Tolerance, fixture};
use crate::{config, ids, metric};

/// A product of 8-bit weights and inputs errs by about 0.8%, four times a bf16 operation. The limits for bf16
/// are twice its noise, so these are four times.
pub const INT8: Tolerance = Tolerance { mean_distance: 0.06, worst_distance: 0.12, logprob: 0.5, margin: 0.8 };

fn open(model: Model, adjust: impl FnOnce(&mut CpuOptions)) -> Cpu {
    let mut options = CpuOptions::default();
    adjust(&mut options);
    Cpu::new(model, options).unwrap()
}

pub fn cpu(name: &str, adjust: impl FnOnce(&mut CpuOptions)) -> Cpu {
    open(Model::open(fixture(name)).unwrap(), adjust)
}

fn uncached() -> EngineConfig {
    config(|config| config.prefix_cache = false)
}

fn matches_its_reference(name: &str) {
    let reference = Reference::read(name);
    for kernels in Kernels::available() {
        for (precision, tolerance) in [(Precision::F32, Tolerance::F32), (Precision::Bf16, Tolerance::BF16)] {
            for ranks in [1, 2, 4] {
                let cpu = cpu(name, |options| {
                    options.kernels = Some(kernels);
                    options.precision = precision;
                    options.ranks = ranks;
                });
                let engine = Engine::start(cpu, uncached()).unwrap();
                for at_once in [1, usize::MAX] {
                    reference.check(&engine, at_once, tolerance, &format!("{kernels}, {precision}, {ranks} ranks"));
                }
            }
        }
    }
}

fn conforms_bit_for_bit(name: &str) {
    for kernels in Kernels::available() {
        conformance::check(cpu(name, |options| options.kernels = Some(kernels)), 0.0).unwrap();
    }
    let exact = |ranks| {
        cpu(name, |options| {
            options.precision = Precision::F32;
            options.ranks = ranks;
        })
    };
    conformance::check(exact(2), 0.0).unwrap();
    conformance::check_sharding(exact(1), exact(4), 1e-4).unwrap();
}

/// Checks the relative L2 error that `quantize` causes in a prompt's logits, with every kernel family on 1 and 4 ranks.
fn assert_quantization_error_below(limit: f64, name: &str, model: &Model, quantize: Quantize) {
    let logits = |cpu: Cpu| {
        let engine = Engine::start(cpu, uncached()).unwrap();
        engine.submit(seeded(0..24, 1)).unwrap().wait().unwrap().remove(0).logits.unwrap()
    };
    let norm = |values: &[f32]| values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let exact = logits(open(model.clone(), |_| ()));
    for kernels in Kernels::available() {
        for ranks in [1, 4] {
            let quantized = logits(open(model.clone(), |options| {
                options.quantize = Some(quantize);
                options.kernels = Some(kernels);
                options.ranks = ranks;
            }));
            let differences: Vec<f32> = exact.iter().zip(&quantized).map(|(a, b)| a - b).collect();
            let error = norm(&differences) / norm(&exact);
            assert!(error > 0.0 && error < limit, "{name}, {quantize}, {kernels}, {ranks} ranks: {error}");
        }
    }
}

/// A 4-bit step leaves an error of 7.9% in each weight, which a deeper model amplifies more. The measured errors in the
/// logits are up to 0.111 for qwen2 and 0.345 for qwen3_5, and vary by 7% with the kernels and the ranks. int4's limits
/// are a fifth above those. Doubling the step gives 0.23 and 0.57.
#[test]
fn quantized_weights_conform_bit_for_bit_and_stay_near_the_unrounded_on_any_ranks() {
    for (name, int4_limit) in [("qwen2", 0.135), ("qwen3_5", 0.42)] {
        let model = Model::open(fixture(name)).unwrap();
        for (quantize, limit) in [(Quantize::Int8, INT8.worst_distance), (Quantize::Int4, int4_limit)] {
            conformance::check(cpu(name, |options| options.quantize = Some(quantize)), 0.0).unwrap();
            assert_quantization_error_below(limit, name, &model, quantize);
        }
    }
}

/// Rounding to 4 bits is noisy enough to hide a small fault, so this test leaves it nothing to round. Every weight is
/// -3, -1, 1 or 3 units, which are the codes 0, 5, 10 and 15 in 4 bits, and 0, 21, 42 and 63 in 6 bits. The error that
/// remains comes from the 8-bit inputs and scales, so int8's limit for a mean applies.
#[test]
fn int4_is_as_close_as_int8_on_weights_that_it_can_hold_exactly() {
    for name in ["qwen2", "qwen3_5_text"] {
        let model = with_edited_matrices(name, |_, _, entries| snap_to_four_levels(entries));
        assert_quantization_error_below(INT8.mean_distance, name, &model, Quantize::Int4);
    }
}

/// Keeps the signs and the root mean square, and makes the four levels about equally common.
fn snap_to_four_levels(entries: &mut [[u8; 2]]) {
    let weights: Vec<f32> = entries.iter().map(|&entry| bf16::from_le_bytes(entry).to_f32()).collect();
    let rms = (weights.iter().map(|weight| weight * weight).sum::<f32>() / weights.len() as f32).sqrt();
    let unit = rms / 5f32.sqrt();
    // This is the median magnitude of a normal distribution.
    let threshold = 0.674 * rms;
    for (entry, weight) in entries.iter_mut().zip(weights) {
        let magnitude = if weight.abs() < threshold { unit } else { 3.0 * unit };
        *entry = bf16::from_f32(magnitude.copysign(weight)).to_le_bytes();
    }
}

macro_rules! for_each_fixture {
    ($($name:ident)*) => {
        $(mod $name {
            #[test]
            fn matches_its_reference() {
                super::matches_its_reference(stringify!($name));
            }

            #[test]
            fn conforms_bit_for_bit() {
                super::conforms_bit_for_bit(stringify!($name));
            }
        })*
    };
}

for_each_fixture!(llama qwen2 qwen3 qwen3_5 qwen3_5_real_heads qwen3_5_text);
for_each_fixture!(granitemoe qwen3_moe qwen3_5_moe qwen3_5_moe_text);

/// The fixture's prompts are routed by margins that int8 does not overturn.
#[test]
fn quantized_experts_conform_bit_for_bit_and_int8_keeps_the_reference_s_answers() {
    let quantized = |quantize| {
        cpu("qwen3_5_moe_text", |options| {
            options.quantize = Some(quantize);
            options.kernels = Some(Kernels::Portable);
            options.ranks = 2;
        })
    };
    conformance::check(quantized(Quantize::Int4), 0.0).unwrap();
    let engine = Engine::start(quantized(Quantize::Int8), uncached()).unwrap();
    Reference::read("qwen3_5_moe_text").check(&engine, usize::MAX, INT8, "int8");
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct in the folder STEPWATCH_SMOLLM2"]
fn external_smollm2_reproduces_its_reference_chats() {
    let model = Model::open(std::env::var("STEPWATCH_SMOLLM2").unwrap()).unwrap();
    let reference = Reference::read("smollm2-135m-instruct");
    for (precision, tolerance) in
        [(Precision::F32, Tolerance::F32), (Precision::Bf16, Tolerance { logprob: 0.3, ..Tolerance::BF16 })]
    {
        for ranks in [1, 3] {
            let cpu = open(model.clone(), |options| {
                options.precision = precision;
                options.ranks = ranks;
            });
            let engine = Engine::start(cpu, config(|_| ())).unwrap();
            reference.check(&engine, usize::MAX, tolerance, &format!("{precision}, {ranks} ranks"));
        }
    }
}

fn seeded(prompt: impl IntoIterator<Item = u32>, max_tokens: usize) -> Request {
    let mut request = Request::new(prompt.into_iter().collect(), max_tokens);
    request.seed = Some(1);
    request.sampling.temperature = 0.9;
    request.sampling.return_logits = true;
    request
}

fn logits(tokens: &[Token]) -> Vec<&[f32]> {
    tokens.iter().map(|token| token.logits.as_deref().unwrap()).collect()
}

/// Past 256 tokens a decode row's attention is split between threads, and a prompt's is not.
#[test]
fn a_long_context_gives_the_same_bits_decoded_or_prefilled_on_any_threads() {
    for (name, kernels) in
        ["llama", "qwen3_5_text"].into_iter().flat_map(|name| Kernels::available().into_iter().map(move |k| (name, k)))
    {
        let run = |threads, prompt: &[u32], len| {
            let cpu = cpu(name, |options| {
                options.threads = Some(threads);
                options.kernels = Some(kernels);
            });
            Engine::start(cpu, uncached()).unwrap().submit(seeded(prompt.to_vec(), len)).unwrap().wait().unwrap()
        };
        let mut prompt: Vec<u32> = (0..505).map(|index| index % 500).collect();
        let decoded = run(3, &prompt, 20);
        prompt.extend(decoded[..15].iter().map(|token| token.id));
        assert!(logits(&run(1, &prompt, 5)) == logits(&decoded[15..]), "{name}, {kernels}");
    }
}

#[test]
fn a_seeded_request_is_the_same_among_others_after_preemption_and_from_the_cache() {
    for name in ["qwen3", "qwen3_5"] {
        let alone =
            Engine::start(cpu(name, |_| ()), uncached()).unwrap().submit(seeded(0..40, 60)).unwrap().wait().unwrap();

        let engine = Engine::start(cpu(name, |_| ()), config(|config| config.kv_tokens = Some(256))).unwrap();
        let mut requests: Vec<Request> = (1..4).map(|first| Request::new(vec![first], 100)).collect();
        requests.push(seeded(0..40, 60));
        let crowded = engine
            .submit_all(requests)
            .unwrap()
            .into_iter()
            .map(|generation| generation.wait().unwrap())
            .collect::<Vec<_>>();
        assert!(metric(&engine, "preemptions_total") > 0.0 && logits(&crowded[3]) == logits(&alone), "{name}");

        ids(engine.submit(seeded(0..40, 1)).unwrap());
        let cached = engine.submit(seeded(0..40, 60)).unwrap().wait().unwrap();
        assert!(cached[0].cached_tokens == 32 && logits(&cached) == logits(&alone), "{name}");
        assert_eq!(metric(&engine, "kv_cache_usage_ratio"), 0.0);
    }
}

#[test]
fn a_request_larger_than_the_pool_is_refused_at_once() {
    let engine = Engine::start(cpu("llama", |_| ()), config(|config| config.kv_tokens = Some(64))).unwrap();
    for (len, max_tokens, wanted) in [(100, 1, "prompt"), (10, 55, "max_tokens")] {
        let refusal = engine.submit(Request::new(vec![1; len], max_tokens)).unwrap_err();
        assert!(matches!(refusal, SubmitError::Invalid { field, .. } if field == wanted), "{refusal}");
    }
    assert_eq!(ids(engine.submit(Request::new(vec![1; 10], usize::MAX)).unwrap()).len(), 54);
}

#[test]
fn all_eleven_phases_are_measured_and_max_merged() {
    let engine = Engine::start(cpu("qwen3_5", |options| options.ranks = 2), uncached()).unwrap();
    ids(engine.submit(Request::new(vec![1, 2, 3], 4)).unwrap());
    let steps = engine.monitor().recent_steps(10);
    assert_eq!(steps.len(), 4);
    for step in steps {
        let profiles: Vec<_> = step.ranks.iter().map(|rank| rank.profile.unwrap()).collect();
        for phase in Phase::all() {
            assert!(profiles.iter().all(|profile| profile.get(phase) > 0), "{phase}");
            assert_eq!(step.timing.profile.unwrap().get(phase), profiles[0].get(phase).max(profiles[1].get(phase)));
        }
        assert_eq!(step.timing.slowest_rank_ns, profiles[0].total_ns().max(profiles[1].total_ns()));
        assert!(step.timing.logits_ns > 0 && step.timing.sample_ns > 0);
    }
}

/// The step loop's clock is read on another thread, and shares no reading with the rank's spans.
#[test]
fn the_phases_add_up_to_the_time_that_the_step_loop_saw_pass() {
    let slow = "slow,rank=0,phase=mlp,us=4000".parse().unwrap();
    let engine = Engine::start(cpu("qwen3_5", |_| ()), config(|config| config.faults = vec![slow])).unwrap();
    ids(engine.submit(Request::new(vec![1, 2, 3], 20)).unwrap());
    let mut best_share = 0f64;
    for step in engine.monitor().recent_steps(20) {
        let profile = step.timing.profile.unwrap();
        assert!(profile.mlp_ns >= 8 * 4_000_000, "eight layers were each 4 ms slower: {profile:?}");
        assert!(profile.total_ns() <= step.timing.forward_ns, "{step:?}");
        best_share = best_share.max(profile.total_ns() as f64 / step.timing.forward_ns as f64);
    }
    assert!(best_share > 0.9, "the phases covered at most {best_share} of a step");
}

/// Sizes that fill no whole strip, pair or tile, with every bias that Llama can have.
#[test]
fn awkward_shapes_shard_and_batch_like_any_other() {
    let folder = tempfile::tempdir().unwrap();
    let shape = serde_json::json!({
        "model_type": "llama", "hidden_size": 80, "intermediate_size": 111, "vocab_size": 101, "num_hidden_layers": 2,
        "num_attention_heads": 15, "num_key_value_heads": 1, "head_dim": 48, "max_position_embeddings": 128,
        "attention_bias": true, "mlp_bias": true,
    });
    std::fs::write(folder.path().join("config.json"), shape.to_string()).unwrap();
    let cpu = |ranks, kernels, precision| {
        let model = Model::random(folder.path()).unwrap();
        open(model, |options| {
            options.ranks = ranks;
            options.kernels = Some(kernels);
            options.precision = precision;
        })
    };
    for kernels in Kernels::available() {
        for (precision, tolerance) in [(Precision::F32, 1e-4), (Precision::Bf16, Tolerance::BF16.mean_distance as f32)]
        {
            conformance::check(cpu(3, kernels, precision), 0.0).unwrap();
            let whole = cpu(1, Kernels::Portable, Precision::F32);
            conformance::check_sharding(whole, cpu(3, kernels, precision), tolerance).unwrap();
        }
    }
}

/// The llama fixture, with the bits of every fourth column replaced in the first half of each matrix.
/// The first column stays, so that no sum starts with a replaced weight.
fn with_replaced_weights(bits: impl Fn(usize) -> u16) -> Model {
    with_edited_matrices("llama", |_, _, weights| {
        let half = weights.len() / 2;
        for (index, weight) in weights[1..half].iter_mut().step_by(4).enumerate() {
            *weight = bits(index).to_le_bytes();
        }
    })
}

/// Weights under 2^-60 add nothing to an f32 sum, but their exponents overflow a palette.
#[test]
#[ignore = "needs a processor with AVX-512 BF16"]
fn avx512_bf16_keeps_and_counts_weights_too_varied_to_pack() {
    let run = |model| {
        let cpu = open(model, |options| options.kernels = Some(Kernels::Avx512Bf16));
        let engine = Engine::start(cpu, uncached()).unwrap();
        let tokens = engine.submit(seeded((0..500).step_by(17), 5)).unwrap().wait().unwrap();
        (tokens, engine.info().unwrap().ranks[0].traffic.weight_bytes)
    };
    let (zeroed, packed_bytes) = run(with_replaced_weights(|_| 0));
    let (tiny, spilled_bytes) = run(with_replaced_weights(|index| (index as u16 % 29 + 1) << 8));
    assert!(logits(&zeroed) == logits(&tiny));
    assert!(spilled_bytes > packed_bytes);
}

#[test]
fn a_pool_beyond_the_address_space_names_the_field_to_lower() {
    let folder = tempfile::tempdir().unwrap();
    let shape = serde_json::json!({
        "model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "vocab_size": 16, "num_hidden_layers": 512,
        "num_attention_heads": 1024, "head_dim": 256,
    });
    std::fs::write(folder.path().join("config.json"), shape.to_string()).unwrap();
    let cpu = open(Model::random(folder.path()).unwrap(), |_| ());
    let error = Engine::start(cpu, config(|config| config.kv_tokens = Some(1 << 30))).unwrap_err().to_string();
    assert!(error.contains("the KV cache; lower kv_tokens"), "{error}");
}
