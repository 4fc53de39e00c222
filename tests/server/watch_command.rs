//! `stepwatch watch -- COMMAND`.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::client::wait_for;
use crate::process::{Process, Server, assert_fails, output_of, run_by, send_signal};

/// Connects as a step loop on descriptor 3, with one open request.
const REPORT: &str = r#"
    exec 3<>"/dev/tcp/${STEPWATCH_ADDR/:/\/}"
    echo '{"hello": {"version": 1, "role": "loop", "ranks": 0, "instance": "a", "now": 9000}}' >&3
    read -r _ <&3
    echo '{"arrived": {"request": "a", "id": "open", "at": 1000}}' >&3
"#;

fn watch(folder: &Path) -> Command {
    let mut binary = Command::new(env!("CARGO_BIN_EXE_stepwatch"));
    binary.args(["watch", "--port=0", "--listen=127.0.0.1:0", "--record=record"]).current_dir(folder);
    binary.env_clear().env("PATH", "/usr/bin:/bin");
    binary
}

fn watching(folder: &Path, script: &str) -> Command {
    let mut binary = watch(folder);
    binary.args(["--", "bash", "-c", script]);
    binary
}

fn recorded(folder: &Path) -> String {
    let files = fs::read_dir(folder.join("record")).unwrap();
    files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect()
}

fn wait_for_file(folder: &Path, name: &str) {
    wait_for(name, || folder.join(name).exists().then_some(()));
}

#[test]
fn the_command_gets_its_arguments_and_the_variables_and_neither_is_recorded() {
    let folder = TempDir::new().unwrap();
    let script = r#"echo "${STEPWATCH_ADDR%:*} $STEPWATCH_API_KEY $STEPWATCH_ENGINE $VLLM_PLUGINS $SGLANG_PLUGINS $0""#;
    let mut command = watch(folder.path());
    command
        .args(["--api-key=secret", "--name=gpu-7", "--", "bash", "-c", script, "--token=a secret;"])
        .env("VLLM_PLUGINS", "lora");
    command.env("SGLANG_PLUGINS", "own");
    assert_eq!(output_of(&mut command), "127.0.0.1 secret gpu-7 lora,stepwatch own,stepwatch --token=a secret;\n");
    assert!(!recorded(folder.path()).contains("secret"));
}

#[test]
fn the_watcher_exits_as_the_command_does_and_records_a_death_with_its_requests() {
    for (ending, code) in [("exit 7", 7), ("kill -KILL $$", 137)] {
        let folder = TempDir::new().unwrap();
        let output = watching(folder.path(), &format!("{REPORT} {ending}")).output().unwrap();
        assert_eq!(output.status.code(), Some(code));
        let record = recorded(folder.path());
        assert!(record.contains("has died") && record.contains(r#""factor":"failed""#), "{record}");
    }
}

#[test]
fn a_stop_that_was_asked_for_is_passed_on_and_is_no_death() {
    let folder = TempDir::new().unwrap();
    let script = format!("trap 'touch usr1' USR1; trap 'exit 3' TERM; {REPORT} touch up; while sleep 0.02; do :; done");
    let mut server = Server::listening(&mut watching(folder.path(), &script));
    wait_for_file(folder.path(), "up");
    server.wait_for_health(200);
    assert_eq!(server.metric("engine_starting"), 0.0);
    send_signal("USR1", server.pid());
    wait_for_file(folder.path(), "usr1");
    server.terminate();
    assert_eq!(server.exit_code(), Some(3));
    let record = recorded(folder.path());
    assert!(record.contains("the engine has stopped") && !record.contains(r#""failure""#), "{record}");
}

#[test]
fn an_engine_that_is_still_starting_says_so_and_outlives_its_watcher() {
    let folder = TempDir::new().unwrap();
    let script = "touch up; for _ in $(seq 3000); do [ -e go ] && break; sleep 0.02; done; echo >&2; touch outlived";
    let mut server = Server::listening(&mut watching(folder.path(), script));
    wait_for_file(folder.path(), "up");
    assert_eq!(["engine_up", "engine_starting"].map(|name| server.metric(name)), [0.0, 1.0]);
    send_signal("KILL", server.pid());
    assert_eq!(server.exit_code(), None);
    fs::write(folder.path().join("go"), "").unwrap();
    wait_for_file(folder.path(), "outlived");
}

#[test]
fn the_command_s_exit_is_seen_though_the_watcher_inherits_a_blocked_signal() {
    let folder = TempDir::new().unwrap();
    let mut launcher = Command::new("/usr/bin/env");
    launcher.arg("--block-signal=CHLD").current_dir(folder.path());
    let mut watcher = Process::spawn(&mut run_by(launcher, &watching(folder.path(), "exit 5")));
    assert_eq!(watcher.exit_code(), Some(5));
}

#[test]
fn the_command_keeps_the_limit_on_open_files_that_the_watcher_was_given() {
    let folder = TempDir::new().unwrap();
    let mut launcher = Command::new("/bin/sh");
    launcher.args(["-c", r#"ulimit -Sn 512 && exec "$@""#, "sh"]).current_dir(folder.path());
    assert_eq!(output_of(&mut run_by(launcher, &watching(folder.path(), "ulimit -Sn"))), "512\n");
}

#[test]
fn a_command_that_does_not_exist_is_named() {
    let folder = TempDir::new().unwrap();
    assert_fails(watch(folder.path()).args(["--", "vlmm", "serve"]), &["cannot run \"vlmm\"", "No such file"]);
}
