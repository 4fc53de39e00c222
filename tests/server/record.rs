//! `serve --record` and `stepwatch why`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::{COMPLETIONS, read_to_close, wait_for};
use crate::process::{SLOW, Server, assert_fails, endless, fixture, output_of, run_by, stepwatch};

const AWKWARD_ID: &str = r#"a/b?c%2F#d"e\f/.."#;

pub fn recording(folder: &Path, flags: &str) -> Command {
    let mut command = stepwatch("serve", fixture("qwen3"), flags);
    command.arg("--record").arg(folder);
    command
}

pub fn why(arguments: &[&str]) -> Command {
    let mut binary = Command::new(env!("CARGO_BIN_EXE_stepwatch"));
    binary.arg("why").args(arguments).env_clear().env("TZ", "UTC");
    binary
}

pub fn why_in(record: &Path, arguments: &[&str]) -> Command {
    let mut command = why(arguments);
    command.arg("--record").arg(record);
    command
}

#[track_caller]
pub fn json_of(command: &mut Command) -> Value {
    serde_json::from_str(&output_of(command.arg("--json"))).unwrap()
}

pub fn column<'a>(rows: &'a Value, key: &str) -> Vec<&'a str> {
    rows.as_array().unwrap().iter().map(|row| row[key].as_str().unwrap()).collect()
}

fn send(server: &Server, id: &str, body: &Value) -> std::net::TcpStream {
    let body = body.to_string();
    let headers = format!("X-Request-Id: {id}\r\nAuthorization: Bearer s3cret\r\nContent-Length: {}", body.len());
    server.send_raw(&format!(
        "POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{headers}\r\n\r\n{body}"
    ))
}

pub fn short() -> Value {
    json!({"prompt": "confidential words", "max_tokens": 3, "ignore_eos": true})
}

fn all_text(folder: &Path) -> String {
    fs::read_dir(folder).unwrap().map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect()
}

pub fn sample() -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("timing/tests/records/format-1")
}

#[test]
fn after_a_kill_the_record_explains_ended_and_running_requests_and_holds_no_secret() {
    let folder = TempDir::new().unwrap();
    let record = folder.path().join("the record");
    let mut command = recording(&record, &format!("{SLOW} --max-batch 1 --slo ttft<900ms@99% --api-key s3cret"));
    let server = Server::listening(command.envs([("HF_TOKEN", "s3cret"), ("STEPWATCH_MAX_QUEUE", "7")])).ready();
    assert!(read_to_close(send(&server, AWKWARD_ID, &short())).starts_with("HTTP/1.1 200"));
    let _hog = send(&server, "hog", &endless());
    server.wait_for_metric("requests_running", 1);
    let _victim = send(&server, "victim", &short());

    let url = server.url();
    let ended = json_of(&mut why(&[AWKWARD_ID, "--url", &url, "--api-key", "s3cret"]));
    assert_eq!((&ended["id"], &ended["output_tokens"]), (&json!(AWKWARD_ID), &json!(3)));
    let is_blamed = |line: &str| line.contains("\"victim\"") && line.contains("\"cause\":\"batch_full\"");
    wait_for("the waiting request's line", || all_text(&record).lines().any(is_blamed).then_some(()));
    drop(server);

    assert_eq!(json_of(&mut why_in(&record, &[AWKWARD_ID])), ended);
    let report = output_of(&mut why_in(&record, &["victim"]));
    for words in ["It had no token after", "queued_batch", "████", "its server was killed", "Raise --max-batch"]
    {
        assert!(report.contains(words), "{report}");
    }
    let digest = json_of(&mut why_in(&record, &["--since", "1h"]));
    assert_eq!(column(&digest["worst"], "id"), [AWKWARD_ID]);
    assert_eq!((&digest["requests"], &digest["unfinished"]), (&json!(3), &json!(2)));
    assert_eq!(column(&digest["events"], "kind"), ["start", "ready"]);
    let flags = digest["events"][0]["flags"].as_array().unwrap();
    for flag in ["--max-batch=1", "--max-queue=7", "--api-key=(hidden)"] {
        assert!(flags.contains(&json!(flag)), "{flags:?}");
    }
    assert!(["s3cret", "confidential"].iter().all(|secret| !all_text(&record).contains(secret)));
    assert_fails(&mut why(&["--url", &url]), &["cannot ask", "--record"]);
}

#[test]
fn each_turn_in_a_server_s_life_is_an_event() {
    let record = TempDir::new().unwrap();
    let mut server = Server::listening(&mut recording(record.path(), "--inject panic,rank=0,step=1")).ready();
    server.post(COMPLETIONS, short()).json();
    let live = wait_for("the rebuild's event", || {
        Some(json_of(&mut why(&["--url", &server.url()]))).filter(|live| live["events"][3].is_object())
    });
    assert!(column(&live["events"], "message")[2].contains("rank 0 failed"), "{live}");
    server.terminate();
    assert_eq!(server.exit_code(), Some(0));

    let hanging = "--inject hang,rank=0,step=1 --step-timeout 2s --exit-grace 0s";
    let mut server = Server::listening(&mut recording(record.path(), hanging)).ready();
    let _request = send(&server, "hung", &short());
    assert_eq!(server.exit_code(), Some(1));
    assert_fails(stepwatch("serve", record.path(), "").arg("--record").arg(record.path()), &["config.json"]);

    let digest = json_of(&mut why_in(record.path(), &[]));
    let lives = ["start ready restart ready drain stop", "start ready hang", "start failure"];
    assert!(column(&digest["events"], "kind").join(" ").starts_with(&lives.join(" ")), "{digest}");
    assert_eq!(json_of(&mut why_in(record.path(), &["hung"]))["outcome"], "error");
}

/// The server runs in a mount namespace of its own, with a small file system for its record.
#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_costs_no_request_and_its_losses_are_counted_and_told_of() {
    let disk = TempDir::new().unwrap();
    let with_full_disk = || {
        let mut launcher = Command::new("unshare");
        let script = r#"mount -t tmpfs -o size=64k none "$0" && head -c 64k /dev/zero > "$0/filler" && exec "$@""#;
        launcher.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(disk.path());
        launcher
    };
    if !with_full_disk().arg("true").status().is_ok_and(|status| status.success()) {
        return eprintln!("skipped: this system allows no mount namespace");
    }
    let mut command = run_by(with_full_disk(), &recording(disk.path(), ""));
    let server = Server::listening(command.env("PATH", std::env::var_os("PATH").unwrap())).ready();
    for _ in 0..5 {
        assert_eq!(server.post(COMPLETIONS, short()).json()["usage"]["completion_tokens"], 3);
    }
    wait_for("the count", || (server.metric("record_lines_dropped_total") >= 7.0).then_some(()));
    server.wait_for_log("cannot write the record: No space left");

    let its_disk = Path::new(&format!("/proc/{}/root", server.pid())).join(disk.path().strip_prefix("/").unwrap());
    fs::remove_file(its_disk.join("filler")).unwrap();
    read_to_close(send(&server, "afterwards", &short()));
    server.wait_for_log("the record is being written again");
    wait_for("the request's line", || all_text(&its_disk).contains("afterwards").then_some(()));
    let digest = json_of(&mut why_in(&its_disk, &[]));
    let told: f64 = digest["events"].as_array().unwrap().iter().filter_map(|event| event["lines"].as_f64()).sum();
    assert_eq!(told, server.metric("record_lines_dropped_total"));
    assert_eq!(digest["unreadable_lines"], 0);
}

#[test]
fn no_string_of_a_record_can_send_a_terminal_an_escape() {
    let mut text = String::new();
    for line in all_text(&sample()).lines() {
        let mut line: Value = serde_json::from_str(line).unwrap();
        for key in ["/id", "/outcome", "/missed/0", "/phase", "/explanation", "/tier", "/kind", "/message", "/flags/0"]
        {
            if let Some(value) = line.pointer_mut(key) {
                *value = json!("\x1b[2J\u{9b}\r\u{202e}x");
            }
        }
        text += &format!("{line}\n");
    }
    let record = TempDir::new().unwrap();
    fs::write(record.path().join("a.jsonl"), text).unwrap();

    let id = "\x1b[2J\u{9b}\r\u{202e}x";
    for arguments in [&[][..], &["--json"], &[id], &[id, "--json"], &[id, "--until", "2001-01-01"]] {
        let output = why_in(record.path(), arguments).output().unwrap();
        let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(shown.contains("[2J") && !shown.contains(['\x1b', '\u{9b}', '\r', '\u{202e}']), "{shown:?}");
    }
}

#[test]
fn mistakes_get_one_line_that_names_the_remedy() {
    let server = Server::start("qwen3", "--api-key s3cret");
    let url = server.url();
    let as_for_openai = format!("{}/v1/", url.trim_start_matches("http://"));
    assert_fails(&mut why(&["--url", &url]), &["wants a key", "--api-key"]);
    assert_fails(&mut why(&["--url", &url, "--api-key", "wrong"]), &["refuses this --api-key"]);
    assert_fails(
        &mut why(&["nobody", "--url", &as_for_openai, "--api-key", "s3cret"]),
        &["no request has the id nobody"],
    );
    assert_fails(&mut why(&["nobody", "--url", &format!("{url}/elsewhere")]), &["no stepwatch server"]);
    assert_fails(why_in(&sample(), &["nobody"]).env("STEPWATCH_URL", &url), &["no request", "the record"]);
    assert_fails(&mut why_in(&sample(), &["--since", "1m", "--until", "2m"]), &["is after --until"]);
    assert_fails(&mut why_in(&fixture("qwen3"), &[]), &["qwen3 is no record"]);

    let folder = TempDir::new().unwrap();
    assert_fails(
        &mut recording(folder.path(), "--record-limit 1kB"),
        &["record_limit is 1000 bytes", "(see --record-limit)"],
    );
    assert_fails(&mut recording(&fixture("qwen3/config.json"), ""), &["cannot keep a record in", "config.json"]);
}

#[test]
fn other_users_can_read_neither_the_record_nor_the_logs_whatever_the_umask() {
    let parent = TempDir::new().unwrap();
    let path = |name: &str| parent.path().join(name);
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let set_mode = |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    let record = path("new/record");
    let run = || {
        let mut serve = recording(&record, "");
        serve.arg("--access-log").arg(path("access.jsonl")).arg("--hdr-log").arg(path("steps.hlog"));
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"umask 0 && exec "$@""#, "sh"]);
        Server::listening(&mut run_by(shell, &serve)).ready();
    };
    run();
    let first = fs::read_dir(&record).unwrap().next().unwrap().unwrap().path();
    assert_eq!([mode(&path("new")), mode(&record)], [0o700; 2]);
    assert_eq!([mode(&first), mode(&path("access.jsonl")), mode(&path("steps.hlog"))], [0o600; 3]);

    // As an earlier version left them, beside a file that is not ours and a log that a group may read.
    let renamed = record.join("incident.jsonl");
    let notes = record.join("notes.jsonl");
    fs::copy(&first, &renamed).unwrap();
    fs::write(&notes, "{}\n").unwrap();
    for file in [&first, &renamed, &notes, &path("steps.hlog")] {
        set_mode(file, 0o644);
    }
    set_mode(&path("access.jsonl"), 0o640);
    run();
    assert_eq!([mode(&first), mode(&renamed), mode(&path("steps.hlog"))], [0o600; 3]);
    assert_eq!([mode(&notes), mode(&path("access.jsonl"))], [0o644, 0o640]);
}
