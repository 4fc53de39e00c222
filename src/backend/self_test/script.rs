//! The steps that every tiny model runs.

use std::sync::Arc;

use crate::backend::{PAGE_TOKENS, RankSetup, Row, Sample, Sampling, SeenToken, StateSave, Step};
use crate::model::{Config, LayerKind};
use crate::random;

/// Each step's rows, as (sequence, tokens). Sequence 0 grows long enough for its attention to be split. The decode
/// steps cover each batch size that has its own kernel or graph, with and without padding.
const STEPS: [&[(usize, usize)]; 7] = [
    &[(0, 29), (1, 1), (2, 2)],
    &[(0, 26), (FORK, 6)],
    &[(0, 19), (BIASED, 3)],
    &[(0, 1)],
    &[(0, 1), (1, 1)],
    &[(2, 1), (0, 1), (1, 1)],
    &[(0, 1), (1, 1), (2, 1), (FORK, 1), (BIASED, 1)],
];
const SEQUENCES: usize = 5;
const PAGES_EACH: usize = 5;
/// This sequence starts from the first page of sequence 0, and from a snapshot of its state there.
const FORK: usize = 3;
const SNAPSHOT: u32 = SEQUENCES as u32;
/// A bias makes this sequence choose the last token of the vocabulary.
const BIASED: usize = 4;
/// This step's only input is the token that the `BIASED` sequence sampled in the step before.
const CARRYING_STEP: usize = 3;

pub fn setup(rank: usize, ranks: usize) -> RankSetup {
    RankSetup {
        rank,
        ranks,
        max_batch: SEQUENCES,
        step_tokens: 32,
        max_context: Some(PAGES_EACH * PAGE_TOKENS),
        kv_tokens: Some(SEQUENCES * PAGES_EACH * PAGE_TOKENS),
        prefix_cache: true,
        profile: true,
        is_rebuild: false,
        faults: Vec::new(),
        progress: Arc::default(),
    }
}

/// `carries` says whether the backend takes [carried](Row::carried) inputs.
pub fn steps(config: &Config, carries: bool) -> Vec<Step> {
    let vocab = config.vocab;
    let mut lengths = [0; SEQUENCES];
    lengths[FORK] = PAGE_TOKENS;
    let mut steps = Vec::new();
    for (number, rows) in STEPS.into_iter().enumerate() {
        let mut step = Step { number: number as u64, ..Step::default() };
        for &(sequence, count) in rows {
            push_row(&mut step, sequence, lengths[sequence], count, vocab);
            lengths[sequence] += count;
        }
        steps.push(step);
    }
    if config.layers.contains(&LayerKind::DeltaNet) {
        steps[0].rows[0].saves.push(StateSave { after: PAGE_TOKENS, slot: SNAPSHOT });
        steps[1].rows[1].resume_from = Some(SNAPSHOT);
    }
    if carries {
        steps[CARRYING_STEP].rows[0].carried = Some(1);
    } else {
        steps[CARRYING_STEP].tokens[0] = vocab as u32 - 1;
    }
    steps
}

pub fn describe(step: &Step) -> String {
    match (step.rows().len(), step.tokens().len()) {
        (rows, tokens) if rows == tokens => format!("a decode step at batch {rows}"),
        (_, tokens) => format!("a step of {tokens} prompt tokens"),
    }
}

fn push_row(step: &mut Step, sequence: usize, position: usize, count: usize, vocab: usize) {
    let seed = (sequence * PAGES_EACH * PAGE_TOKENS + position) as u64;
    let token = |index: usize| (random::hash(seed, index as u64) % vocab as u64) as u32;
    let page = |index: usize| (index * SEQUENCES + if sequence == FORK && index == 0 { 0 } else { sequence }) as u32;
    let pages = (position + count).div_ceil(PAGE_TOKENS);
    let sample = Some(sample(sequence, random::uniform(seed, 0), vocab as u32));
    let tokens: Vec<u32> = (0..count).map(token).collect();
    let pages: Vec<u32> = (0..pages).map(page).collect();
    step.push(Row { sample, ..Row::new(position, sequence as u32) }, &tokens, &pages);
}

/// Each sequence samples in its own way.
fn sample(sequence: usize, draw: f32, vocab: u32) -> Sample {
    let plain = Sampling { return_logits: true, ..Sampling::default() };
    let options = match sequence {
        0 => Sampling { temperature: 0.8, top_p: 0.7, ..plain },
        1 => Sampling { temperature: 1.0, top_k: 20, top_p: 0.9, min_p: 0.05, ..plain },
        2 => Sampling {
            temperature: 0.5,
            repetition_penalty: 2.0,
            frequency_penalty: 0.5,
            presence_penalty: 0.5,
            ..plain
        },
        BIASED => Sampling { logit_bias: vec![(vocab - 1, 50.0)], ..plain },
        _ => Sampling { logprobs: Some(5), ..plain },
    };
    let mut sample = Sample::new(Arc::new(options), draw);
    if sample.options.has_penalties() {
        sample.seen.extend((0..vocab).step_by(2).map(|token| SeenToken { token, generated: token % 3 }));
    }
    sample
}
