//! `stepwatch whatif`, on the record of a real server.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::COMPLETIONS;
use crate::process::{Server, assert_fails, fixture, output_of, stepwatch};

#[test]
fn what_a_server_records_is_enough_to_replay_it_under_other_settings() {
    let folder = TempDir::new().unwrap();
    let mut serve = stepwatch("serve", fixture("qwen3"), "--max-batch 1 --name a --slo ttft<1h@99%");
    let mut server = Server::listening(serve.arg("--record").arg(folder.path())).ready();
    for first in 0..8 {
        let body = json!({"prompt": [first, 2, 3], "max_tokens": 8, "n": 2, "ignore_eos": true});
        server.post(COMPLETIONS, body).json();
    }
    server.terminate();
    assert_eq!(server.exit_code(), Some(0));

    let whatif = |flags: &str| {
        let mut binary = Command::new(env!("CARGO_BIN_EXE_stepwatch"));
        binary.args(["whatif", "--record"]).arg(folder.path()).args(flags.split_whitespace()).env_clear();
        binary
    };
    let answer: Value = serde_json::from_str(&output_of(&mut whatif("--json --set --max-num-seqs=2"))).unwrap();
    assert_eq!([&answer["requests"], &answer["engines"]], [&json!(8), &json!(["a"])]);
    assert_eq!(answer["changed"]["set"], json!({"max-batch": 2}));
    assert!(["recorded", "simulated", "changed"].iter().all(|key| answer[key]["goodput"] == 1.0), "{answer}");
    assert_eq!([&answer["changed"]["low"], &answer["changed"]["high"]], [1.0, 1.0]);
    // The second choice no longer waits for the first.
    let [before, after] = ["simulated", "changed"].map(|key| answer[key]["ttft_p50_ns"].as_u64().unwrap());
    assert!(after < before, "{answer}");

    assert!(output_of(&mut whatif("")).starts_with("No request missed an SLO"));
    assert_fails(&mut whatif("--until 2020-01-01"), &["no request until 2020-01-01"]);
}
