//! Loading NVIDIA's libraries, and translating the driver's errors.
//!
//! cudarc loads the driver. We load the others, because it looks first for names such as
//! `libnvrtc.so`, which only a toolkit has, and so passes over what the user put on the path.

use std::env;
use std::ffi::{CStr, c_void};
use std::fmt::Display;
use std::path::PathBuf;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

use crate::backend::BackendError;

/// The major versions of CUDA that we run on, newest first.
const MAJORS: [i32; 2] = [13, 12];

/// Declares a table of a library's functions, each named as its symbol is.
macro_rules! functions {
    ($table:ident { $($symbol:ident: fn($($parameter:ty),*) -> $result:ty,)* }) => {
        #[allow(non_snake_case)]
        struct $table {
            $($symbol: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $table {
            /// The library is never unloaded.
            fn of(library: libloading::Library, name: &str) -> Result<Self> {
                let library = std::mem::ManuallyDrop::new(library);
                let lacks = |symbol| BackendError::Fatal(format!("{name} is too old: it has no {symbol}"));
                // SAFETY: the types are those of the library's header.
                unsafe {
                    Ok(Self { $($symbol: *library.get(stringify!($symbol)).map_err(|_| lacks(stringify!($symbol)))?,)* })
                }
            }
        }
    };
}
pub(crate) use functions;

/// The newest version of CUDA that the driver runs, as (major, minor). cudarc panics on a missing
/// library or symbol, so this comes before any other call to it.
pub fn driver_version() -> Result<(i32, i32)> {
    // SAFETY: this loads NVIDIA's library, whose initialisers have no preconditions.
    if !unsafe { sys::is_culib_present() } {
        return Err(missing("libcuda.so.1", "the NVIDIA driver"));
    }
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    let major = version / 1000;
    let [.., oldest] = MAJORS;
    if major < oldest {
        return Err(BackendError::Fatal(format!("the NVIDIA driver is for CUDA {major}; {oldest} is needed")));
    }
    Ok((major, version % 1000 / 10))
}

pub fn describe_driver() -> Result<String> {
    let (major, minor) = driver_version()?;
    // SAFETY: the library is there, and the symbol is only looked up.
    let symbol = unsafe { sys::culib().get::<*const c_void>("cuInit") };
    Ok(describe("the driver for CUDA", format!("{major}.{minor}"), symbol.map_or(std::ptr::null(), |symbol| *symbol)))
}

/// A library's name and version, and the file that holds `symbol`.
pub fn describe(name: &str, version: impl Display, symbol: *const c_void) -> String {
    // SAFETY: `Dl_info` is plain data, and if `dladdr` succeeds it names a file that stays loaded.
    let file = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(symbol, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname).to_string_lossy())
    };
    // The link's target has the full version in its name.
    let file = PathBuf::from(file.unwrap_or_default().as_ref());
    format!("{name} {version} ({})", file.canonicalize().unwrap_or(file).display())
}

/// Loads `stem` for a major version that the driver runs.
pub fn open_for_driver(stem: &str, source: &str) -> Result<Library> {
    let newest = driver_version().map_or(MAJORS[0], |(major, _)| major);
    let files: Vec<_> =
        MAJORS.iter().filter(|&&major| major <= newest).map(|major| format!("{stem}.so.{major}")).collect();
    open(&files, source)
}

/// Loads the one of `files` that comes first on `LD_LIBRARY_PATH`, or else the first that the system has.
pub fn open(files: &[String], source: &str) -> Result<Library> {
    let path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).find_map(|folder| files.iter().find(|file| folder.join(file).exists()));
    // SAFETY: NVIDIA's libraries have no preconditions for loading.
    let load = |file: &String| unsafe { Library::new(file) };
    match on_path {
        Some(file) => load(file).map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            BackendError::Fatal(format!("cannot load {file} from LD_LIBRARY_PATH: {cause}"))
        }),
        None => files.iter().find_map(|file| load(file).ok()).ok_or_else(|| missing(&files.join(" or "), source)),
    }
}

fn missing(file: &str, source: &str) -> BackendError {
    BackendError::Fatal(format!("cannot load {file}: install {source}, or add its folder to LD_LIBRARY_PATH"))
}

pub type Result<T = (), E = BackendError> = std::result::Result<T, E>;

/// After these, every call on the context fails until the process ends.
const STICKY: [CUresult; 14] = [
    CUresult::CUDA_ERROR_ASSERT,
    CUresult::CUDA_ERROR_CONTAINED,
    CUresult::CUDA_ERROR_ECC_UNCORRECTABLE,
    CUresult::CUDA_ERROR_EXTERNAL_DEVICE,
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUresult::CUDA_ERROR_INVALID_PC,
    CUresult::CUDA_ERROR_LAUNCH_FAILED,
    CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
    CUresult::CUDA_ERROR_MPS_CLIENT_TERMINATED,
    CUresult::CUDA_ERROR_NVLINK_UNCORRECTABLE,
];

impl From<DriverError> for BackendError {
    fn from(error: DriverError) -> Self {
        let words = error.error_string().map(|words| words.to_string_lossy()).unwrap_or_default();
        let message = format!("{:?}: {words}", error.0);
        if STICKY.contains(&error.0) { Self::Fatal(message) } else { Self::Failed(message) }
    }
}
