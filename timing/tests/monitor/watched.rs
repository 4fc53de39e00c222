//! What only a watched engine reports: sampled layers, drafts, graphs, and replicas in lockstep.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use stepwatch_timing::{Cause, FleetReader, Monitor, MonitorReader, Part, RequestRecord, WatchConfig, Watcher};

use crate::rig::config;
use crate::scrape::Scrape;

const US: u64 = 1_000;
/// Every reporter's clock reads this at its hello, and its reports are of the time before.
const NOW: u64 = 60_000_000 * US;
const LAYERS: u64 = 20;

pub fn watcher() -> Watcher {
    let monitor = Monitor::new(0, config(&["tpot<12ms@99%"])).unwrap();
    Watcher::start("127.0.0.1:0", monitor, WatchConfig::default()).unwrap()
}

fn merged(mut object: Value, more: &Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

/// An engine with one request, which is in every step.
pub struct Engine {
    /// The ranks, and then the step loop.
    processes: Vec<BufReader<TcpStream>>,
    steps: u64,
    clock: u64,
}

impl Engine {
    pub fn connect(watcher: &Watcher, ranks: usize, identity: Value) -> Self {
        let open = |index: usize| {
            let role = if index < ranks { "rank" } else { "loop" };
            let hello =
                json!({"version": 1, "role": role, "rank": index, "ranks": ranks, "instance": role, "now": NOW});
            let mut process = BufReader::new(TcpStream::connect(watcher.local_addr()).unwrap());
            writeln!(process.get_mut(), "{}", json!({"hello": merged(hello, &identity)})).unwrap();
            let mut answer = String::new();
            process.read_line(&mut answer).unwrap();
            assert!(answer.contains("welcome"), "{answer}");
            process
        };
        let mut engine = Self { processes: (0..=ranks).map(open).collect(), steps: 0, clock: NOW / 2 };
        engine.open_request();
        engine
    }

    fn send(&mut self, process: usize, message: Value) {
        self.processes[process].get_mut().write_all(format!("{message}\n").as_bytes()).unwrap();
    }

    fn send_from_loop(&mut self, message: Value) {
        self.send(self.processes.len() - 1, message);
    }

    fn open_request(&mut self) {
        self.send_from_loop(json!({"arrived": {"request": format!("k{}", self.steps), "at": self.clock}}));
    }

    /// `ranks` has the fields of each rank's `spans`, and `more` further fields of the loop's `step`.
    pub fn step(&mut self, key: &str, ranks: &[Value], more: Value) {
        let total = |rank: &Value| rank["spans"].as_array().unwrap().iter().map(|span| span[1].as_u64().unwrap()).sum();
        let ns: u64 = ranks.iter().map(total).max().unwrap();
        for (rank, fields) in ranks.iter().enumerate() {
            self.send(rank, json!({"spans": merged(json!({"step": self.steps}), fields)}));
        }
        let step = json!({"step": self.steps, "kind": "decode", "rows": 1, "tokens": 1, "started": self.clock,
            "wall_ns": ns, "prep_ns": 0, "round_trip_ns": ns, "decode": [key]});
        self.send_from_loop(json!({"step": merged(step, &more)}));
        self.steps += 1;
        self.clock += ns;
        let accepted = more["drafts"][0][2].as_u64().unwrap_or(0);
        self.send_from_loop(json!({"tokens": {"at": self.clock, "requests": vec![key; 1 + accepted as usize]}}));
    }

    /// Ends a request of 40 such steps, and opens the next.
    pub fn request(&mut self, ranks: impl Fn(u64) -> Vec<Value>, more: Value) {
        let key = format!("k{}", self.steps);
        for _ in 0..40 {
            self.step(&key, &ranks(self.steps), more.clone());
        }
        self.send_from_loop(json!({"ended": {"request": key, "at": self.clock, "outcome": "stop"}}));
        self.open_request();
    }

    /// The watcher closes each connection once it has taken in all that came on it.
    pub fn leave(mut self) {
        for process in 0..self.processes.len() {
            self.send(process, json!({"bye": {}}));
            assert_eq!(self.processes[process].read_line(&mut String::new()).unwrap(), 0);
        }
    }
}

/// A rank of 20 layers that times three. In each layer it computes for `own_us`, and waits for one that takes `slowest_us`.
pub fn sampled(own_us: [u64; 2], slowest_us: [u64; 2]) -> Value {
    let mut spans = vec![json!(["forward", 100 * US]), json!(["nccl", 10 * US])];
    for _ in 0..3 {
        for (index, phase) in ["full_attn", "mlp"].into_iter().enumerate() {
            spans.push(json!([phase, own_us[index] * US]));
            spans.push(json!(["nccl", (10 + slowest_us[index] - own_us[index]) * US]));
        }
    }
    spans.push(json!(["forward", (LAYERS - 3) * (slowest_us[0] + slowest_us[1] + 20) * US]));
    spans.push(json!(["lm_head", 300 * US]));
    json!({"spans": spans, "sampled": {"full_attn": [3, LAYERS], "mlp": [3, LAYERS]}})
}

const HEALTHY: [u64; 2] = [150, 300];

fn only_engine(watcher: &Watcher) -> MonitorReader {
    watcher.fleet().engines().remove(0)
}

fn latest_request(fleet: &FleetReader) -> RequestRecord {
    fleet.recent_requests(1).pop().unwrap()
}

fn latest_step(fleet: &FleetReader) -> Value {
    serde_json::from_str::<Value>(&fleet.recent_steps_json(1).unwrap()).unwrap()[0].take()
}

#[test]
fn a_sampled_phase_is_shown_for_one_layer_and_never_as_the_step_s() {
    let watcher = watcher();
    let mut engine = Engine::connect(&watcher, 2, json!({}));
    engine.request(|_| vec![sampled(HEALTHY, HEALTHY); 2], json!({}));
    engine.leave();

    let step = latest_step(&watcher.fleet());
    assert_eq!(step["sampled"]["mlp"], json!({"layers": 3, "of": LAYERS, "mean_ns": 300 * US}));
    let [path, profile] = [&step["critical_path"], &step["ranks"][0]["profile"]];
    assert_eq!([&path["mlp"], &path["nccl"], &profile["mlp_ns"], &step["profile"]["nccl_ns"]], [&Value::Null; 4]);
    assert_eq!(path["lm_head"], 300 * US);
    let metrics = watcher.fleet().metrics_text();
    let mut of_layers = metrics.lines().filter(|line| line.contains("\"mlp\"") || line.contains("\"nccl\""));
    assert!(of_layers.all(|line| line.starts_with("stepwatch_sampled_layer_seconds")), "{metrics}");
    assert_eq!(Scrape::of(&only_engine(&watcher)).ns("sampled_layer_seconds_sum phase=full_attn"), 40 * 150 * US);
}

#[test]
fn a_slow_rank_is_named_from_sampled_layers_though_another_rank_timed_none() {
    let watcher = watcher();
    let mut engine = Engine::connect(&watcher, 3, json!({}));
    for slowest in [HEALTHY, [150, 600]] {
        let rest_ns = (300 + LAYERS * (slowest[0] + slowest[1] + 20)) * US;
        let whole = json!({"spans": [["forward", 100 * US], ["nccl", 10 * US], ["forward", rest_ns]], "sampled": {}});
        engine.request(|_| vec![whole.clone(), sampled(HEALTHY, slowest), sampled(slowest, slowest)], json!({}));
    }
    engine.leave();

    let request = latest_request(&watcher.fleet());
    assert_eq!((request.cause, request.rank, request.phase.as_deref()), (Some(Cause::SlowRank), Some(2), Some("mlp")));
    assert_eq!(request.causes[0].ns, 39 * LAYERS * 300 * US, "every layer of each gap: {request:?}");
    assert_eq!(Scrape::of(&only_engine(&watcher)).ns("rank_blame_seconds_total rank=2"), 40 * 3 * 300 * US);
}

#[test]
fn a_delay_in_one_sampled_layer_counts_once() {
    let watcher = watcher();
    let mut engine = Engine::connect(&watcher, 2, json!({}));
    let mut ranks = [sampled(HEALTHY, HEALTHY), sampled(HEALTHY, HEALTHY)];
    ranks[0]["spans"][5][1] = json!(1_010 * US);
    ranks[1]["spans"][4][1] = json!(1_300 * US);
    engine.request(|_| ranks.to_vec(), json!({}));
    engine.leave();
    let speed = Scrape::of(&only_engine(&watcher)).get("rank_speed_ratio rank=1");
    assert!((0.89..0.92).contains(&speed), "1 ms of 10.7 gave a speed of {speed}");
}

#[test]
fn on_one_rank_the_sampled_phase_that_grew_is_named_and_so_is_a_lost_graph() {
    let watcher = watcher();
    let mut engine = Engine::connect(&watcher, 1, json!({"settings": {"max-cudagraph-capture-size": "8"}}));
    for (us, graph) in [(HEALTHY, "full"), ([500, 300], "eager")] {
        engine.request(|_| vec![merged(sampled(us, us), &json!({"graph": graph}))], json!({}));
    }
    engine.leave();

    let request = latest_request(&watcher.fleet());
    assert_eq!((request.cause, request.phase.as_deref()), (Some(Cause::SlowSteps), Some("full_attn")));
    assert!(["in the sampled layers", "CUDA graphs"].iter().all(|words| request.explanation.contains(words)));
    assert!(request.remedies[0].contains("--max-cudagraph-capture-size (now 8)"), "{request:?}");
    assert_eq!(latest_step(&watcher.fleet())["graph"], "eager");
    assert_eq!(Scrape::of(&only_engine(&watcher)).get("graph_steps_total graph=eager"), 40.0);
}

#[test]
fn drafts_are_counted_and_timed_and_are_neither_prompt_tokens_nor_the_barrier() {
    let watcher = watcher();
    let mut engine = Engine::connect(&watcher, 1, json!({}));
    assert!(!watcher.fleet().metrics_text().contains("draft"));
    let rank = json!({"spans": [["mlp", 4_000 * US], ["sample", 100 * US], ["draft", 900 * US]]});
    let step = json!({"kind": "mixed", "rows": 2, "tokens": 12, "drafts": [["k0", 4, 3]]});
    engine.request(|_| vec![rank.clone()], step);
    engine.leave();

    let request = latest_request(&watcher.fleet());
    assert_eq!((request.draft_tokens, request.accepted_tokens), (160, 120));
    let scrape = Scrape::of(&only_engine(&watcher));
    assert_eq!(["draft_tokens_total", "accepted_tokens_total"].map(|name| scrape.get(name)), [160.0, 120.0]);
    let step = only_engine(&watcher).recent_steps(1).remove(0);
    assert_eq!(["draft", "barrier", "other"].map(|part| step.critical_path.get(part)), [900 * US, 0, 0]);
    assert_eq!(step.shape.prompt_tokens, 7);
}

#[test]
fn a_lone_request_whose_drafts_make_its_steps_heavy_is_not_told_to_lower_the_batch() {
    let watcher = watcher();
    let mut engine = Engine::connect(&watcher, 1, json!({}));
    engine.request(|_| vec![json!({"spans": [["mlp", 5_000 * US]]})], json!({}));
    let step = json!({"tokens": 9, "drafts": [["k40", 8, 0]]});
    engine.request(|_| vec![json!({"spans": [["mlp", 20_000 * US]]})], step);
    engine.leave();

    let request = latest_request(&watcher.fleet());
    assert_eq!(request.cause, Some(Cause::HeavySteps), "{request:?}");
    assert!(request.explanation.contains("1 row with drafts") && request.remedies[0].starts_with("Draft fewer"));
}

#[test]
fn drafts_that_spared_more_time_than_they_took_do_not_make_steps_heavy() {
    let watcher = watcher();
    let mut engine = Engine::connect(&watcher, 1, json!({}));
    engine.request(|_| vec![json!({"spans": [["mlp", 5_000 * US]]})], json!({}));
    let step = json!({"tokens": 9, "drafts": [["k40", 8, 6]]});
    engine.request(|_| vec![json!({"spans": [["mlp", 15_000 * US]]})], step);
    engine.leave();

    let request = latest_request(&watcher.fleet());
    assert_eq!((request.output_tokens, request.factor), (280, Cause::LongAnswer), "{request:?}");
}

/// One replica's round, in which it computes for `own_us` and the slowest for `slowest_us`.
pub fn in_lockstep(round: u64, own_us: u64, slowest_us: u64) -> Value {
    let ns = (100 + slowest_us - own_us) * US;
    json!({"spans": [["mlp", own_us * US], ["nccl", ns]], "lockstep": {"round": round, "ns": ns, "tokens": 1}})
}

#[test]
fn the_replica_that_holds_up_the_others_is_named_even_if_it_is_idle() {
    let watcher = watcher();
    let [mut busy, mut peer, mut idle] =
        [0, 1, 2].map(|replica| Engine::connect(&watcher, 1, json!({"engine": "moe", "replica": replica})));
    let slowest_us = |round| if round < 40 { 9_000 } else { 30_000 };
    for round in 0..80 {
        idle.send(0, json!({"spans": in_lockstep(round, slowest_us(round), slowest_us(round))}));
    }
    idle.leave();
    for _ in 0..2 {
        peer.request(|round| vec![in_lockstep(round, 8_500, slowest_us(round))], json!({}));
        busy.request(|round| vec![in_lockstep(round, 8_000, slowest_us(round))], json!({}));
    }
    busy.leave();
    peer.leave();

    let fleet = watcher.fleet();
    for name in ["moe/dp0", "moe/dp1"] {
        let requests = fleet.only(name).unwrap().recent_requests(2);
        assert_eq!(requests[0].causes, [], "a small imbalance is no loss");
        assert_eq!((requests[1].cause, requests[1].process.as_deref()), (Some(Cause::Lockstep), Some("replica 2")));
        assert_eq!(requests[1].engine, name);
    }
    let metrics = fleet.metrics_text();
    assert!(metrics.contains("stepwatch_lockstep_wait_seconds_total{engine=\"moe/dp0\",replica=\"2\"} 0.92"));
    assert!(metrics.lines().all(|line| line.starts_with('#') || line.contains("{engine=\"moe/dp")));
    assert_eq!(metrics.matches("# TYPE stepwatch_step_seconds ").count(), 1);
}

#[test]
fn a_replica_that_is_paused_inside_a_collective_does_not_blame_another() {
    let watcher = watcher();
    let [mut paused, mut other] =
        [0, 1].map(|replica| Engine::connect(&watcher, 1, json!({"engine": "moe", "replica": replica})));
    other.request(|round| vec![in_lockstep(round, 9_000, 9_000)], json!({}));
    other.leave();
    let pause_at = paused.clock + (30 * 9_100 + 9_050) * US;
    paused.send(0, json!({"stall": {"kind": "paused", "at": pause_at, "ns": 2_000_000 * US}}));
    paused.request(|round| vec![in_lockstep(round, 9_000, if round == 30 { 2_009_000 } else { 9_000 })], json!({}));
    paused.leave();
    let request = latest_request(&watcher.fleet().only("moe/dp0").unwrap());
    assert_eq!(request.causes.iter().map(|found| found.cause).collect::<Vec<_>>(), [Cause::Paused]);
}

#[test]
fn a_clean_restart_is_no_failure_and_accuses_no_rank_of_the_run_before() {
    let watcher = watcher();
    let mut engine = Engine::connect(&watcher, 2, json!({"run": "1"}));
    engine.request(|_| vec![sampled(HEALTHY, [150, 900]), sampled([150, 900], [150, 900])], json!({}));
    engine.leave();
    assert_eq!(only_engine(&watcher).overview().cause(), Some(Cause::SlowRank));

    let _engine = Engine::connect(&watcher, 2, json!({"run": "2"}));
    let overview = serde_json::to_value(only_engine(&watcher).overview()).unwrap();
    assert_eq!([&overview["restarts"], &overview["finding"]["straggler"]], [&Value::Null; 2]);
    let scrape = Scrape::of(&only_engine(&watcher));
    assert_eq!(["rank_restarts_total", "engine_restarts_total"].map(|name| scrape.get(name)), [0.0, 1.0]);
}

#[test]
fn an_engine_that_says_it_is_stopping_may_go_without_a_bye() {
    let watcher = watcher();
    let mut engine = Engine::connect(&watcher, 0, json!({}));
    engine.send_from_loop(json!({"stopping": {}}));
    drop(engine);
    watcher.drain();
    assert_eq!(watcher.fleet().unready().unwrap(), "the engine has stopped");
}

/// The request of an engine whose steps list no requests. It has three steps of 100 ms, of these `kinds`, and the token
/// of each step from `first_token` on is handed on `lag_ns` after that step.
fn without_lists(kinds: [&str; 3], first_token: u64, lag_ns: u64, is_admitted: bool) -> RequestRecord {
    const STEP: u64 = 100_000 * US;
    let watcher = watcher();
    let mut engine = Engine::connect(&watcher, 0, json!({}));
    let start = engine.clock;
    // One write, so that the watcher has them all in hand before any is due.
    let mut lines =
        Vec::from_iter(is_admitted.then(|| json!({"admitted": {"request": "k0", "at": start, "prompt_tokens": 9}})));
    for (step, kind) in (0..).zip(kinds) {
        let started = start + step * STEP;
        lines.push(json!({"step": {"step": step, "kind": kind, "rows": 1, "tokens": 1, "started": started,
            "wall_ns": STEP, "prep_ns": 0, "round_trip_ns": STEP}}));
        lines.extend(
            (step >= first_token).then(|| json!({"tokens": {"at": started + STEP + lag_ns, "requests": ["k0"]}})),
        );
    }
    lines.push(json!({"ended": {"request": "k0", "at": start + 3 * STEP + lag_ns, "outcome": "stop"}}));
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    engine.processes[0].get_mut().write_all(text.as_bytes()).unwrap();
    engine.leave();
    latest_request(&watcher.fleet())
}

#[test]
fn without_request_lists_a_prefill_is_only_the_steps_that_prefilled_before_the_first_token() {
    let in_ms = |request: RequestRecord| {
        [Part::Prefill, Part::Decode, Part::BesidePrefill].map(|part| request.parts[part] / (1_000 * US))
    };
    for is_admitted in [true, false] {
        for lag_ns in [0, 10 * US] {
            let run = |kinds, first_token| in_ms(without_lists(kinds, first_token, lag_ns, is_admitted));
            let case = format!("admitted: {is_admitted}, lag: {lag_ns}");
            let [prefill, decode, beside] = run(["prefill", "decode", "decode"], 0);
            assert!(prefill == 100 && (199..=200).contains(&decode) && beside == 0, "{case}: {prefill} {decode}");
            assert_eq!(run(["decode", "prefill", "decode"], 1)[0], 100, "{case}");
        }
    }
    let request = without_lists(["prefill", "mixed", "mixed"], 0, 10 * US, true);
    assert!(Some(request.parts[Part::Prefill]) <= request.ttft_ns, "{request:?}");
}

#[test]
fn a_replica_that_is_slow_from_its_start_is_named_and_one_with_heavier_traffic_is_not() {
    let watcher = watcher();
    let connect = |name, model| Engine::connect(&watcher, 1, json!({"engine": name, "model": model}));
    let taking = |us: u64| move |_| vec![json!({"spans": [["mlp", us * US]]})];
    let mut engines =
        [("fast", "m"), ("heavy", "m"), ("slow", "m"), ("larger", "n")].map(|(name, model)| connect(name, model));
    let cause_on =
        |name| watcher.fleet().only(name).unwrap().recent_requests(1).pop().and_then(|request| request.cause);
    let deadline = Instant::now() + Duration::from_secs(60);
    while cause_on("slow") != Some(Cause::SlowReplica) {
        for (engine, (rows, us)) in engines.iter_mut().zip([(2, 8_000), (24, 20_000), (2, 16_000), (2, 16_000)]) {
            engine.request(taking(us), json!({"rows": rows, "tokens": rows}));
        }
        assert!(Instant::now() < deadline && engines[1].clock < NOW, "{:?}", watcher.fleet().recent_requests(4));
        std::thread::sleep(Duration::from_millis(300));
    }

    let request = latest_request(&watcher.fleet().only("slow").unwrap());
    assert!(request.explanation.contains("slow is 2.0× slower than its 2 peers"), "{request:?}");
    let headlines = watcher.fleet().engines().into_iter().map(|engine| engine.overview().cause());
    assert_eq!(Vec::from_iter(headlines.map(|cause| cause == Some(Cause::SlowReplica))), [false, false, false, true]);
    let events = watcher.fleet().recent_events().into_iter();
    let accused = events.filter(|event| ["slow_replica", "regression"].contains(&event.kind.as_str()));
    assert_eq!(
        Vec::from_iter(accused.map(|event| (event.engine, event.kind))),
        [("slow".into(), "slow_replica".into())]
    );
}
