//! More connections than the server may have, and clients that never finish.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::json;

use crate::client::{COMPLETIONS, read_to_close, with};
use crate::process::{SLOW, Server, assert_fails, endless, fixture, run_by, stepwatch};

pub const HALF_A_HEAD: &str = "GET /live HTTP/1.1\r\nHo";
pub const HALF_A_BODY: &str = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{";
const PROBE: &str = "GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n";

/// A server that may open 256 files, by its soft limit (`-Sn`) or by both (`-n`). That allows 192
/// connections and 180 requests, and keeps these tests within their own limit.
fn with_256_files(ulimit: &str, flags: &str) -> Server {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &format!("ulimit {ulimit} 256 && exec \"$@\""), "sh"]);
    let flags = format!("--client-timeout 600s {flags}");
    Server::listening(&mut run_by(shell, &stepwatch("serve", fixture("qwen3"), &flags))).ready()
}

fn is_open(mut socket: &TcpStream) -> bool {
    socket.set_nonblocking(true).unwrap();
    socket.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// A connection that has had one answer and is kept alive.
pub fn kept_alive(server: &Server) -> TcpStream {
    let mut socket = server.send_raw(PROBE);
    let mut answer = Vec::new();
    while !answer.ends_with(b"ready\n") {
        let mut byte = [0];
        socket.read_exact(&mut byte).unwrap();
        answer.extend(byte);
    }
    socket
}

#[test]
fn the_soft_limit_on_open_files_is_raised() {
    let server = with_256_files("-Sn", "");
    let idle = [(); 260].map(|()| server.send_raw(""));
    server.assert_probes_answer();
    assert!(idle.iter().all(is_open));
}

#[test]
fn idle_connections_give_way_to_probes_and_requests_and_a_running_request_does_not() {
    let server = with_256_files("-n", &format!("{SLOW} --max-batch 2"));
    let running = server.send_and_wait(COMPLETIONS, &endless());
    server.wait_for_metric("requests_running", 1);
    let idle: Vec<_> = ["", HALF_A_HEAD].iter().cycle().take(260).map(|sent| server.send_raw(sent)).collect();
    server.assert_probes_answer();
    server.post(COMPLETIONS, json!({"prompt": "a", "max_tokens": 1})).json();
    assert!(is_open(&running));
    assert!(!is_open(&idle[0]));
    assert!(idle.iter().filter(|socket| is_open(socket)).count() <= 192);
}

#[test]
fn requests_beyond_the_connections_get_429_and_probes_answer() {
    let server = with_256_files("-n", &format!("{SLOW} --max-batch 1"));
    let streamed = with(&endless(), json!({"stream": true}));
    let bodies = [endless(), streamed];
    let open: Vec<_> = bodies.iter().cycle().take(180).map(|body| server.send_and_wait(COMPLETIONS, body)).collect();
    server.wait_for_metric("requests_waiting", 179);
    for _ in 0..80 {
        let refused = server.post(COMPLETIONS, endless());
        assert_eq!(refused.error(429)["type"], "rate_limit_error");
        assert_eq!(refused.headers["retry-after"], "1");
    }
    server.assert_probes_answer();
    server.wait_for_outcomes("rejected", 80);
    drop(open);
    server.wait_for_outcomes("cancelled", 180);
    server.post(COMPLETIONS, json!({"prompt": "a", "max_tokens": 1})).json();
}

#[test]
fn a_client_that_sends_too_little_is_closed_and_a_slow_answer_is_not() {
    let server = Server::start("qwen3", &format!("{SLOW} --client-timeout 1s"));
    let mut second_head = kept_alive(&server);
    second_head.write_all(HALF_A_HEAD.as_bytes()).unwrap();
    let silent = [server.send_raw(""), server.send_raw(HALF_A_HEAD), kept_alive(&server), second_head];
    let half_a_body = server.send_raw(HALF_A_BODY);

    // 150 steps of 10 ms outlast the timeout.
    server.post(COMPLETIONS, with(&endless(), json!({"max_tokens": 150}))).json();
    for socket in silent {
        assert_eq!(read_to_close(socket), "");
    }
    let answer = read_to_close(half_a_body);
    assert!(answer.starts_with("HTTP/1.1 408") && answer.contains("did not arrive within 1s"), "{answer}");
}

#[test]
fn a_client_that_never_reads_is_closed() {
    // Each chunk repeats the model's name, so this stream is 40 MB: more than sockets hold.
    let flags = format!("--client-timeout 1s --log-level debug --served-model-name {}", "m".repeat(100_000));
    let server = Server::start("qwen3", &flags);
    let deaf = server.send_and_wait(COMPLETIONS, &with(&endless(), json!({"max_tokens": 400, "stream": true})));
    server.wait_for_log("closed a connection: error writing");
    assert!(!read_to_close(deaf).contains("[DONE]"));
}

#[test]
fn limits_that_cannot_work_name_their_flags() {
    for (flag, value) in [("--max-connections", "1"), ("--client-timeout", "0s")] {
        assert_fails(stepwatch("serve", fixture("qwen3"), flag).arg(value), &[flag, "must be"]);
    }
}
