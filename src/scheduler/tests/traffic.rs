//! Random traffic, cancellations and restarts on pools that are too small for it.

use proptest::prelude::*;
use stepwatch_timing::Nanos;

use super::simulation::{Simulation, answer, constrain, prompt, scores};
use crate::backend::Memory;
use crate::scheduler::{RequestId, SloTargets};

const STOP: u32 = 7;

#[derive(Clone, Debug)]
enum Action {
    Submit { prompt: Vec<u32>, choices: usize, max_tokens: usize, priority: i64, is_constrained: bool, is_scored: bool },
    Cancel(RequestId),
    Steps(usize),
    Restart,
}

fn action(constrained_share: f64) -> impl Strategy<Value = Action> {
    let prompts = (0..50usize, 0..3u32, 1..20usize).prop_map(|(shared, family, own)| prompt(shared, family, own));
    let choices = prop_oneof![2 => Just(1), 1 => 2..5usize];
    let max_tokens = prop_oneof![1 => Just(0), 9 => 1..42usize];
    let is_constrained = prop::bool::weighted(constrained_share);
    prop_oneof![
        8 => (prompts, choices, max_tokens, -1..2i64, is_constrained, prop::bool::weighted(0.25)).prop_map(
            |(prompt, choices, max_tokens, priority, is_constrained, is_scored)| {
                Action::Submit { prompt, choices, max_tokens, priority, is_constrained, is_scored }
            }
        ),
        4 => (0..20u64).prop_map(Action::Cancel),
        12 => (1..12usize).prop_map(Action::Steps),
        1 => Just(Action::Restart),
    ]
}

fn memory() -> impl Strategy<Value = Memory> {
    prop_oneof![
        1 => Just(Memory::Unpaged),
        3 => (7..16usize).prop_map(|pages| Memory::Paged { pages }),
        4 => (7..16usize, 0..5usize).prop_map(|(pages, snapshots)| Memory::Hybrid { pages, snapshots }),
    ]
}

fn up_to_stop(tokens: &[u32]) -> Vec<u32> {
    tokens.split_inclusive(|&token| token == STOP).next().unwrap_or_default().to_vec()
}

/// Every request must end once, with its own answer and prompt logprobs, and leave no page or snapshot held.
fn check(mut simulation: Simulation, actions: Vec<Action>) {
    let mut expected = Vec::new();
    for action in actions {
        match action {
            Action::Submit { prompt, choices, max_tokens, priority, is_constrained, is_scored } => {
                let ids = simulation.submit_all(&vec![&prompt[..]; choices], max_tokens, |sequence| {
                    sequence.priority = priority;
                    sequence.stop_tokens = vec![STOP];
                    if is_scored {
                        sequence.score_prompt(0);
                    }
                    if is_constrained {
                        constrain(sequence);
                    }
                });
                let scores = is_scored.then(|| scores(&prompt));
                expected
                    .extend(ids.into_iter().map(|id| (up_to_stop(&answer(id, &prompt, max_tokens)), scores.clone())));
            }
            Action::Cancel(id) => simulation.scheduler.cancel(id),
            Action::Steps(count) => simulation.steps(count),
            Action::Restart => simulation.restart(),
        }
    }
    simulation.finish();
    for (outcome, (answer, scores)) in simulation.outcomes.values().zip(expected) {
        assert_eq!(outcome.endings, 1);
        if !(outcome.cancelled && outcome.scores.is_none()) {
            assert_eq!(outcome.scores, scores);
        }
        let length = if outcome.cancelled { outcome.output.len() } else { answer.len() };
        assert_eq!(&outcome.output[..], &answer[..length]);
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(400))]

    #[test]
    fn any_traffic_gives_every_request_its_own_answer_once(
        memory in memory(),
        max_batch in 1..6usize,
        extra_tokens in 0..70usize,
        depth in 1..=2usize,
        prefix_cache in prop::bool::weighted(0.75),
        cancels_before_first_row in prop::bool::weighted(0.3),
        held in prop::option::of([0.2e9..4e9, 0.1e9..1e9, 0.1e9..1e9]),
        actions in prop::collection::vec(action(0.2), 1..50),
    ) {
        let mut simulation = Simulation::new(memory, max_batch, max_batch + extra_tokens).with_prefix_cache(prefix_cache);
        simulation.depth = depth;
        simulation.cancels_before_first_row = cancels_before_first_row;
        if let Some([ttft, itl, tpot]) = held.map(|targets| targets.map(Nanos)) {
            simulation.hold(SloTargets { ttft, itl, tpot, e2e: Nanos(60e9) });
        }
        check(simulation, actions);
    }

    /// Tight SLOs often leave no time for a request that has just been admitted with a snapshot.
    #[test]
    fn cancelling_before_a_first_row_leaks_no_snapshot(
        max_batch in 2..5usize,
        ttft in 1e9..8e9,
        itl in 0.15e9..0.4e9,
        actions in prop::collection::vec(action(0.0), 20..50),
    ) {
        let mut simulation = Simulation::new(Memory::Hybrid { pages: 12, snapshots: 8 }, max_batch, 64);
        simulation.cancels_before_first_row = true;
        simulation.hold(SloTargets { ttft: Nanos(ttft), itl: Nanos(itl), ..SloTargets::default() });
        check(simulation, actions);
    }
}
