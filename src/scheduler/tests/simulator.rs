//! What the simulator adds to the scheduler: clients, overlap, and other engines' policies.

use stepwatch_timing::Nanos;

use super::virtual_time::{MS, Request, SETUP, serve_with, traffic};
use crate::scheduler::SloTargets;
use crate::scheduler::simulator::{Overlap, Scheduling, Setup};

fn request(arrives_ms: f64, prompt: usize, output: usize) -> Request {
    Request::new(arrives_ms * MS, prompt, output, SloTargets::default())
}

fn serve(setup: Setup, requests: Vec<Request>) -> Vec<Request> {
    serve_with(setup, requests, |_, _| {})
}

/// How many tokens `running` got from the arrival of `newcomer` up to that one's first token.
fn tokens_meanwhile(running: &Request, newcomer: &Request) -> usize {
    running.tokens.iter().filter(|&&at| newcomer.arrives < at && at <= newcomer.tokens[0]).count()
}

#[test]
fn overlap_of_either_kind_delays_a_first_token_by_one_step() {
    let steps = |overlap| {
        let served = serve(Setup { overlap, ..SETUP }, vec![request(0.0, 4, 50), request(21.0, 4, 1)]);
        tokens_meanwhile(&served[0], &served[1])
    };
    assert_eq!([Overlap::None, Overlap::PlansAhead, Overlap::DeliversLate].map(steps), [2, 3, 3]);
}

#[test]
fn other_engines_prefill_in_order_and_one_kind_stops_its_decodes_for_that() {
    let served = |scheduling| {
        let requests = vec![request(0.0, 4, 50), request(21.0, 600, 1), request(21.0, 20, 1)];
        serve(Setup { scheduling, step_tokens: 128, ..SETUP }, requests)
    };
    let ours = served(Scheduling::Priority);
    assert!(ours[2].ttft() < ours[1].ttft() / 3.0);
    let first_come = served(Scheduling::FirstCome { max_chunk: usize::MAX });
    assert!(first_come[2].ttft() >= first_come[1].ttft());
    assert_eq!(tokens_meanwhile(&first_come[0], &first_come[1]), 1 + 600_usize.div_ceil(127));
    let prefill_first = served(Scheduling::PrefillFirst { tokens: 128 });
    assert_eq!(tokens_meanwhile(&prefill_first[0], &prefill_first[1]), 1);
}

#[test]
fn cached_tokens_need_no_prefill() {
    let served = serve_with(SETUP, vec![request(0.0, 400, 1), request(1_000.0, 400, 1)], |index, request| {
        request.choices[0].cached = 360 * index;
    });
    assert_eq!(served[1].cached_tokens, 360);
    assert!(served[1].ttft() < served[0].ttft() / 5.0);
}

#[test]
fn a_client_that_leaves_frees_its_place_and_one_that_waits_sends_after_its_answer() {
    let requests = vec![request(0.0, 4, 1_000), request(1.0, 4, 10), request(7.0, 4, 1)];
    let served = serve_with(Setup { max_batch: 1, ..SETUP }, requests, |index, request| match index {
        0 => request.timeout = Nanos(100.0 * MS),
        2 => request.follows = Some(1),
        _ => {}
    });
    assert!((40..60).contains(&served[0].tokens.len()));
    assert!((100.0 * MS..105.0 * MS).contains(&served[1].tokens[0]));
    assert_eq!(served[2].arrives, served[1].tokens[9] + 7.0 * MS);
}

#[test]
fn what_the_queue_or_the_pool_cannot_hold_is_refused() {
    let requests = vec![request(0.0, 200, 1), request(0.0, 4, 5), request(0.0, 4, 5), request(0.0, 4, 5)];
    let served = serve(Setup { max_batch: 1, max_queue: 1, kv_tokens: 128, ..SETUP }, requests);
    assert_eq!(served.iter().map(|request| request.tokens.len()).collect::<Vec<_>>(), [0, 5, 5, 0]);
}

#[test]
fn every_kind_of_engine_serves_every_token_from_a_pool_that_forces_preemptions() {
    let schedulings = [
        Scheduling::Priority,
        Scheduling::HoldSlos { tightest_ttft: Nanos::INFINITY, sheds: false },
        Scheduling::FirstCome { max_chunk: 64 },
        Scheduling::PrefillFirst { tokens: 64 },
    ];
    for scheduling in schedulings {
        for overlap in [Overlap::None, Overlap::PlansAhead, Overlap::DeliversLate] {
            let setup = Setup { scheduling, overlap, kv_tokens: 1_024, prefix_cache: true, ..SETUP };
            let mut requests = traffic(1, 60, 3.0, SloTargets::default());
            requests.iter_mut().for_each(|request| request.output *= 2);
            requests.retain(|request| request.prompt + request.output <= setup.kv_tokens);
            let served = serve(setup, requests);
            assert!(served.iter().all(|request| request.tokens.len() == request.output), "{setup:?}");
        }
    }
}
