//! What the timing path and the aggregator allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Instant;

use stepwatch_timing::{Load, Outcome, Phase, Timeline};

use crate::rig::*;
use crate::scrape::Scrape;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

/// Counts for each thread, so that tests can run side by side.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system allocator unchanged, and the counters do not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size().cast_signed());
        // SAFETY: the caller keeps `alloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size().cast_signed());
        // SAFETY: the caller keeps `dealloc`'s contract, and `System` made the block.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn ranks_and_the_step_loop_allocate_nothing_whether_reports_fit_or_not() {
    let mut config = config(&["step<1ms@99%"]);
    config.channel_capacity = 4;
    let rig = Rig::with(1, config);
    let rank = rig.monitor.rank(0);
    let steps = rig.monitor.steps();
    let mut timeline = Timeline::new(true);
    let mut report = rig.next;

    let before = ALLOCATIONS.get();
    for step in 0..8 {
        steps.set_running(Some(Instant::now()));
        Phase::all().cycle().take(800).for_each(|phase| timeline.enter(phase));
        rank.record(step, &mut timeline);
        report.step = step;
        steps.record(report);
        rig.monitor.set_load(Load::default());
    }
    assert_eq!(ALLOCATIONS.get(), before);
    assert_eq!(Scrape::of(&rig.monitor).get("step_seconds_count"), 4.0);
}

#[test]
fn memory_stays_flat_when_nobody_scrapes_and_some_steps_never_complete() {
    let mut config = config(&["itl<1ms@99%"]);
    config.channel_capacity = 8;
    let mut rig = Rig::with(2, config);
    let mut serve = |steps: u64| {
        for step in 0..steps {
            rig.next.rows = step as usize % 64 + 1;
            let (report, mut timelines) = rig.reports(slow(1, Phase::Mlp, step % 97 * US));
            timelines.truncate(if step % 3 == 0 { 1 } else { 2 });
            rig.send((report, timelines));
            rig.monitor.collect_reports();

            let mut log = rig.monitor.request(Instant::now());
            (0..2).for_each(|_| log.token(Instant::now()));
            log.finish(Outcome::Stop, Instant::now());
        }
        LIVE_BYTES.get()
    };
    // Enough to fill the lists of recent steps and requests.
    let warm = serve(10_100);
    let started = Instant::now();
    let later = serve(6_000);
    // The minute of recent quantiles is still filling, with up to 8 kB for each of its 26 windows every 5 s.
    let slices = started.elapsed().as_secs() as isize / 5 + 1;
    assert!(later - warm < slices * 26 * 8_000, "grew from {warm} to {later} bytes");
}
