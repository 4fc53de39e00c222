//! The binary, on a machine whose NVIDIA libraries are the stand-ins.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use crate::model::odd_hybrid;
use crate::stand_in::{OLD_DEVICE, STAND_IN};

fn stepwatch(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stepwatch"));
    command.args(arguments.split(' ')).env("LD_LIBRARY_PATH", &STAND_IN.folder).env("XDG_CACHE_HOME", &STAND_IN.folder);
    command
}

fn shape() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), odd_hybrid().to_string()).unwrap();
    folder
}

fn report(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

pub fn auto_takes_a_gpu_that_passes_and_otherwise_says_why() {
    let shape = shape();
    for (flags, gpus, chosen, reason) in [
        ("", "2", "1 × cuda:1", "the self-test failed in the clock"),
        ("", "1", "1 × cpu", "the self-test failed in the clock"),
        (" --tp 2", "1", "2 × cpu", "2 are needed, and the driver sees 1"),
        (" --threads 1", "2", "1 × cpu", "--threads is for the CPU"),
        (" --precision f32", "2", "1 × cpu", "--precision f32 is for the CPU"),
        (" --kernels portable", "2", "1 × cpu", "--kernels is for the CPU"),
    ] {
        let mut command = stepwatch(&format!("generate a --random-weights --max-tokens 2 --step-tokens 8{flags}"));
        command.arg("--model").arg(shape.path()).env("STAND_IN_DEVICES", gpus).env("STAND_IN_BREAK", "measure_tick");
        let output = command.output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(chosen), "{flags}: {output:?}");
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(log.contains(reason), "{flags}: {log}");
        assert_eq!(log.contains("libcublas.so.13"), reason.contains("self-test"), "{flags}: {log}");
    }
}

pub fn check_reports_a_card_and_says_that_one_cannot_try_a_collective() {
    let output = stepwatch("check --json").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let cuda = &report(&output)["cuda"];
    assert_eq!(cuda["devices"][0], "cuda:0 (host stand-in), compute capability 9.0, 1.00 GiB");
    let texts = |list: &Value, pointer: &str| -> Vec<String> {
        list.as_array()
            .unwrap()
            .iter()
            .map(|item| item.pointer(pointer).unwrap().as_str().unwrap().to_owned())
            .collect()
    };
    let libraries = texts(&cuda["libraries"], "");
    let versions: Vec<_> = libraries.iter().map(|library| library.split(" (/").next().unwrap()).collect();
    assert_eq!(versions, ["the driver for CUDA 13.0", "NVRTC 13.0", "cuBLAS 13.0.0", "NCCL 2.28.0"]);
    let operations =
        ["the clock", "the embedding and the head", "sampling", "the MLP", "attention", "DeltaNet", "NCCL"];
    assert_eq!(texts(&cuda["passed"], "/operation"), operations);
    assert!(texts(&cuda["passed"], "/result")[6].contains("no collective was launched"));
    assert!(cuda["timer_tick_ns"].as_u64().unwrap() > 0);
    assert!(cuda["bandwidth_bytes_per_second"].as_f64().unwrap().is_normal());
}

/// A folder with copies of the stand-ins, each as (its name, the copy's).
fn folder_of(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, copy) in files {
        fs::copy(STAND_IN.folder.join(name), folder.path().join(copy)).unwrap();
    }
    folder
}

/// The card is too old, which ends the check once the libraries are known.
fn check_libraries(path: &[&Path], driver: &str) -> Value {
    let mut command = stepwatch(&format!("check --json --device cuda:{OLD_DEVICE}"));
    let output = command
        .env("LD_LIBRARY_PATH", std::env::join_paths(path).unwrap())
        .env("STAND_IN_DRIVER", driver)
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    report(&output)["cuda"].take()
}

pub fn the_users_libraries_win_over_a_toolkits_unless_the_driver_is_too_old_for_them() {
    let older = folder_of(&[("libnvrtc.so.13", "libnvrtc.so.12"), ("libcublas.so.13", "libcublas.so.12")]);
    let toolkit = folder_of(&[("libnvrtc.so.13", "libnvrtc.so"), ("libcublas.so.13", "libcublas.so")]);
    let newer = &*STAND_IN.folder;
    for (path, driver, major) in [
        ([older.path(), toolkit.path(), newer], "13000", 12),
        ([toolkit.path(), newer, older.path()], "13000", 13),
        ([toolkit.path(), newer, older.path()], "12080", 12),
    ] {
        let libraries = check_libraries(&path, driver)["libraries"].to_string();
        for stem in ["libnvrtc", "libcublas"] {
            assert!(libraries.contains(&format!("/{stem}.so.{major})")), "with the driver {driver}: {libraries}");
        }
    }
}
