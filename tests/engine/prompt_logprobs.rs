//! Prompt logprobs from the prefill, against forced decoding.

use stepwatch::backend::cpu::Quantize;
use stepwatch::backend::{
    Backend, BackendError, BackendInfo, Fault, Logprobs, Probe, RankSetup, Sampled, Sampler, Step,
};
use stepwatch::{Engine, EngineError, Forced, Request, SubmitError, conformance};

use crate::cpu::cpu;
use crate::toy::Toy;
use crate::{config, ids, metric, outcomes};

const ALTERNATIVES: usize = 3;
const NOT_FINITE: u32 = 50;

/// Longer than three chunks of the CPU's logits.
fn prompt() -> Vec<u32> {
    (0..110).map(|index| index * 37 % 200).collect()
}

fn scoring(prompt: Vec<u32>, max_tokens: usize) -> Request {
    let mut request = Request::new(prompt, max_tokens);
    request.prompt_logprobs = Some(ALTERNATIVES);
    request
}

/// The id, logprobs and rank of each token of the prompt but the first.
fn by_forced_decoding(engine: &Engine) -> Vec<(u32, Logprobs, u32)> {
    let prompt = prompt();
    let mut request = Request::new(prompt[..1].to_vec(), prompt.len() - 1);
    request.constraint = Some(Box::new(Forced::new(prompt[1..].to_vec())));
    request.sampling.logprobs = Some(ALTERNATIVES);
    request.sampling.return_logits = true;
    let tokens = engine.submit(request).unwrap().wait().unwrap();
    let scores = tokens.into_iter().map(|token| {
        let logits = token.logits.unwrap();
        let mut by_likelihood: Vec<u32> = (0..logits.len() as u32).collect();
        by_likelihood.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        let place = by_likelihood.iter().position(|&id| id == token.id).unwrap();
        (token.id, token.logprobs.unwrap(), place as u32 + 1)
    });
    scores.collect()
}

#[test]
fn they_equal_forced_decoding_bit_for_bit_though_the_prompt_is_cached_chunked_or_restarted() {
    for (name, ranks, quantize) in [("qwen3", 1, None), ("qwen3_5", 2, None), ("qwen2", 4, Some(Quantize::Int4))] {
        let cpu = cpu(name, |options| {
            options.ranks = ranks;
            options.quantize = quantize;
        });
        let plain = Engine::start(cpu.clone(), config(|_| ())).unwrap();
        let expected = by_forced_decoding(&plain);
        let answer = ids(plain.submit(Request::new(prompt(), 4)).unwrap());

        for (step_tokens, fault) in [(512, None), (7, None), (40, Some("panic,rank=0,step=1"))] {
            let config = config(|config| {
                config.max_batch = 2;
                config.step_tokens = step_tokens;
                config.faults.extend(fault.map(|fault| fault.parse::<Fault>().unwrap()));
            });
            let engine = Engine::start(cpu.clone(), config).unwrap();
            // The second and the third find the prompt in the cache.
            for max_tokens in [4, 0, 4] {
                let mut generation = engine.submit(scoring(prompt(), max_tokens)).unwrap();
                let scores = generation.blocking_prompt_logprobs().unwrap();
                let got: Vec<_> = scores.into_iter().map(|token| (token.id, token.logprobs, token.rank)).collect();
                assert_eq!(got, expected, "{name}, {step_tokens} tokens a step");
                assert_eq!(ids(generation), answer[..max_tokens]);
            }
            assert_eq!(metric(&engine, "rank_restarts_total"), f64::from(fault.is_some()));
            assert_eq!(metric(&engine, "generated_tokens_total"), 8.0);
            assert_eq!(outcomes(&engine, "length"), 3.0);
        }
    }
}

#[test]
fn a_backend_that_cannot_score_is_named() {
    let engine = Engine::start(Toy::default().factory(), config(|_| ())).unwrap();
    let Err(SubmitError::Invalid { field, message }) = engine.submit(scoring(vec![1, 2], 1)) else { panic!() };
    assert_eq!(field, "prompt_logprobs");
    assert!(message.contains("\"custom\" cannot score a prompt"), "{message}");
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    UsesTheLastInputForEverySample,
    IgnoresTargets,
}

/// Its logits depend on the latest input alone, and are NaN after [`NOT_FINITE`].
struct Bigram {
    vocab: u32,
    flaw: Option<Flaw>,
}

impl Backend for Bigram {
    fn info(&self) -> BackendInfo {
        let mut info = BackendInfo::new(self.vocab as usize, 64);
        info.multi_position = true;
        info
    }

    fn run(&mut self, step: &Step, _: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        let mut results = Vec::new();
        for row in step.rows() {
            for (input, sample) in row.samples() {
                let is_misplaced = self.flaw == Some(Flaw::UsesTheLastInputForEverySample);
                let latest = step.tokens()[if is_misplaced { row.tokens.end - 1 } else { input }];
                let logit =
                    |token: u32| if latest == NOT_FINITE { f32::NAN } else { ((token + 3 * latest) % 50) as f32 };
                let logits: Vec<f32> = (0..self.vocab).map(logit).collect();
                let ignores = self.flaw == Some(Flaw::IgnoresTargets);
                results.push(if ignores { Sampled::new(0) } else { Sampler::new().sample(&logits, sample) });
            }
        }
        Ok(results)
    }
}

#[test]
fn conformance_catches_the_logits_of_a_wrong_position() {
    let check = |flaw| conformance::check(move |_: &RankSetup| Ok(Bigram { vocab: NOT_FINITE, flaw }), 0.0);
    check(None).unwrap();
    let failure = check(Some(Flaw::UsesTheLastInputForEverySample)).unwrap_err();
    assert_eq!(failure.check, "prompt logprobs equal decoded ones");
    let failure = check(Some(Flaw::IgnoresTargets)).unwrap_err();
    assert!(failure.cause.contains("target"), "{failure}");
}

#[test]
fn logits_that_are_not_finite_in_a_prompt_fail_that_request_alone() {
    let build = |_: &RankSetup| Ok(Bigram { vocab: NOT_FINITE + 1, flaw: None });
    let engine = Engine::start(build, config(|_| ())).unwrap();
    let requests = [vec![1, NOT_FINITE, 2], vec![1, 2, 3], vec![1]].map(|prompt| scoring(prompt, 0));
    let mut generations = engine.submit_all(requests.into()).unwrap();
    let lengths = generations.iter_mut().map(|generation| generation.blocking_prompt_logprobs().map(|all| all.len()));
    assert_eq!(lengths.collect::<Vec<_>>(), [Err(EngineError::NotFinite), Ok(2), Ok(0)]);
}
