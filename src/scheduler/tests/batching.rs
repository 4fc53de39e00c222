//! Who gets a row, who waits and who is preempted.

use stepwatch_timing::{Nanos, StepKind};

use super::simulation::{HYBRID, PAGED, Simulation, VOCAB, prompt};
use crate::backend::{Memory, Sampled};
use crate::scheduler::plan::MAX_PASSES;
use crate::scheduler::{PriorityPolicy, RequestEvent, RequestId};

#[test]
fn a_long_prompt_stalls_neither_a_decoding_request_nor_a_short_prompt_behind_it() {
    let mut simulation = Simulation::new(HYBRID, 4, 64);
    let decoding = simulation.submit(&[1], 100, |_| ());
    simulation.step();
    simulation.submit(&prompt(0, 0, 2000), 1, |_| ());
    let short = simulation.submit(&prompt(0, 1, 10), 1, |_| ());
    let (step, kind) = simulation.step().unwrap();
    assert_eq!(step.tokens().len(), 64);
    assert_eq!(kind, StepKind::Mixed);
    assert_eq!([decoding, short].map(|id| simulation.outcomes[&id].output.len()), [2, 1]);
}

#[test]
fn the_least_favoured_is_preempted_when_pages_run_out() {
    let mut simulation = Simulation::new(Memory::Paged { pages: 4 }, 2, 64);
    let unfavoured = simulation.submit(&[1], 60, |sequence| sequence.priority = 1);
    let favoured = simulation.submit(&[2], 60, |_| ());
    simulation.steps(60);
    assert_eq!([unfavoured, favoured].map(|id| simulation.outcomes[&id].output.len()), [32, 60]);
    assert_eq!(simulation.preemptions, 1);
}

#[test]
fn cancelling_frees_everything_without_another_step() {
    let mut simulation = Simulation::new(HYBRID, 2, 64);
    let ids = [1, 500, 1].map(|len| simulation.submit(&prompt(0, 0, len), 9, |_| ()));
    simulation.step();
    ids.into_iter().for_each(|id| simulation.scheduler.cancel(id));
    let scheduler = &simulation.scheduler;
    assert_eq!(scheduler.waiting(), 0);
    assert_eq!(scheduler.page_usage(), 0.0);
    assert_eq!(scheduler.slot_usage(), 0.0);
}

#[test]
fn a_step_is_a_prefill_a_decode_or_both() {
    let mut simulation = Simulation::new(PAGED, 4, 64);
    simulation.submit(&[1, 2], 9, |_| ());
    assert_eq!(simulation.step().unwrap().1, StepKind::Prefill);
    assert_eq!(simulation.step().unwrap().1, StepKind::Decode);
    simulation.submit(&[3], 9, |_| ());
    assert_eq!(simulation.step().unwrap().1, StepKind::Mixed);
}

#[test]
fn each_prompt_takes_half_of_what_is_left_and_the_first_gets_the_rest() {
    let first_step = |lengths: &[usize]| {
        let mut simulation = Simulation::new(PAGED, 8, 128);
        for (&len, family) in lengths.iter().zip(0..) {
            simulation.submit(&prompt(0, family, len), 1, |_| ());
        }
        simulation.row_lengths()
    };
    assert_eq!(first_step(&[300]), [128]);
    assert_eq!(first_step(&[300, 300]), [96, 32]);
    assert_eq!(first_step(&[70, 300]), [70, 58]);
    assert_eq!(first_step(&[300; 5]), [64, 32, 16, 16]);
}

#[test]
fn a_request_is_admitted_only_if_each_running_one_keeps_a_page_to_grow_into() {
    for (pages, rows) in [(5, 2), (6, 3)] {
        let mut simulation = Simulation::new(Memory::Paged { pages }, 4, 200);
        for (family, len) in [(0, 1), (1, 1), (2, 32)] {
            simulation.submit(&prompt(0, family, len), 9, |_| ());
        }
        assert_eq!(simulation.row_lengths().len(), rows, "{pages} pages");
    }
}

#[test]
fn pages_that_a_running_request_holds_cost_another_nothing() {
    let mut simulation = Simulation::new(Memory::Paged { pages: 7 }, 2, 200);
    simulation.submit(&prompt(64, 0, 1), 9, |_| ());
    simulation.step();
    simulation.submit(&prompt(64, 1, 1), 9, |_| ());
    assert_eq!(simulation.row_lengths(), [1, 1]);
}

#[test]
fn the_gauges_count_what_requests_hold_and_not_what_is_only_cached() {
    let mut simulation = Simulation::new(Memory::Paged { pages: 20 }, 4, 200);
    simulation.cached_tokens(&prompt(0, 0, 64));
    for (family, len) in [(1, 40), (2, 20)] {
        simulation.submit(&prompt(0, family, len), 9, |_| ());
    }
    simulation.step();
    assert_eq!(simulation.scheduler.running(), 2);
    assert_eq!(simulation.scheduler.page_usage(), 0.25);
    assert_eq!(simulation.scheduler.slot_usage(), 0.5);
}

#[test]
fn no_row_is_planned_ahead_for_a_token_past_the_limit() {
    let mut simulation = Simulation::new(PAGED, 4, 64);
    simulation.depth = 2;
    simulation.submit(&[1, 2, 3], 5, |_| ());
    simulation.finish();
    assert_eq!(simulation.tokens_computed, 3 + 4);
}

#[test]
fn a_token_outside_the_vocabulary_ends_its_request_alone() {
    let mut simulation = Simulation::new(PAGED, 4, 64);
    let [bad, good] = [1, 2].map(|token| simulation.submit(&[token], 9, |_| ()));
    let scheduler = &mut simulation.scheduler;
    scheduler.schedule(&mut PriorityPolicy, Nanos::ZERO).unwrap();
    scheduler.take_events();
    scheduler.apply(vec![Sampled::new(VOCAB), Sampled::new(VOCAB - 1)]);
    assert_eq!(
        scheduler.take_events(),
        [(bad, RequestEvent::NotFinite), (good, RequestEvent::Token(Sampled::new(VOCAB - 1), None))]
    );
    assert_eq!(scheduler.running(), 1);
}

/// The order in which requests of these priorities are admitted, `max_batch` in each step.
fn admissions(max_batch: usize, priorities: impl IntoIterator<Item = i64>) -> Vec<RequestId> {
    let mut simulation = Simulation::new(PAGED, max_batch, 64);
    for priority in priorities {
        simulation.submit(&[1], 1, |sequence| sequence.priority = priority);
    }
    let scheduler = &mut simulation.scheduler;
    while let Some(scheduled) = scheduler.schedule(&mut PriorityPolicy, Nanos::ZERO) {
        scheduler.apply(scheduled.step.samples().map(|_| Sampled::new(0)).collect());
    }
    let events = scheduler.take_events().into_iter();
    events.filter(|(_, event)| matches!(event, RequestEvent::Admitted { .. })).map(|(id, _)| id).collect()
}

#[test]
fn lower_priorities_go_first_and_equals_in_order_of_arrival() {
    assert_eq!(admissions(1, [5, 0, -3, 0, i64::MAX, i64::MIN]), [5, 2, 1, 3, 0, 4]);
}

#[test]
fn the_oldest_request_is_passed_over_a_bounded_number_of_times() {
    for max_batch in [1, 4, 50] {
        let order = admissions(max_batch, [9, 9].into_iter().chain([i64::MIN; 100]));
        let place = |id| order.iter().position(|&admitted| admitted == id).unwrap();
        assert_eq!([place(0), place(1)], [MAX_PASSES, 2 * MAX_PASSES + 1], "{max_batch} in each step");
    }
}
