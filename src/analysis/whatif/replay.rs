//! One replay of a workload in the simulator.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use stepwatch::simulator::{Event, Observer, Request, simulate};
use stepwatch_timing::{Nanos, Outcome, StepShape};

use super::change::{Change, Setting};
use super::engine::Engine;
use super::figures::{Figures, Latencies, Verdict};
use super::sample::Stretch;
use super::workload::{Job, Workload};

/// Steps of the same shape are taken to differ by this share from one run to the next.
const DRIFT: f64 = 0.1;
/// A shape counts as never measured if its longest possible time is this many times its shortest.
const MIN_DOUBT: f64 = 1.3;

/// What a replay assumes wherever the record leaves a doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Case {
    Likely,
    Best,
    Worst,
}

/// The steps of a replay whose shapes were never measured.
#[derive(Clone, Debug, Default)]
pub struct Unmeasured {
    /// Their share of all steps' time.
    pub time_share: f64,
    pub rows: Option<RangeInclusive<usize>>,
    pub prompt_tokens: Option<RangeInclusive<usize>>,
}

#[derive(Clone, Debug)]
pub struct Replay {
    pub figures: Figures,
    pub unmeasured: Unmeasured,
}

impl Replay {
    pub fn run(workload: &Workload, sample: &[Stretch], change: &Change, case: Case) -> Self {
        let mut verdicts = Vec::new();
        let mut steps = StepTally::default();
        for stretch in sample {
            let jobs = &workload.jobs[stretch.replayed.clone()];
            let (engines, requests) = route(workload, stretch, change, case);
            let setups: Vec<_> = engines.iter().map(|engine| engine.setup(change)).collect();
            let timelines = requests.iter().map(Timeline::new).collect();
            let mut devices = Devices { engines: &engines, case, steps: &mut steps, timelines };
            simulate(&setups, &requests, &mut devices);

            for (offset, timeline) in devices.timelines.iter().enumerate() {
                let job = &jobs[offset];
                if job.recorded.is_in_period && stretch.judged.contains(&(stretch.replayed.start + offset)) {
                    verdicts.push((timeline.verdict(job, engines[requests[offset].engine].delivery), stretch.weight));
                }
            }
        }
        let time_share = steps.unmeasured_time.share_of(steps.time);
        Self { figures: Figures::new(&verdicts), unmeasured: Unmeasured { time_share, ..steps.unmeasured } }
    }
}

/// The engines to simulate, and the stretch's requests for them.
///
/// A request stays on the engine that served it, unless the replicas change. They then take turns, and each is a copy
/// of one of the engines that were serving at the time.
fn route<'a>(
    workload: &'a Workload,
    stretch: &Stretch,
    change: &Change,
    case: Case,
) -> (Vec<&'a Engine>, Vec<Request>) {
    let rate = change.get(&Setting::Rate).copied().unwrap_or(1.0);
    let first = stretch.replayed.start;
    let mut engines = Vec::new();
    let mut copies = HashMap::new();
    let mut turns: HashMap<&str, usize> = HashMap::new();
    let mut requests = Vec::new();
    for job in &workload.jobs[stretch.replayed.clone()] {
        let own = &workload.engines[job.recorded.run];
        let live = &job.live_engines;
        let (original, copy) = change.get(&Setting::Replicas).map_or((job.recorded.run, 0), |&replicas| {
            let turn = turns.entry(&own.run.model).or_default();
            let replica = std::mem::replace(turn, *turn + 1) % replicas as usize;
            (live[replica % live.len()], replica / live.len())
        });
        let mut request = job.request.clone();
        request.engine = *copies.entry((original, copy)).or_insert_with(|| {
            engines.push(&workload.engines[original]);
            engines.len() - 1
        });
        request.arrives = (request.arrives - workload.jobs[first].request.arrives) / rate;
        if let Some((earlier, turnaround)) = job.follows.filter(|&(earlier, _)| earlier >= first) {
            request.follows = Some(earlier - first);
            request.arrives = turnaround + own.delivery;
        }
        if case == Case::Worst {
            let kept = share_of_hits_kept(workload, own, change);
            request.choices.iter_mut().for_each(|lengths| lengths.cached = (lengths.cached as f64 * kept) as usize);
        }
        requests.push(request);
    }
    (engines, requests)
}

/// At worst, a prefix is found only in proportion to the memory that is left, and if its request goes to the same replica.
pub fn share_of_hits_kept(workload: &Workload, engine: &Engine, change: &Change) -> f64 {
    let same_replica = change.get(&Setting::Replicas).map(|replicas| workload.replicas as f64 / replicas);
    let memory = change.get(&Setting::KvTokens).zip(engine.recorded(Setting::KvTokens)).map(|(new, old)| new / old);
    [same_replica, memory].into_iter().flatten().map(|share| share.min(1.0)).product()
}

#[derive(Default)]
struct StepTally {
    time: Nanos,
    unmeasured_time: Nanos,
    unmeasured: Unmeasured,
}

impl StepTally {
    fn add_unmeasured(&mut self, shape: &StepShape, time: Nanos) {
        self.unmeasured_time += time;
        let Unmeasured { rows, prompt_tokens, .. } = &mut self.unmeasured;
        for (range, amount) in [(rows, shape.decode_rows), (prompt_tokens, shape.prompt_tokens)] {
            if amount > 0 {
                let (min, max) = range.take().unwrap_or(amount..=amount).into_inner();
                *range = Some(min.min(amount)..=max.max(amount));
            }
        }
    }
}

struct Devices<'a> {
    engines: &'a [&'a Engine],
    case: Case,
    steps: &'a mut StepTally,
    timelines: Vec<Timeline>,
}

impl Observer for Devices<'_> {
    fn step_time(&mut self, engine: usize, _: u64, shape: &StepShape) -> Nanos {
        let costs = &self.engines[engine].costs;
        let (least, most) = costs.bounds(shape).into_inner();
        let time = match self.case {
            Case::Best => least * (1.0 - DRIFT),
            Case::Worst => most * (1.0 + DRIFT),
            Case::Likely if least == most => least,
            Case::Likely => costs.time(shape),
        };
        self.steps.time += time;
        if most > least * MIN_DOUBT {
            self.steps.add_unmeasured(shape, time);
        }
        time
    }

    fn note(&mut self, request: usize, at: Nanos, event: Event) {
        let timeline = &mut self.timelines[request];
        match event {
            Event::Arrived => timeline.arrived = at,
            Event::Admitted { .. } => {}
            Event::Token { choice } => timeline.choices[choice].add(at),
            Event::Completed => timeline.ended = (Outcome::Length, at),
            Event::Refused { .. } => timeline.ended = (Outcome::Rejected, at),
            Event::Cancelled => timeline.ended = (Outcome::Cancelled, at),
        }
    }
}

/// When a choice's tokens came.
#[derive(Clone, Copy, Default)]
struct Tokens {
    count: usize,
    first: Nanos,
    latest: Nanos,
    longest_gap: Nanos,
}

impl Tokens {
    fn add(&mut self, at: Nanos) {
        if self.count == 0 {
            self.first = at;
        } else {
            self.longest_gap = self.longest_gap.max(at - self.latest);
        }
        self.latest = at;
        self.count += 1;
    }
}

struct Timeline {
    arrived: Nanos,
    choices: Vec<Tokens>,
    ended: (Outcome, Nanos),
}

impl Timeline {
    fn new(request: &Request) -> Self {
        let choices = vec![Tokens::default(); request.choices.len()];
        Self { arrived: Nanos::ZERO, choices, ended: (Outcome::Error, Nanos::ZERO) }
    }

    /// As in the record, each latency is that of the worst choice.
    fn verdict(&self, job: &Job, delivery: Nanos) -> Verdict {
        let (outcome, ended) = self.ended;
        let delivery = if outcome == Outcome::Length { delivery } else { Nanos::ZERO };
        let mut latencies = Latencies { e2e: ended + delivery - self.arrived, ..Latencies::default() };
        for (mut tokens, lengths) in self.choices.iter().copied().zip(&job.request.choices) {
            if tokens.count < lengths.output.max(1) {
                tokens.add(ended);
            }
            latencies.ttft = latencies.ttft.max(tokens.first + delivery - self.arrived);
            latencies.max_itl = latencies.max_itl.max(tokens.longest_gap);
            if tokens.count > 1 {
                let tokens_per_step = 1.0 + job.drafted_tokens as f64 / (lengths.output - 1) as f64;
                let tpot = (tokens.latest - tokens.first) / ((tokens.count - 1) as f64 * tokens_per_step);
                latencies.tpot = Some(tpot.max(latencies.tpot.unwrap_or_default()));
            }
        }
        Verdict::of_replay(outcome, latencies, &job.request.targets)
    }
}
