//! What the prefix cache keeps, and what it gives up.

use super::simulation::{HYBRID, PAGED, Simulation, prompt};
use crate::backend::Memory;

#[test]
fn a_shared_system_prompt_hits_and_a_hybrid_resumes_only_from_a_snapshot() {
    for (memory, expected) in [(PAGED, [0, 192, 192]), (HYBRID, [0, 128, 192])] {
        let mut simulation = Simulation::new(memory, 4, 64);
        assert_eq!([0, 1, 2].map(|family| simulation.cached_tokens(&prompt(200, family, 60))), expected);
    }
}

#[test]
fn a_short_shared_prefix_hits_on_a_hybrid() {
    let mut simulation = Simulation::new(HYBRID, 4, 64);
    assert_eq!([0, 1].map(|family| simulation.cached_tokens(&prompt(17, family, 3))), [0, 16]);
}

#[test]
fn the_next_turn_hits_though_the_template_drops_the_end_of_the_last_prompt() {
    let mut simulation = Simulation::new(HYBRID, 4, 64);
    simulation.cached_tokens(&prompt(110, 0, 4));
    assert_eq!(simulation.cached_tokens(&prompt(110, 1, 50)), 96);
}

#[test]
fn a_repeat_hits_every_page_but_that_of_its_last_token() {
    for memory in [PAGED, HYBRID] {
        for (len, expected) in [(96, 80), (97, 96), (112, 96)] {
            let mut simulation = Simulation::new(memory, 4, 64);
            assert_eq!([len; 2].map(|len| simulation.cached_tokens(&prompt(len, 0, 0))), [0, expected], "{memory:?}");
        }
    }
}

#[test]
fn the_least_recently_used_pages_go_first_and_from_the_end_of_their_prompt() {
    let mut simulation = Simulation::new(Memory::Paged { pages: 6 }, 1, 64);
    let hits = [0, 1, 0, 2, 0, 1].map(|family| simulation.cached_tokens(&prompt(0, family, 33)));
    assert_eq!(hits, [0, 0, 32, 0, 32, 16]);
}

#[test]
fn the_least_recently_used_snapshot_goes_first() {
    let mut simulation = Simulation::new(Memory::Hybrid { pages: 200, snapshots: 2 }, 1, 64);
    let hits = [0, 1, 1, 2, 1, 0].map(|family| simulation.cached_tokens(&prompt(0, family, 25)));
    assert_eq!(hits, [0, 0, 16, 0, 16, 0]);
}

#[test]
fn a_hybrid_takes_each_snapshot_once_and_only_where_one_is_worth_it() {
    let snapshots = |len| {
        let mut simulation = Simulation::new(HYBRID, 1, 64);
        simulation.submit(&prompt(len, 0, 0), 1, |_| ());
        let mut positions = Vec::new();
        while let Some((step, _)) = simulation.step() {
            let row = &step.rows()[0];
            positions.extend(row.saves.iter().map(|save| row.position + save.after));
        }
        positions
    };
    assert_eq!(snapshots(256), [32, 64, 128, 240]);
    assert_eq!(snapshots(260), [32, 64, 128, 240, 256]);
}
