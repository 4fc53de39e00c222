//! Penalties through the public `Sampler`, on a backend whose inputs are carried.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use stepwatch::backend::{Backend, BackendError, BackendInfo, Probe, RankSetup, Sampled, Sampler, SeenToken, Step};
use stepwatch::{Engine, Request};

use crate::{config, ids};

/// Whatever the input. A frequency penalty of 1 lowers a logit by 1 each time that it wins.
const LOGITS: [f32; 4] = [2.5, 1.2, 0.1, -9.0];
const ANSWER: [u32; 8] = [0, 0, 1, 0, 1, 2, 0, 1];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    SamplesInRun,
    SamplesInLaunch,
    AddsTheCarriedTokenItself,
}

struct Overlapping {
    style: Style,
    carried_rows: Arc<AtomicUsize>,
    previous: Vec<Sampled>,
    launched: VecDeque<Vec<Sampled>>,
}

impl Overlapping {
    fn sample(&mut self, step: &Step) -> Vec<Sampled> {
        let results = step.samples().map(|(row, sample)| {
            let mut sample = sample.clone();
            self.carried_rows.fetch_add(row.carried.is_some().into(), Ordering::Relaxed);
            if let Some(index) = row.carried.filter(|_| self.style == Style::AddsTheCarriedTokenItself) {
                let token = self.previous[index].token;
                match sample.seen.binary_search_by_key(&token, |seen| seen.token) {
                    Ok(at) => sample.seen[at].generated += 1,
                    Err(at) => sample.seen.insert(at, SeenToken { token, generated: 1 }),
                }
            }
            Sampler::new().sample(&LOGITS, &sample)
        });
        self.previous = results.collect();
        self.previous.clone()
    }
}

impl Backend for Overlapping {
    fn info(&self) -> BackendInfo {
        let mut info = BackendInfo::new(LOGITS.len(), 64);
        info.overlaps = true;
        info.penalises_carried = self.style == Style::AddsTheCarriedTokenItself;
        info
    }

    fn launch(&mut self, step: &Step) -> Result<(), BackendError> {
        if self.style == Style::SamplesInLaunch {
            let results = self.sample(step);
            self.launched.push_back(results);
        }
        Ok(())
    }

    fn run(&mut self, step: &Step, _: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        Ok(self.launched.pop_front().unwrap_or_else(|| self.sample(step)))
    }
}

#[test]
fn a_carried_token_is_penalised_exactly_once() {
    for style in [Style::AddsTheCarriedTokenItself, Style::SamplesInRun, Style::SamplesInLaunch] {
        let carried_rows = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&carried_rows);
        let build = move |_: &RankSetup| {
            Ok(Overlapping {
                style,
                carried_rows: Arc::clone(&counter),
                previous: Vec::new(),
                launched: VecDeque::new(),
            })
        };
        let engine = Engine::start(build, config(|_| ())).unwrap();
        let requests = [vec![3], vec![0, 1]].map(|prompt| {
            let mut request = Request::new(prompt, ANSWER.len());
            request.sampling.frequency_penalty = 1.0;
            request
        });
        for generation in engine.submit_all(requests.into()).unwrap() {
            assert_eq!(ids(generation), ANSWER, "{style:?}");
        }
        let has_carried = || carried_rows.load(Ordering::Relaxed) > 0;
        assert_eq!(has_carried(), style == Style::AddsTheCarriedTokenItself, "{style:?}");
        ids(engine.submit(Request::new(vec![3], 4)).unwrap());
        assert!(has_carried(), "steps without penalties overlap on any backend");
    }
}
