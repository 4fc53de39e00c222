//! Groups of two ranks whose loads and steps fail, stall or crawl.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};
use std::thread::sleep;
use std::time::Duration;

use stepwatch::backend::{
    Backend, BackendError, BackendFactory, BackendInfo, Probe, RankGroup, RankSetup, Sampled, Step,
};
use stepwatch::{Engine, EngineConfig, EngineError, Health, Request};

use crate::{config, metric};

const STEP_TIMEOUT: Duration = Duration::from_secs(1);

/// What happens at each point of a group's life. Each is given the group's number, from 0, and a step
/// also its rank.
#[derive(Clone, Copy)]
struct Script {
    connect: fn(usize),
    load: fn(usize, &RankSetup) -> Result<(), BackendError>,
    step: fn(usize, usize) -> Result<(), BackendError>,
    free: fn(usize),
}

const HEALTHY: Script = Script { connect: |_| (), load: |_, _| Ok(()), step: |_, _| Ok(()), free: |_| () };

struct Factory {
    script: Script,
    groups: AtomicUsize,
}

struct Group {
    script: Script,
    number: usize,
}

struct Rank {
    script: Script,
    group: usize,
    rank: usize,
}

impl BackendFactory for Factory {
    fn ranks(&self) -> usize {
        2
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>, BackendError> {
        let number = self.groups.fetch_add(1, Ordering::Relaxed);
        (self.script.connect)(number);
        Ok(Arc::new(Group { script: self.script, number }))
    }
}

impl RankGroup for Group {
    fn build(&self, setup: &RankSetup) -> Result<Box<dyn Backend>, BackendError> {
        (self.script.load)(self.number, setup)?;
        Ok(Box::new(Rank { script: self.script, group: self.number, rank: setup.rank }))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        (self.script.free)(self.number);
    }
}

impl Backend for Rank {
    fn info(&self) -> BackendInfo {
        BackendInfo::new(10, 100)
    }

    fn run(&mut self, step: &Step, _: &mut Probe) -> Result<Vec<Sampled>, BackendError> {
        (self.script.step)(self.group, self.rank)?;
        Ok(step.samples().map(|_| Sampled::new(0)).collect())
    }
}

fn start(script: Script, config: EngineConfig) -> Result<Engine, EngineError> {
    Engine::start(Factory { script, groups: AtomicUsize::new(0) }, config)
}

/// An engine that has to rebuild its ranks in its first step.
fn start_fragile(script: Script) -> Engine {
    let step = |group, rank| match (group, rank) {
        (0, 0) => Err(BackendError::Failed("the link is down".to_owned())),
        _ => Ok(()),
    };
    start(Script { step, ..script }, config(|config| config.step_timeout = STEP_TIMEOUT)).unwrap()
}

fn generate(engine: &Engine) -> Result<usize, EngineError> {
    engine.submit(Request::new(vec![1], 3)).unwrap().wait().map(|tokens| tokens.len())
}

fn hang_if(condition: bool) {
    if condition {
        sleep(Duration::MAX);
    }
}

/// Rank 1 fails, but rank 0, which that releases from a collective, is the first to say so.
fn fail_late(collective: &Barrier, rank: usize, cause: &str) -> Result<(), BackendError> {
    collective.wait();
    if rank == 0 {
        return Err(BackendError::Aborted);
    }
    sleep(Duration::from_millis(100));
    Err(BackendError::Fatal(cause.to_owned()))
}

#[test]
fn a_load_that_fails_on_one_rank_reports_that_ranks_cause() {
    static COLLECTIVE: Barrier = Barrier::new(2);
    let load = |_, setup: &RankSetup| fail_late(&COLLECTIVE, setup.rank, "out of memory");
    let error = start(Script { load, ..HEALTHY }, config(|_| ())).unwrap_err();
    assert_eq!(error, EngineError::Load("out of memory".to_owned()));
}

#[test]
fn a_step_that_fails_on_one_rank_reports_that_ranks_cause() {
    static COLLECTIVE: Barrier = Barrier::new(2);
    let step = |_, rank| fail_late(&COLLECTIVE, rank, "the context is poisoned");
    let engine = start(Script { step, ..HEALTHY }, config(|_| ())).unwrap();
    assert_eq!(generate(&engine).unwrap_err().to_string(), "rank 1 failed: the context is poisoned");
    assert_eq!(metric(&engine, "rank_restarts_total"), 0.0);
}

#[test]
fn a_rebuild_that_hangs_anywhere_fails_the_engine() {
    let load = |group, setup: &RankSetup| {
        hang_if(group == 1 && setup.rank == 1);
        Ok(())
    };
    for (script, stuck) in [
        (Script { free: |group| hang_if(group == 0), ..HEALTHY }, "freeing the old ranks"),
        (Script { connect: |group| hang_if(group == 1), ..HEALTHY }, "connecting the ranks"),
        (Script { load, ..HEALTHY }, "rank 1"),
    ] {
        let engine = start_fragile(script);
        let error = generate(&engine).unwrap_err();
        let expected = format!("rank 0 failed: the link is down; rebuilding failed too: {stuck} made no progress for");
        assert!(error.to_string().starts_with(&expected), "{error}");
        assert!(matches!(engine.health(), Health::Failed { detail, .. } if detail == Some(error.to_string())));
        engine.shutdown();
    }
}

#[test]
fn a_rebuild_far_slower_than_the_first_load_is_no_hang_while_it_makes_progress() {
    let load = |group, setup: &RankSetup| {
        for _ in 0..group * 40 {
            sleep(STEP_TIMEOUT / 10);
            setup.report_progress();
        }
        Ok(())
    };
    assert_eq!(generate(&start_fragile(Script { load, ..HEALTHY })), Ok(3));
}

#[test]
fn a_silent_load_may_outlast_the_step_timeout_each_time() {
    let load = |_, _: &RankSetup| {
        sleep(2 * STEP_TIMEOUT);
        Ok(())
    };
    assert_eq!(generate(&start_fragile(Script { load, ..HEALTHY })), Ok(3));
}
