//! What the prefix cache keeps, and what it gives up.

use super::simulation::{HYBRID, PAGED, Simulation, prompt};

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
