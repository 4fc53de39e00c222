//! The draft head against a reference. A mistake in it changes no answer, so nothing else would show one.

#[path = "../../../../tests/common/draft_head.rs"]
mod draft_head;

use std::sync::Arc;

use serde::Deserialize;

use crate::Model;
use crate::backend::cpu::{Cpu, CpuOptions, Precision, Speculate};
use crate::backend::{BackendFactory, PAGE_TOKENS, Probe, RankSetup, Row, Sample, Speculation, StateSave, Step};
use crate::testing::lone_rank;

const DEPTH: usize = 3;
const SNAPSHOT: u32 = 3;

#[derive(Deserialize)]
struct Reference {
    tokens: Vec<u32>,
    rounds: Vec<Round>,
}

#[derive(Deserialize)]
struct Round {
    position: usize,
    drafts: Vec<u32>,
}

fn step(row: Row, tokens: &[u32], pages: [u32; 4]) -> Step {
    let mut step = Step::default();
    step.push(row, tokens, &pages);
    step
}

fn drafting(position: usize, slot: u32) -> Row {
    let greedy = Sample::new(Arc::default(), 0.0);
    let speculation =
        Speculation { depths: [DEPTH, 0], samples: vec![greedy.clone(); DEPTH], ..Speculation::default() };
    Row { sample: Some(greedy), speculation, ..Row::new(position, slot) }
}

/// The drafts of each step's one row, from rank 0.
fn drafts_of(cpu: &Cpu, steps: &[Step]) -> Vec<Vec<u32>> {
    let group = &cpu.group().unwrap();
    let ranks = cpu.ranks();
    let run = |rank| {
        let setup = RankSetup { rank, ranks, max_batch: 3, step_tokens: 32, prefix_cache: true, ..lone_rank() };
        let mut backend = group.build(&setup).unwrap();
        let mut probe = Probe::new(&setup);
        let results = steps.iter().flat_map(|step| backend.run(step, &mut probe).unwrap());
        results.map(|result| result.verification.unwrap().drafts).collect()
    };
    std::thread::scope(|scope| {
        (1..ranks).for_each(|rank| drop(scope.spawn(move || run(rank))));
        run(0)
    })
}

#[test]
fn the_draft_head_drafts_as_its_reference_does_after_accepted_drafts_and_from_a_cached_prefix() {
    let mut chains = 0;
    let gguf = Some("tests/fixtures/quantized/qwen3_5_moe-BF16.gguf");
    let cases =
        [("qwen3_5_text", 1, None), ("qwen3_5_text", 4, None), ("qwen3_5_moe", 2, None), ("qwen3_5_moe", 1, gguf)];
    for (name, ranks, file) in cases {
        let json = std::fs::read(format!("tests/fixtures/draft_heads/{name}.json")).unwrap();
        let Reference { tokens, rounds } = serde_json::from_slice(&json).unwrap();
        let mut steps = vec![step(Row::new(0, 0), &tokens[..1], [0, 1, 2, 3])];
        steps.extend(
            rounds.iter().map(|round| step(drafting(round.position, 0), &[tokens[round.position]], [0, 1, 2, 3])),
        );

        // Another sequence leaves its first page and a snapshot, and goes on differently.
        let saves = vec![StateSave { after: PAGE_TOKENS, slot: SNAPSHOT }];
        steps.push(step(Row { saves, ..Row::new(0, 1) }, &[&tokens[..PAGE_TOKENS], &[7, 8, 9]].concat(), [4, 5, 6, 7]));
        let resumed = Row { resume_from: Some(SNAPSHOT), ..drafting(PAGE_TOKENS, 2) };
        steps.push(step(resumed, &[tokens[PAGE_TOKENS]], [4, 8, 9, 10]));
        let expected = rounds.iter().chain(rounds.iter().find(|round| round.position == PAGE_TOKENS));

        let model = file.map_or_else(|| Model::open(draft_head::with_draft_head(name).path()), Model::open).unwrap();
        let options =
            CpuOptions { ranks, precision: Precision::F32, speculate: Speculate::Mtp, ..CpuOptions::default() };
        let drafts = drafts_of(&Cpu::new(model, options).unwrap(), &steps);
        assert_eq!(drafts.len(), rounds.len() + 1);
        for (drafts, round) in drafts.iter().zip(expected) {
            assert!(
                round.drafts.starts_with(drafts),
                "{name} at {}: {drafts:?}, not {:?}",
                round.position,
                round.drafts
            );
        }
        chains += drafts.iter().filter(|drafts| drafts.len() > 1).count();
    }
    assert!(chains >= 4, "the head was sure enough to draft from its own output only {chains} times");
}
