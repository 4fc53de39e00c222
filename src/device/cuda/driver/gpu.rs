//! The driver: finding it, and opening a device.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, result};

use super::error::{Result, missing_library};
use crate::backend::BackendError;

const OLDEST_DRIVER: i32 = 12;
const OLDEST_CARD: (i32, i32) = (8, 0);

/// The newest major version of CUDA that the driver runs. cudarc panics on a missing library or
/// symbol, so this comes before any other call.
pub fn driver_version() -> Result<i32> {
    // SAFETY: this loads NVIDIA's library, whose initialisers have no preconditions.
    if !unsafe { sys::is_culib_present() } {
        return Err(missing_library("libcuda.so.1", "the NVIDIA driver"));
    }
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    match version / 1000 {
        major @ OLDEST_DRIVER.. => Ok(major),
        major => Err(BackendError::Fatal(format!("the NVIDIA driver is for CUDA {major}; {OLDEST_DRIVER} is needed"))),
    }
}

pub fn device_count() -> Result<usize> {
    driver_version()?;
    Ok(CudaContext::device_count()? as usize)
}

/// Creates no context, which would take memory on the card.
pub fn check_device(ordinal: usize) -> Result {
    let count = device_count()?;
    if ordinal >= count {
        return Err(BackendError::Fatal(format!("there is no CUDA device {ordinal}; the driver sees {count}")));
    }
    let device = result::device::get(ordinal as i32)?;
    // SAFETY: the driver has just returned this device.
    let attribute = |which| unsafe { result::device::get_attribute(device, which) };
    let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    if (major, minor) < OLDEST_CARD {
        let cause = format!("CUDA device {ordinal} has compute capability {major}.{minor}; 8.0 or later is needed");
        return Err(BackendError::Fatal(cause));
    }
    Ok(())
}

/// A stream on a device. All of a rank's work goes through one, in order.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub stream: Arc<CudaStream>,
}

impl Gpu {
    /// Also makes the device current on this thread.
    pub fn open(ordinal: usize) -> Result<Self> {
        Ok(Self { stream: CudaContext::new(ordinal)?.new_stream()? })
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    pub fn multiprocessors(&self) -> Result<usize> {
        Ok(self.context().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize)
    }

    pub fn name(&self) -> Result<String> {
        Ok(format!("cuda:{} ({})", self.context().ordinal(), self.context().name()?))
    }

    /// As `nvidia-smi` and DCGM write it.
    pub fn uuid(&self) -> Result<String> {
        let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(self.context().uuid()?.bytes)));
        Ok(format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]))
    }

    /// Records what `enqueue` puts on the stream, without running it.
    pub fn capture<T>(&self, enqueue: impl FnOnce() -> Result<T>) -> Result<(CudaGraph, T)> {
        // Thread-local, because other ranks allocate meanwhile.
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let enqueued = enqueue();
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags_enum(0));
        let value = enqueued?;
        let graph = graph?.ok_or_else(|| BackendError::Failed("CUDA graph capture gave no graph".to_owned()))?;
        graph.upload()?;
        Ok((graph, value))
    }
}
