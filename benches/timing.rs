//! The timing path, piece by piece: `cargo bench --bench timing`.

mod synthetic;

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use stepwatch::timing::Timeline;
use stepwatch::{Monitor, MonitorConfig};
use synthetic::{Ranks, hybrid_walk};

/// The number in Qwen3.5-0.8B.
const LAYERS: usize = 24;

fn monitor(ranks: usize) -> Monitor {
    Monitor::new(ranks, MonitorConfig::default()).expect("the default is valid")
}

/// Times only what `timed` measures in each iteration.
fn bench_part(criterion: &mut Criterion, name: &str, mut timed: impl FnMut() -> Duration) {
    criterion.bench_function(name, |bencher| bencher.iter_custom(|count| (0..count).map(|_| timed()).sum()));
}

fn time(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

/// All that timing adds to a rank's step: a clock reading at each boundary, and the report.
fn on_a_rank(criterion: &mut Criterion) {
    let walk = hybrid_walk(LAYERS);
    for (name, profiling) in [("rank step, profiling", true), ("rank step, not profiling", false)] {
        let monitor = monitor(1);
        let mut timeline = Timeline::new(profiling);
        let mut step = 0;
        let recorder = monitor.rank(0);
        bench_part(criterion, name, || {
            monitor.collect_reports();
            step += 1;
            time(|| {
                walk.iter().for_each(|&activity| timeline.enter(activity));
                recorder.record(step, &mut timeline);
            })
        });
    }
}

fn in_the_aggregator(criterion: &mut Criterion) {
    for count in [1, 8] {
        let monitor = monitor(count);
        let mut ranks = Ranks::new(&monitor, count, LAYERS);
        bench_part(criterion, &format!("aggregate a step of {count} ranks"), || {
            ranks.report_step();
            time(|| monitor.collect_reports())
        });
    }
}

fn for_requests_and_scrapes(criterion: &mut Criterion) {
    let monitor = monitor(8);
    let mut ranks = Ranks::new(&monitor, 8, LAYERS);
    let mut request = monitor.request(Instant::now());
    criterion.bench_function("log a token", |bencher| bencher.iter(|| request.token(Instant::now())));
    bench_part(criterion, "scrape 8 decoding ranks", || {
        ranks.report_step();
        request.token(Instant::now());
        monitor.collect_reports();
        time(|| drop(black_box(monitor.metrics_text())))
    });
}

criterion_group!(benches, on_a_rank, in_the_aggregator, for_requests_and_scrapes);
criterion_main!(benches);
