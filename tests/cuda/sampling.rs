//! The device's sampler, held to the host's on the same logits.

use std::sync::{Arc, Mutex};

use serde_json::json;
use stepwatch::backend::cuda::Cuda;
use stepwatch::backend::{
    Backend, BackendError, BackendFactory, BackendInfo, Probe, RankGroup, RankSetup, Sample, Sampled, Sampler,
    Sampling, SeenToken, Step, TokenMask,
};
use stepwatch::{Constraint, Engine, Request};

use crate::reference::Tolerance;
use crate::target::{Target, prompt, random_model, small_config};

/// Each token that a rank sampled, with whether its input was carried and with its sampling options.
type Log = Arc<Mutex<Vec<(bool, Sample, Sampled)>>>;

/// A factory, group or backend that logs its choices.
struct Logged<T>(T, Log);

impl BackendFactory for Logged<Cuda> {
    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>, BackendError> {
        Ok(Arc::new(Logged(self.0.group()?, self.1.clone())))
    }
}

impl RankGroup for Logged<Arc<dyn RankGroup>> {
    fn build(&self, setup: &RankSetup) -> Result<Box<dyn Backend>, BackendError> {
        Ok(Box::new(Logged((self.0.build(setup)?, Vec::new()), self.1.clone())))
    }

    fn abort(&self) {
        self.0.abort();
    }
}

impl Backend for Logged<(Box<dyn Backend>, Vec<Sampled>)> {
    fn info(&self) -> BackendInfo {
        self.0.0.info()
    }

    fn launch(&mut self, step: &Step) -> Result<(), BackendError> {
        self.0.0.launch(step)
    }

    fn run(&mut self, step: &Step, probe: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        let Self((backend, previous), log) = self;
        let results = backend.run(step, probe)?;
        for ((row, sample), result) in step.samples().zip(&results) {
            let mut sample = sample.clone();
            if let Some(token) = row.carried.map(|index| previous[index].token) {
                match sample.seen.binary_search_by_key(&token, |seen| seen.token) {
                    Ok(at) => sample.seen[at].generated += 1,
                    Err(at) => sample.seen.insert(at, SeenToken { token, generated: 1 }),
                }
            }
            log.lock().unwrap().push((row.carried.is_some(), sample, result.clone()));
        }
        previous.clone_from(&results);
        Ok(results)
    }
}

/// A struct literal, for a type that is not exhaustive.
macro_rules! sampling {
    ($($field:ident: $value:expr),*) => {{
        let mut options = Sampling::default();
        options.return_logits = true;
        $(options.$field = $value;)*
        options
    }};
}

/// Made-up weights give logits within about ±0.5, hence the low temperatures.
fn every_option(vocab: u32) -> Vec<Sampling> {
    vec![
        sampling! { logprobs: Some(20) },
        sampling! { temperature: 0.02, logprobs: Some(0) },
        sampling! { temperature: 1.0, top_k: 20 },
        sampling! { temperature: 0.02, top_p: 0.7 },
        sampling! { temperature: 0.05, min_p: 0.3 },
        sampling! { temperature: 0.05, top_k: 40, top_p: 0.6, min_p: 0.2 },
        sampling! { temperature: 100.0, top_k: 3 },
        sampling! { temperature: 1.0, top_p: 0.0 },
        sampling! { temperature: 2e-5, top_k: usize::MAX, top_p: 1e-9 },
        sampling! { repetition_penalty: 1.5, logprobs: Some(2) },
        sampling! { frequency_penalty: 0.7, logit_bias: vec![(3, 5.0), (50, 4.0)] },
        sampling! { presence_penalty: 2.0, logit_bias: vec![(100, 4.0), (101, 4.5), (102, 5.0)] },
        sampling! { temperature: 0.05, repetition_penalty: 1.2, frequency_penalty: -0.1, presence_penalty: -0.2 },
        // The bias swallows these three logits, so they tie, and a cut-off must keep them all.
        sampling! { temperature: 1.0, top_k: 2, logit_bias: vec![(7, 1e9), (8, 1e9), (1030, 1e9)] },
        sampling! { logit_bias: vec![(1030, 1e9), (9, 1e9)] },
        sampling! { temperature: 1.0, top_p: 0.9, logit_bias: vec![(5, f32::MAX), (6, f32::MIN)] },
        // Cut-offs that keep most of the vocabulary.
        sampling! { temperature: 1.0, top_p: 0.95 },
        sampling! { temperature: 1.0, top_k: 2000, top_p: 0.5 },
        sampling! { temperature: f32::MAX, top_k: 9, logit_bias: vec![(5, f32::MAX), (6, f32::MIN)] },
        // More than the device first has room for, and with most tokens tied.
        sampling! { temperature: 1.0, top_k: 5, logit_bias: (3..vocab).map(|id| (id, 1e9)).collect() },
    ]
}

/// It allows one id in three, up to 8,000.
struct Sparse;

impl Constraint for Sparse {
    fn allowed(&mut self) -> Result<Option<TokenMask>, String> {
        Ok(Some(TokenMask::new([0x4924_9248; 250])))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        if self.allowed()?.is_some_and(|mask| mask.allows(token)) { Ok(()) } else { Err(format!("{token} is masked")) }
    }
}

fn choices(target: Target, vocab: usize, devices: &[usize], tokens: usize) -> Vec<(bool, Sample, Sampled)> {
    let model = random_model(&json!({"model_type": "llama", "vocab_size": vocab, "hidden_size": 32,
        "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}));
    let log = Log::default();
    let mut config = small_config();
    config.max_batch = every_option(vocab as u32).len();
    let engine = Engine::start(Logged(target.cuda(model, devices), log.clone()), config).unwrap();
    let requests = every_option(vocab as u32).into_iter().zip(1..).map(|(sampling, number)| {
        let mut request = Request::new(prompt(number), tokens);
        request.seed = Some(number.into());
        request.sampling = sampling;
        request
    });
    for generation in engine.submit_all(requests.clone().collect()).unwrap() {
        assert_eq!(generation.wait().unwrap().len(), tokens);
    }
    // A mask for every option would double the time that the host takes over the largest vocabulary.
    let masked = requests.step_by(if vocab > 10_000 { 5 } else { 1 }).map(|mut request| {
        request.max_tokens = 2;
        request.constraint = Some(Box::new(Sparse));
        request
    });
    for generation in engine.submit_all(masked.collect()).unwrap() {
        assert_eq!(generation.wait().unwrap().len(), 2);
    }
    std::mem::take(&mut log.lock().unwrap())
}

fn check_choices(choices: Vec<(bool, Sample, Sampled)>) {
    assert!(choices.iter().any(|(carried, ..)| *carried), "no step overlapped");
    let mut sampler = Sampler::new();
    for (_, mut sample, chosen) in choices {
        let logits = chosen.logits.as_ref().unwrap();
        // Sums are taken in another order, so a draw this near an edge may fall on either side.
        let draw = sample.draw;
        let mut near = [draw, (draw - 1e-6).max(0.0), (draw + 1e-6).min(1f32.next_down())].into_iter().map(|draw| {
            sample.draw = draw;
            sampler.sample(logits, &sample)
        });
        let Some(expected) = near.find(|expected| expected.token == chosen.token) else {
            panic!(
                "the host would not choose {} at {draw} with {:.300}",
                chosen.token,
                format!("{:?}", sample.options)
            );
        };
        assert_eq!(chosen.logprobs.is_some(), expected.logprobs.is_some());
        if let Some((got, wanted)) = chosen.logprobs.zip(expected.logprobs) {
            let is_near = |a: f32, b: f32| (a - b).abs() < Tolerance::F32.logprob;
            assert!(is_near(got.chosen, wanted.chosen) && got.top.len() == wanted.top.len());
            let agree = got.top.iter().zip(&wanted.top).all(|(a, b)| a.0 == b.0 && is_near(a.1, b.1));
            assert!(agree, "{got:?} against {wanted:?}");
        }
    }
}

/// With Qwen3.5's vocabulary.
pub fn every_option_chooses_as_the_host_does(target: Target) {
    check_choices(choices(target, 248_320, &[0], 3));
}

/// With a vocabulary that neither the ranks nor the blocks split evenly.
pub fn two_ranks_choose_as_the_host_does(target: Target) {
    check_choices(choices(target, 9001, &[0, 0], 24));
}
