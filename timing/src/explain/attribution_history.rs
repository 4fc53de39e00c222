//! The steps' attributions over time, to be summed over any interval of a request.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::explain::attributor::{Attribution, Culprit};
use crate::explain::stalls::{RecentStalls, StalledTime};
use crate::measure::StepKind;
use crate::steps::record::StepRecord;
use crate::units::Nanos;

/// Half an hour of steady steps, and no fewer than this many however they vary.
const MAX_ENTRIES: usize = 18_000;
/// Steps that follow each other share an entry up to this long, if their times are within this ratio.
const MAX_ENTRY_SPAN: Duration = Duration::from_millis(100);
const MAX_RATIO_IN_ENTRY: f64 = 1.5;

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
    /// As in an [`Attribution`], and so are the next three.
    pub prefill: Nanos,
    pub heavy_decode: Nanos,
    pub unexplained: Nanos,
    pub losses: Vec<(Culprit, Nanos)>,
    /// The frontend's stall that held back the end of the interval. It is no part of any step.
    pub frontend_stall: Option<StalledTime>,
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
            prefill: attribution.prefill,
            heavy_decode: attribution.heavy_decode,
            unexplained: attribution.unexplained,
            losses: attribution.losses,
            frontend_stall: None,
        }
    }

    /// The time lost to the culprits that are `wanted`.
    pub fn lost(&self, wanted: impl Fn(Culprit) -> bool) -> Nanos {
        self.losses.iter().filter(|&&(culprit, _)| wanted(culprit)).map(|&(_, lost)| lost).sum()
    }

    /// The culprits that are `wanted`, the costliest first.
    pub fn culprits(&self, wanted: impl Fn(Culprit) -> bool) -> Vec<(Culprit, Nanos)> {
        let mut culprits: Vec<_> = self.losses.iter().copied().filter(|&(culprit, _)| wanted(culprit)).collect();
        culprits.sort_by(|a, b| b.1.total_cmp(&a.1));
        culprits
    }

    fn add(&mut self, other: &Self, share: f64) {
        self.steps += share * other.steps;
        self.wall += other.wall * share;
        self.decoding_steps += share * other.decoding_steps;
        self.decode_rows += share * other.decode_rows;
        self.decode_context += share * other.decode_context;
        self.prompt_tokens += share * other.prompt_tokens;
        self.prefill += other.prefill * share;
        self.heavy_decode += other.heavy_decode * share;
        self.unexplained += other.unexplained * share;
        for &(culprit, lost) in &other.losses {
            match self.losses.iter_mut().find(|(known, _)| *known == culprit) {
                Some((_, sum)) => *sum += lost * share,
                None => self.losses.push((culprit, lost * share)),
            }
        }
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
            && self.totals.unexplained + next.totals.unexplained == Nanos::ZERO
            && next.end - self.start <= MAX_ENTRY_SPAN
            && (1.0 / MAX_RATIO_IN_ENTRY..=MAX_RATIO_IN_ENTRY).contains(&ratio)
    }
}

#[derive(Debug, Default)]
pub(crate) struct AttributionHistory {
    entries: VecDeque<Entry>,
    pub frontend_stalls: RecentStalls,
}

impl AttributionHistory {
    pub fn add(&mut self, step: &StepRecord, attribution: Attribution) {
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
        self.entries.push_back(entry);
    }

    pub fn between(&self, start: Instant, end: Instant) -> StepTotals {
        let first = self.entries.partition_point(|entry| entry.end <= start);
        let frontend_stall = self.frontend_stalls.ending_near(start, end);
        let mut totals = StepTotals { frontend_stall, ..StepTotals::default() };
        for entry in self.entries.range(first..).take_while(|entry| entry.start < end) {
            let covered = Nanos::from(entry.end.min(end) - entry.start.max(start));
            totals.add(&entry.totals, covered.share_of((entry.end - entry.start).into()));
        }
        totals
    }
}
