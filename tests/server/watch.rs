//! `stepwatch watch`, with the Rust reporters and with lines written by hand.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use stepwatch::Phase;
use stepwatch::monitor::Outcome;
use stepwatch::timing::{RemoteConfig, RemoteLoop, RemoteRank, StepKind, StepReport};

use crate::client::{TIMEOUT, wait_for, with};
use crate::process::{Server, assert_fails, send_signal};

const MS: u64 = 1_000_000;
/// The hand-written reporters' clocks read this at their hello. Their reports are of the time before.
const NOW: u64 = 1_000_000 * MS;

fn command(flags: &str) -> Command {
    let mut binary = Command::new(env!("CARGO_BIN_EXE_stepwatch"));
    binary.arg("watch").args(flags.split_whitespace()).env_clear();
    binary.envs([("STEPWATCH_PORT", "0"), ("STEPWATCH_LISTEN", "127.0.0.1:0")]);
    binary
}

fn watch(flags: &str) -> (Server, String) {
    let server = Server::listening(&mut command(flags));
    let address = server.log().split_once("taking reports on ").unwrap().1.lines().next().unwrap().to_owned();
    (server, address)
}

struct Reporter(BufReader<TcpStream>);

impl Reporter {
    fn open(address: &str) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(BufReader::new(stream))
    }

    fn knock(address: &str, fields: Value) -> Self {
        let hello = with(&json!({"version": 1, "role": "loop", "ranks": 2, "instance": "a", "now": NOW}), fields);
        let mut reporter = Self::open(address);
        reporter.send("hello", hello);
        reporter
    }

    fn seated(address: &str, fields: Value) -> Self {
        let mut reporter = Self::knock(address, fields);
        assert_eq!(reporter.answer(), json!({"welcome": {}}));
        reporter
    }

    fn rank(address: &str, rank: usize) -> Self {
        Self::seated(address, json!({"role": "rank", "rank": rank, "instance": format!("a{rank}")}))
    }

    fn send(&mut self, message: &str, fields: Value) {
        self.write(format!("{}\r\n", json!({message: fields})).as_bytes());
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0.get_mut().write_all(bytes).unwrap();
    }

    fn step(&mut self, step: u64, started_ms: u64, wall_ms: u64, more: Value) {
        let times =
            json!({"started": at(started_ms), "wall_ns": wall_ms * MS, "prep_ns": 0, "round_trip_ns": wall_ms * MS});
        self.send("step", with(&with(&json!({"step": step, "kind": "decode", "rows": 1, "tokens": 1}), times), more));
    }

    fn answer(&mut self) -> Value {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap_or_default()
    }

    #[track_caller]
    fn assert_refused(mut self, words: &str) {
        let answer = self.answer();
        assert!(answer["refused"]["reason"].as_str().is_some_and(|reason| reason.contains(words)), "{answer}");
    }

    fn leave(mut self) {
        self.send("bye", json!({}));
        assert_eq!(self.answer(), Value::Null);
    }
}

/// The reading `ms` after a moment ten seconds before the hello.
fn at(ms: u64) -> u64 {
    NOW - 10_000 * MS + ms * MS
}

#[test]
fn a_rust_engine_s_slow_rank_is_named_with_its_phase_and_a_restart_with_other_ranks_goes_on() {
    let (server, address) = watch("");
    for (ranks, steps_so_far) in [(2, 600), (3, 1_200)] {
        let step_loop = RemoteLoop::new(RemoteConfig::new(&address), ranks).unwrap();
        let open = |rank| RemoteRank::new(RemoteConfig::new(&address), rank, ranks).unwrap();
        let mut reporters: Vec<RemoteRank> = (0..ranks).map(open).collect();
        server.wait_for_health(200);
        let start = Instant::now() - Duration::from_secs(3);
        step_loop.arrived("hello", start);
        for step in 0..600 {
            for (rank, reporter) in reporters.iter_mut().enumerate() {
                let lag_ns = if rank == ranks - 1 { 3 * MS } else { 0 };
                reporter.begin(step);
                reporter.add(Phase::Mlp, MS + lag_ns);
                reporter.add(Phase::Nccl, 4 * MS - lag_ns);
                reporter.end();
            }
            let mut report = StepReport::new(step, StepKind::Decode, 1, 1);
            report.started = start + Duration::from_millis(5 * step);
            report.round_trip_ns = 5 * MS;
            report.wall_ns = 5 * MS;
            step_loop.record(report);
            step_loop.tokens(["hello"], report.started + Duration::from_millis(5));
        }
        step_loop.ended("hello", Outcome::Stop, start + Duration::from_secs(3));
        drop((reporters, step_loop));

        server.wait_for_metric(r#"step_seconds_count{batch="1",kind="decode"}"#, steps_so_far);
        server.wait_for_metric("generated_tokens_total", steps_so_far);
        let speed = server.metric(&format!("rank_speed_ratio{{rank=\"{}\"}}", ranks - 1));
        assert!((speed / 0.25 - 1.0).abs() < 0.008, "{speed} is not within the quantiles' precision");
        let request = server.get("/debug/requests/hello").json();
        assert_eq!([&request["rank"], &request["phase"]], [&json!(ranks - 1), &json!("mlp")], "{request}");
        assert_eq!(server.wait_for_health(503), "the engine has stopped\n");
    }
    assert_eq!([server.metric("timing_dropped_total"), server.metric("engine_restarts_total")], [0.0, 1.0]);
}

#[test]
fn a_request_s_parts_come_from_two_processes_whose_clocks_and_lines_are_apart() {
    let (server, address) = watch("--slo itl<100ms@99%");
    let mut step_loop = Reporter::seated(&address, json!({"ranks": 0}));
    let ahead = 7_777_777 * MS;
    let mut frontend = Reporter::seated(&address, json!({"role": "frontend", "instance": "f", "now": NOW + ahead}));
    let at_frontend = |ms| at(ms) + ahead;
    frontend.send(
        "arrived",
        json!({"request": "k", "id": "order-7", "at": at_frontend(0), "submitted": at_frontend(1_000)}),
    );
    wait_for("the arrival", || (server.get("/debug/requests/order-7").status == 200).then_some(()));

    // Each is handed on a little after the next step has begun.
    for ms in [4_020, 4_070, 7_020] {
        frontend.send("tokens", json!({"at": at_frontend(ms), "requests": ["k", "unknown"]}));
    }
    frontend.send("ended", json!({"request": "k", "at": at_frontend(7_020), "outcome": "length"}));
    step_loop.step(0, 950, 50, json!({"decode": ["other"], "waiting": "queued_batch"}));
    step_loop.send("admitted", json!({"request": "k", "at": at(3_000), "prompt_tokens": 9, "cached_tokens": 4}));
    step_loop.step(1, 3_000, 1_000, json!({"kind": "prefill", "tokens": 5, "prefill": ["k"]}));
    step_loop.step(2, 4_000, 50, json!({"decode": ["k"]}));
    step_loop.step(
        3,
        4_050,
        2_950,
        json!({"kind": "mixed", "rows": 2, "tokens": 900, "prefill": ["x"], "decode": ["k"]}),
    );
    frontend.leave();

    server.wait_for_outcomes("length", 1);
    let request = server.get("/debug/requests/order-7").json();
    let seconds = |part: &str| (request["parts"][part].as_f64().unwrap() / 1e9).round();
    assert_eq!(["intake", "queued_batch", "prefill", "beside_prefill"].map(seconds), [1.0, 2.0, 1.0, 3.0], "{request}");
    let figures = ["cause", "cached_tokens", "output_tokens", "e2e_ns"].map(|key| request[key].clone());
    assert_eq!(figures, [json!("other_prompts"), json!(4), json!(3), json!(7_020 * MS)]);
}

#[test]
fn what_an_engine_does_not_report_is_absent_and_never_zero() {
    let (server, address) = watch("");
    let has = |series: &str| server.get("/metrics").text.contains(series);
    let mut step_loop = Reporter::seated(&address, json!({"model": "their \"model\""}));
    let mut ranks = [0, 1].map(|rank| Reporter::rank(&address, rank));
    for step in 0..30 {
        ranks[0].send("spans", json!({"step": step, "spans": [["forward", MS], ["nccl", 3 * MS]]}));
        ranks[1].send("spans", json!({"step": step, "spans": [["forward", 3 * MS], ["nccl", MS]]}));
        step_loop.step(step, 4 * step, 4, json!({}));
    }
    server.wait_for_metric(r#"step_seconds_count{batch="1",kind="decode"}"#, 30);
    let unreported = ["kv_cache_usage", "requests_running", "phase=\"mlp\"", "stage=\"sample\"", "generated_tokens"];
    assert_eq!(unreported.map(has), [false; 5]);
    assert!(has("rank_blame_seconds_total{rank=\"1\"} 0.06") && has(r#"model="their \"model\"""#));
    let step = server.get("/debug/steps?last=1").json()[0].take();
    assert_eq!([&step["sample_ns"], &step["profile"], &step["critical_path"]["mlp"]], [&Value::Null; 3]);
    assert_eq!(server.get("/debug/overview").json()["finding"]["headline"], "rank 1 is 3.0× slower, in forward");

    step_loop.send("load", json!({"running": 3, "waiting": 0}));
    wait_for("the load", || has("stepwatch_requests_running 3").then_some(()));
    assert!(!has("kv_cache_usage"));
}

#[test]
fn a_rank_that_hangs_falls_silent_or_dies_is_named() {
    let (server, address) = watch("--step-timeout 2s");
    assert_eq!(server.get("/health").text, "no engine has reported yet\n");
    let mut all = vec![Reporter::seated(&address, json!({})), Reporter::rank(&address, 0)];
    assert_eq!(server.get("/health").text, "rank 1 has not reported yet\n");
    all.push(Reporter::rank(&address, 1));

    let waiting = json!({"step": 5, "activity": "nccl", "collectives": 3});
    let done = json!({"step": 5, "done": true});
    let cases = [
        (vec![&waiting, &waiting], "every rank is stuck in nccl"),
        (vec![&done, &done], "the step loop is stuck in step 5"),
        (vec![&waiting], "rank 1 has stopped answering"),
    ];
    let computing = json!({"step": 5, "activity": "mlp", "collectives": 2});
    let behind = json!({"step": 4, "done": true});
    let more = [
        (vec![&computing, &waiting], "rank 0 is stuck in mlp"),
        (vec![&waiting, &behind], "rank 1 has not begun step 5"),
    ];
    for (positions, reason) in more.into_iter().chain(cases) {
        wait_for(reason, || {
            for (reporter, position) in all.iter_mut().zip([&json!({"step": 5})].into_iter().chain(positions.clone())) {
                reporter.send("alive", json!({"now": NOW, "position": position}));
            }
            (server.get("/health").text.trim() == reason).then_some(())
        });
    }
    assert_eq!([server.get("/health").status, server.get("/live").status], [503, 200]);

    let mut returned = Reporter::rank(&address, 1);
    returned.send("alive", json!({"now": NOW}));
    drop(all.remove(1));
    server.wait_for_log("rank 0 has died");
    assert_eq!(server.metric("engine_up"), 0.0);
    let events = server.get("/debug/events").json();
    assert!(events.as_array().unwrap().iter().any(|event| event["kind"] == "failure"), "{events}");
}

#[test]
fn a_bad_line_or_another_engine_is_refused_with_the_cause_and_harms_nobody() {
    let (server, address) = watch("");
    let mut step_loop = Reporter::seated(&address, json!({"ranks": 0}));
    step_loop.step(0, 9_999, 5_000, json!({}));
    server.wait_for_metric(r#"step_seconds_count{batch="1",kind="decode"}"#, 1);
    for (hello, words) in [
        (json!({"version": 2, "role": 7}), "reads version 1, not 2"),
        (json!({"role": "rank", "rank": 2}), "below `ranks`"),
        (json!({"ranks": 257}), "limit of 256"),
        (json!({"model": "m".repeat(5_000)}), "over 4 KiB"),
        (json!({"ranks": 0, "instance": "b"}), "another engine"),
    ] {
        Reporter::knock(&address, hello).assert_refused(words);
    }
    let mut browser = Reporter::open(&address);
    browser.write(b"GET / HTTP/1.1\r\n\r\n");
    browser.assert_refused("must be a hello");

    for (line, words) in [
        (b"{\"\x1b\xff\": 1}\n".to_vec(), "a bad line"),
        (br#"{"spans": {"step": 0, "spans": [["moe", 1]]}}"#.iter().chain(b"\n").copied().collect(), "use one of"),
        (br#"{"spans": {"step": 0, "spans": []}}"#.iter().chain(b"\n").copied().collect(), "only a rank"),
        (vec![b' '; (1 << 20) + 1], "over 1024 KiB"),
    ] {
        let mut frontend = Reporter::seated(&address, json!({"role": "frontend", "ranks": null, "instance": "f"}));
        frontend.write(&line);
        frontend.assert_refused(words);
    }
    step_loop.step(1, 9_999, 1, json!({}));
    server.wait_for_metric(r#"step_seconds_count{batch="1",kind="decode"}"#, 2);
    server.assert_probes_answer();
}

#[test]
fn several_engines_are_served_together_and_each_by_its_name() {
    let (server, address) = watch("");
    let mut loops = ["a b", "c"].map(|id| Reporter::seated(&address, json!({"ranks": 0, "engine": id})));
    for (step_loop, ms) in loops.iter_mut().zip([7_000, 1_000]) {
        step_loop.send("arrived", json!({"request": "k", "id": format!("order-{ms}"), "at": at(ms)}));
        step_loop.step(0, ms, 1, json!({}));
        step_loop.send("ended", json!({"request": "k", "at": at(9_000), "outcome": "stop"}));
    }
    let [first, second] = loops;
    first.leave();
    drop(second);
    server.wait_for_metric(r#"requests_total{engine="c",outcome="stop"}"#, 1);

    let engines_of = |route: &str| {
        let items = server.get(route).json();
        Vec::from_iter(items.as_array().unwrap().iter().map(|item| item["engine"].as_str().unwrap().to_owned()))
    };
    assert_eq!(engines_of("/debug/steps"), ["c", "a b"]);
    assert_eq!(engines_of("/debug/requests?last=9&engine=a%20b"), ["a b"]);
    assert_eq!(server.get("/debug/requests/order-1000").json()["engine"], "c");
    assert_eq!(server.get("/debug/overview?engine=c").json()["engine"], "c");
    assert_eq!(server.get("/debug/overview?engine=d").status, 404);
    assert_eq!(server.get("/health").text, "c: the step loop has died\n");
    assert_eq!(server.get("/debug/engines").json()[0]["health"], "the engine has stopped");
}

#[test]
fn requests_fail_with_their_engine() {
    let (server, address) = watch("--step-timeout 1s");
    let mut step_loop = Reporter::seated(&address, json!({"ranks": 0}));
    step_loop.send("arrived", json!({"request": "lost", "at": NOW}));
    wait_for("the arrival", || (server.get("/debug/requests/lost").status == 200).then_some(()));
    drop(step_loop);
    server.wait_for_outcomes("error", 1);
    assert_eq!(server.get("/debug/requests/lost").json()["factor"], "failed");
}

#[test]
fn listening_to_other_machines_needs_a_key() {
    assert_fails(&mut command("--listen 0.0.0.0:0"), &["--api-key"]);
    assert_fails(&mut command("--listen 7070"), &["HOST:PORT"]);
}

#[test]
fn a_rust_reporter_sends_a_digest_of_the_key_that_opens_no_route() {
    let wire = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut config = RemoteConfig::new(wire.local_addr().unwrap().to_string());
    config.api_key = Some("secret".to_owned());
    let _reporter = RemoteLoop::new(config, 0).unwrap();
    let hello = Reporter(BufReader::new(wire.accept().unwrap().0)).answer();
    // The example in docs/protocol.md.
    let sent = "35488709ec061779949df83dae9a509e625f87bf94b0954c628350463c0872ea";
    assert_eq!(hello["hello"]["key"], sent);

    let (watcher, _) = watch("--api-key secret");
    watcher.authorized(&format!("Bearer {sent}")).get("/debug/events").error(401);
    watcher.authorized("Bearer secret").get("/debug/events").json();
}

#[test]
fn pages_of_other_sites_cannot_read_a_watcher_with_no_key() {
    let (watcher, _) = watch("--allow-host proxy.example");
    assert_eq!(watcher.with_header("host", "shop.example").get("/debug/events").status, 403);
    assert_eq!(watcher.with_header("origin", "https://shop.example").get("/debug/events").status, 403);
    watcher.with_header("host", "proxy.example").get("/debug/events").json();
}

#[test]
fn a_paused_rank_is_named_and_a_paused_watcher_blames_nobody() {
    let (server, address) = watch("--slo itl<100ms@99% --step-timeout 1s");
    let mut step_loop = Reporter::seated(&address, json!({}));
    let mut ranks = [0, 1].map(|rank| Reporter::rank(&address, rank));
    step_loop.send("arrived", json!({"request": "k", "at": at(0)}));
    let mut started_ms = 0;
    for step in 0..20 {
        let pause_ms = if step == 15 { 2_000 } else { 0 };
        if pause_ms > 0 {
            ranks[1].send("stall", json!({"kind": "paused", "at": at(started_ms), "ns": pause_ms * MS}));
        }
        ranks[0].send("spans", json!({"step": step, "spans": [["mlp", 9 * MS], ["nccl", (pause_ms + 1) * MS]]}));
        ranks[1].send("spans", json!({"step": step, "spans": [["mlp", (pause_ms + 9) * MS], ["nccl", MS]]}));
        step_loop.step(step, started_ms, pause_ms + 10, json!({"decode": ["k"]}));
        started_ms += pause_ms + 10;
        step_loop.send("tokens", json!({"at": at(started_ms), "requests": ["k"]}));
    }
    step_loop.send("ended", json!({"request": "k", "at": at(started_ms), "outcome": "stop"}));
    server.wait_for_outcomes("stop", 1);
    let request = server.get("/debug/requests/k").json();
    assert!(request["explanation"].as_str().unwrap().contains("rank 1 was paused"), "{request}");

    let (server, address) = watch("--step-timeout 1s");
    let _step_loop = RemoteLoop::new(RemoteConfig::new(&address), 0).unwrap();
    server.wait_for_health(200);
    send_signal("STOP", server.pid());
    std::thread::sleep(Duration::from_secs(2));
    send_signal("CONT", server.pid());
    std::thread::sleep(Duration::from_millis(100));
    let events = server.get("/debug/events").json();
    assert!(events.as_array().unwrap().iter().all(|event| event["kind"] != "hang"), "{events}");
}
