//! One rank's thread pool, which runs hundreds of jobs in each step.
//!
//! Each thread starts on its own contiguous range of the tasks, so that it reads memory in order, and then steals from
//! the others. The caller never waits for a worker that has not joined the job, so a sleeping or descheduled worker
//! cannot stall it.

use std::any::Any;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{JoinHandle, Thread};
use std::time::Duration;

use stepwatch_timing::ThreadWatch;

use crate::sync::{lock, poll};

/// How long a worker stays awake for more work: longer than the gap between two steps.
const SPIN_WINDOW: Duration = Duration::from_millis(2);

/// [`JobSlot::state`] holds the job's number in bits 32 and up, this flag for whether workers may join the job, and
/// below it the number of workers that have joined.
const OPEN: u64 = 1 << 31;
const NEXT_JOB: u64 = 1 << 32;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
#[repr(align(128))]
struct TaskQueue {
    next: AtomicUsize,
    end: AtomicUsize,
}

#[derive(Default)]
struct JobSlot {
    state: AtomicU64,
    job: AtomicPtr<Job<'static>>,
    closing: AtomicBool,
    queues: Vec<TaskQueue>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

pub struct ThreadPool {
    slot: Arc<JobSlot>,
    workers: Vec<JoinHandle<()>>,
    /// Neither `Send` nor `Sync`: jobs come one at a time, from the thread that the workers wake.
    one_caller: PhantomData<*const ()>,
}

impl ThreadPool {
    /// The calling thread and `count − 1` more.
    pub fn new(count: usize) -> std::io::Result<Self> {
        let slot =
            Arc::new(JobSlot { queues: (0..count).map(|_| TaskQueue::default()).collect(), ..JobSlot::default() });
        let mut threads = Self { slot, workers: Vec::new(), one_caller: PhantomData };
        for index in 1..count {
            let slot = Arc::clone(&threads.slot);
            let caller = std::thread::current();
            let thread = std::thread::Builder::new().name("stepwatch-cpu".to_owned());
            let watch = ThreadWatch::current();
            threads.workers.push(thread.spawn(move || {
                watch.iter().for_each(ThreadWatch::watch_this_thread);
                slot.worker_loop(index, &caller);
            })?);
        }
        Ok(threads)
    }

    pub fn len(&self) -> usize {
        self.slot.queues.len()
    }

    /// Calls `task` once with each number below `tasks`, and returns when all calls have.
    pub fn run(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        self.run_job(tasks, &task);
    }

    fn run_job(&self, tasks: usize, job: Job) {
        if tasks < 2 || self.workers.is_empty() {
            return (0..tasks).for_each(job);
        }
        let slot = &*self.slot;
        for (index, queue) in slot.queues.iter().enumerate() {
            queue.next.store((tasks * index).div_ceil(slot.queues.len()), Relaxed);
            queue.end.store((tasks * (index + 1)).div_ceil(slot.queues.len()), Relaxed);
        }
        slot.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        slot.state.fetch_add(NEXT_JOB + OPEN, Release);
        // Unparking a worker that is already awake costs only one atomic swap.
        self.workers.iter().take(tasks - 1).for_each(|worker| worker.thread().unpark());

        slot.work(0, job);
        slot.state.fetch_sub(OPEN, AcqRel);
        let all_left = || slot.state.load(Acquire).is_multiple_of(OPEN);
        while !poll(SPIN_WINDOW, all_left) {
            std::thread::park();
        }
        let panic = lock(&slot.panic).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.slot.closing.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl JobSlot {
    fn worker_loop(&self, index: usize, caller: &Thread) {
        let mut done = 0;
        while !self.closing.load(Acquire) {
            let is_new = |state: u64| state & OPEN != 0 && state / NEXT_JOB != done;
            if !poll(SPIN_WINDOW, || is_new(self.state.load(Relaxed))) {
                std::thread::park();
            } else if let Ok(state) =
                self.state.fetch_update(Acquire, Relaxed, |state| is_new(state).then(|| state + 1))
            {
                // SAFETY: `run_job` stored the job before opening it, and keeps it alive until it
                // has closed it and everyone who joined has left.
                self.work(index, unsafe { *self.job.load(Relaxed) });
                if self.state.fetch_sub(1, Release) & OPEN == 0 {
                    caller.unpark();
                }
                done = state / NEXT_JOB;
            }
        }
    }

    /// Never unwinds: the job must outlive the other threads' use of it.
    fn work(&self, index: usize, job: Job) {
        let (others, own) = self.queues.split_at(index);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for queue in own.iter().chain(others) {
                let end = queue.end.load(Relaxed);
                std::iter::repeat_with(|| queue.next.fetch_add(1, Relaxed))
                    .take_while(|&task| task < end)
                    .for_each(job);
            }
        }));
        if let Err(panic) = outcome {
            *lock(&self.panic) = Some(panic);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_and_a_panic_reaches_the_caller() {
        let threads = ThreadPool::new(3).unwrap();
        let failed = catch_unwind(AssertUnwindSafe(|| threads.run(50, |task| assert_ne!(task, 49))));
        assert!(failed.is_err());
        for tasks in 0..200 {
            let calls: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            threads.run(tasks, |task| _ = calls[task].fetch_add(1, Relaxed));
            assert!(calls.iter().all(|calls| calls.load(Relaxed) == 1));
        }
    }
}
