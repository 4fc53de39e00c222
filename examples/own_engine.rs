//! An engine of your own that takes only stepwatch's timing. Its model is a stand-in that sleeps,
//! with one rank slow on purpose; the lines marked `// timing` are all that stepwatch asks for.
//!
//!     cargo run --example own_engine

use std::error::Error;
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use prometheus::{Registry, TextEncoder};
use stepwatch::monitor::Outcome;
use stepwatch::timing::{RankRecorder, StepKind, StepReport, Timeline};
use stepwatch::{Monitor, MonitorConfig, Phase};

const RANKS: usize = 2;
const LAYERS: usize = 2;
const STEPS: u64 = 40;

fn main() -> Result<(), Box<dyn Error>> {
    let mut config = MonitorConfig::default();
    config.slos.push("itl<250ms@99%".parse()?);
    let monitor = Monitor::new(RANKS, config)?;
    monitor.collect_in_background()?;
    let registry = Registry::new();
    registry.register(Box::new(monitor.clone()))?;

    let all_reduce = Barrier::new(RANKS);
    thread::scope(|scope| {
        let (reply, replies) = mpsc::channel();
        let start_rank = |rank| {
            let (order, orders) = mpsc::channel();
            let recorder = monitor.rank(rank);
            let reply = reply.clone();
            let all_reduce = &all_reduce;
            scope.spawn(move || run_rank(rank, &recorder, &orders, &reply, all_reduce));
            order
        };
        step_loop(&monitor, &(0..RANKS).map(start_rank).collect::<Vec<_>>(), &replies)
    })?;

    println!("{}\n", monitor.overview().finding());
    let metrics = TextEncoder.encode_to_string(&registry.gather())?;
    let shown = ["stepwatch_rank_blame", "stepwatch_rank_speed", "stepwatch_slo_events"];
    metrics.lines().filter(|line| shown.iter().any(|name| line.starts_with(name))).for_each(|line| println!("{line}"));
    Ok(())
}

fn run_rank(
    rank: usize,
    recorder: &RankRecorder,
    orders: &mpsc::Receiver<u64>,
    reply: &mpsc::Sender<()>,
    all_reduce: &Barrier,
) {
    let mut timeline = Timeline::new(true); // timing
    for step in orders {
        for _ in 0..LAYERS {
            for (phase, ms) in [(Phase::FullAttn, 1), (Phase::Mlp, if rank == 1 { 6 } else { 2 })] {
                timeline.enter(phase); // timing
                thread::sleep(Duration::from_millis(ms));
                timeline.enter(Phase::Nccl); // timing
                all_reduce.wait();
            }
        }
        recorder.record(step, &mut timeline); // timing
        reply.send(()).expect("the step loop waits for every reply");
    }
}

/// Serves one request, a token a step.
fn step_loop(
    monitor: &Monitor,
    ranks: &[mpsc::Sender<u64>],
    replies: &mpsc::Receiver<()>,
) -> Result<(), Box<dyn Error>> {
    let steps = monitor.steps(); // timing
    let mut request = monitor.request(Instant::now()); // timing
    for step in 0..STEPS {
        let mut clock = steps.start(StepReport::new(step, StepKind::Decode, 1, 1)); // timing
        // Build the batch here.
        clock.dispatched(); // timing
        ranks.iter().try_for_each(|rank| rank.send(step))?;
        ranks.iter().try_for_each(|_| replies.recv())?;
        clock.replied(); // timing
        // Hand out the tokens here.
        request.token(Instant::now()); // timing
        clock.finish(); // timing
    }
    request.finish(Outcome::Length, Instant::now()); // timing
    Ok(())
}
