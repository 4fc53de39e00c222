//! What the steps and the processes did over time, to be summed over any interval of a request.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::events::stall::{Process, Stack, Stall};
use crate::explain::attributor::Attribution;
use crate::explain::backlog::{Backlog, DelayHistory, Delays};
use crate::explain::culprit::{Culprit, Losses};
use crate::explain::stalls::{CATCH_UP, RecentStalls, stalled_times};
use crate::measure::StepKind;
use crate::requests::cause::Cause;
use crate::steps::record::StepRecord;
use crate::units::Nanos;

/// Half an hour of steady steps, and no fewer than this many however they vary.
const MAX_ENTRIES: usize = 18_000;
/// Steps that follow each other share an entry up to this long, if their times are within this ratio.
const MAX_ENTRY_SPAN: Duration = Duration::from_millis(100);
const MAX_RATIO_IN_ENTRY: f64 = 1.5;
const MAX_STACKS: usize = 1024;

/// Sums over some steps. Those that an interval covers in part count in part.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct StepTotals {
    pub steps: f64,
    pub wall: Nanos,
    /// The steps that have any decode rows.
    pub decoding_steps: f64,
    pub decode_rows: f64,
    pub decode_context: f64,
    pub prompt_tokens: f64,
    /// The wall time of the steps whose shapes had no baseline.
    pub without_baseline: Nanos,
    /// The wall time of the decode steps that fell out of their graphs.
    pub outside_graph: Nanos,
    /// As in an [`Attribution`], and so are the rest.
    pub prefill: Nanos,
    pub heavy_decode: Nanos,
    pub unexplained: Nanos,
    pub frozen: Nanos,
    pub losses: Losses,
}

impl StepTotals {
    fn of(step: &StepRecord, attribution: Attribution) -> Self {
        Self {
            steps: 1.0,
            wall: step.wall_ns.into(),
            decoding_steps: f64::from(step.shape.decode_rows > 0),
            decode_rows: step.shape.decode_rows as f64,
            decode_context: step.shape.decode_context as f64,
            prompt_tokens: step.shape.prompt_tokens as f64,
            without_baseline: if attribution.has_baseline { Nanos::ZERO } else { step.wall_ns.into() },
            outside_graph: if step.fell_out_of_graph() { step.wall_ns.into() } else { Nanos::ZERO },
            frozen: attribution.frozen,
            prefill: attribution.prefill,
            heavy_decode: attribution.heavy_decode,
            unexplained: attribution.unexplained,
            losses: attribution.losses,
        }
    }

    pub fn add(&mut self, other: &Self, share: f64) {
        self.steps += share * other.steps;
        self.wall += other.wall * share;
        self.decoding_steps += share * other.decoding_steps;
        self.decode_rows += share * other.decode_rows;
        self.decode_context += share * other.decode_context;
        self.prompt_tokens += share * other.prompt_tokens;
        self.without_baseline += other.without_baseline * share;
        self.outside_graph += other.outside_graph * share;
        self.frozen += other.frozen * share;
        self.prefill += other.prefill * share;
        self.heavy_decode += other.heavy_decode * share;
        self.unexplained += other.unexplained * share;
        other.losses.iter().for_each(|(culprit, lost)| self.losses.add(culprit, lost * share));
    }
}

#[derive(Debug)]
struct Entry {
    start: Instant,
    end: Instant,
    kind: StepKind,
    totals: StepTotals,
}

impl Entry {
    /// A step that stands out keeps an entry of its own, since it may be all of a request's longest gap.
    fn continues_with(&self, next: &Self) -> bool {
        let ratio = next.totals.wall.share_of(self.totals.wall / self.totals.steps);
        self.kind == next.kind
            && self.totals.losses.is_empty() == next.totals.losses.is_empty()
            && self.totals.unexplained + next.totals.unexplained == Nanos::ZERO
            && next.end - self.start <= MAX_ENTRY_SPAN
            && (1.0 / MAX_RATIO_IN_ENTRY..=MAX_RATIO_IN_ENTRY).contains(&ratio)
    }
}

#[derive(Debug, Default)]
pub(crate) struct AttributionHistory {
    entries: VecDeque<Entry>,
    /// Those of every process but the ranks. The sampled ones are kept apart, since they are many.
    stalls: RecentStalls,
    sampled_stalls: RecentStalls,
    stacks: VecDeque<Stack>,
    pub(super) backlog: Backlog,
    /// How this run last compared with a faster one.
    pub regression: Option<String>,
    /// How the engine last compared with its peers, when it was slower.
    pub slow_replica: Option<String>,
    /// The most uncached prompt tokens, and the most output tokens, of any request that completed and missed no SLO.
    pub longest_in_time: Option<(usize, u64)>,
}

impl AttributionHistory {
    pub fn add(&mut self, step: &StepRecord, attribution: Attribution) {
        if attribution.has_baseline && attribution.losses.is_empty() {
            self.forget_stacks_in(step);
        }
        // Entries stay in order and apart, whatever times an engine reports.
        let start = self.entries.back().map_or(step.started, |last| last.end.max(step.started));
        let entry =
            Entry { start, end: step.ended().max(start), kind: step.kind, totals: StepTotals::of(step, attribution) };
        if let Some(last) = self.entries.back_mut().filter(|last| last.continues_with(&entry)) {
            last.end = entry.end;
            last.totals.add(&entry.totals, 1.0);
            return;
        }
        if self.entries.len() == MAX_ENTRIES {
            self.entries.pop_front();
        }
        // Growing by doubling would end at nearly twice the room that is needed.
        self.entries.reserve_exact(MAX_ENTRIES - self.entries.len());
        self.entries.push_back(entry);
    }

    pub fn between(&self, start: Instant, end: Instant) -> StepTotals {
        let first = self.entries.partition_point(|entry| entry.end <= start);
        let mut totals = StepTotals::default();
        for entry in self.entries.range(first..).take_while(|entry| entry.start < end) {
            let covered = Nanos::from(entry.end.min(end) - entry.start.max(start));
            totals.add(&entry.totals, covered.share_of((entry.end - entry.start).into()));
        }
        totals
    }

    pub fn add_stall(&mut self, stall: Stall) {
        match stall.process {
            Process::Rank(_) => {}
            _ if stall.kind.is_sampled() => self.sampled_stalls.add(stall),
            _ => self.stalls.add(stall),
        }
    }

    pub fn stalls_between(&self, start: Instant, end: Instant) -> Vec<Stall> {
        self.stalls.between(start, end).chain(self.sampled_stalls.between(start, end)).collect()
    }

    /// A request that had waited for room since `submitted` was admitted. The steps up to then must have been added.
    pub fn add_admission(&mut self, submitted: Instant, at: Instant) {
        let level = self.backlog.level_after(submitted, at, self);
        self.backlog.admit(at, level);
    }

    pub fn add_stack(&mut self, stack: Stack) {
        if self.stacks.len() == MAX_STACKS {
            self.stacks.pop_front();
        }
        self.stacks.push_back(stack);
    }

    /// The commonest stack of `process`. If no one is named, it is that of a rank that was overdue for about as long as the
    /// step loop, since the loop then only waited for it.
    pub fn stack_between(
        &self,
        start: Instant,
        end: Instant,
        process: Option<Process>,
        holds_gil: bool,
    ) -> Option<Arc<[String]>> {
        let is_wanted = |stack: &&Stack| (start..=end).contains(&stack.at) && stack.holds_gil == holds_gil;
        let taken: Vec<&Stack> = self.stacks.iter().filter(is_wanted).collect();
        let of = |process| taken.iter().filter(move |stack| stack.process == process);
        let likeliest = || {
            let processes: BTreeSet<Process> = taken.iter().map(|stack| stack.process).collect();
            let weight = |&process: &Process| of(process).count() * if process.rank().is_some() { 2 } else { 1 };
            processes.into_iter().rev().filter(|process| !process.is_frontend()).max_by_key(weight)
        };
        let mut counts: BTreeMap<&Arc<[String]>, usize> = BTreeMap::new();
        let named = process.filter(|&process| process != Process::Engine);
        of(named.or_else(likeliest)?).for_each(|stack| *counts.entry(&stack.frames).or_default() += 1);
        counts.into_iter().max_by_key(|&(_, count)| count).map(|(frames, _)| Arc::clone(frames))
    }

    /// A reporter cannot tell a long step from a slow one, and the stacks of a healthy step would only mislead.
    fn forget_stacks_in(&mut self, step: &StepRecord) {
        if self.stacks.back().is_some_and(|latest| latest.at >= step.started) {
            self.stacks
                .retain(|stack| stack.process.is_frontend() || !(step.started..step.ended()).contains(&stack.at));
        }
    }
}

impl DelayHistory for AttributionHistory {
    fn delays(&self, start: Instant, end: Instant) -> Delays {
        let StepTotals { wall, unexplained, frozen, losses, .. } = self.between(start, end);
        let frozen_share = frozen.share_of(losses.of(|culprit| !culprit.is_measured()) + unexplained).min(1.0);
        let mut delays = Delays { unknown: unexplained * frozen_share, ..Delays::default() };
        for (culprit, time) in losses.iter() {
            let fault_share = match culprit.cause() {
                Cause::CpuStarved => 0.0,
                _ if culprit.is_measured() => 1.0,
                _ => frozen_share,
            };
            delays.faults.add(culprit, time * fault_share);
            delays.slowdowns.add(culprit, time * (1.0 - fault_share));
        }
        // An engine that reports no steps has not stood still for all that.
        let mut idle = if self.entries.is_empty() { Nanos::ZERO } else { Nanos::from(end - start) - wall };
        for stalled in stalled_times(&self.stalls_between(start, end), start, end) {
            let culprit = Culprit::Stalled(stalled.kind, stalled.process);
            let in_steps = losses.of(|other| other.stall_kind() == Some(stalled.kind));
            let time = (stalled.time - in_steps).min(idle).max(Nanos::ZERO);
            let of_kind = if culprit.cause() == Cause::CpuStarved { &mut delays.slowdowns } else { &mut delays.faults };
            of_kind.add(culprit, time);
            idle = idle - time;
        }
        delays.unknown += idle.max(Nanos::ZERO);
        delays
    }

    fn start_of_delay_before(&self, at: Instant) -> Instant {
        let Some(lately) = at.checked_sub(CATCH_UP) else { return at };
        let first = self.entries.partition_point(|entry| entry.end <= lately);
        let recent = self.entries.range(first..).take_while(|entry| entry.start < at);
        let slow_steps = recent.filter(|entry| !entry.totals.losses.is_empty()).map(|entry| entry.start);
        let long_stalls = self.stalls.between(lately, at).filter(|stall| stall.window() >= CATCH_UP);
        slow_steps.chain(long_stalls.map(|stall| stall.at)).fold(at, Instant::min)
    }
}
