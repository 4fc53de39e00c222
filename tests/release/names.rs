//! The names that the release's docs give in sentences and tables, and not in a snippet. This is only compiled.

use std::error::Error;
use std::time::Instant;

use stepwatch::backend::cuda::{Cuda, CudaOptions};
use stepwatch::backend::{BackendError, BackendFactory, BackendInfo, Memory, RankGroup, RankSetup, Step};
use stepwatch::monitor::{Event, EventKind, Load, Outcome, Part, RecordReader, RequestLog, StepClock};
use stepwatch::server::{HttpServer, monitor_routes, routes};
use stepwatch::timing::{Activity, RemoteLoop, RemoteRank, StepReport, Timeline, profiling_from_env};
use stepwatch::{DecodeStepTiming, Forced, Generation, Monitor, MonitorConfig, Phase, Request, Snapshot};
use stepwatch::{conformance::check_sharding, hub};

fn monitor(monitor: Monitor, config: MonitorConfig) -> axum::Router {
    let _ = (config.record, config.traces, config.access_log, config.process_start, config.channel_capacity);
    monitor.note_event(Event::new(EventKind::Restart, "a rank failed"));
    monitor.count_refusal(Outcome::Rejected);
    monitor.set_load(Load::default());
    monitor.collect_reports();
    monitor.take_aggregator(drop);
    monitor.find_request("order-7");
    monitor.recent_steps(1);
    monitor.overview().finding();
    monitor.chrome_trace();
    monitor.flush();
    monitor_routes(monitor)
}

fn step_loop(monitor: Monitor, report: StepReport, mut clock: StepClock, mut log: RequestLog, mut timeline: Timeline) {
    clock.extracted_logits();
    clock.sampled();
    let _ = (report.decode_rows, report.decode_context, report.prompt_context, DecodeStepTiming::current());
    monitor.steps().set_running(Some(Instant::now()));
    monitor.steps().record(report);
    monitor.steps().record_current(report);
    log.enter(Part::QueuedBatch, Instant::now());
    timeline.add(Phase::Mlp, 1);
    [Activity::Gather, Activity::Logits, Activity::Sample].map(|activity| timeline.enter(activity));
}

fn backend(info: BackendInfo, setup: RankSetup, step: Step, error: BackendError, options: CudaOptions) {
    let _ = (info.masks, info.overlaps, matches!(info.memory, Memory::Paged { .. } | Memory::Hybrid { .. }));
    let _ = (matches!(error, BackendError::Failed(_) | BackendError::Fatal(_)), options.self_test, Cuda::new);
    setup.report_progress();
    let row = &step.rows()[0];
    let _ = (row.slot, row.carried, row.is_fresh(), row.state_segments(), step.pages(row));
}

async fn requests(request: Request, mut generation: Generation, other: Generation) {
    let _ = (request.constraint, generation.next().await, generation.collect().await, other.wait());
}

fn main() -> Result<(), Box<dyn Error>> {
    hub::fetch("owner/name", 1)?;
    hub::Repo::new("owner/name", "main")?.fetch(1)?;
    Ok(())
}
