//! What each step adds to the metrics.

use std::time::Instant;

use prometheus::{Counter, CounterVec, Gauge, GaugeVec, Histogram, HistogramVec, IntCounterVec};

use crate::measure::{Phase, Sampling, StepKind};
use crate::metrics::catalog::{Catalog, PHASE_BOUNDS, STEP_BOUNDS};
use crate::metrics::window::{Series, Window};
use crate::steps::critical_path::PathPart;
use crate::steps::record::{RankRecord, StepRecord};
use crate::units::seconds;

/// The `batch` labels, and the most rows that each covers.
const BATCHES: [(&str, usize); 4] = [("1", 1), ("2-8", 8), ("9-32", 32), ("33+", usize::MAX)];
const STAGES: [&str; 4] = ["prep", "forward", "logits", "sample"];

/// The names of the times that [`times`] gives after the wall time.
fn time_names() -> impl Iterator<Item = &'static str> {
    STAGES.into_iter().chain(["slowest_rank", "tp_barrier"]).chain(Phase::all().map(Phase::name))
}

/// A step's six times and its eleven phases, with `None` for a phase that was not timed in every layer.
fn times(record: &StepRecord) -> impl Iterator<Item = Option<u64>> {
    let step = record.timing;
    let is_sampled = record.sampled.is_some();
    let phase_ns = move |phase| Some(step.profile.filter(|_| !(is_sampled && Sampling::covers(phase)))?.get(phase));
    [step.prep_ns, step.forward_ns, step.logits_ns, step.sample_ns, step.slowest_rank_ns, step.tp_barrier_ns]
        .map(Some)
        .into_iter()
        .chain(Phase::all().map(phase_ns))
}

#[derive(Debug)]
struct KindMetrics {
    wall: [Histogram; BATCHES.len()],
    /// In the order of [`times`].
    times: Vec<Histogram>,
    path: [Counter; PathPart::ALL.len()],
}

impl KindMetrics {
    fn for_each_kind(catalog: &mut Catalog) -> [Self; StepKind::ALL.len()] {
        let wall = catalog.histograms("step_seconds", "A step's wall time.", &["kind", "batch"], STEP_BOUNDS);
        let mut family = |name, help, labels| catalog.histograms(name, help, labels, PHASE_BOUNDS);
        let stage = family("step_stage_seconds", "Each stage of a step.", &["kind", "stage"]);
        let slowest = family("slowest_rank_seconds", "The longest forward pass that a rank measured.", &["kind"]);
        let barrier = family("tp_barrier_seconds", "The forward stage less the slowest rank.", &["kind"]);
        let phase = family("phase_max_seconds", "A phase on the rank where it took longest.", &["kind", "phase"]);
        let delta = family("delta_phase_max_seconds", "A part of DeltaNet where it took longest.", &["kind", "phase"]);
        let path =
            catalog.totals("critical_path_seconds_total", "Step time by what it waited for.", &["kind", "phase"]);

        StepKind::ALL.map(StepKind::name).map(|kind| {
            let mut times = Vec::from(STAGES.map(|name| stage.with_label_values(&[kind, name])));
            times.extend([slowest.with_label_values(&[kind]), barrier.with_label_values(&[kind])]);
            times.extend(Phase::all().map(|each| match each.name().strip_prefix("delta_") {
                Some(part) => delta.with_label_values(&[kind, part]),
                None => phase.with_label_values(&[kind, each.name()]),
            }));
            Self {
                wall: BATCHES.map(|(batch, _)| wall.with_label_values(&[kind, batch])),
                times,
                path: PathPart::ALL.map(|part| path.with_label_values(&[kind, part.name()])),
            }
        })
    }

    fn record(&self, record: &StepRecord) {
        let batch = BATCHES.partition_point(|&(_, most)| most < record.rows);
        self.wall[batch].observe(seconds(record.wall_ns));
        for (histogram, ns) in self.times.iter().zip(times(record)) {
            ns.into_iter().for_each(|ns| histogram.observe(seconds(ns)));
        }
        self.path.iter().zip(record.critical_path.parts()).for_each(|(counter, (_, ns))| counter.inc_by(seconds(ns)));
    }
}

#[derive(Debug)]
struct RankMetrics {
    phases: [Counter; Phase::TOP_LEVEL.len()],
    wait: Counter,
    blame: Counter,
    speed: Gauge,
    /// The median forward pass, without its collectives.
    compute: Window<1>,
}

#[derive(Debug)]
struct RankFamilies {
    phases: CounterVec,
    wait: CounterVec,
    blame: CounterVec,
    speed: GaugeVec,
}

impl RankFamilies {
    fn new(catalog: &mut Catalog) -> Self {
        Self {
            phases: catalog.totals("rank_phase_seconds_total", "A rank's own time in a phase.", &["rank", "phase"]),
            wait: catalog.totals("rank_wait_seconds_total", "A rank's time waiting in collectives.", &["rank"]),
            blame: catalog.totals("rank_blame_seconds_total", "Time that all others waited for a rank.", &["rank"]),
            speed: catalog.gauges("rank_speed_ratio", "A rank's recent speed against the fastest.", &["rank"]),
        }
    }

    fn series(&self, rank: usize) -> RankMetrics {
        let rank = rank.to_string();
        RankMetrics {
            phases: Phase::TOP_LEVEL.map(|phase| self.phases.with_label_values(&[rank.as_str(), phase.name()])),
            wait: self.wait.with_label_values(&[&rank]),
            blame: self.blame.with_label_values(&[&rank]),
            speed: self.speed.with_label_values(&[&rank]),
            compute: Window::new([0.5]),
        }
    }

    fn reset(&self) {
        [&self.phases, &self.wait, &self.blame].into_iter().for_each(CounterVec::reset);
        self.speed.reset();
    }
}

impl RankMetrics {
    fn record(&mut self, now: Instant, record: &RankRecord) {
        self.wait.inc_by(seconds(record.wait_ns));
        self.blame.inc_by(seconds(record.blame_ns));
        if let Some(profile) = record.profile {
            for (counter, phase) in self.phases.iter().zip(Phase::TOP_LEVEL) {
                counter.inc_by(seconds(profile.get(phase)));
            }
        }
        if record.compute_ns > 0 {
            self.compute.record(now, record.compute_ns);
        }
    }
}

/// What only some watched engines report. A series exists from the first step that has it.
#[derive(Debug)]
struct DetailMetrics {
    sampled_layer: HistogramVec,
    graph_steps: IntCounterVec,
    lockstep_wait: CounterVec,
}

impl DetailMetrics {
    fn new(catalog: &mut Catalog) -> Self {
        Self {
            sampled_layer: catalog.histograms(
                "sampled_layer_seconds",
                "One layer's time in a phase, where only some layers are timed.",
                &["kind", "phase"],
                PHASE_BOUNDS,
            ),
            graph_steps: catalog.counts("graph_steps_total", "Steps by their use of CUDA graphs.", &["kind", "graph"]),
            lockstep_wait: catalog.totals("lockstep_wait_seconds_total", "Time waiting for a replica.", &["replica"]),
        }
    }

    fn record(&self, record: &StepRecord) {
        let kind = record.kind.name();
        for (phase, layer) in record.sampled.iter().flat_map(|sampled| sampled.iter()) {
            self.sampled_layer.with_label_values(&[kind, phase.name()]).observe(seconds(layer.mean_ns));
        }
        if let Some(graph) = record.graph {
            self.graph_steps.with_label_values(&[kind, graph.name()]).inc();
        }
        if let Some((replica, ns)) = record.lockstep.waited_for {
            self.lockstep_wait.with_label_values(&[replica.to_string()]).inc_by(seconds(ns));
        }
    }
}

#[derive(Debug)]
pub(crate) struct StepMetrics {
    kinds: [KindMetrics; StepKind::ALL.len()],
    details: DetailMetrics,
    rank_families: RankFamilies,
    ranks: Vec<RankMetrics>,
    excess: Counter,
    /// Of decode steps: the wall time, then [`times`].
    pub series: Vec<Series>,
}

impl StepMetrics {
    pub fn new(catalog: &mut Catalog, ranks: usize, logged: bool) -> Self {
        let mut metrics = Self {
            kinds: KindMetrics::for_each_kind(catalog),
            details: DetailMetrics::new(catalog),
            excess: catalog.total("critical_path_excess_seconds_total", "Critical path beyond the wall time."),
            rank_families: RankFamilies::new(catalog),
            ranks: Vec::new(),
            series: ["step"].into_iter().chain(time_names()).map(|name| Series::new(name, logged)).collect(),
        };
        metrics.replace_ranks(ranks);
        metrics
    }

    /// The ranks' counters go on if there are as many as before.
    pub fn replace_ranks(&mut self, ranks: usize) {
        if ranks != self.ranks.len() {
            self.rank_families.reset();
        }
        self.ranks = (0..ranks).map(|rank| self.rank_families.series(rank)).collect();
    }

    pub fn record(&mut self, now: Instant, record: &StepRecord) {
        self.kinds[record.kind as usize].record(record);
        self.details.record(record);
        self.excess.inc_by(seconds(record.critical_path.total_ns().saturating_sub(record.wall_ns)));
        self.ranks.iter_mut().zip(&record.ranks).for_each(|(metrics, rank)| metrics.record(now, rank));
        if record.kind == StepKind::Decode {
            let values = [Some(record.wall_ns)].into_iter().chain(times(record));
            for (series, ns) in self.series.iter_mut().zip(values) {
                ns.into_iter().for_each(|ns| series.record(now, ns));
            }
        }
    }

    /// Sets each rank's gauge to the fastest rank's median compute time over its own.
    pub fn update_speed_ratios(&mut self, now: Instant) {
        let median = |rank: &mut RankMetrics| rank.compute.quantiles(now).map(|[ns]| ns).filter(|&ns| ns > 0);
        let medians: Vec<Option<u64>> = self.ranks.iter_mut().map(median).collect();
        let fastest = medians.iter().flatten().min();
        let ratio = |own: &Option<u64>| fastest.zip(*own).map_or(1.0, |(&fastest, own)| fastest as f64 / own as f64);
        self.ranks.iter().zip(&medians).for_each(|(rank, own)| rank.speed.set(ratio(own)));
    }
}
