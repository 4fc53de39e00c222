//! What watching costs: profiling, scraping, and whether the aggregator keeps up.
//!
//!     cargo bench --bench overhead -- --model DIR [--random-weights] [--cuda 0,1] [--threads N] [--pairs 60]
//!
//! Without a model, only the aggregator is measured.

mod synthetic;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use stepwatch::backend::cpu::{Cpu, CpuOptions, Speculate};
use stepwatch::backend::cuda::{Cuda, CudaOptions};
use stepwatch::timing::StepKind;
use stepwatch::{Engine, EngineConfig, Model, Monitor, MonitorConfig, Request};

const SCRAPE_EVERY: Duration = Duration::from_millis(50);
/// Two engines differ a little in where their weights lie, so the comparison gets new ones this often.
const PAIRS_PER_LOAD: usize = 10;

#[derive(Parser)]
struct Options {
    /// A model's folder.
    #[arg(long)]
    model: Option<PathBuf>,
    /// Read only the folder's config.json.
    #[arg(long)]
    random_weights: bool,
    /// Run on these GPUs, a rank on each, instead of one CPU rank.
    #[arg(long, value_delimiter = ',')]
    cuda: Vec<usize>,
    /// The CPU rank's threads. Fewer than the cores leaves one to scrapes, as on a GPU host.
    #[arg(long)]
    threads: Option<usize>,
    /// Pairs of runs in each comparison.
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u16).range(10..))]
    pairs: u16,
    /// Decode steps in each run.
    #[arg(long, default_value_t = 24, value_parser = clap::value_parser!(u16).range(1..2000))]
    steps: u16,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(folder) = &options.model {
        let model = || if options.random_weights { Model::random(folder) } else { Model::open(folder) };
        let start = |profile| start_engine(model()?, &options.cuda, options.threads, profile);
        profiling(&options, start)?;
        scraping(&options, &start(true)?)?;
    }
    aggregating()
}

fn start_engine(model: Model, devices: &[usize], threads: Option<usize>, profile: bool) -> Result<Engine> {
    let mut config = EngineConfig::default();
    config.profile = profile;
    config.prefix_cache = false;
    config.max_batch = 1;
    config.kv_tokens = Some(4096);
    if devices.is_empty() {
        let mut options = CpuOptions::default();
        options.speculate = Speculate::Off;
        options.threads = threads;
        return Ok(Engine::start(Cpu::new(model, options)?, config)?);
    }
    let mut options = CudaOptions::default();
    options.devices = devices.into();
    Ok(Engine::start(Cuda::new(model, options)?, config)?)
}

fn profiling(options: &Options, start: impl Fn(bool) -> Result<Engine>) -> Result<()> {
    let mut pairs = Vec::new();
    for load in 0..usize::from(options.pairs) / PAIRS_PER_LOAD {
        let engines = in_turn(load, &start)?;
        let run = |profile| mean_step_ns(&engines[usize::from(profile)], options.steps);
        in_turn(0, run)?;
        for pair in 0..PAIRS_PER_LOAD {
            pairs.push(in_turn(pair, run)?);
        }
    }
    print_comparison("profiling", &pairs);
    Ok(())
}

/// The scraper shares the machine, so its own work counts against the server. The bare client does
/// the least that one can, and so comes closest to a router on another machine.
fn scraping(options: &Options, engine: &Engine) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
    let address = listener.local_addr()?;
    runtime.spawn(axum::serve(listener, stepwatch::server::monitor_routes(engine.monitor().clone())).into_future());

    let mut connection = BufReader::with_capacity(1 << 15, TcpStream::connect(address)?);
    compare_scraped("20 scrapes a second, bare client", options, engine, || fetch_bare(&mut connection))?;

    let client = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
    let url = format!("http://{address}/metrics");
    compare_scraped("20 scrapes a second, HTTP library", options, engine, || {
        Ok(io::copy(&mut client.get(&url).call()?.body_mut().as_reader(), &mut io::sink()).map(drop)?)
    })
}

/// Asks for `/metrics` and reads the whole answer.
fn fetch_bare(connection: &mut BufReader<TcpStream>) -> Result<()> {
    connection.get_mut().write_all(b"GET /metrics HTTP/1.1\r\nhost: localhost\r\n\r\n")?;
    let head = connection.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect::<Vec<_>>();
    ensure!(head.first().is_some_and(|status| status.ends_with("200 OK")), "the server answered {head:?}");
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).context("no length")?;
    let mut body = connection.take(length.parse()?);
    while let read @ 1.. = body.fill_buf()?.len() {
        body.consume(read);
    }
    Ok(())
}

fn compare_scraped(
    what: &str,
    options: &Options,
    engine: &Engine,
    mut fetch: impl FnMut() -> Result<()> + Send,
) -> Result<()> {
    let scraping = AtomicBool::new(false);
    let done = AtomicBool::new(false);
    let scrape = || {
        let mut due = Instant::now();
        while !done.load(Ordering::Relaxed) {
            if scraping.load(Ordering::Relaxed) {
                fetch()?;
            }
            due += SCRAPE_EVERY;
            thread::sleep(due - Instant::now());
        }
        anyhow::Ok(())
    };
    let run = |scraped| {
        scraping.store(scraped, Ordering::Relaxed);
        mean_step_ns(engine, options.steps)
    };
    let pairs = thread::scope(|scope| {
        let scraper = scope.spawn(scrape);
        let pairs: Result<Vec<_>> = (0..=options.pairs).map(|pair| in_turn(pair.into(), run)).collect();
        done.store(true, Ordering::Relaxed);
        scraper.join().expect("the scraper does not panic").and(pairs)
    })?;
    print_comparison(what, &pairs[1..]);
    Ok(())
}

/// Feeds the reports of a 64-layer model to a monitor that is collected as an engine's is.
fn aggregating() -> Result<()> {
    const RANKS: usize = 8;
    const PER_SECOND: u32 = 5_000;
    const STEPS: u32 = 10 * PER_SECOND;

    let monitor = Monitor::new(RANKS, MonitorConfig::default())?;
    let mut ranks = synthetic::Ranks::new(&monitor, RANKS, 64);
    let started = Instant::now();
    let mut busy = Duration::ZERO;
    thread::scope(|scope| {
        let feeder = scope.spawn(|| {
            for step in 1..=STEPS {
                ranks.report_step();
                thread::sleep(started + Duration::from_secs(step.into()) / PER_SECOND - Instant::now());
            }
        });
        while !feeder.is_finished() {
            thread::sleep(Duration::from_millis(20));
            let collecting = Instant::now();
            monitor.collect_reports();
            busy += collecting.elapsed();
        }
    });
    let seconds = started.elapsed().as_secs_f64();

    let metrics = monitor.metrics_text();
    let dropped = metrics.lines().find_map(|line| line.strip_prefix("stepwatch_timing_dropped_total "));
    println!(
        "aggregator: {RANKS} ranks at {:.0} steps a second for {seconds:.1} s: {} reports dropped, busy {:.0}% of the time",
        f64::from(STEPS) / seconds,
        dropped.expect("it is always exported"),
        100.0 * busy.as_secs_f64() / seconds,
    );
    Ok(())
}

/// `[run(false), run(true)]`, with the order alternating by `turn`, so that drift favours neither.
fn in_turn<T>(turn: usize, run: impl Fn(bool) -> Result<T>) -> Result<[T; 2]> {
    let on_first = turn % 2 == 1;
    let first = run(on_first)?;
    let second = run(!on_first)?;
    Ok(if on_first { [second, first] } else { [first, second] })
}

/// The mean, since a median would hide work that lands on a few of the steps.
fn mean_step_ns(engine: &Engine, steps: u16) -> Result<f64> {
    engine.submit(Request::new(vec![1; 8], usize::from(steps) + 1))?.wait()?;
    let records = engine.monitor().recent_steps(steps.into());
    ensure!(records.iter().all(|record| record.kind == StepKind::Decode), "some steps' reports were dropped");
    Ok(records.iter().map(|record| record.wall_ns as f64).sum::<f64>() / f64::from(steps))
}

/// The median cost over the pairs, with the sign test's 95% interval.
fn print_comparison(what: &str, pairs: &[[f64; 2]]) {
    let sorted = |value: fn(&[f64; 2]) -> f64| {
        let mut values: Vec<f64> = pairs.iter().map(value).collect();
        values.sort_by(f64::total_cmp);
        values
    };
    let costs = sorted(|[off, on]| 100.0 * (on / off - 1.0));
    let plain_ms = sorted(|[off, _]| off / 1e6);
    let count = pairs.len();
    let low = (count as f64 / 2.0 - 0.98 * (count as f64).sqrt()) as usize;
    println!(
        "{what}: {:+.2}% (95% interval {:+.2}% to {:+.2}%) of a {:.2} ms step, over {count} pairs",
        costs[count / 2],
        costs[low],
        costs[count - 1 - low],
        plain_ms[count / 2],
    );
}
