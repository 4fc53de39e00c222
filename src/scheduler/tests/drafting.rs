//! The choice of depths, against a device whose costs are known.

use std::time::Duration;

use stepwatch_timing::Nanos;

use crate::backend::{Memory, Sampled, Sampling, Verification};
use crate::random;
use crate::scheduler::{
    DraftWork, Limits, Policy, PriorityPolicy, ScheduledStep, Scheduler, Sequence, SloPolicy, SloState, SloTargets,
};

const TOKENS: usize = 300;

/// Memory bounds a step of up to five tokens, and arithmetic a longer one.
fn step_ms(tokens: usize) -> f64 {
    (7.0 * tokens as f64).max(40.0 + tokens as f64)
}

struct Traffic {
    rows: u64,
    /// The chance that a draft is right, from the position of the token.
    acceptance: fn(usize) -> f64,
    draft_ms: f64,
    itl: Option<Nanos>,
    holds_slos: bool,
    /// A step that prefills takes this many times what its tokens would in decode.
    prefill_factor: f64,
}

struct Run {
    /// The time of all decode steps without speculation, over their time with it.
    speed_up: f64,
    /// The longest step once the costs have been learnt.
    longest_ms: f64,
}

impl Traffic {
    fn new(rows: u64, acceptance: fn(usize) -> f64, draft_ms: f64) -> Self {
        Self { rows, acceptance, draft_ms, itl: None, holds_slos: false, prefill_factor: 1.0 }
    }

    fn run(&self) -> Run {
        let memory = Memory::Paged { pages: 1000 };
        let limits = Limits {
            max_batch: 16,
            step_tokens: 512,
            vocab_size: 2,
            memory,
            prefix_cache: false,
            drafters: 1,
            draft_depth: None,
        };
        let mut scheduler = Scheduler::new(limits);
        let mut policy: Box<dyn Policy> =
            if self.holds_slos { Box::new(SloPolicy::new(Nanos::INFINITY, false)) } else { Box::new(PriorityPolicy) };
        let sequence = |id| {
            let mut sequence = Sequence::new(id, vec![0; 30], 30 + TOKENS, Sampling::default());
            let targets = SloTargets { itl: self.itl.unwrap_or(Nanos::INFINITY), ..SloTargets::default() };
            sequence.slo = SloState::new(targets, Nanos::ZERO);
            sequence
        };
        scheduler.submit(&*policy, (0..self.rows).map(sequence).collect(), Nanos::ZERO).unwrap();

        let mut now = Nanos::ZERO;
        let mut decode_ms = Vec::new();
        while let Some(ScheduledStep { step, mut shape, .. }) = scheduler.schedule(&mut *policy, now) {
            let results: Vec<Sampled> = step.samples().map(|(row, _)| self.result(row)).collect();
            let drafts = DraftWork::of(&results);
            shape.draft_tokens = drafts.tokens();
            let factor = if shape.prompt_tokens > 0 { self.prefill_factor } else { 1.0 };
            let wall = Nanos(1e6 * factor * step_ms(step.tokens().len() + drafts.tokens())) + drafts.time();
            scheduler.apply(results);
            policy.observe(&shape, wall - drafts.time());
            scheduler.observe(&shape, &drafts, wall);
            now += wall;
            decode_ms.extend((shape.prompt_tokens == 0).then_some(wall.0 / 1e6));
        }
        Run {
            speed_up: (TOKENS - 1) as f64 * step_ms(self.rows as usize) / decode_ms.iter().sum::<f64>(),
            longest_ms: decode_ms.iter().skip(10).copied().fold(0.0, f64::max),
        }
    }

    /// The model always chooses token 0.
    fn result(&self, row: &crate::backend::Row) -> Sampled {
        let depth = row.speculation.samples.len();
        let is_wrong = |at: usize| f64::from(random::uniform(row.slot.into(), at as u64)) >= (self.acceptance)(at);
        let verification = Verification {
            drafter: 0,
            drafts: (row.position..).take(depth).map(|at| is_wrong(at).into()).collect(),
            results: vec![Sampled::new(0); depth],
            drafting: Duration::from_secs_f64(self.draft_ms * depth as f64 / 1e3),
            is_by_model: true,
        };
        Sampled { verification: (depth > 0).then(|| Box::new(verification)), ..Sampled::new(0) }
    }
}

/// The best fixed depths give 2.2 times for the model and 4.8 times for lookup.
#[test]
fn a_lone_request_gets_most_of_what_the_best_depth_gives() {
    let by_model = Traffic::new(1, |_| 0.8, 4.0).run().speed_up;
    let by_lookup = Traffic::new(1, |_| 0.97, 0.0).run().speed_up;
    assert!(by_model > 1.9 && by_lookup > 4.2, "{by_model} and {by_lookup}");
}

#[test]
fn drafts_that_are_never_right_and_drafts_in_a_full_batch_cost_next_to_nothing() {
    for traffic in [Traffic::new(1, |_| 0.0, 4.0), Traffic::new(4, |_| 0.0, 0.0), Traffic::new(16, |_| 0.7, 2.0)] {
        let speed_up = traffic.run().speed_up;
        assert!(speed_up > 0.97, "{} rows: {speed_up}", traffic.rows);
    }
}

#[test]
fn a_prompt_that_misjudges_the_cost_of_drafts_neither_stops_them_nor_brings_them_into_a_full_batch() {
    let after_slow_prompt = Traffic { prefill_factor: 20.0, ..Traffic::new(1, |_| 0.97, 0.0) }.run();
    assert!(after_slow_prompt.speed_up > 3.0, "{}", after_slow_prompt.speed_up);
    let after_quick_prompt = Traffic { prefill_factor: 0.1, ..Traffic::new(16, |_| 0.7, 0.0) }.run();
    assert!(after_quick_prompt.speed_up > 0.99, "{}", after_quick_prompt.speed_up);
}

#[test]
fn a_drafter_that_was_given_up_on_is_taken_up_again_once_it_is_right() {
    let speed_up = Traffic::new(1, |position| if position < 100 { 0.0 } else { 1.0 }, 4.0).run().speed_up;
    assert!(speed_up > 1.4, "{speed_up}");
}

#[test]
fn drafts_fit_in_the_time_that_an_itl_leaves_under_either_policy() {
    let free = Traffic::new(1, |_| 1.0, 2.0);
    assert!(free.run().longest_ms > 75.0);
    for holds_slos in [false, true] {
        let held = Traffic { itl: Some(Nanos(75e6)), holds_slos, ..free }.run();
        assert!(held.longest_ms <= 75.0 && held.speed_up > 2.0, "{} ms, {} times", held.longest_ms, held.speed_up);
        let too_tight_to_hold = Traffic { itl: Some(Nanos(45e6)), holds_slos, ..free }.run();
        assert_eq!(too_tight_to_hold.longest_ms, step_ms(1));
    }
}
