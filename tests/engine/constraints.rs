//! A request's own rule for its tokens, and what a slow or broken one costs the others.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use stepwatch::backend::{Backend, BackendError, BackendInfo, Probe, RankSetup, Sampled, Sampler, Step, TokenMask};
use stepwatch::monitor::{Part, RequestInfo};
use stepwatch::{Constraint, Engine, EngineError, Forced, Request};

use crate::toy::{Toy, answer};
use crate::{config, ids, injecting};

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

/// Allows every token, and calls its function for each that it accepts.
struct OnAccept<F>(F);

impl<F: FnMut() + Send> Constraint for OnAccept<F> {
    fn allowed(&mut self) -> Result<Option<TokenMask>, String> {
        Ok(None)
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        (self.0)();
        Ok(())
    }
}

fn under(prompt: u32, max_tokens: usize, constraint: impl Constraint + 'static) -> Request {
    let mut request = Request::new(vec![prompt], max_tokens);
    request.constraint = Some(Box::new(constraint));
    request
}

/// A constraint that says when it has been entered, and stays there until the sender of `release` is dropped.
fn blocking(entered: &Sender<()>, release: &Receiver<()>) -> impl Constraint + use<> {
    let entered = entered.clone();
    let release = release.clone();
    OnAccept(move || {
        let _ = entered.send(());
        let _ = release.recv_timeout(Duration::from_secs(10));
    })
}

#[test]
fn a_constraint_holds_on_any_backend_and_one_that_fails_ends_its_request_alone() {
    let engine = Engine::start(|_: &RankSetup| Ok(WithoutMasks), config(|_| ())).unwrap();
    let requests = vec![
        under(1, 4, Forced::new(vec![3, 1, 2])),
        under(1, 4, OnAccept(|| panic!("a fault in the user's rule"))),
        under(1, 4, Forced::new(vec![4])),
    ];
    let [forced, failing, past_vocabulary] = engine.submit_all(requests).unwrap().try_into().ok().unwrap();
    assert_eq!(ids(forced), [3, 1, 2, 0]);
    assert!(failing.wait().unwrap_err().to_string().contains("panicked"));
    assert!(past_vocabulary.wait().unwrap_err().to_string().contains("allows no token"));
}

#[test]
fn steps_go_on_without_a_request_whose_mask_is_late_and_its_wait_is_put_down_to_its_grammar() {
    for overlaps in [false, true] {
        let engine = Engine::start(Toy { overlaps, ..Toy::default() }.factory(), config(|_| ())).unwrap();
        let (entered, has_entered) = unbounded();
        let (release, released) = unbounded();
        let mut request = under(1, 20, blocking(&entered, &released));
        request.info = RequestInfo::with_id("late").map(Arc::new);
        let late = engine.submit(request).unwrap();
        has_entered.recv().unwrap();

        assert_eq!(ids(engine.submit(Request::new(vec![2], 20)).unwrap()), answer(&[2], 20));
        let other = engine.monitor().recent_steps(20);
        drop(release);
        assert_eq!(ids(late), answer(&[1], 20));
        let waited_ns = engine.monitor().find_request("late").unwrap().parts[Part::Grammar];
        assert!(waited_ns >= other.iter().map(|step| step.wall_ns).sum::<u64>(), "{waited_ns}");
    }
}

#[test]
fn masks_that_overrun_end_their_own_requests_and_starve_no_other_constrained_one() {
    let engine = Engine::start(Toy::default().factory(), config(|_| ())).unwrap();
    let (entered, has_entered) = unbounded();
    let (_release, released) = unbounded();
    // There are more of them than the pool has workers at first.
    let requests = (0..6).map(|prompt| under(prompt, 5, blocking(&entered, &released))).collect();
    let stuck = engine.submit_all(requests).unwrap();
    assert_eq!(has_entered.iter().take(6).count(), 6);

    assert_eq!(ids(engine.submit(under(9, 5, OnAccept(|| ()))).unwrap()), answer(&[9], 5));
    assert_eq!(crate::outcomes(&engine, "error"), 0.0, "it did not have to wait for the others' timeouts");
    for generation in stuck {
        let timed_out = EngineError::Constraint("the mask for one token took more than 2s".to_owned());
        assert_eq!(generation.wait().unwrap_err(), timed_out);
    }
}

#[test]
fn the_choices_of_one_request_block_no_more_than_two_workers() {
    let engine = Engine::start(Toy::default().factory(), config(|_| ())).unwrap();
    let (entered, has_entered) = unbounded();
    let (release, released) = unbounded();
    let choices = engine.submit_all((0..40).map(|_| under(1, 3, blocking(&entered, &released))).collect()).unwrap();
    assert_eq!(has_entered.iter().take(2).count(), 2);

    assert_eq!(ids(engine.submit(under(9, 5, OnAccept(|| ()))).unwrap()), answer(&[9], 5));
    assert!(has_entered.is_empty());
    drop(release);
    choices.into_iter().for_each(|choice| assert_eq!(ids(choice), answer(&[1], 3)));
}

#[test]
fn a_quick_mask_makes_the_very_next_step() {
    let config = injecting(&["slow,rank=0,phase=mlp,us=80000"]);
    let engine = Engine::start(Toy::default().factory(), config).unwrap();
    let quick = OnAccept(|| std::thread::sleep(Duration::from_millis(1)));
    let requests = vec![under(1, 12, quick), Request::new(vec![2], 26)];
    engine.submit_all(requests).unwrap().into_iter().for_each(|generation| drop(ids(generation)));
    let steps = engine.monitor().recent_steps(100);
    let with_both = || steps.iter().filter(|step| step.rows == 2).map(|step| step.step);
    let missed = with_both().max().unwrap() - with_both().min().unwrap() - 11;
    // If no step waited, all 11 masks would miss one. A worker may lose its core now and then.
    assert!(missed < 6, "{missed}");
}

#[test]
fn a_constraint_may_recurse_far_past_an_ordinary_threads_stack() {
    fn recurse(depth: usize) -> u8 {
        let frame = std::hint::black_box([1; 1024]);
        if depth == 0 { 0 } else { std::hint::black_box(&frame)[usize::from(recurse(depth - 1))] }
    }
    let engine = Engine::start(Toy::default().factory(), config(|_| ())).unwrap();
    let deep = OnAccept(|| assert_eq!(recurse(10_000), 1));
    assert_eq!(ids(engine.submit(under(1, 2, deep)).unwrap()), answer(&[1], 2));
}
