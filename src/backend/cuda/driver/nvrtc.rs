//! Assembling a module's source from constants and the files in `kernels/`, and compiling it with NVRTC.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fmt::Write;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use super::library::{self, Result, functions};
use crate::backend::BackendError;

pub const WARP: usize = 32;
pub const BLOCK: usize = 128;
/// Threads that share a row of the residual stream, or a piece of a row of logits.
pub const WIDE_BLOCK: usize = 256;

/// These files of `kernels/`, one after another.
macro_rules! files {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name))),*)
    };
}
pub(crate) use files;

pub struct KernelSource(String);

impl KernelSource {
    /// Starts a source with the constants and headers that every module needs.
    pub fn new() -> Self {
        let constants = [("WARP", WARP), ("BLOCK", BLOCK), ("WIDE_BLOCK", WIDE_BLOCK)];
        Self(String::new()).with(&constants, files!("common.cuh", "hardware.cuh", "clock.cuh"))
    }

    pub fn with(mut self, constants: &[(&str, usize)], text: &str) -> Self {
        for (name, value) in constants {
            writeln!(self.0, "constexpr unsigned {name} = {value};").expect("strings take any text");
        }
        Self(self.0 + text)
    }

    pub fn with_floats(mut self, constants: &[(&str, f32)]) -> Self {
        for (name, value) in constants {
            writeln!(self.0, "constexpr float {name} = {value:e}f;").expect("strings take any text");
        }
        self
    }

    pub fn text(&self) -> &str {
        &self.0
    }
}

type Program = *mut c_void;
type Strings = *const *const c_char;

functions!(Functions {
    nvrtcVersion: fn(*mut c_int, *mut c_int) -> c_int,
    nvrtcGetErrorString: fn(c_int) -> *const c_char,
    nvrtcCreateProgram: fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    nvrtcCompileProgram: fn(Program, c_int, Strings) -> c_int,
    nvrtcGetCUBINSize: fn(Program, *mut usize) -> c_int,
    nvrtcGetCUBIN: fn(Program, *mut u8) -> c_int,
    nvrtcGetProgramLogSize: fn(Program, *mut usize) -> c_int,
    nvrtcGetProgramLog: fn(Program, *mut u8) -> c_int,
    nvrtcDestroyProgram: fn(*mut Program) -> c_int,
});

pub struct Nvrtc {
    functions: Functions,
    pub version: (i32, i32),
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(|| {
            Nvrtc::of(library::open_for_driver("libnvrtc", "CUDA's NVRTC (nvidia-cuda-nvrtc on PyPI)")?)
        });
        NVRTC.as_ref().map_err(Clone::clone)
    }

    pub fn of(library: libloading::Library) -> Result<Self> {
        let functions = Functions::of(library, "NVRTC")?;
        let mut version = (0, 0);
        // SAFETY: both pointers are to live integers.
        let status = unsafe { (functions.nvrtcVersion)(&mut version.0, &mut version.1) };
        let nvrtc = Self { functions, version };
        nvrtc.check(status).map(|()| nvrtc)
    }

    pub fn describe(&self) -> String {
        let (major, minor) = self.version;
        library::describe("NVRTC", format!("{major}.{minor}"), self.functions.nvrtcVersion as _)
    }

    /// The options that compile to machine code. Unlike PTX, that also runs on a driver a little older than NVRTC.
    pub fn options(&self, architecture: i32) -> Vec<String> {
        let mut options = vec![format!("--gpu-architecture=sm_{architecture}"), "--std=c++17".to_owned()];
        // Profilers and the sanitizer name source lines with it, but NVRTC 12.0 crashes.
        if self.version > (12, 0) {
            options.push("-lineinfo".to_owned());
        }
        options
    }

    pub fn compile(&self, source: &KernelSource, options: &[String]) -> Result<Vec<u8>> {
        let c_string = |text: &str| CString::new(text).expect("our text holds no NUL");
        let source = c_string(source.text());
        let options: Vec<CString> = options.iter().map(|option| c_string(option)).collect();
        let options: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let nvrtc = &self.functions;
        let mut program = null_mut();
        // SAFETY: the strings outlive the calls, and `program` is live until the last of them.
        unsafe {
            self.check((nvrtc.nvrtcCreateProgram)(
                &mut program,
                source.as_ptr(),
                c"stepwatch.cu".as_ptr(),
                0,
                null(),
                null(),
            ))?;
            let compiled = self.check((nvrtc.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr()));
            let cubin = compiled.and_then(|()| self.output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN));
            let log = self.output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).unwrap_or_default();
            self.check((nvrtc.nvrtcDestroyProgram)(&mut program))?;
            let log = String::from_utf8_lossy(&log);
            cubin.map_err(|error| BackendError::Fatal(format!("{error}: {}", log.trim_end_matches(['\0', '\n']))))
        }
    }

    /// # Safety
    /// `program` must be live, and `get` must write as many bytes as `get_size` says.
    unsafe fn output(
        &self,
        program: Program,
        get_size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
        get: unsafe extern "C" fn(Program, *mut u8) -> c_int,
    ) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the caller guarantees this call and the next.
        self.check(unsafe { get_size(program, &mut size) })?;
        let mut bytes = vec![0; size];
        // SAFETY: as above.
        self.check(unsafe { get(program, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }

    fn check(&self, status: c_int) -> Result {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC has a static string for every status.
        let name = unsafe { CStr::from_ptr((self.functions.nvrtcGetErrorString)(status)) };
        Err(BackendError::Fatal(name.to_string_lossy().into_owned()))
    }
}
