//! Requests that are submitted together with equal prompts.

use super::simulation::{HYBRID, PAGED, Simulation, answer, prompt};
use crate::backend::Memory;

/// The ways to store a sequence in which choices can share, with the prefix cache on or off.
const SHARING: [(Memory, bool); 3] = [(PAGED, true), (PAGED, false), (HYBRID, true)];

/// Twelve pages, and eight tokens that each choice computes for itself.
fn long_prompt() -> Vec<u32> {
    prompt(200, 0, 0)
}

#[test]
fn choices_prefill_their_prompt_once_even_if_they_outnumber_the_batch() {
    for (memory, prefix_cache) in SHARING {
        for depth in [1, 2] {
            let mut simulation = Simulation::new(memory, 4, 64).with_prefix_cache(prefix_cache);
            simulation.depth = depth;
            simulation.submit_all(&[&long_prompt()[..]; 6], 1, |_| ());
            simulation.finish();
            assert_eq!(simulation.tokens_computed, 200 + 5 * 8, "{memory:?}, {prefix_cache}");
        }
    }
}

#[test]
fn choices_that_cannot_share_do_not_wait_for_each_other() {
    let no_snapshots = Memory::Hybrid { pages: 200, snapshots: 0 };
    for (memory, prefix_cache) in [(Memory::Unpaged, true), (no_snapshots, true), (HYBRID, false)] {
        let mut simulation = Simulation::new(memory, 4, 600).with_prefix_cache(prefix_cache);
        simulation.submit_all(&[&long_prompt()[..]; 3], 1, |_| ());
        let (step, _) = simulation.step().unwrap();
        assert_eq!(step.tokens().len(), 600, "{memory:?}");
        assert!(step.rows().iter().all(|row| row.saves.is_empty()));
    }
}

#[test]
fn with_the_prefix_cache_off_only_equal_prompts_of_one_submission_share() {
    let mut simulation = Simulation::new(PAGED, 4, 64).with_prefix_cache(false);
    let same = long_prompt();
    let similar = prompt(199, 1, 1);
    for _ in 0..2 {
        let ids = simulation.submit_all(&[&same, &similar, &same], 1, |_| ());
        simulation.finish();
        let cached: Vec<_> = ids.iter().map(|id| simulation.outcomes[id].cached_tokens.unwrap()).collect();
        assert_eq!(cached, [0, 0, 192]);
    }
}

#[test]
fn waiting_choices_keep_their_places_and_hold_up_no_other_prompt() {
    let mut simulation = Simulation::new(PAGED, 4, 64);
    let choices = simulation.submit_all(&[&long_prompt()[..]; 3], 50, |_| ());
    let later = [1, 2].map(|token| simulation.submit(&[token], 50, |_| ()));
    simulation.step();
    assert_eq!(later.map(|id| simulation.outcomes[&id].output.len()), [1, 0]);
    assert_eq!(simulation.scheduler.waiting(), 3);

    simulation.steps(10);
    assert!(choices.iter().all(|id| !simulation.outcomes[id].output.is_empty()));
    assert!(simulation.outcomes[&later[1]].output.is_empty());
}

#[test]
fn choices_that_fill_the_batch_are_not_overtaken_while_they_wait() {
    let mut simulation = Simulation::new(PAGED, 4, 64);
    simulation.submit_all(&[&long_prompt()[..]; 4], 50, |_| ());
    simulation.submit(&[1], 50, |_| ());
    assert_eq!(simulation.row_lengths(), [64]);
}

#[test]
fn the_next_choice_carries_on_where_a_cancelled_one_stopped() {
    for (memory, prefix_cache) in SHARING {
        let mut simulation = Simulation::new(memory, 4, 64).with_prefix_cache(prefix_cache);
        let ids = simulation.submit_all(&[&long_prompt()[..]; 4], 1, |_| ());
        simulation.steps(2);
        simulation.scheduler.cancel(ids[0]);
        simulation.scheduler.cancel(ids[2]);
        simulation.finish();
        assert_eq!(simulation.tokens_computed, 200 + 8, "{memory:?}, {prefix_cache}");
        for id in [ids[1], ids[3]] {
            assert_eq!(simulation.outcomes[&id].output, answer(id, &long_prompt(), 1));
        }
    }
}

#[test]
fn choices_finish_though_the_first_is_preempted_in_its_prompt() {
    let mut simulation = Simulation::new(Memory::Paged { pages: 15 }, 4, 4);
    simulation.submit(&[1], 100, |_| ());
    let ids = simulation.submit_all(&[&long_prompt()[..]; 2], 3, |_| ());
    simulation.steps(40);
    assert_eq!(simulation.preemptions, 1);
    assert!(simulation.outcomes[&ids[0]].output.is_empty());
    simulation.finish();
    for id in ids {
        assert_eq!(simulation.outcomes[&id].output, answer(id, &long_prompt(), 3));
    }
}

#[test]
fn after_a_restart_the_prompt_is_prefilled_once_more() {
    for (memory, prefix_cache) in SHARING {
        let mut simulation = Simulation::new(memory, 4, 600).with_prefix_cache(prefix_cache);
        let ids = simulation.submit_all(&[&long_prompt()[..]; 3], 40, |_| ());
        simulation.steps(30);
        simulation.restart();
        simulation.tokens_computed = 0;
        simulation.finish();
        assert_eq!(simulation.tokens_computed, 192 + 3 * (8 + 39), "{memory:?}, {prefix_cache}");
        for id in ids {
            assert_eq!(simulation.outcomes[&id].output, answer(id, &long_prompt(), 40));
        }
    }
}
