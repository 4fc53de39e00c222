//! The few functions of NCCL that we call, for non-blocking communicators.
//!
//! cudarc never looks for `libnccl.so.2`, and its communicator cannot be aborted from another thread.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;

use crate::backend::BackendError;
use crate::backend::cuda::driver::library::{self, functions};
use crate::backend::cuda::driver::{Ptr, Result};

/// 2.14.0, the first with non-blocking communicators.
const MIN_VERSION: c_int = 21400;
const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

type Handle = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId([u8; 128]);

/// The start of `ncclConfig_t`. NCCL takes its defaults for what the size and the version leave out.
#[repr(C)]
struct NcclConfig {
    size: usize,
    magic: c_uint,
    version: c_int,
    blocking: c_int,
    /// Padding in 2.14.
    cga_cluster_size: c_int,
}

functions!(Functions {
    ncclGetVersion: fn(*mut c_int) -> c_int,
    ncclGetErrorString: fn(c_int) -> *const c_char,
    ncclGetUniqueId: fn(*mut UniqueId) -> c_int,
    ncclCommInitRankConfig: fn(*mut Handle, c_int, UniqueId, c_int, *mut NcclConfig) -> c_int,
    ncclAllReduce: fn(u64, u64, usize, c_int, c_int, Handle, CUstream) -> c_int,
    ncclAllGather: fn(u64, u64, usize, c_int, Handle, CUstream) -> c_int,
    ncclCommGetAsyncError: fn(Handle, *mut c_int) -> c_int,
    ncclCommAbort: fn(Handle) -> c_int,
});

pub struct NcclLibrary(Functions);

impl NcclLibrary {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: LazyLock<Result<NcclLibrary>> = LazyLock::new(|| {
            let library = library::open(&["libnccl.so.2".to_owned()], "NCCL (nvidia-nccl-cu13 on PyPI)")?;
            Functions::of(library, "NCCL").map(NcclLibrary)
        });
        LIBRARY.as_ref().map_err(Clone::clone)
    }

    pub fn describe(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: the pointer is to a live integer.
        self.check(unsafe { (self.0.ncclGetVersion)(&mut code) })?;
        let version = format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100);
        Ok(library::describe("NCCL", version, self.0.ncclGetVersion as _))
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: the pointer is to a live id.
        self.check(unsafe { (self.0.ncclGetUniqueId)(&mut id) })?;
        Ok(id)
    }

    fn check(&self, status: c_int) -> Result {
        if [SUCCESS, IN_PROGRESS].contains(&status) {
            return Ok(());
        }
        // SAFETY: NCCL has a static string for every status.
        let words = unsafe { CStr::from_ptr((self.0.ncclGetErrorString)(status)) };
        Err(BackendError::Failed(format!("NCCL: {}", words.to_string_lossy())))
    }
}

/// No call but `drop` blocks. After each, [`is_ready`](Self::is_ready) must become true before the
/// next one, and before anything else is put on the stream.
pub struct Communicator {
    /// Boxed, because older versions read it again on their own thread.
    handle: Box<Handle>,
    library: &'static NcclLibrary,
}

// SAFETY: NCCL lets any one thread at a time use a communicator.
unsafe impl Send for Communicator {}

impl Communicator {
    /// For the device that is current on this thread.
    pub fn start(library: &'static NcclLibrary, id: UniqueId, rank: usize, ranks: usize) -> Result<Self> {
        const UNDEFINED: c_int = c_int::MIN;
        let mut config = NcclConfig {
            size: size_of::<NcclConfig>(),
            magic: 0xcafe_beef,
            version: MIN_VERSION,
            blocking: 0,
            cga_cluster_size: UNDEFINED,
        };
        let mut communicator = Self { handle: Box::new(std::ptr::null_mut()), library };
        let handle = &raw mut *communicator.handle;
        // SAFETY: the handle stays in place, and the configuration is copied at once.
        library.check(unsafe {
            (library.0.ncclCommInitRankConfig)(handle, ranks as c_int, id, rank as c_int, &mut config)
        })?;
        Ok(communicator)
    }

    /// Also reports the errors of operations that are already running.
    pub fn is_ready(&self) -> Result<bool> {
        let mut status = SUCCESS;
        // SAFETY: the handle is live, and the pointer is to a live integer.
        self.library.check(unsafe { (self.library.0.ncclCommGetAsyncError)(*self.handle, &mut status) })?;
        self.library.check(status).map(|()| status == SUCCESS)
    }

    /// # Safety
    /// `data` must hold `count` entries until the collective has run.
    pub unsafe fn all_reduce(&self, data: Ptr<f32>, count: usize, stream: CUstream) -> Result {
        let all_reduce = self.library.0.ncclAllReduce;
        // SAFETY: the handle is live, and the caller guarantees the rest.
        self.library.check(unsafe { all_reduce(data.0, data.0, count, FLOAT32, SUM, *self.handle, stream) })
    }

    /// # Safety
    /// `own` must hold `count` entries, and `parts` as many for each rank, until the collective has run.
    pub unsafe fn all_gather(&self, own: Ptr<f32>, parts: Ptr<f32>, count: usize, stream: CUstream) -> Result {
        let all_gather = self.library.0.ncclAllGather;
        // SAFETY: the handle is live, and the caller guarantees the rest.
        self.library.check(unsafe { all_gather(own.0, parts.0, count, FLOAT32, *self.handle, stream) })
    }
}

impl Drop for Communicator {
    /// Unlike `ncclCommDestroy`, this needs nothing from the other ranks. It releases the
    /// communicator's kernels at once, but returns only when the graphs that use it are gone.
    fn drop(&mut self) {
        // SAFETY: the handle is live or null, and is not used again.
        unsafe { (self.library.0.ncclCommAbort)(*self.handle) };
    }
}
