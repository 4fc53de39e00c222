//! The worker threads that compute constrained requests' token masks, so that the step loop never does.
//!
//! The step loop hands a job over after each token, and waits a short grace period for it, so that an
//! ordinary mask makes the very next step. A later one joins whichever step is planned after it arrives.
//!
//! A thread cannot be interrupted. So a job that overruns is reported as failed and left to run, and a
//! new thread takes the place of its worker.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use crate::scheduler::{MASK_TIMEOUT, MaskJob, MaskResult, RequestId};
use crate::sync::lock;

/// The grace period is the last step's time divided by this, and at least [`MIN_GRACE`].
const STEP_TO_GRACE: u32 = 8;
const MIN_GRACE: Duration = Duration::from_millis(1);

/// A constraint is slow while this many of its masks in a row have taken longer than the grace period.
/// One is not enough, since its worker may only have lost its core. No step waits for a slow constraint.
const SLOW_STREAK: u32 = 2;

/// How many workers are kept that are not blocked.
const WORKERS: usize = 4;
/// A worker counts as blocked once it has spent this long on one mask.
const BLOCKED_AFTER: Duration = Duration::from_millis(20);
/// The most workers, blocked ones included.
const MAX_WORKERS: usize = 32;
/// The most workers for all slow constraints together, and for the choices of any one request.
const MAX_SHARE: usize = 2;

/// Grammar libraries recurse. Only the part of a stack that is used takes memory.
const STACK_BYTES: usize = 64 << 20;

/// The step loop's end of the workers. They start with the first job, and stop when this is dropped.
pub(super) struct MaskPool {
    board: Arc<JobBoard>,
    workers: usize,
    results: Receiver<(RequestId, MaskResult)>,
    /// Results that the step loop has yet to take.
    ready: Vec<(RequestId, MaskResult)>,
    /// The requests whose jobs have no result yet.
    pending: HashSet<RequestId>,
    /// Those of them that the next step waits for, until `grace_ends`.
    awaited: HashSet<RequestId>,
    grace_ends: Instant,
}

/// What the step loop shares with the workers. Nobody holds the lock while a constraint runs.
struct JobBoard {
    jobs: Mutex<Jobs>,
    changed: Condvar,
    results: Sender<(RequestId, MaskResult)>,
}

#[derive(Default)]
struct Jobs {
    /// Each job comes with its grace period.
    queued: VecDeque<(MaskJob, Duration)>,
    started: Vec<StartedJob>,
    is_closed: bool,
}

struct StartedJob {
    id: RequestId,
    group: RequestId,
    is_slow: bool,
    since: Instant,
    has_timed_out: bool,
}

impl MaskPool {
    pub fn new() -> Self {
        let (sender, results) = crossbeam_channel::unbounded();
        Self {
            board: Arc::new(JobBoard { jobs: Mutex::default(), changed: Condvar::new(), results: sender }),
            workers: 0,
            results,
            ready: Vec::new(),
            pending: HashSet::new(),
            awaited: HashSet::new(),
            grace_ends: Instant::now(),
        }
    }

    /// Says whether there were any `jobs`.
    pub fn submit(&mut self, jobs: Vec<MaskJob>, last_step: Duration) -> bool {
        if jobs.is_empty() {
            return false;
        }
        let grace = grace_after(last_step);
        self.pending.extend(jobs.iter().map(|job| job.id));
        self.awaited.extend(jobs.iter().filter(|job| !is_slow(job)).map(|job| job.id));
        lock(&self.board.jobs).queued.extend(jobs.into_iter().map(|job| (job, grace)));
        self.supervise();
        true
    }

    pub fn start_grace(&mut self, last_step: Duration) {
        self.grace_ends = Instant::now() + grace_after(last_step);
    }

    /// Drops the request's job, unless a worker has started it.
    pub fn cancel(&mut self, id: RequestId) {
        if self.pending.remove(&id) {
            self.awaited.remove(&id);
            lock(&self.board.jobs).queued.retain(|(job, _)| job.id != id);
        }
    }

    /// Blocks until the masks that should be quick are ready, or their grace period ends. Gives the time spent.
    pub fn wait_for_quick_masks(&mut self) -> Duration {
        if self.awaited.is_empty() {
            return Duration::ZERO;
        }
        let started = Instant::now();
        while !self.awaited.is_empty()
            && let Ok(result) = self.results.recv_deadline(self.grace_ends)
        {
            self.receive(result);
        }
        self.awaited.clear();
        started.elapsed()
    }

    /// Blocks until any mask is ready, for at most `timeout`. It is false at once if none is being computed.
    pub fn wait_for_any_mask(&mut self, timeout: Duration) -> bool {
        if self.pending.is_empty() {
            return false;
        }
        if let Ok(result) = self.results.recv_timeout(timeout) {
            self.receive(result);
        }
        true
    }

    /// The results so far, with an error for each job that has overrun.
    pub fn take_results(&mut self) -> Vec<(RequestId, MaskResult)> {
        if !self.pending.is_empty() {
            self.supervise();
        }
        while let Ok(result) = self.results.try_recv() {
            self.receive(result);
        }
        std::mem::take(&mut self.ready)
    }

    fn receive(&mut self, (id, result): (RequestId, MaskResult)) {
        self.awaited.remove(&id);
        if self.pending.remove(&id) {
            self.ready.push((id, result));
        }
    }

    /// Fails the jobs that have overrun, and sees that the queued ones have workers.
    fn supervise(&mut self) {
        let mut jobs = lock(&self.board.jobs);
        let now = Instant::now();
        for job in jobs.started.iter_mut().filter(|job| !job.has_timed_out && now - job.since > MASK_TIMEOUT) {
            job.has_timed_out = true;
            self.board.report(job.id, Err(format!("the mask for one token took more than {MASK_TIMEOUT:?}")));
        }
        let blocked = jobs.started.iter().filter(|job| now - job.since > BLOCKED_AFTER).count();
        while self.workers < MAX_WORKERS.min(WORKERS + blocked) && spawn_worker(&self.board).is_ok() {
            self.workers += 1;
        }
        if jobs.started.iter().filter(|job| job.has_timed_out).count() == self.workers {
            for (job, _) in jobs.queued.drain(..) {
                self.board.report(job.id, Err("no thread is left to compute masks".to_owned()));
            }
        }
        let wanted_workers = jobs.queued.len().min(WORKERS);
        drop(jobs);
        (0..wanted_workers).for_each(|_| self.board.changed.notify_one());
    }
}

impl Drop for MaskPool {
    fn drop(&mut self) {
        lock(&self.board.jobs).is_closed = true;
        self.board.changed.notify_all();
    }
}

impl JobBoard {
    fn report(&self, id: RequestId, result: MaskResult) {
        // This fails only when the step loop has ended.
        let _ = self.results.send((id, result));
    }

    fn work(&self) {
        while let Some((mut job, grace)) = self.next_job() {
            let started = Instant::now();
            let outcome = job.constrained.compute_mask();
            let streak = &mut job.constrained.slow_streak;
            *streak = if started.elapsed() > grace { *streak + 1 } else { 0 };
            lock(&self.jobs).started.retain(|other| other.id != job.id);
            self.report(job.id, outcome.map(|()| job.constrained));
        }
    }

    /// Blocks until there is a job that may start, or the pool is dropped.
    fn next_job(&self) -> Option<(MaskJob, Duration)> {
        let mut jobs = lock(&self.jobs);
        while !jobs.is_closed {
            if let Some(job) = jobs.start_next() {
                return Some(job);
            }
            jobs = self.changed.wait(jobs).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }
}

impl Jobs {
    /// Takes the oldest job that stays within [`MAX_SHARE`].
    fn start_next(&mut self) -> Option<(MaskJob, Duration)> {
        let live = || self.started.iter().filter(|started| !started.has_timed_out);
        let has_room_for_slow = live().filter(|started| started.is_slow).count() < MAX_SHARE;
        let has_room_for_group = |group| live().filter(|started| started.group == group).count() < MAX_SHARE;
        let may_start = |job: &MaskJob| (has_room_for_slow || !is_slow(job)) && has_room_for_group(job.group);
        let index = self.queued.iter().position(|(job, _)| may_start(job))?;
        let (job, grace) = self.queued.remove(index)?;
        self.started.push(StartedJob {
            id: job.id,
            group: job.group,
            is_slow: is_slow(&job),
            since: Instant::now(),
            has_timed_out: false,
        });
        Some((job, grace))
    }
}

fn grace_after(last_step: Duration) -> Duration {
    MIN_GRACE.max(last_step / STEP_TO_GRACE)
}

fn is_slow(job: &MaskJob) -> bool {
    job.constrained.slow_streak >= SLOW_STREAK
}

fn spawn_worker(board: &Arc<JobBoard>) -> std::io::Result<()> {
    let board = Arc::clone(board);
    let thread = std::thread::Builder::new().name("stepwatch-masks".to_owned()).stack_size(STACK_BYTES);
    thread.spawn(move || board.work()).map(drop)
}
