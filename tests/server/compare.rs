//! `stepwatch compare`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::COMPLETIONS;
use crate::process::{Server, assert_fails, fixture, output_of, stepwatch};

const SLOW_MLP: &str = "--inject slow,rank=0,phase=mlp,us=30000";

fn compare(before: &Path, after: &Path, flags: &str) -> Command {
    let mut binary = Command::new(env!("CARGO_BIN_EXE_stepwatch"));
    binary.arg("compare").args([before, after]).args(flags.split_whitespace()).env_clear();
    binary
}

/// The figures that have this verdict.
fn judged(before: &Path, after: &Path, verdict: &str) -> Vec<String> {
    let changes: Vec<Value> = serde_json::from_str(&output_of(&mut compare(before, after, "--json"))).unwrap();
    changes
        .iter()
        .filter(|change| change["verdict"] == verdict)
        .map(|change| change["figure"].as_str().unwrap().into())
        .collect()
}

fn saved(folder: &TempDir, name: &str, text: impl ToString) -> PathBuf {
    fs::write(folder.path().join(name), text.to_string()).unwrap();
    folder.path().join(name)
}

#[test]
fn a_slower_phase_is_named_and_fails_a_job_only_when_asked_to() {
    let folder = TempDir::new().unwrap();
    let bench =
        |flags| output_of(&mut stepwatch("bench", fixture("qwen3"), &format!("--json --batch 1 --steps 9 {flags}")));
    let before = saved(&folder, "before.json", bench(""));
    let after = saved(&folder, "after.json", bench(SLOW_MLP));
    let worse = judged(&before, &after, "worse");
    assert!(["step", "mlp"].iter().all(|figure| worse.contains(&figure.to_string())), "{worse:?}");
    assert_fails(&mut compare(&before, &after, "--fail-on-regression"), &["a regression in", "step of batch 1"]);
    assert!(output_of(&mut compare(&after, &before, "--fail-on-regression")).ends_with("There is no regression.\n"));
    assert_fails(&mut compare(&before, &fixture("qwen3/config.json"), ""), &["config.json", "neither"]);
}

#[test]
fn a_change_within_the_spread_or_the_tolerance_is_noise() {
    let folder = TempDir::new().unwrap();
    let run = |name, p50: u64, spread: u64| {
        saved(&folder, name, json!([{"batch": 1, "step_p50_ns": p50, "spread": {"step_p50_ns": spread}}]))
    };
    let before = run("before", 1_000, 5);
    assert_eq!(judged(&before, &run("steady", 1_200, 5), "worse"), ["step"]);
    assert_eq!(judged(&before, &run("slight", 1_090, 5), "within_noise"), ["step"]);
    assert_eq!(judged(&before, &run("noisy", 1_200, 500), "within_noise"), ["step"]);
}

#[test]
fn two_records_differ_by_phase_and_by_part_and_a_record_can_be_replayed() {
    let [before, after] = ["", SLOW_MLP].map(|flags| {
        let folder = TempDir::new().unwrap();
        let mut server =
            Server::listening(stepwatch("serve", fixture("qwen3"), flags).arg("--record").arg(folder.path())).ready();
        for _ in 0..3 {
            server.post(COMPLETIONS, json!({"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": true})).json();
        }
        server.terminate();
        assert_eq!(server.exit_code(), Some(0));
        folder
    });
    let worse = judged(before.path(), after.path(), "worse");
    assert!(["e2e", "decode", "step", "mlp"].iter().all(|figure| worse.contains(&figure.to_string())), "{worse:?}");
    let replayed = output_of(stepwatch("bench", fixture("qwen3"), "--trace").arg(before.path()));
    assert!(replayed.starts_with("3 requests at"), "{replayed}");
}
