//! Reports with the shape of a real model's and made-up times, to load a monitor with.

use stepwatch::monitor::StepRecorder;
use stepwatch::timing::{Activity, RankRecorder, StepKind, StepReport, Timeline};
use stepwatch::{Monitor, Phase};

/// What one of several ranks does in a step of Qwen3.5, where every fourth mixer is full attention.
pub fn hybrid_walk(layers: usize) -> Vec<Activity> {
    let mut phases = vec![Phase::Embed, Phase::Nccl];
    for layer in 1..=layers {
        phases.extend_from_slice(if layer % 4 == 0 { &[Phase::FullAttn] } else { &Phase::DELTA });
        phases.extend([Phase::Nccl, Phase::Mlp, Phase::Nccl]);
    }
    phases.push(Phase::LmHead);
    phases.into_iter().map(Activity::from).chain([Activity::Gather, Activity::Logits, Activity::Sample]).collect()
}

/// Writes the reports of every rank and of the step loop.
pub struct Ranks {
    recorders: Vec<RankRecorder>,
    steps: StepRecorder,
    walk: Vec<Activity>,
    timeline: Timeline,
    step: u64,
}

impl Ranks {
    pub fn new(monitor: &Monitor, count: usize, layers: usize) -> Self {
        let recorders = (0..count).map(|rank| monitor.rank(rank)).collect();
        Self { recorders, steps: monitor.steps(), walk: hybrid_walk(layers), timeline: Timeline::new(true), step: 0 }
    }

    /// The times jitter, so that the last rank to arrive changes from one collective to the next.
    pub fn report_step(&mut self) {
        let mut noise = self.step;
        for recorder in &self.recorders {
            for &activity in &self.walk {
                noise = noise.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                self.timeline.add(activity, 300 + (noise >> 58));
            }
            recorder.record(self.step, &mut self.timeline);
        }
        let mut report = StepReport::new(self.step, StepKind::Decode, 8, 8);
        report.round_trip_ns = 180_000;
        report.wall_ns = 190_000 + (noise >> 50);
        self.steps.record(report);
        self.step += 1;
    }
}
