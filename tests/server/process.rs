//! Running the binary.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::client::{Client, wait_for};

/// Makes every step take 10 ms, so that [`endless`] requests outlast a test.
pub const SLOW: &str = "--inject slow,rank=0,phase=embed,us=10000";

pub fn endless() -> Value {
    json!({"prompt": [1, 2, 3], "max_tokens": 4000, "ignore_eos": true})
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn copy_of(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    copy
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// What transformers gave for one of a fixture's prompts.
pub fn reference(model: &str, case: &str) -> Value {
    let cases = read_json(&fixture(model).join("reference.json"))["cases"].take();
    cases.as_array().unwrap().iter().find(|found| found["name"] == case).unwrap().clone()
}

/// A greedy request for a reference case's 32 tokens.
pub fn greedy(case: &Value) -> Value {
    json!({"prompt": case["prompt_ids"], "max_tokens": 32, "temperature": 0, "return_token_ids": true})
}

/// The binary at the references' precision, cut off from the user's settings and from the Hub.
/// Flags are split at spaces, and override these settings.
pub fn stepwatch(command: &str, model: impl AsRef<Path>, flags: &str) -> Command {
    let mut binary = Command::new(env!("CARGO_BIN_EXE_stepwatch"));
    binary.arg(command).arg("--model").arg(model.as_ref()).args(flags.split_whitespace()).env_clear();
    binary.envs([("STEPWATCH_PRECISION", "f32"), ("STEPWATCH_THREADS", "1"), ("STEPWATCH_PORT", "0")]);
    // How many steps an answer takes would otherwise depend on the machine's speed.
    binary.env("STEPWATCH_SPECULATE", "off");
    binary.envs([("HF_HUB_OFFLINE", "1"), ("HF_HOME", env!("CARGO_TARGET_TMPDIR"))]);
    binary
}

/// `command`, as the last arguments of a program that sets something up and then runs it.
pub fn run_by(mut launcher: Command, command: &Command) -> Command {
    launcher.arg(command.get_program()).args(command.get_args());
    launcher.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    launcher
}

#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a command that must fail with one line, which must hold all of `words`.
#[track_caller]
pub fn assert_fails(command: &mut Command, words: &[&str]) {
    let output = command.env("STEPWATCH_LOG_LEVEL", "warn").output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

/// A child that is killed when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn terminate(&self) {
        send_signal("TERM", self.0.id());
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        wait_for("the exit", || self.0.try_wait().unwrap()).code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn send_signal(name: &str, pid: u32) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status().unwrap().success());
}

/// A running `stepwatch serve`.
pub struct Server {
    client: Client,
    process: Process,
    log: LogFile,
}

/// It is shown if the test fails.
struct LogFile(NamedTempFile);

impl Server {
    /// Serves a fixture and waits until it is ready.
    pub fn start(model: &str, flags: &str) -> Self {
        Self::listening(&mut stepwatch("serve", fixture(model), flags)).ready()
    }

    pub fn listening(command: &mut Command) -> Self {
        let log = LogFile(NamedTempFile::new().unwrap());
        let mut process = Process::spawn(command.stderr(log.0.reopen().unwrap()));
        let address = wait_for("the address", || {
            assert_eq!(process.0.try_wait().unwrap(), None, "the server exited");
            log.read().split_once("listening on http://")?.1.split_once(['\n', '"'])?.0.parse().ok()
        });
        Self { client: Client::new(address, ""), process, log }
    }

    pub fn ready(self) -> Self {
        self.wait_for_log("ready after");
        self
    }

    pub fn log(&self) -> String {
        self.log.read()
    }

    #[track_caller]
    pub fn wait_for_log(&self, words: &str) {
        wait_for(&format!("the log to say {words:?}"), || self.log().contains(words).then_some(()));
    }

    #[cfg(target_os = "linux")]
    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    /// The most memory that it has had resident.
    #[cfg(target_os = "linux")]
    pub fn peak_mib(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        kib.parse::<usize>().unwrap() >> 10
    }

    pub fn terminate(&self) {
        self.process.terminate();
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        self.process.exit_code()
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl LogFile {
    fn read(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.0.path()).unwrap()).into_owned()
    }
}

impl Drop for LogFile {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The server's log:\n{}", self.read());
        }
    }
}
