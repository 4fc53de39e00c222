//! Builds the stand-in libraries of `stand_in/` and loads them in place of NVIDIA's.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use libloading::Library;

const SOURCES: &str = "tests/cuda/stand_in";

/// The stand-in's devices: 0 to 3 are for any test, and this one is too old.
pub const OLD_DEVICE: usize = 15;

/// It has 80 GiB, where the others have one.
pub const LARGE_DEVICE: usize = 14;

/// A device that no other test uses, for a test that counts, breaks or holds up something on it.
pub fn private_device() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(OLD_DEVICE + 1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub struct StandIn {
    /// Named after the sources, so that kernels compiled against an older `device.h` are not reused.
    pub folder: PathBuf,
    driver: Library,
    nccl: Library,
    _others: [Library; 2],
}

/// A library that is already loaded answers to its soname, so the backend finds these unchanged.
pub static STAND_IN: LazyLock<StandIn> = LazyLock::new(|| {
    let mut files: Vec<PathBuf> = fs::read_dir(SOURCES).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let mut hasher = DefaultHasher::new();
    files.iter().for_each(|file| fs::read(file).unwrap().hash(&mut hasher));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("stand-in-{:016x}", hasher.finish()));
    fs::create_dir_all(&folder).unwrap();
    StandIn {
        driver: load(&folder, "cuda", "libcuda.so"),
        nccl: load(&folder, "nccl", "libnccl.so.2"),
        _others: [load(&folder, "nvrtc", "libnvrtc.so.13"), load(&folder, "cublas", "libcublas.so.13")],
        folder,
    }
});

fn load(folder: &Path, source: &str, soname: &str) -> Library {
    let path = folder.join(soname);
    if !path.exists() {
        let unfinished = tempfile::NamedTempFile::new_in(folder).unwrap().into_temp_path();
        let mut compiler = Command::new("g++");
        compiler.args(["-std=c++17", "-O2", "-Wall", "-Werror", "-fopenmp-simd", "-shared", "-fPIC", "-pthread"]);
        compiler.arg(format!("{SOURCES}/{source}.cpp")).arg(format!("-Wl,-soname,{soname}"));
        compiler.args((source != "cuda").then(|| folder.join("libcuda.so"))).arg("-o").arg(&unfinished);
        assert!(compiler.status().expect("g++ is installed").success(), "{source}.cpp does not compile");
        unfinished.persist(&path).unwrap();
    }
    // SAFETY: the stand-ins' initialisers only make empty containers.
    unsafe { Library::new(path) }.unwrap()
}

impl StandIn {
    /// Makes every later call on `device` fail with the driver's error `code`.
    pub fn poison(&self, device: usize, code: c_int) {
        set(&self.driver, "stand_in_poison", device, code);
    }

    /// As another process would.
    pub fn take_bytes(&self, device: usize, bytes: c_int) {
        set(&self.driver, "stand_in_take_bytes", device, bytes);
    }

    /// While this is set, no capture on `device` can end.
    pub fn hold_captures(&self, device: usize, holds: bool) {
        set(&self.driver, "stand_in_hold_captures", device, holds.into());
    }

    /// Makes NCCL report the asynchronous error `code` on `device`, once.
    pub fn break_link(&self, device: usize, code: c_int) {
        set(&self.nccl, "stand_in_break_link", device, code);
    }

    /// From now on, NCCL finishes no call on `device`.
    pub fn stall_link(&self, device: usize) {
        set(&self.nccl, "stand_in_stall_link", device, 1);
    }

    /// Makes the kernel `name` do nothing on `device`.
    pub fn break_kernel(&self, device: usize, name: &str) {
        // SAFETY: this is the function's type in cuda.cpp.
        let function = unsafe { self.driver.get::<extern "C" fn(c_int, *const c_char)>("stand_in_break_kernel") };
        function.unwrap()(device as c_int, CString::new(name).unwrap().as_ptr());
    }

    /// The kernels that were loaded on `device` and never launched.
    pub fn idle_kernels(&self, device: usize) -> String {
        // SAFETY: this is the function's type in cuda.cpp, and its string lasts until this thread's next call.
        unsafe {
            let function = self.driver.get::<extern "C" fn(c_int) -> *const c_char>("stand_in_idle_kernels");
            CStr::from_ptr(function.unwrap()(device as c_int)).to_str().unwrap().trim().to_owned()
        }
    }

    pub fn graph_launches(&self, device: usize) -> usize {
        count(&self.driver, "stand_in_graph_launches", device)
    }

    /// The kernels, products and collectives in the graph that was launched last.
    pub fn last_graph_nodes(&self, device: usize) -> usize {
        count(&self.driver, "stand_in_last_graph_nodes", device)
    }

    pub fn open_captures(&self, device: usize) -> usize {
        count(&self.driver, "stand_in_open_captures", device)
    }

    pub fn used_bytes(&self, device: usize) -> usize {
        count(&self.driver, "stand_in_used_bytes", device)
    }

    /// How often a communicator was started while an earlier one still held its memory.
    pub fn starts_during_aborts(&self, device: usize) -> usize {
        count(&self.nccl, "stand_in_starts_during_aborts", device)
    }
}

fn set(library: &Library, function: &str, device: usize, value: c_int) {
    // SAFETY: this is the type of every function that it is called with.
    unsafe { library.get::<extern "C" fn(c_int, c_int)>(function) }.unwrap()(device as c_int, value);
}

fn count(library: &Library, function: &str, device: usize) -> usize {
    // SAFETY: this is the type of every function that it is called with.
    unsafe { library.get::<extern "C" fn(c_int) -> usize>(function) }.unwrap()(device as c_int)
}

/// `on_gpu rehearse` reads the folder from this test's output.
#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "needs g++"]
fn external_stand_ins_build() {
    assert!(STAND_IN.folder.join("libcuda.so").exists());
    println!("stand-ins: {}", STAND_IN.folder.display());
}
