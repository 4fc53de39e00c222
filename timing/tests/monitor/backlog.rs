//! Requests that wait in the queue which an earlier fault left behind.

use std::collections::VecDeque;
use std::time::Duration;

use stepwatch_timing::{Cause, EngineEvent, Outcome, Part, Phase, RequestLog, RequestRecord, Stall, StallKind};

use crate::rig::*;
use crate::scene::*;

/// An engine with room for one request, which takes ten steps of 1.12 ms.
struct Queue {
    rig: Rig,
    waiting: VecDeque<RequestLog>,
}

impl Queue {
    fn new() -> Self {
        Self { rig: Scene::new(1, &["ttft<100ms@99%"]).rig, waiting: VecDeque::new() }
    }

    fn arrive(&mut self, requests: usize) {
        for _ in 0..requests {
            let mut log = self.rig.monitor.request(self.rig.next.started);
            log.enter(Part::QueuedBatch, self.rig.next.started);
            self.waiting.push_back(log);
        }
    }

    fn serve(&mut self, delay_per_step_ns: u64) -> RequestRecord {
        let mut log = self.waiting.pop_front().unwrap();
        log.admitted(self.rig.next.started, 1, 0);
        log.enter(Part::Decode, self.rig.next.started);
        for _ in 0..10 {
            self.rig.run(1, everywhere(Phase::Embed, delay_per_step_ns));
            log.token(self.rig.next.started);
        }
        log.finish(Outcome::Stop, self.rig.next.started);
        self.rig.monitor.recent_requests(1).remove(0)
    }

    /// One request arrives for each that is served, so the queue keeps its length. Gives the last.
    fn stand(&mut self, requests: usize) -> RequestRecord {
        let served = (0..requests).map(|_| {
            self.arrive(1);
            self.serve(0)
        });
        served.last().unwrap()
    }

    fn collect_garbage(&mut self, ms: u64) {
        let stall = Stall::new(StallKind::Gc, self.rig.next.started, Duration::from_millis(ms));
        self.rig.monitor.writer().send(EngineEvent::Stall(stall));
        self.rig.run(1, everywhere(Phase::Embed, ms * MS));
    }
}

#[test]
fn a_stall_is_the_cause_of_the_queue_that_it_leaves_even_for_requests_that_come_later() {
    let mut queue = Queue::new();
    queue.collect_garbage(400);
    queue.arrive(30);
    let later = queue.stand(100);
    assert_eq!(later.cause, Some(Cause::Gc), "{later:?}");
    assert!(later.explanation.ends_with("most of that was in the queue that built up meanwhile."), "{later:?}");
}

#[test]
fn a_queue_that_the_traffic_made_is_not_put_down_to_the_stalls_that_it_outlasts() {
    let mut queue = Queue::new();
    queue.arrive(30);
    for _ in 0..5 {
        queue.stand(60);
        queue.collect_garbage(150);
    }
    let later = queue.stand(60);
    assert_eq!((later.cause, later.causes.len()), (Some(Cause::BatchFull), 1), "{later:?}");
    assert!(later.explanation.ends_with("for a place in the full batch."), "{later:?}");
}

#[test]
fn slow_steps_do_not_overrule_the_wait_that_they_led_to_but_are_named_and_come_first_among_the_remedies() {
    let mut queue = Queue::new();
    queue.arrive(2);
    for _ in 0..15 {
        queue.arrive(3);
        queue.serve(3 * MS);
    }
    let later = queue.stand(100);
    assert_eq!(later.cause, Some(Cause::BatchFull), "{later:?}");
    assert!(later.explanation.ends_with("built up while embed was slower than the baseline."), "{later:?}");
    assert_eq!(later.remedies[0], "Start from the part of the step that grew.");
}
