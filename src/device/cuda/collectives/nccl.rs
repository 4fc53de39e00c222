//! Collectives between GPUs, through NCCL.
//!
//! The few functions are loaded here because cudarc never looks for `libnccl.so.2`, and its
//! communicator cannot be aborted from another thread.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use cudarc::driver::sys::CUstream;

use super::call::{Call, Collectives};
use crate::backend::BackendError;
use crate::device::cuda::driver::{self, Gpu, Result};

const SUCCESS: c_int = 0;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

type Handle = *mut c_void;

pub struct Library {
    init_all: unsafe extern "C" fn(*mut Handle, c_int, *const c_int) -> c_int,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, CUstream) -> c_int,
    all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, Handle, CUstream) -> c_int,
    async_error: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Handle) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    _loaded: libloading::Library,
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| Library::load().ok());
        LIBRARY.as_ref().ok_or_else(|| driver::missing_library("libnccl.so.2", "NCCL (nvidia-nccl-cu13 on PyPI)"))
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: NCCL's initialisers have no preconditions, and the types are those of nccl.h.
        unsafe {
            let loaded = libloading::Library::new("libnccl.so.2")?;
            Ok(Self {
                init_all: *loaded.get("ncclCommInitAll")?,
                all_reduce: *loaded.get("ncclAllReduce")?,
                all_gather: *loaded.get("ncclAllGather")?,
                async_error: *loaded.get("ncclCommGetAsyncError")?,
                abort: *loaded.get("ncclCommAbort")?,
                error_string: *loaded.get("ncclGetErrorString")?,
                _loaded: loaded,
            })
        }
    }

    fn check(&self, status: c_int) -> Result {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: NCCL has a static string for every status.
        let words = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(BackendError::Failed(format!("NCCL: {}", words.to_string_lossy())))
    }
}

struct Communicator {
    handle: Handle,
    library: &'static Library,
}

// SAFETY: NCCL lets any one thread at a time use a communicator, and each is behind a mutex.
unsafe impl Send for Communicator {}

impl Drop for Communicator {
    /// Unlike `ncclCommDestroy`, this needs nothing from the other ranks. It releases the
    /// communicator's kernels at once, but returns only when the graphs that use it are gone.
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { (self.library.abort)(self.handle) };
    }
}

pub struct Nccl {
    library: &'static Library,
    /// Each is `None` once aborted.
    communicators: Vec<Arc<Mutex<Option<Communicator>>>>,
    aborted: AtomicBool,
    gpus: Vec<Gpu>,
}

impl Nccl {
    /// One call makes all the communicators, so that no rank waits for one that failed to load.
    pub fn new(gpus: &[Gpu]) -> Result<Self> {
        let library = Library::get()?;
        let devices: Vec<c_int> = gpus.iter().map(|gpu| gpu.context().ordinal() as c_int).collect();
        let mut handles = vec![std::ptr::null_mut(); devices.len()];
        // SAFETY: both arrays have that many entries.
        library.check(unsafe { (library.init_all)(handles.as_mut_ptr(), devices.len() as c_int, devices.as_ptr()) })?;
        let communicators = handles.into_iter().map(|handle| Mutex::new(Some(Communicator { handle, library })).into());
        Ok(Self { library, communicators: communicators.collect(), aborted: false.into(), gpus: gpus.to_vec() })
    }

    fn with(&self, rank: usize, call: impl FnOnce(Handle, CUstream) -> c_int) -> Result {
        let communicator = self.communicators[rank].lock().unwrap_or_else(PoisonError::into_inner);
        let live = communicator.as_ref().filter(|_| !self.aborted.load(Ordering::SeqCst));
        self.library.check(call(live.ok_or(BackendError::Aborted)?.handle, self.gpus[rank].stream.cu_stream()))
    }

    /// NCCL's kernels take no stamp, so one of ours goes before them.
    fn enqueue(&self, call: &Call, collective: impl FnOnce(Handle, CUstream) -> c_int) -> Result {
        // SAFETY: a stamp points into buffers that outlive the rank's work.
        unsafe { call.kernels.timestamp.launch([1; 3], &[&call.stamp]) }?;
        self.with(call.rank, collective)
    }
}

impl Collectives for Nccl {
    fn all_reduce(&self, call: Call) -> Result {
        let data = call.data.span(0, call.count).0;
        // SAFETY: `span` has checked the size, and the handle is live under its lock.
        self.enqueue(&call, |handle, stream| unsafe {
            (self.library.all_reduce)(data, data, call.count, FLOAT32, SUM, handle, stream)
        })
    }

    fn all_gather(&self, call: Call) -> Result {
        let parts = call.data.span(0, self.gpus.len() * call.count);
        let own = parts.skip(call.rank * call.count);
        // SAFETY: `span` has checked the size, and the handle is live under its lock.
        self.enqueue(&call, |handle, stream| unsafe {
            (self.library.all_gather)(own.0, parts.0, call.count, FLOAT32, handle, stream)
        })
    }

    fn check(&self, rank: usize) -> Result {
        let mut status = SUCCESS;
        // SAFETY: the pointer is to a live integer, and the handle is live under its lock.
        self.with(rank, |handle, _| unsafe { (self.library.async_error)(handle, &mut status) })?;
        self.library.check(status)
    }

    /// A thread for each, since one abort can wait for another rank's, and for the graphs.
    fn abort(&self) {
        if !self.aborted.swap(true, Ordering::SeqCst) {
            for slot in self.communicators.iter().map(Arc::clone) {
                std::thread::spawn(move || {
                    let communicator = slot.lock().unwrap_or_else(PoisonError::into_inner).take();
                    drop(communicator);
                });
            }
        }
    }
}
