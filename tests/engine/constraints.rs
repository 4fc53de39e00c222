//! A request's own rule for its tokens, on a backend that knows nothing of masks.

use stepwatch::backend::{Backend, BackendError, BackendInfo, Probe, RankSetup, Sampled, Sampler, Step, TokenMask};
use stepwatch::{Constraint, Engine, Forced, Request};

use crate::{config, ids};

/// Its logits favour token 0, and it applies a request's biases alone.
struct WithoutMasks;

impl Backend for WithoutMasks {
    fn info(&self) -> BackendInfo {
        BackendInfo::new(4, 64)
    }

    fn run(&mut self, step: &Step, _: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        let choose = |(_, sample): (_, &stepwatch::backend::Sample)| {
            let mut sample = sample.clone();
            sample.allowed = None;
            Sampler::new().sample(&[50.0, 0.0, 0.0, 0.0], &sample)
        };
        Ok(step.samples().map(choose).collect())
    }
}

struct Panics;

impl Constraint for Panics {
    fn allowed(&mut self) -> Result<Option<TokenMask>, String> {
        Ok(None)
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        panic!("a fault in the user's rule")
    }
}

#[test]
fn a_constraint_holds_on_any_backend_and_one_that_fails_ends_its_request_alone() {
    let engine = Engine::start(|_: &RankSetup| Ok(WithoutMasks), config(|_| ())).unwrap();
    let under = |constraint: Box<dyn Constraint>| {
        let mut request = Request::new(vec![1], 4);
        request.constraint = Some(constraint);
        request
    };
    let requests = vec![under(Box::new(Forced::new(vec![3, 1, 2]))), under(Box::new(Panics))];
    let [forced, failing] = engine.submit_all(requests).unwrap().try_into().ok().unwrap();
    assert_eq!(ids(forced), [3, 1, 2, 0]);
    assert!(failing.wait().unwrap_err().to_string().contains("panicked"));
    assert!(engine.submit(under(Box::new(Forced::new(vec![4])))).is_err(), "token 4 is past the vocabulary");
}
