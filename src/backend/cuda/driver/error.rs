//! What the driver's errors mean for a rank.

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

use crate::backend::BackendError;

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
