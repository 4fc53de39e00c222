//! SIGTERM.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::{COMPLETIONS, joined, with};
use crate::connections::{HALF_A_BODY, HALF_A_HEAD, kept_alive};
use crate::process::{Process, SLOW, Server, endless, fixture, greedy, reference, run_by, send_signal, stepwatch};

#[test]
fn running_requests_finish_new_ones_are_refused_and_the_hdr_log_is_written() {
    let folder = TempDir::new().unwrap();
    let case = reference("qwen3", "len17");
    let hdr_log = folder.path().join("latency.hlog");
    let mut command = stepwatch("serve", fixture("qwen3"), &format!("{SLOW} --drain-timeout 600s"));
    let mut server = Server::listening(command.arg("--hdr-log").arg(&hdr_log)).ready();
    let keeps_it_draining = server.stream(COMPLETIONS, &endless());
    let stream = server.stream(COMPLETIONS, &greedy(&case));
    server.terminate();

    assert!(server.wait_for_health(503).contains("draining"));
    assert_eq!(server.get("/live").status, 200);
    server.post(COMPLETIONS, endless()).error(503);
    assert_eq!(joined(&stream.collect::<Vec<_>>(), "/choices/0/token_ids"), case["output_ids"]);
    drop(keeps_it_draining);
    assert_eq!(server.exit_code(), Some(0));
    assert!(std::fs::read_to_string(hdr_log).unwrap().contains("Tag=ttft,"));
}

#[test]
fn at_the_deadline_requests_end_with_an_error() {
    let mut server = Server::start("qwen3", &format!("{SLOW} --drain-timeout 200ms"));
    let stream = server.stream(COMPLETIONS, &endless());
    server.terminate();
    let last: Value = stream.last().unwrap();
    assert_eq!(last["error"]["type"], "server_error", "{last}");
    assert_eq!(server.exit_code(), Some(0));
}

#[test]
fn half_sent_requests_and_idle_connections_do_not_delay_the_exit() {
    let mut server = Server::start("qwen3", "--drain-timeout 600s --client-timeout 600s");
    let mut second_head = kept_alive(&server);
    second_head.write_all(HALF_A_HEAD.as_bytes()).unwrap();
    let _unfinished = ["", HALF_A_HEAD, HALF_A_BODY].map(|sent| server.send_raw(sent));
    let _idle = kept_alive(&server);
    server.terminate();
    assert_eq!(server.exit_code(), Some(0));
}

#[test]
fn a_drain_timeout_may_be_in_minutes_or_hours_and_one_beyond_the_clock_is_refused_at_the_start() {
    for time in ["5m", "8760h"] {
        let mut server = Server::start("qwen3", &format!("--drain-timeout {time} --client-timeout {time}"));
        assert_eq!(server.get("/live").status, 200);
        server.terminate();
        assert_eq!(server.exit_code(), Some(0));
    }
    for flag in ["--drain-timeout", "--step-timeout", "--exit-grace", "--client-timeout"] {
        let output = stepwatch("serve", "missing", &format!("{flag} 10000000000000000000s")).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2), "{message}");
        assert!(message.contains(flag) && message.contains("too long"), "{message}");
    }
}

#[test]
fn a_second_signal_stops_at_once() {
    let mut server = Server::start("qwen3", &format!("{SLOW} --drain-timeout 600s"));
    let _running = server.send_and_wait(COMPLETIONS, &with(&endless(), json!({"stream": true})));
    server.wait_for_metric("requests_running", 1);
    server.terminate();
    server.wait_for_health(503);
    server.terminate();
    assert_eq!(server.exit_code(), Some(143));
}

#[test]
fn a_hang_during_the_drain_is_still_a_failure() {
    let flags = "--inject hang,rank=0,step=1 --step-timeout 3s --drain-timeout 600s --exit-grace 0s";
    let mut server = Server::start("qwen3", flags);
    let _running = server.stream(COMPLETIONS, &endless());
    server.terminate();
    assert_eq!(server.exit_code(), Some(1));
}

#[test]
#[ignore = "needs `unshare` and user namespaces"]
fn every_command_stops_on_a_signal_as_pid_1() {
    let hang = "--inject hang,rank=0,step=0";
    for (command, flags, signal, code) in [
        ("generate", "Hi", "TERM", 143),
        ("generate", "Hi", "INT", 130),
        ("bench", "", "TERM", 143),
        ("serve", "", "INT", 0),
    ] {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--pid", "--kill-child"]);
        let mut command = run_by(unshare, &stepwatch(command, fixture("qwen3"), &format!("{hang} {flags}")));
        let mut process = Process::spawn(command.stderr(Stdio::piped()));
        // Each command logs a line once it has started.
        let mut log = BufReader::new(process.0.stderr.take().unwrap()).lines();
        let first_line = log.next().unwrap().unwrap();
        assert!(first_line.contains("INFO"), "{first_line}");
        let child = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", process.0.id())).unwrap();
        send_signal(signal, child.trim().parse().unwrap());
        assert_eq!(process.exit_code(), Some(code), "{command:?}");
    }
}
