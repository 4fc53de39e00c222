//! Who gets a row, who waits and who is preempted.

use super::simulation::{HYBRID, Simulation, prompt};
use crate::backend::Memory;
use crate::timing::StepKind;

#[test]
fn a_long_prompt_stalls_neither_a_running_stream_nor_a_short_prompt_behind_it() {
    let mut simulation = Simulation::new(HYBRID, 4, 64);
    let stream = simulation.submit(&[1], 100, |_| ());
    simulation.step();
    simulation.submit(&prompt(0, 0, 2000), 1, |_| ());
    let short = simulation.submit(&prompt(0, 1, 10), 1, |_| ());
    let (step, kind) = simulation.step().unwrap();
    assert_eq!(step.tokens().len(), 64);
    assert_eq!(kind, StepKind::Mixed);
    assert_eq!([stream, short].map(|id| simulation.outcomes[&id].output.len()), [2, 1]);
}

#[test]
fn the_least_favoured_is_preempted_when_pages_run_out() {
    let mut simulation = Simulation::new(Memory::Paged { pages: 4 }, 2, 64);
    let unfavoured = simulation.submit(&[1], 60, |sequence| sequence.priority = 1);
    let favoured = simulation.submit(&[2], 60, |_| ());
    simulation.steps(60);
    assert_eq!([unfavoured, favoured].map(|id| simulation.outcomes[&id].output.len()), [32, 60]);
    assert_eq!(simulation.scheduler.take_preemptions(), 1);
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
