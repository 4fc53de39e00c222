//! Compiling kernels with NVRTC, and keeping the result on disk.

use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{env, fs, io};

use cudarc::driver::CudaModule;
use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::{Ptx, sys};

use super::error::{Result, missing_library};
use super::gpu::{Gpu, driver_version};
use crate::backend::BackendError;

const OLDEST_NVRTC: i32 = 12;

pub fn default_cache() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(chosen.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("stepwatch/kernels"))
}

/// Comes before any other call to NVRTC, since cudarc panics on a missing library.
pub fn nvrtc_version() -> Result<(i32, i32)> {
    // SAFETY: this loads NVIDIA's library, whose initialisers have no preconditions.
    if !unsafe { sys::is_culib_present() } {
        return Err(missing_library("libnvrtc.so.13 or .12", "CUDA's NVRTC (nvidia-cuda-nvrtc on PyPI)"));
    }
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: both pointers are to live integers.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(failed)?;
    if major < OLDEST_NVRTC {
        return Err(BackendError::Fatal(format!("NVRTC is version {major}.{minor}; {OLDEST_NVRTC} is needed")));
    }
    Ok((major, minor))
}

/// Loads `source` as machine code for this card. Unlike PTX, that also runs on a driver that is a
/// few minor versions older than NVRTC.
pub fn load(gpu: &Gpu, source: &str, cache: Option<&Path>) -> Result<Arc<CudaModule>> {
    let nvrtc = nvrtc_version()?;
    let driver = driver_version()?;
    if nvrtc.0 > driver {
        let cause = format!("NVRTC is from CUDA {}, but the driver runs only CUDA {driver}", nvrtc.0);
        return Err(BackendError::Fatal(format!("{cause}; update the driver or use an older NVRTC")));
    }
    let (major, minor) = gpu.context().compute_capability()?;
    let options = options(major * 10 + minor);
    let path = cache.map(|folder| folder.join(format!("{:016x}.cubin", hash((source, &options, nvrtc)))));
    Ok(gpu.context().load_module(Ptx::from_binary(cached(path.as_deref(), || compile(source, &options))?))?)
}

pub fn options(architecture: i32) -> Vec<String> {
    vec![format!("--gpu-architecture=sm_{architecture}"), "--std=c++17".to_owned(), "-lineinfo".to_owned()]
}

pub fn compile(source: &str, options: &[String]) -> Result<Vec<u8>> {
    let source = CString::new(source).expect("the kernels hold no NUL");
    let program = result::create_program(&source, Some(c"stepwatch.cu")).map_err(failed)?;
    // SAFETY: `program` is live until the last call, and the buffer has the size that NVRTC asks for.
    unsafe {
        let cubin = result::compile_program(program, options).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        let log = result::get_program_log(program).unwrap_or_default();
        result::destroy_program(program).map_err(failed)?;
        let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
        cubin.map_err(|error| BackendError::Fatal(format!("{:?}: {}", error.0, log.trim_end_matches(['\0', '\n']))))
    }
}

fn failed(error: NvrtcError) -> BackendError {
    BackendError::Fatal(format!("{:?}", error.0))
}

/// A file ends with a hash of the rest: the driver is given no length, and would read past the end
/// of a truncated one.
fn cached(path: Option<&Path>, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let Some(path) = path else { return compile() };
    // The first rank compiles, and the others find its file.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);

    if let Some((cubin, sum)) = fs::read(path).unwrap_or_default().split_last_chunk()
        && hash(cubin) == u64::from_le_bytes(*sum)
    {
        return Ok(cubin.to_vec());
    }
    let cubin = compile()?;
    if let Err(error) = save(path, &cubin) {
        tracing::warn!(path = %path.display(), %error, "cannot keep the compiled kernels");
    }
    Ok(cubin)
}

fn save(path: &Path, cubin: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, [cubin, &hash(cubin).to_le_bytes()].concat())
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_compiled_once_unless_their_file_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernels.cubin");
        let load = |fresh: &[u8]| cached(Some(&path), || Ok(fresh.to_vec())).unwrap();
        assert_eq!(load(b"the first cubin"), b"the first cubin");
        assert_eq!(load(b"the second cubin"), b"the first cubin");
        fs::write(&path, &fs::read(&path).unwrap()[..12]).unwrap();
        assert_eq!(load(b"the third cubin"), b"the third cubin");
    }

    #[test]
    fn a_cache_that_cannot_be_written_only_costs_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(cached(Some(&file.path().join("kernels.cubin")), || Ok(vec![7])).unwrap(), [7]);
    }
}
