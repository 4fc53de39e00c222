//! Feeds a watched engine with lines, well-formed and fuzzed.

use std::time::{Duration, Instant};

use proptest::prelude::*;
use serde_json::{Value, json};

use super::engine::WatchedEngine;
use super::parse;
use super::peers::{Lease, Presence};
use super::reorder::RemoteClock;
use crate::remote::protocol::{Message, ProcessMessage, Role};
use crate::{Cause, FleetReader, Monitor, MonitorConfig, Part, Period, RequestRecord};

/// One of each message, with every field.
fn samples() -> Vec<Value> {
    let position = json!({"step": 1, "done": false, "activity": "mlp", "collectives": 2, "started": 5});
    let step = json!({
        "step": 1, "kind": "mixed", "rows": 2, "tokens": 9, "started": 5, "wall_ns": 900, "prep_ns": 10,
        "prep_hidden": false, "round_trip_ns": 800, "logits_ns": 5, "sample_ns": 5, "decode_rows": 1,
        "decode_context": 7, "prompt_context": 8, "prefill": ["a"], "decode": ["b"], "waiting": "queued_memory",
        "draft_tokens": 2, "drafts": [["b", 2, 1]],
    });
    let hello = json!({"version": 1, "role": "rank", "rank": 1, "ranks": 2, "instance": "i", "now": 9, "engine": null});
    let cache = json!({"reason": "evicted", "at_token": 2, "lost_tokens": 5});
    vec![
        json!({"hello": hello}),
        json!({"alive": {"now": 2_000, "dropped": 1, "position": position}}),
        json!({"spans": {"step": 1, "spans": [["mlp", 300], ["nccl", 40], ["gather", 9], ["sample", 1]]}}),
        json!({"spans": {"step": 1, "spans": [["forward", 9], ["mlp", 30], ["nccl", 4], ["draft", 1]], "graph": "eager",
            "sampled": {"mlp": [1, 2]}, "lockstep": {"round": 1, "ns": 2, "tokens": 1}}}),
        json!({"step": step}),
        json!({"batch": {"started": 6, "running": [["a", "prefill"], ["b", "decode"]], "waiting": "restart"}}),
        json!({"stall": {"kind": "paused", "at": 3, "ns": 800}}),
        json!({"stall": {"kind": "core_wait", "at": 3, "ns": 300, "window_ns": 800}}),
        json!({"stack": {"at": 50, "frames": ["a.py:1 f"]}}),
        json!({"blocked": {"request": "a", "at": 3, "part": "kv_transfer"}}),
        json!({"load": {"running": 1, "waiting": 2, "kv_usage": 0.5}}),
        json!({"arrived": {"request": "a", "at": 1, "id": "b", "response_id": "c", "submitted": 2, "prompt_tokens": 3}}),
        json!({"admitted": {"request": "a", "at": 4, "prompt_tokens": 8, "cached_tokens": 2, "cache": cache}}),
        json!({"tokens": {"at": 905, "requests": ["a", "b"]}}),
        json!({"preempted": {"request": "a", "at": 700}}),
        json!({"ended": {"request": "a", "at": 999, "outcome": "stop"}}),
    ]
}

fn leaves(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Object(fields) => fields.values_mut().flat_map(leaves).collect(),
        Value::Array(items) => items.iter_mut().flat_map(leaves).collect(),
        leaf => vec![leaf],
    }
}

/// A sample with some values replaced, and now and then a byte.
fn line() -> impl Strategy<Value = Vec<u8>> {
    let numbers = [0, 1, 2, 3_600_000_000_000, u32::MAX.into(), 1 << 62, u64::MAX].map(Value::from);
    let others = [json!(null), json!(-1), json!("a"), json!("b"), json!("nccl"), json!("loop"), json!("error")];
    let edit = (any::<prop::sample::Index>(), prop::sample::select([numbers, others].concat()));
    let damage = prop::option::weighted(0.05, any::<(prop::sample::Index, u8)>());
    (prop::sample::select(samples()), prop::collection::vec(edit, 0..3), damage).prop_map(
        |(mut sample, edits, damage)| {
            for (which, value) in edits {
                **which.get_mut(&mut leaves(&mut sample)) = value;
            }
            let mut bytes = sample.to_string().into_bytes();
            damage.into_iter().for_each(|(which, byte)| *which.get_mut(&mut bytes) = byte);
            bytes
        },
    )
}

/// A monitor that has taken `messages` from an engine of one rank, whose clock read 20 s as it connected.
/// Stalls come from its frontend.
fn watched(messages: &[Value]) -> Monitor {
    watched_with(MonitorConfig::default(), messages)
}

fn watched_with(config: MonitorConfig, messages: &[Value]) -> Monitor {
    let monitor = Monitor::new(0, config).unwrap();
    let mut engine = WatchedEngine::new(monitor.clone(), Duration::from_secs(10), None);
    let now = Instant::now();
    let mut senders = [("loop", Value::Null), ("rank", json!(0)), ("frontend", Value::Null)].map(|(role, rank)| {
        let hello =
            json!({"version": 1, "role": role, "rank": rank, "ranks": 1, "instance": "s", "now": 20_000_000_000_u64});
        let hello = parse::hello(json!({"hello": hello}).to_string().as_bytes()).unwrap();
        (hello.role, engine.admit(&hello, now).unwrap(), RemoteClock::new(hello.now, now))
    });
    for message in messages {
        let sender = [("spans", 1), ("stall", 2)].into_iter().find(|(kind, _)| message.get(kind).is_some());
        let (role, lease, clock) = &mut senders[sender.map_or(0, |(_, index)| index)];
        let line = message.to_string();
        let _ = engine.take(lease, clock, parse::message(line.as_bytes(), *role).unwrap(), line.len(), now);
    }
    engine.tick(now + Duration::from_secs(1));
    monitor
}

#[test]
fn a_request_that_the_engine_says_it_does_not_have_is_no_queue() {
    let finding = |waiting: usize| {
        let arrived = json!({"arrived": {"request": "a", "at": 15_000_000_000_u64}});
        watched(&[arrived, json!({"load": {"running": 0, "waiting": waiting}})]).overview().finding().to_owned()
    };
    assert!(finding(1).contains("queueing"), "{}", finding(1));
    assert!(!finding(0).contains("queueing"), "{}", finding(0));
}

#[test]
fn a_stall_of_the_frontend_explains_only_what_it_held_back() {
    let at = |ms: u64| ms * 1_000_000;
    let factor = |stall_ms: u64| {
        let monitor = watched(&[
            json!({"arrived": {"request": "a", "at": at(15_000)}}),
            json!({"stall": {"kind": "gc", "at": at(stall_ms), "ns": at(3_000)}}),
            json!({"tokens": {"at": at(19_000), "requests": ["a"]}}),
            json!({"ended": {"request": "a", "at": at(19_000), "outcome": "stop"}}),
        ]);
        let record = monitor.find_request("a").unwrap();
        (record.factor, record.process)
    };
    assert_eq!(factor(15_990), (Cause::Frontend, Some("frontend".into())));
    assert_eq!(factor(15_000), (Cause::Unknown, None));
}

#[test]
fn a_stall_of_the_frontend_during_a_prefill_delayed_nothing() {
    let at = |ms: u64| ms * 1_000_000;
    let monitor = watched(&[
        json!({"arrived": {"request": "a", "at": at(15_000)}}),
        json!({"admitted": {"request": "a", "at": at(15_000), "prompt_tokens": 9}}),
        json!({"stall": {"kind": "gc", "at": at(15_900), "ns": at(3_000)}}),
        json!({"tokens": {"at": at(19_000), "requests": ["a"]}}),
        json!({"ended": {"request": "a", "at": at(19_000), "outcome": "stop"}}),
    ]);
    assert_eq!(monitor.find_request("a").unwrap().factor, Cause::Unknown);
}

#[test]
fn a_frontend_that_froze_before_it_reported_a_request_is_still_the_cause_of_its_gap() {
    let at = |ms: u64| ms * 1_000_000;
    let step = |step: u64| {
        let started = at(15_010 + 5 * step);
        json!({"step": {"step": step, "kind": "decode", "rows": 1, "tokens": 1, "started": started, "wall_ns": at(5),
            "prep_ns": 0, "round_trip_ns": at(5)}})
    };
    let spans = |step: u64| json!({"spans": {"step": step, "spans": [["mlp", at(4)]]}});
    // The engine has said who is in its steps before the watcher hears of this request.
    let mut messages = vec![json!({"batch": {"started": at(14_000), "running": [], "waiting": "queued"}})];
    messages.extend((0..9).flat_map(|index| [spans(index), step(index)]));
    messages.extend([
        json!({"arrived": {"request": "a", "at": at(15_000)}}),
        json!({"tokens": {"at": at(15_010), "requests": ["a"]}}),
        json!({"stall": {"kind": "paused", "at": at(15_010), "ns": at(3_990)}}),
        json!({"tokens": {"at": at(19_000), "requests": ["a"]}}),
        json!({"ended": {"request": "a", "at": at(19_000), "outcome": "stop"}}),
    ]);
    let config = MonitorConfig { slos: vec!["itl<200ms@99%".parse().unwrap()], ..MonitorConfig::default() };
    assert_eq!(watched_with(config, &messages).find_request("a").unwrap().cause, Some(Cause::Frontend));
}

#[test]
fn a_request_s_own_wait_is_its_cause_and_a_wait_with_no_cause_still_has_its_stack() {
    let at = |ms: u64| ms * 1_000_000;
    let record = |part: Value| {
        let monitor = watched(&[
            json!({"arrived": {"request": "a", "at": at(15_000)}}),
            json!({"blocked": {"request": "a", "at": at(15_100), "part": part}}),
            json!({"stack": {"at": at(16_000), "frames": ["a.py:1 f"]}}),
            json!({"stack": {"at": at(17_000), "frames": ["a.py:1 f"]}}),
            json!({"stack": {"at": at(18_000), "frames": ["b.py:2 g"]}}),
            json!({"admitted": {"request": "a", "at": at(18_900), "prompt_tokens": 9}}),
            json!({"tokens": {"at": at(19_000), "requests": ["a"]}}),
            json!({"ended": {"request": "a", "at": at(19_000), "outcome": "stop"}}),
        ]);
        let record = monitor.find_request("a").unwrap();
        (record.factor, record.stack.map(|frames| frames[0].clone()))
    };
    assert_eq!(record(json!("kv_transfer")), (Cause::KvTransfer, None));
    assert_eq!(record(json!("grammar")).0, Cause::Grammar);
    assert_eq!(record(Value::Null), (Cause::Unknown, Some("a.py:1 f".into())));
}

#[test]
fn a_wait_between_steps_blames_no_part_and_its_remedy_is_the_line_of_code() {
    let at = |ms: u64| ms * 1_000_000;
    let messages = [
        json!({"arrived": {"request": "a", "at": at(15_000)}}),
        json!({"admitted": {"request": "a", "at": at(15_000), "prompt_tokens": 9}}),
        json!({"stack": {"at": at(16_000), "frames": ["a.py:1 f", "b.py:2 g"]}}),
        json!({"tokens": {"at": at(19_000), "requests": ["a"]}}),
        json!({"ended": {"request": "a", "at": at(19_000), "outcome": "stop"}}),
    ];
    let config = MonitorConfig { slos: vec!["ttft<200ms@99%".parse().unwrap()], ..MonitorConfig::default() };
    let record = watched_with(config, &messages).find_request("a").unwrap();
    assert!(record.explanation.contains("no step was reported for 4.00 s of that"), "{record:?}");
    assert!(record.remedies[0].starts_with("The engine was held up at a.py:1 f."), "{record:?}");
}

#[test]
fn a_request_whose_last_token_is_late_does_not_wait_for_the_full_batch_that_runs_on() {
    let at = |ms: u64| ms * 1_000_000;
    let step = |step: u64, request| {
        let waiting = if step < 28 { "queued_batch" } else { "queued_memory" };
        let times =
            json!({"started": at(15_000 + 100 * step), "wall_ns": at(100), "prep_ns": 0, "round_trip_ns": at(100)});
        let mut fields =
            json!({"step": step, "kind": "decode", "rows": 1, "tokens": 1, "decode": [request], "waiting": waiting});
        fields.as_object_mut().unwrap().extend(times.as_object().unwrap().clone());
        json!({"step": fields})
    };
    let mut messages = vec![json!({"arrived": {"request": "a", "at": at(15_000)}}), step(0, "a")];
    messages.extend((1..30).map(|number| step(number, "another")));
    messages.push(json!({"stall": {"kind": "paused", "at": at(15_050), "ns": at(2_950)}}));
    messages.push(json!({"tokens": {"at": at(18_000), "requests": ["a"]}}));
    messages.push(json!({"ended": {"request": "a", "at": at(18_000), "outcome": "stop"}}));
    assert_eq!(watched(&messages).find_request("a").unwrap().factor, Cause::Frontend);
}

#[test]
fn an_end_that_seems_to_come_just_before_its_last_token_does_not_lose_it() {
    let monitor = watched(&[
        json!({"arrived": {"request": "a", "at": 15_000_000_000_u64}}),
        json!({"tokens": {"at": 16_000_000_000_u64, "requests": ["a"]}}),
        json!({"ended": {"request": "a", "at": 15_999_990_000_u64, "outcome": "stop"}}),
    ]);
    assert_eq!(monitor.find_request("a").unwrap().output_tokens, 1);
}

#[test]
fn a_phase_that_was_never_measured_has_no_series() {
    let spans = json!({"spans": {"step": 1, "spans": [["forward", 700], ["lm_head", 40]]}});
    let metrics = watched(&[spans]).metrics_text();
    assert!(metrics.contains("phase=\"lm_head\"") && !metrics.contains("phase=\"mlp\""), "{metrics}");
}

proptest! {
    #![proptest_config(crate::testing::seeded(64))]

    #[test]
    fn any_lines_are_taken_or_refused_and_every_request_s_parts_add_up(
        lines in prop::collection::vec((0..3usize, line()), 400),
    ) {
        let slos = vec!["itl<1us@50%".parse().unwrap(), "e2e<1us@50%".parse().unwrap()];
        let monitor = Monitor::new(0, MonitorConfig { channel_capacity: 16, slos, ..MonitorConfig::default() }).unwrap();
        let mut engine = WatchedEngine::new(monitor.clone(), Duration::from_secs(10), Some((Default::default(), 0)));
        let mut now = Instant::now();
        let mut admitted = [json!(0), json!(1), Value::Null].map(|rank| {
            let role = if rank.is_null() { "loop" } else { "rank" };
            let hello = json!({"hello": {"version": 1, "role": role, "rank": rank, "ranks": 2, "instance": "s", "now": 0}});
            let hello = parse::hello(hello.to_string().as_bytes()).unwrap();
            (hello.role, engine.admit(&hello, now).unwrap(), RemoteClock::new(hello.now, now))
        });
        // One request ends for certain, so that there are always parts to add up.
        let opening = [json!({"arrived": {"request": "z", "at": 1}}), json!({"ended": {"request": "z", "at": 9, "outcome": "stop"}})];
        let opening = opening.map(|message| (2, message.to_string().into_bytes()));
        for (index, (sender, line)) in opening.iter().chain(&lines).enumerate() {
            now += Duration::from_millis(20);
            let (role, lease, clock) = &mut admitted[*sender];
            match (parse::message(line, *role), parse::hello(line)) {
                (Ok(report), _) => drop(engine.take(lease, clock, report, line.len(), now)),
                // Late, since a stranger may take a role.
                (_, Ok(hello)) if index > 300 => drop(engine.admit(&hello, now)),
                (Err(parse::Refusal(reason)), _) => prop_assert!(!reason.is_empty() && !reason.contains(char::is_control)),
            }
            engine.tick(now);
            if index % 8 == 0 {
                monitor.collect_reports();
            }
        }
        engine.release(&admitted[2].1, Presence::Died, now);
        engine.tick(now + Duration::from_secs(10));
        prop_assert!(monitor.metrics_text().contains("stepwatch_engine_up 0"));
        prop_assert!(!monitor.overview().finding().is_empty() && !monitor.chrome_trace().is_empty());
        let requests = monitor.recent_requests(usize::MAX);
        prop_assert!(!requests.is_empty());
        for request in requests {
            prop_assert_eq!(request.parts.total_ns(), request.e2e_ns, "{:?}", request);
        }
    }
}

#[test]
fn an_engine_that_takes_requests_after_it_was_told_to_stop_can_still_die() {
    let health = |arrived_ms: u64| {
        let monitor = Monitor::new(0, MonitorConfig::default()).unwrap();
        let mut engine = WatchedEngine::new(monitor.clone(), Duration::from_secs(10), None);
        let start = Instant::now();
        let hello = json!({"hello": {"version": 1, "role": "loop", "ranks": 0, "instance": "s", "now": 0}});
        let hello = parse::hello(hello.to_string().as_bytes()).unwrap();
        let lease = engine.admit(&hello, start).unwrap();
        engine.expect_stop(start);
        let now = start + Duration::from_secs(5);
        let line = json!({"arrived": {"request": "a", "at": arrived_ms * 1_000_000}}).to_string();
        let message = parse::message(line.as_bytes(), hello.role).unwrap();
        engine.take(&lease, &RemoteClock::new(hello.now, start), message, line.len(), now).unwrap();
        engine.release(&lease, Presence::Died, now);
        monitor.health().to_string()
    };
    assert_eq!([100, 3_000].map(health), ["the engine has stopped", "the step loop has died"]);
}

/// An engine with a step loop and a frontend, whose clocks read 0 as they connect.
struct TwoProcesses {
    engine: WatchedEngine,
    start: Instant,
    senders: [(Role, Lease, RemoteClock); 2],
}

const LOOP: usize = 0;
const FRONTEND: usize = 1;
const MS: u64 = 1_000_000;

impl TwoProcesses {
    fn new() -> Self {
        let monitor = Monitor::new(0, MonitorConfig::default()).unwrap();
        let mut engine = WatchedEngine::new(monitor, Duration::from_secs(10), None);
        let start = Instant::now();
        let senders = ["loop", "frontend"].map(|role| {
            let hello = json!({"hello": {"version": 1, "role": role, "ranks": 0, "instance": "s", "now": 0}});
            let hello = parse::hello(hello.to_string().as_bytes()).unwrap();
            (hello.role, engine.admit(&hello, start).unwrap(), RemoteClock::new(hello.now, start))
        });
        Self { engine, start, senders }
    }

    /// Lets time pass until `ms` after the start.
    fn at(&mut self, ms: u64) -> Instant {
        let now = self.start + Duration::from_millis(ms);
        self.engine.tick(now);
        now
    }

    fn receive(&mut self, ms: u64, sender: usize, message: Value) {
        let now = self.at(ms);
        let (role, lease, clock) = &self.senders[sender];
        self.engine.take(lease, clock, parse::message(message.to_string().as_bytes(), *role).unwrap(), 0, now).unwrap();
    }

    fn loop_goes(&mut self, ms: u64, presence: Presence) {
        let now = self.at(ms);
        self.engine.release(&self.senders[LOOP].1, presence, now);
    }

    fn requests_at(&mut self, ms: u64) -> Vec<RequestRecord> {
        self.at(ms);
        self.engine.monitor.recent_requests(9)
    }
}

#[test]
fn a_frontend_s_end_waits_for_tokens_that_the_step_loop_is_late_to_report() {
    let mut rig = TwoProcesses::new();
    rig.receive(10, FRONTEND, json!({"arrived": {"request": "a", "at": MS}}));
    rig.receive(30, LOOP, json!({"tokens": {"requests": ["a"], "at": 20 * MS}}));
    rig.receive(60, FRONTEND, json!({"ended": {"request": "a", "at": 50 * MS, "outcome": "stop"}}));
    rig.receive(2_000, LOOP, json!({"tokens": {"requests": ["a"], "at": 40 * MS}}));
    rig.receive(2_000, LOOP, json!({"alive": {"now": 2_000 * MS}}));
    assert_eq!(rig.requests_at(2_300)[0].output_tokens, 2);
}

#[test]
fn an_error_that_comes_just_before_the_engine_s_death_is_put_down_to_it() {
    let factor = |death_ms: u64| {
        let mut rig = TwoProcesses::new();
        rig.receive(10, FRONTEND, json!({"arrived": {"request": "a", "at": MS}}));
        rig.receive(60, FRONTEND, json!({"ended": {"request": "a", "at": 50 * MS, "outcome": "error"}}));
        rig.loop_goes(death_ms, Presence::Died);
        rig.requests_at(death_ms + 20)[0].factor
    };
    assert_eq!([900, 2_400].map(factor), [Cause::Failed, Cause::Unknown]);
}

#[test]
fn a_request_that_an_orderly_stop_cuts_short_is_no_crash() {
    let mut rig = TwoProcesses::new();
    rig.receive(10, FRONTEND, json!({"arrived": {"request": "a", "at": MS}}));
    rig.receive(20, FRONTEND, json!({"stopping": {}}));
    rig.loop_goes(101, Presence::Died);
    rig.engine.drain(rig.start + Duration::from_secs(1));
    let request = rig.requests_at(1_000).remove(0);
    assert_eq!((request.factor, request.e2e_ns), (Cause::Unknown, 100 * MS));
    assert!(request.explanation.contains("orderly stop") && !request.explanation.contains("crash"));
}

#[test]
fn choices_stay_one_request_though_their_clock_is_corrected_between_them() {
    let mut rig = TwoProcesses::new();
    for (key, ms) in [("a", 10), ("b", 60)] {
        rig.receive(ms, FRONTEND, json!({"arrived": {"request": key, "id": "both", "at": MS}}));
        let Message::OfProcess(ProcessMessage::Alive { now: reading, .. }) =
            parse::message(json!({"alive": {"now": ms * MS}}).to_string().as_bytes(), Role::Frontend).unwrap()
        else {
            unreachable!()
        };
        rig.senders[FRONTEND].2.follow(reading, rig.start + Duration::from_millis(ms + 5));
    }
    for key in ["a", "b"] {
        rig.receive(90, FRONTEND, json!({"ended": {"request": key, "at": 80 * MS, "outcome": "stop"}}));
    }
    assert_eq!(Vec::from_iter(rig.requests_at(500).iter().map(|request| request.choices)), [2]);
}

#[test]
fn tokens_that_are_still_held_do_not_make_a_running_request_late() {
    let config = MonitorConfig { slos: vec!["itl<100ms@99%".parse().unwrap()], ..MonitorConfig::default() };
    let monitor = Monitor::new(0, config).unwrap();
    let mut engine = WatchedEngine::new(monitor.clone(), Duration::from_secs(3_600), None);
    let start = Instant::now() - Duration::from_secs(2);
    let hello = json!({"hello": {"version": 1, "role": "loop", "ranks": 0, "instance": "s", "now": 0}});
    let hello = parse::hello(hello.to_string().as_bytes()).unwrap();
    let (lease, clock) = (engine.admit(&hello, start).unwrap(), RemoteClock::new(hello.now, start));
    for ms in (0..=1_000_u64).step_by(20) {
        let fields = json!({"request": "a", "requests": ["a"], "at": ms * 1_000_000});
        let line = json!({if ms == 0 { "arrived" } else { "tokens" }: fields}).to_string();
        let now = start + Duration::from_millis(ms);
        engine.take(&lease, &clock, parse::message(line.as_bytes(), hello.role).unwrap(), 0, now).unwrap();
        engine.tick(now);
    }
    let missed = || FleetReader::from(monitor.reader()).digest(Period::default(), None).missed;
    assert_eq!(missed(), 0);
    engine.tick(start + Duration::from_secs(2));
    assert_eq!(missed(), 1, "it has really had no token since");
}

#[test]
fn contexts_that_a_step_leaves_out_come_from_its_requests() {
    let contexts = |lists: Value| {
        let mut step = json!({
            "step": 0, "kind": "decode", "rows": 1, "tokens": 1, "started": 19_000_000_000_u64, "wall_ns": 900,
            "prep_ns": 0, "round_trip_ns": 900,
        });
        step.as_object_mut().unwrap().extend(lists.as_object().unwrap().clone());
        let monitor = watched(&[
            json!({"arrived": {"request": "a", "at": 18_000_000_000_u64, "prompt_tokens": 4_000}}),
            json!({"arrived": {"request": "waiting", "at": 18_000_000_000_u64, "prompt_tokens": 50}}),
            json!({"tokens": {"at": 18_500_000_000_u64, "requests": ["a"]}}),
            json!({"spans": {"step": 0, "spans": [["mlp", 900]]}}),
            json!({"step": step}),
        ]);
        monitor.recent_steps(1)[0].shape.decode_context
    };
    let lists = [json!({}), json!({"decode": ["a"]}), json!({"decode": ["a"], "decode_context": 7})];
    assert_eq!(lists.map(contexts), [4_001, 4_001, 7]);
}

#[test]
fn a_request_that_waits_for_its_next_step_is_not_waiting_for_the_frontend() {
    let monitor = watched(&[
        json!({"arrived": {"request": "a", "at": 15_000_000_000_u64}}),
        json!({"tokens": {"at": 15_001_000_000_u64, "requests": ["a"], "step_ended": 15_000_900_000_u64}}),
        json!({"step": {
            "step": 0, "kind": "prefill", "rows": 1, "tokens": 1, "started": 15_000_000_000_u64, "wall_ns": 900_000,
            "prep_ns": 0, "round_trip_ns": 900_000, "prefill": ["a"],
        }}),
    ]);
    let request = monitor.find_request("a").unwrap();
    assert_eq!((request.parts[Part::Delivery], request.factor), (100_000, Cause::Unknown), "{request:?}");
}

#[test]
fn steps_stay_in_order_though_a_correction_of_their_clock_moves_one_before_the_last() {
    let mut rig = TwoProcesses::new();
    for (step, started_ms) in [(0, 20), (1, 15), (2, 25)] {
        let times = json!({"step": step, "kind": "decode", "rows": 1, "tokens": 1, "started": started_ms * MS,
            "wall_ns": MS, "prep_ns": 0, "round_trip_ns": MS});
        rig.receive(30, LOOP, json!({"step": times}));
    }
    rig.at(500);
    assert_eq!(Vec::from_iter(rig.engine.monitor.recent_steps(9).iter().map(|step| step.step)), [0, 1, 2]);
}
