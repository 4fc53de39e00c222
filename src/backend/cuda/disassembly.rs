//! What NVIDIA's own compiler makes of the kernels. Its tools run without a GPU.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::clock::Timer;
use super::collectives::Exchange;
use super::driver::{KernelSource, Nvrtc};
use super::pass::{experts_source, model_source};
use crate::Model;

/// Where PyPI's packages from NVIDIA are installed.
fn packages() -> PathBuf {
    let nvrtc = std::env::var("STEPWATCH_NVRTC").expect("STEPWATCH_NVRTC names the folder nvidia/cu13/lib");
    Path::new(&nvrtc).join("../..")
}

fn nvrtc(folder: &str, (major, minor): (i32, i32)) -> Nvrtc {
    // SAFETY: NVIDIA's libraries have no preconditions for loading.
    let load = |file: String| unsafe { libloading::Library::new(packages().join(folder).join(file)) }.unwrap();
    // Once loaded by path, NVRTC finds it by name.
    std::mem::forget(load(format!("libnvrtc-builtins.so.{major}.{minor}")));
    let nvrtc = Nvrtc::of(load(format!("libnvrtc.so.{major}"))).unwrap();
    assert_eq!(nvrtc.version, (major, minor));
    nvrtc
}

fn source_for(shape: &str) -> KernelSource {
    model_source(Model::random(shape).unwrap().config())
}

/// Fails on a register spill. The compiler itself fails on too much shared memory.
fn compile(nvrtc: &Nvrtc, source: &KernelSource, architecture: i32) -> Vec<u8> {
    let mut options = nvrtc.options(architecture);
    options.extend(["-Xptxas=--warn-on-spills", "-Xptxas=--warning-as-error"].map(str::to_owned));
    nvrtc.compile(source, &options).unwrap_or_else(|error| panic!("{error}"))
}

/// Each instruction's name, such as `LDG.E.128`, in order.
fn instructions(cubin: &Path, kernel: &str) -> Vec<String> {
    let tools = packages().join("cu13/bin");
    let mut cuobjdump = Command::new(tools.join("cuobjdump"));
    let output = cuobjdump.args(["-sass", "-fun", kernel]).arg(cubin).env("NVDISASM_PATH", tools).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let lines = text.lines().filter(|line| line.contains(';'));
    let names = lines.filter_map(|line| line.split_whitespace().skip(1).find(|word| !word.starts_with('@')));
    names.map(|name| name.trim_end_matches(';').to_owned()).collect()
}

/// The most `load`s that are issued with no arithmetic or branch between them.
fn loads_in_flight(instructions: &[String], load: &str) -> usize {
    let runs = instructions.split(|name| ["FFMA", "HMMA", "BRA", "BAR"].iter().any(|end| name.starts_with(end)));
    runs.map(|run| run.iter().filter(|name| *name == load).count()).max().unwrap_or(0)
}

#[test]
#[ignore = "needs NVIDIA's tools from PyPI, found by STEPWATCH_NVRTC"]
fn external_nvrtc_keeps_wide_loads_in_flight_and_uses_the_tensor_cores() {
    let cubin = tempfile::NamedTempFile::new().unwrap();
    let source = source_for("benches/shapes/qwen3.5-0.8b");
    std::fs::write(&cubin, compile(&nvrtc("cu13/lib", (13, 0)), &source, 90)).unwrap();
    let of = |kernel: &str| instructions(cubin.path(), kernel);

    for product in ["project", "project_gated", "project_back"] {
        for (tokens, min_loads) in [(1, 8), (4, 4)] {
            // Only the weights come through the read-only cache once the norm's last barrier is passed.
            let instructions = of(&format!("{product}_{tokens}"));
            let after_norm = instructions.rsplit(|name| name.starts_with("BAR")).next().unwrap();
            let loads = loads_in_flight(after_norm, "LDG.E.128.CONSTANT");
            assert!(loads >= min_loads, "{product}_{tokens} has {loads} loads of weights in flight");
        }
    }
    assert!(loads_in_flight(&of("delta_decode"), "LDG.E.128") >= 8);

    let attend = of("attend");
    assert!(loads_in_flight(&attend, "LDG.E.128") >= 8);
    assert_eq!(attend.iter().filter(|name| *name == "HMMA.16816.F32.BF16").count(), 2 * 2 * 256 / 16);
    // The last block must fence, and must not read the others' results through the read-only cache.
    let arrival = attend.iter().position(|name| name.starts_with("ATOMG.E.INC")).unwrap();
    let (before, after) = attend.split_at(arrival);
    assert!([before, after].iter().all(|part| part.iter().any(|name| name.starts_with("MEMBAR"))));
    assert!(!after.iter().any(|name| name.starts_with("LDG") && name.ends_with("CONSTANT")));
}

#[test]
#[ignore = "needs NVIDIA's tools from PyPI, found by STEPWATCH_NVRTC"]
fn external_nvrtc_of_the_oldest_version_compiles_every_kernel_for_the_oldest_card() {
    let nvrtc = nvrtc("cuda_nvrtc/lib", (12, 0));
    for source in [source_for("benches/shapes/qwen3.5-27b"), experts_source(), Timer::source(), Exchange::source(2)] {
        assert!(compile(&nvrtc, &source, 80).starts_with(b"\x7fELF"));
    }
}

#[test]
#[ignore = "needs NVIDIA's tools from PyPI, found by STEPWATCH_NVRTC"]
fn external_nvrtc_makes_the_progress_mark_visible_to_the_host_before_a_spin() {
    let cubin = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&cubin, compile(&nvrtc("cu13/lib", (13, 0)), &Timer::source(), 90)).unwrap();
    let spin = instructions(cubin.path(), "spin");
    let first = |start: &str| spin.iter().position(|name| name.starts_with(start) && name.ends_with(".SYS"));
    let store = first("ST").expect("the mark is stored with system scope");
    let fence = first("MEMBAR").expect("there is a fence with system scope");
    let sleep = spin.iter().position(|name| name == "NANOSLEEP").unwrap();
    assert!(store < fence && fence < sleep, "{spin:?}");
}
