//! Which requests to replay: all of them, or stretches that stand for the rest.

use std::ops::Range;

use super::workload::{Job, Workload};

/// A replay's work is counted in decoded tokens. A prompt token and a step cost the simulator about this many.
const PROMPT_TOKEN_WORK: f64 = 0.1;
const STEP_WORK: f64 = 4.0;
const STRETCHES: usize = 8;
/// A stretch has at least this many requests, and this many times as many as ran at once, so that a queue can build up.
const MIN_STRETCH: usize = 64;
const MIN_TURNOVERS: f64 = 5.0;
/// Before a stretch come half as many requests again, which fill the engine, and after it a quarter.
const LEAD_IN: usize = 2;
const LEAD_OUT: usize = 4;
const WITH_LEADS: f64 = 1.0 + 1.0 / LEAD_IN as f64 + 1.0 / LEAD_OUT as f64;

/// Consecutive jobs that are replayed together, from an idle engine.
#[derive(Clone, Debug, PartialEq)]
pub struct Stretch {
    pub replayed: Range<usize>,
    /// Those among them that count, if they are in the period.
    pub judged: Range<usize>,
    /// How many such stretches it stands for.
    pub weight: f64,
}

impl Stretch {
    fn new(judged: Range<usize>, weight: f64, jobs: usize) -> Self {
        let length = judged.len().max(MIN_STRETCH);
        let replayed = judged.start.saturating_sub(length / LEAD_IN)..jobs.min(judged.end + length / LEAD_OUT);
        Self { replayed, judged, weight }
    }
}

/// The whole period if its replay takes about `max_work` or less, and otherwise a sample of that size.
pub fn choose(workload: &Workload, max_work: f64) -> Vec<Stretch> {
    let jobs = &workload.jobs;
    let first = jobs.iter().position(|job| job.recorded.is_in_period).unwrap_or(0);
    let end = jobs.iter().rposition(|job| job.recorded.is_in_period).map_or(0, |last| last + 1);
    let period = &jobs[first..end];

    let steps: f64 = workload.engines.iter().map(|engine| engine.run.steps as f64).sum();
    let work = period.iter().map(work_of).sum::<f64>() + steps * STEP_WORK;
    let affordable = period.len() as f64 * max_work / work / WITH_LEADS;
    let length = (affordable / STRETCHES as f64).max(MIN_TURNOVERS * mean_running(period)).max(MIN_STRETCH as f64);
    if length * STRETCHES as f64 * WITH_LEADS >= period.len() as f64 {
        return vec![Stretch::new(first..end, 1.0, jobs.len())];
    }
    let length = length as usize;
    let misses = |stretch: &[Job]| stretch.iter().filter(|job| job.recorded.has_missed).count();
    let chosen = representatives(&period.chunks_exact(length).map(misses).collect::<Vec<_>>());
    let stretch = |(index, weight): (usize, usize)| {
        let start = first + index * length;
        Stretch::new(start..start + length, weight as f64, jobs.len())
    };
    chosen.into_iter().map(stretch).collect()
}

/// The work of one replay of `sample`, without that of its steps.
pub fn work(workload: &Workload, sample: &[Stretch]) -> f64 {
    sample.iter().flat_map(|stretch| &workload.jobs[stretch.replayed.clone()]).map(work_of).sum()
}

fn work_of(job: &Job) -> f64 {
    job.request.choices.iter().map(|lengths| lengths.output as f64 + lengths.prompt as f64 * PROMPT_TOKEN_WORK).sum()
}

/// How many requests were decoding at once, on average.
fn mean_running(jobs: &[Job]) -> f64 {
    let decode_ns = |job: &Job| job.recorded.ttft_ns.map_or(0, |ttft_ns| job.recorded.e2e_ns - ttft_ns) as f64;
    let span = jobs[jobs.len() - 1].request.arrives - jobs[0].request.arrives;
    jobs.iter().map(decode_ns).sum::<f64>() / span.0.max(1.0)
}

/// Sorts the stretches by their `misses`, cuts them into groups, and gives the index of the middle one of each group
/// with the group's size. Half of the cuts go by misses and half by number, so a short incident has groups of its own.
fn representatives(misses: &[usize]) -> Vec<(usize, usize)> {
    let mut order: Vec<usize> = (0..misses.len()).collect();
    order.sort_by_key(|&index| misses[index]);
    let mean_misses = (misses.iter().sum::<usize>() as f64 / misses.len() as f64).max(f64::MIN_POSITIVE);
    let importance = |index: usize| 1.0 + misses[index] as f64 / mean_misses;
    let group_importance = (0..misses.len()).map(importance).sum::<f64>() / STRETCHES as f64;
    let mut so_far = 0.0;
    let mut grouped = Vec::new();
    for index in order {
        let group = ((so_far + importance(index) / 2.0) / group_importance) as usize;
        // No group has both calm stretches and those of an incident, since neither could stand for the other.
        grouped.push(((group, misses[index] as f64 > mean_misses), index));
        so_far += importance(index);
    }
    grouped.chunk_by(|a, b| a.0 == b.0).map(|group| (group[group.len() / 2].1, group.len())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_incident_is_sampled_and_weighs_no_more_than_it_lasted() {
        let mut misses = vec![0; 200];
        misses[70..76].fill(50);
        let chosen = representatives(&misses);
        assert!(chosen.len() <= STRETCHES + 1);
        assert_eq!(chosen.iter().map(|&(_, weight)| weight).sum::<usize>(), 200);
        assert_eq!(chosen.iter().map(|&(index, weight)| misses[index] * weight).sum::<usize>(), 300);
        assert_eq!(representatives(&[0; 200]).len(), STRETCHES);
    }
}
