//! A standard error that nobody reads.

use std::io::{BufRead, BufReader, Lines, PipeReader};

use serde_json::json;

use crate::client::{COMPLETIONS, Client, read_to_close, wait_for};
use crate::process::{Process, fixture, stepwatch};

const DROPPED: &str = "log_lines_dropped_total";

struct Unread {
    process: Process,
    client: Client,
    log: Lines<BufReader<PipeReader>>,
}

/// A server whose log has filled both its pipe and its queue.
fn overflowing(flags: &str) -> Unread {
    let (reader, writer) = std::io::pipe().unwrap();
    let flags = format!("--log-level debug {flags}");
    let process = Process::spawn(stepwatch("serve", fixture("qwen3"), &flags).stderr(writer));
    let mut log = BufReader::new(reader).lines();
    let address = log.find_map(|line| line.unwrap().split_once("listening on http://")?.1.parse().ok()).unwrap();
    let client = Client::new(address, "");
    client.wait_for_health(200);
    wait_for("a line to be dropped", || {
        // Each of these is logged.
        for _ in 0..200 {
            read_to_close(client.send_raw("not HTTP\r\n\r\n"));
        }
        (client.metric(DROPPED) > 0.0).then_some(())
    });
    Unread { process, client, log }
}

#[test]
fn requests_probes_restarts_and_sigterm_do_not_wait_for_the_log() {
    let mut server = overflowing("--inject panic,rank=0,step=1");
    server.client.post(COMPLETIONS, json!({"prompt": "a", "max_tokens": 4, "ignore_eos": true})).json();
    server.client.wait_for_metric("rank_restarts_total", 1);
    server.client.assert_probes_answer();
    server.process.terminate();
    assert_eq!(server.process.exit_code(), Some(0));
}

#[test]
fn a_failure_exits_though_it_cannot_be_printed() {
    let mut server = overflowing("--inject panic,rank=0,step=0 --max-restarts 0 --exit-grace 0s");
    let _request = server.client.send_and_wait(COMPLETIONS, &json!({"prompt": "a"}));
    assert_eq!(server.process.exit_code(), Some(1));
}

#[test]
fn a_log_that_is_read_again_says_how_many_lines_it_lacks() {
    let mut server = overflowing("");
    let count = |line: String| line.split_once("dropped ")?.1.split_once(" log lines")?.0.parse::<f64>().ok();
    let reported = server.log.find_map(|line| count(line.unwrap()));
    assert_eq!(reported, Some(server.client.metric(DROPPED)));
}
