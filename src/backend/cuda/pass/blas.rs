//! Matrix products for many tokens, through cuBLAS.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;
use half::bf16;

use super::weights::Matrix;
use crate::backend::BackendError;
use crate::backend::cuda::driver::library::{self, functions};
use crate::backend::cuda::driver::{Buffer, FREE_THE_CARD, Gpu, Ptr, Result};

/// What NVIDIA recommends for Hopper. With a workspace of ours, cuBLAS allocates nothing in a graph.
const WORKSPACE_BYTES: usize = 32 << 20;

const NOT_TRANSPOSED: c_int = 0;
const TRANSPOSED: c_int = 1;
const F32: c_int = 0;
const BF16: c_int = 14;
const COMPUTE_F32: c_int = 68;
const DEFAULT_ALGORITHM: c_int = -1;

type Handle = *mut c_void;

functions!(Functions {
    cublasGetProperty: fn(c_int, *mut c_int) -> c_int,
    cublasGetStatusName: fn(c_int) -> *const c_char,
    cublasCreate_v2: fn(*mut Handle) -> c_int,
    cublasDestroy_v2: fn(Handle) -> c_int,
    cublasSetStream_v2: fn(Handle, CUstream) -> c_int,
    cublasSetWorkspace_v2: fn(Handle, u64, usize) -> c_int,
    cublasGemmEx: fn(
        Handle, c_int, c_int, c_int, c_int, c_int, *const f32, u64, c_int, c_int, u64, c_int, c_int, *const f32, u64,
        c_int, c_int, c_int, c_int
    ) -> c_int,
});

pub struct BlasLibrary(Functions);

impl BlasLibrary {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: LazyLock<Result<BlasLibrary>> = LazyLock::new(|| {
            let library = library::open_for_driver("libcublas", "cuBLAS (nvidia-cublas on PyPI)")?;
            Functions::of(library, "cuBLAS").map(BlasLibrary)
        });
        LIBRARY.as_ref().map_err(Clone::clone)
    }

    pub fn describe(&self) -> Result<String> {
        let mut version = [0; 3];
        for (part, property) in version.iter_mut().zip(0..) {
            // SAFETY: the pointer is to a live integer.
            self.check(unsafe { (self.0.cublasGetProperty)(property, part) })?;
        }
        let [major, minor, patch] = version;
        Ok(library::describe("cuBLAS", format!("{major}.{minor}.{patch}"), self.0.cublasGetProperty as _))
    }

    fn check(&self, status: c_int) -> Result {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: cuBLAS has a static string for every status.
        let name = unsafe { CStr::from_ptr((self.0.cublasGetStatusName)(status)) };
        Err(BackendError::Failed(name.to_string_lossy().into_owned()))
    }
}

pub struct Blas {
    library: &'static BlasLibrary,
    handle: Handle,
    workspace: Buffer<u8>,
    gpu: Gpu,
}

impl Blas {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let library = BlasLibrary::get()?;
        let workspace = Buffer::new(gpu, WORKSPACE_BYTES, FREE_THE_CARD)?;
        let _lock = gpu.hold_off_captures();
        let mut handle = std::ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        library.check(unsafe { (library.0.cublasCreate_v2)(&mut handle) })?;
        let blas = Self { library, handle, workspace, gpu: gpu.clone() };
        // SAFETY: the stream and the workspace outlive the handle. The workspace is set second,
        // because setting a stream resets it.
        unsafe {
            library.check((library.0.cublasSetStream_v2)(handle, gpu.stream.cu_stream()))?;
            library.check((library.0.cublasSetWorkspace_v2)(handle, blas.workspace.ptr().0, WORKSPACE_BYTES))?;
        }
        Ok(blas)
    }

    /// `out[token] = matrix · input[token]`, summed in f32 and without the bias.
    ///
    /// # Safety
    /// `input` must hold `tokens` rows of the matrix's stride, and `out` as many of `out_stride`,
    /// until the product has run.
    pub unsafe fn multiply(
        &self,
        matrix: &Matrix,
        tokens: usize,
        input: Ptr<bf16>,
        out: Ptr<f32>,
        out_stride: usize,
    ) -> Result {
        let stride = matrix.stride as c_int;
        // cuBLAS is column-major: it sees the matrix transposed, and a token as a column.
        // SAFETY: the matrix has this shape, the scalars are read at once, and the caller guarantees the rest.
        self.library.check(unsafe {
            (self.library.0.cublasGemmEx)(
                self.handle,
                TRANSPOSED,
                NOT_TRANSPOSED,
                matrix.rows as c_int,
                tokens as c_int,
                stride,
                &1.0,
                matrix.entries.ptr().0,
                BF16,
                stride,
                input.0,
                BF16,
                stride,
                &0.0,
                out.0,
                F32,
                out_stride as c_int,
                COMPUTE_F32,
                DEFAULT_ALGORITHM,
            )
        })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        let _lock = self.gpu.hold_off_captures();
        // SAFETY: the handle is ours, and is not used again.
        unsafe { (self.library.0.cublasDestroy_v2)(self.handle) };
    }
}
