//! Collecting a command's steps, and the table of where their time went.

use std::fmt;

use stepwatch_timing::{DecodeStepTiming, Monitor, Phase, StepRecord};

/// Copies steps out of the monitor before newer ones push them out.
pub struct StepLog<'a> {
    monitor: &'a Monitor,
    steps: Vec<StepRecord>,
    last_copied: Option<u64>,
    tokens: usize,
}

impl<'a> StepLog<'a> {
    /// The monitor keeps at least 1,024 steps, and copying them is work that a benchmark would notice.
    const TOKENS_BETWEEN_COPIES: usize = 512;

    pub fn new(monitor: &'a Monitor) -> Self {
        Self { monitor, steps: Vec::new(), last_copied: None, tokens: 0 }
    }

    pub fn count_token(&mut self) {
        self.tokens += 1;
        if self.tokens.is_multiple_of(Self::TOKENS_BETWEEN_COPIES) {
            self.copy();
        }
    }

    /// The steps since the last call, oldest first.
    pub fn take(&mut self) -> Vec<StepRecord> {
        self.copy();
        self.tokens = 0;
        std::mem::take(&mut self.steps)
    }

    fn copy(&mut self) {
        let recent = self.monitor.recent_steps(usize::MAX);
        self.steps.extend(recent.into_iter().filter(|record| Some(record.step) > self.last_copied));
        self.last_copied = self.steps.last().map(|record| record.step).or(self.last_copied);
    }
}

/// The mean of some decode steps, as a table. There must be at least one.
pub struct Breakdown<'a> {
    pub steps: &'a [StepRecord],
    /// How many tokens they gave.
    pub tokens: usize,
}

impl Breakdown<'_> {
    const BAR_WIDTH: f64 = 30.0;

    fn mean_ms(&self, nanos: impl Fn(&StepRecord) -> u64) -> f64 {
        self.steps.iter().map(nanos).sum::<u64>() as f64 / self.steps.len() as f64 / 1e6
    }

    /// A part that took no time at all, such as `nccl` on one rank, gets no row.
    fn row(&self, f: &mut fmt::Formatter, depth: usize, name: &str, nanos: impl Fn(&StepRecord) -> u64) -> fmt::Result {
        let ms = self.mean_ms(nanos);
        if ms == 0.0 {
            return Ok(());
        }
        let share = ms / self.mean_ms(|step| step.wall_ns);
        let label = "  ".repeat(depth) + name;
        let bar = "█".repeat((share * Self::BAR_WIDTH).round() as usize);
        writeln!(f, "{}", format!("{label:<24}{ms:>9.3}{:>7.1}%  {bar}", share * 100.0).trim_end())
    }

    fn phases(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for phase in Phase::TOP_LEVEL {
            self.row(f, 2, phase.name(), |step| step.critical_path.get(phase.name()))?;
            for part in Phase::DELTA.into_iter().filter(|part| part.top_level() == phase) {
                self.row(f, 3, part.name(), |step| step.timing.profile.map_or(0, |profile| profile.get(part)))?;
            }
        }
        // This time comes mostly from ranks that are slow to leave a collective, as when they share cores.
        self.row(f, 2, "unattributed", |step| {
            let phases = Phase::TOP_LEVEL.iter().map(|phase| step.critical_path.get(phase.name())).sum();
            step.timing.slowest_rank_ns.saturating_sub(phases)
        })
    }

    fn ranks(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "\n{:<6}{:>14}{:>13}", "rank", "computing ms", "waiting ms")?;
        for rank in 0..self.steps[0].ranks.len() {
            let waiting = self.mean_ms(|step| step.ranks[rank].wait_ns);
            let in_collectives = self.mean_ms(|step| step.ranks[rank].profile.map_or(0, |profile| profile.nccl_ns));
            let computing = self.mean_ms(|step| step.ranks[rank].forward_ns) - in_collectives;
            writeln!(f, "{rank:<6}{computing:>14.3}{waiting:>13.3}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Breakdown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let rate = self.tokens as f64 / self.steps.len() as f64 * 1e3 / self.mean_ms(|step| step.wall_ns);
        writeln!(f, "The mean of {} decode steps, at {rate:.1} tokens a second:\n", self.steps.len())?;
        writeln!(f, "{:<24}{:>9}{:>8}", "", "ms", "share")?;
        self.row(f, 0, "step", |step| step.wall_ns)?;
        self.row(f, 1, "prep", |step| step.critical_path.get("prep"))?;
        self.row(f, 1, "draft", |step| step.critical_path.get("draft"))?;
        self.row(f, 1, "forward", |step| step.timing.forward_ns)?;
        self.row(f, 2, "barrier", |step| step.timing.tp_barrier_ns)?;
        let profiled = self.steps[0].timing.profile.is_some();
        if profiled {
            self.phases(f)?;
        }
        self.row(f, 1, "logits", |step| step.timing.logits_ns)?;
        self.row(f, 1, "sample", |step| step.timing.sample_ns)?;
        self.row(f, 1, "other", |step| {
            let DecodeStepTiming { forward_ns, logits_ns, sample_ns, .. } = step.timing;
            let before_forward = step.critical_path.get("prep") + step.critical_path.get("draft");
            step.wall_ns.saturating_sub(before_forward + forward_ns + logits_ns + sample_ns)
        })?;
        if profiled && self.steps[0].ranks.len() > 1 {
            self.ranks(f)?;
        }
        Ok(())
    }
}
