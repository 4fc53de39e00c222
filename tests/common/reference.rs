//! Holding an engine to the outputs of transformers. One body serves every device.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use stepwatch::{Engine, Request, Token};

/// Relative to the checkout, so that a test binary can be carried to a machine with a GPU.
pub fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures").join(name)
}

/// How far from the reference a run may be; `tests/fixtures/README.md` gives the reasons.
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub mean_distance: f64,
    pub worst_distance: f64,
    pub logprob: f32,
    /// The largest lead of the reference's token that may be overturned.
    pub margin: f32,
}

impl Tolerance {
    pub const F32: Self = Self { mean_distance: 1e-4, worst_distance: 1e-4, logprob: 5e-4, margin: 0.0 };
    pub const BF16: Self = Self { mean_distance: 0.03, worst_distance: 0.06, logprob: 0.25, margin: 0.4 };
}

#[derive(Deserialize)]
pub struct Reference {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    prompt_ids: Vec<u32>,
    output_ids: Vec<u32>,
    logprobs: Vec<f32>,
    margins: Vec<f32>,
    /// One row for each output, where the fixture has them.
    #[serde(skip)]
    logits: Vec<f32>,
}

impl Reference {
    pub fn read(name: &str) -> Self {
        let folder = fixture(name);
        let mut reference: Self =
            serde_json::from_slice(&std::fs::read(folder.join("reference.json")).unwrap()).unwrap();
        if folder.join("config.json").exists() {
            let bytes = std::fs::read(folder.join("reference.safetensors")).unwrap();
            let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
            for case in &mut reference.cases {
                let logits = tensors.tensor(&format!("logits.{}", case.name)).unwrap();
                case.logits = logits.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
            }
        }
        reference
    }

    /// Runs the cases `at_once` at a time. `what` names the run in a failure.
    pub fn check(&self, engine: &Engine, at_once: usize, tolerance: Tolerance, what: &str) {
        let mut distances = Vec::new();
        for cases in self.cases.chunks(at_once) {
            let generations = engine.submit_all(cases.iter().map(|case| case.request(0)).collect()).unwrap();
            for (case, generation) in cases.iter().zip(generations) {
                let tokens = case.keep_on_track(engine, generation.wait().unwrap());
                distances.extend(
                    tokens.iter().enumerate().filter_map(|(index, token)| case.check(index, token, tolerance, what)),
                );
            }
        }
        let mean = distances.iter().sum::<f64>() / distances.len().max(1) as f64;
        assert!(mean < tolerance.mean_distance, "{what}: the logits are {mean} apart on average");
        if engine.info().unwrap().ranks[0].multi_position {
            self.cases.iter().for_each(|case| case.check_prompt_logprobs(engine, tolerance, what));
        }
    }
}

impl Case {
    /// Continues after `known` of the reference's outputs.
    fn request(&self, known: usize) -> Request {
        let mut request =
            Request::new([&self.prompt_ids, &self.output_ids[..known]].concat(), self.output_ids.len() - known);
        (request.sampling.return_logits, request.sampling.logprobs) = (true, Some(0));
        request
    }

    /// Scores the reference's output as the end of a prompt.
    fn check_prompt_logprobs(&self, engine: &Engine, tolerance: Tolerance, what: &str) {
        let mut request = self.request(self.output_ids.len());
        request.prompt_logprobs = Some(0);
        let mut generation = engine.submit(request).unwrap();
        let scores = generation.blocking_prompt_logprobs().unwrap();
        let scores = &scores[self.prompt_ids.len() - 1..];
        assert_eq!(scores.len(), self.logprobs.len());
        for (scored, expected) in scores.iter().zip(&self.logprobs) {
            let got = scored.logprobs.chosen;
            assert!(
                (got - expected).abs() < tolerance.logprob,
                "{what}, case {}: scored {got} for {expected}",
                self.name
            );
        }
    }

    /// Wherever `tokens` leave the reference, starts again from the reference's token.
    fn keep_on_track(&self, engine: &Engine, mut tokens: Vec<Token>) -> Vec<Token> {
        for index in 0..self.output_ids.len() - 1 {
            if tokens[index].id != self.output_ids[index] {
                tokens.truncate(index + 1);
                tokens.extend(engine.submit(self.request(index + 1)).unwrap().wait().unwrap());
            }
        }
        assert_eq!(tokens.len(), self.output_ids.len());
        tokens
    }

    /// Returns the relative L2 distance of the logits, if the reference has them.
    fn check(&self, index: usize, token: &Token, tolerance: Tolerance, what: &str) -> Option<f64> {
        let what = format!("{what}, case {}, output {index}", self.name);
        let (logits, expected) = (token.logits.as_ref().unwrap(), self.output_ids[index]);
        assert!(token.id == expected || self.margins[index] <= tolerance.margin, "{what}: {} for {expected}", token.id);
        let logprob = token.logprobs.as_ref().unwrap().chosen + logits[expected as usize] - logits[token.id as usize];
        assert!(
            (logprob - self.logprobs[index]).abs() < tolerance.logprob,
            "{what}: logprob {logprob} for {}",
            self.logprobs[index]
        );

        let reference = self.logits.chunks(logits.len()).nth(index)?;
        let error: f64 = logits.iter().zip(reference).map(|(got, wanted)| f64::from(got - wanted).powi(2)).sum();
        let distance = (error / reference.iter().map(|&wanted| f64::from(wanted).powi(2)).sum::<f64>()).sqrt();
        assert!(distance < tolerance.worst_distance, "{what}: the logits are {distance} apart");
        Some(distance)
    }
}
