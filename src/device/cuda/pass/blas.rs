//! Matrix products for many tokens, through cuBLAS.

use cudarc::cublas::result::{self, CublasError};
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_32F};
use cudarc::cublas::sys::{self, cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t};
use half::bf16;

use super::weights::Matrix;
use crate::backend::BackendError;
use crate::device::cuda::driver::{self, Buffer, Gpu, Ptr, Result};

/// What NVIDIA recommends for Hopper. With a workspace of ours, cuBLAS allocates nothing in a graph.
const WORKSPACE_BYTES: usize = 32 << 20;

/// Comes before any other call to cuBLAS, since cudarc panics on a missing library or symbol.
pub fn check_library() -> Result {
    // SAFETY: this loads NVIDIA's library, whose initialisers have no preconditions. The symbol,
    // the newest that we use, is only looked up.
    let usable = unsafe { sys::is_culib_present() && sys::culib().get::<*const ()>("cublasSetWorkspace_v2").is_ok() };
    usable
        .then_some(())
        .ok_or_else(|| driver::missing_library("libcublas.so.13 or .12", "cuBLAS (nvidia-cublas on PyPI)"))
}

/// cudarc's own handle panics when it is dropped after a device fault.
pub struct Blas {
    handle: cublasHandle_t,
    workspace: Buffer<u8>,
}

impl Blas {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let workspace = Buffer::new(gpu, WORKSPACE_BYTES, "free the card")?;
        let blas = Self { handle: result::create_handle().map_err(failed)?, workspace };
        // SAFETY: the workspace holds the stream, and outlives the handle. It is set second, because
        // setting a stream resets it.
        unsafe {
            result::set_stream(blas.handle, gpu.stream.cu_stream().cast()).map_err(failed)?;
            sys::cublasSetWorkspace_v2(blas.handle, blas.workspace.ptr().0 as _, WORKSPACE_BYTES)
                .result()
                .map_err(failed)?;
        }
        Ok(blas)
    }

    /// `out[token] = matrix · input[token]`, summed in f32.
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
        let one = 1f32;
        let zero = 0f32;
        let stride = matrix.stride as i32;
        // cuBLAS is column-major: it sees the matrix transposed, and a token as a column.
        // SAFETY: the matrix has this shape, the scalars are read at once, and the caller answers for the rest.
        unsafe {
            result::gemm_ex(
                self.handle,
                CUBLAS_OP_T,
                CUBLAS_OP_N,
                matrix.rows as i32,
                tokens as i32,
                stride,
                (&raw const one).cast(),
                matrix.entries.ptr().0 as _,
                CUDA_R_16BF,
                stride,
                input.0 as _,
                CUDA_R_16BF,
                stride,
                (&raw const zero).cast(),
                out.0 as _,
                CUDA_R_32F,
                out_stride as i32,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DFALT,
            )
        }
        .map_err(failed)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        let _ = unsafe { result::destroy_handle(self.handle) };
    }
}

fn failed(error: CublasError) -> BackendError {
    BackendError::Failed(format!("{:?}", error.0))
}
