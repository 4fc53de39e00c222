//! Opening a device, and capturing graphs on it.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, result};

use super::library::{Result, driver_version};
use crate::backend::BackendError;
use crate::sync::lock;

const MIN_COMPUTE_CAPABILITY: (i32, i32) = (8, 0);

pub fn device_count() -> Result<usize> {
    driver_version()?;
    Ok(CudaContext::device_count()? as usize)
}

/// Checks the compute capability without creating a context, which would take GPU memory.
pub fn check_device(ordinal: usize) -> Result {
    let (major, minor) = compute_capability(ordinal)?;
    if (major, minor) < MIN_COMPUTE_CAPABILITY {
        let cause = format!("CUDA device {ordinal} has compute capability {major}.{minor}; 8.0 or later is needed");
        return Err(BackendError::Fatal(cause));
    }
    Ok(())
}

/// Describes the device without creating a context.
pub fn describe_device(ordinal: usize) -> Result<String> {
    let (major, minor) = compute_capability(ordinal)?;
    let device = result::device::get(ordinal as i32)?;
    let name = result::device::get_name(device)?;
    // SAFETY: the driver has just returned this device.
    let memory = gib(unsafe { result::device::total_mem(device) }?);
    Ok(format!("cuda:{ordinal} ({name}), compute capability {major}.{minor}, {memory}"))
}

fn compute_capability(ordinal: usize) -> Result<(i32, i32)> {
    let count = device_count()?;
    if ordinal >= count {
        return Err(BackendError::Fatal(format!("there is no CUDA device {ordinal}; the driver sees {count}")));
    }
    let device = result::device::get(ordinal as i32)?;
    // SAFETY: the driver has just returned this device.
    let attribute = |which| unsafe { result::device::get_attribute(device, which) };
    let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok((major, minor))
}

pub fn gib(bytes: usize) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

/// A stream on a device. All of a rank's work goes through one, in order.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub stream: Arc<CudaStream>,
}

impl Gpu {
    /// Also makes the device current on this thread.
    pub fn open(ordinal: usize) -> Result<Self> {
        let context = CudaContext::new(ordinal)?;
        // With tracking, cudarc waits for the whole device when it makes a stream.
        // SAFETY: only `CudaSlice`s are tracked, and we make none.
        unsafe { context.disable_event_tracking() };
        Ok(Self { stream: context.new_stream()? })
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

    /// Hold the result around any call that may synchronise the whole device.
    pub fn hold_off_captures(&self) -> DeviceLock {
        DeviceLock::acquire(self.context().ordinal(), Access::Synchronise)
    }

    /// Records what `enqueue` puts on the stream, without running it. It must not free memory.
    pub fn capture<T>(&self, enqueue: impl FnOnce() -> Result<T>) -> Result<(CudaGraph, T)> {
        let _lock = DeviceLock::acquire(self.context().ordinal(), Access::Capture);
        // Thread-local, because other ranks allocate meanwhile.
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        // A capture that is left open would make the device refuse every later wait.
        let enqueued = panic::catch_unwind(AssertUnwindSafe(enqueue));
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags_enum(0));
        let value = enqueued.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        let graph = graph?.ok_or_else(|| BackendError::Failed("CUDA graph capture gave no graph".to_owned()))?;
        graph.upload()?;
        Ok((graph, value))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Capture,
    Synchronise,
}

/// For each locked device, the kind of access and the number of threads that have it.
type LockTable = BTreeMap<usize, (Access, usize)>;

static LOCK_TABLE: Mutex<LockTable> = Mutex::new(BTreeMap::new());
static RELEASED: Condvar = Condvar::new();

/// Keeps graph captures and device-wide synchronisation apart, across every engine in the process. Such a wait
/// invalidates any capture that is open on the device, whichever thread began it. Freeing memory, loading or unloading
/// kernels, and cuBLAS's set-up and tear-down may all synchronise.
///
/// Any number of threads may have the same kind of access. Unlike with a `RwLock`, no thread queues behind one that is
/// itself waiting, which could deadlock through a collective.
#[must_use]
pub struct DeviceLock {
    device: usize,
}

impl DeviceLock {
    fn acquire(device: usize, access: Access) -> Self {
        let is_taken = |table: &mut LockTable| table.get(&device).is_some_and(|&(held, _)| held != access);
        let mut table = RELEASED.wait_while(lock(&LOCK_TABLE), is_taken).unwrap_or_else(PoisonError::into_inner);
        table.entry(device).or_insert((access, 0)).1 += 1;
        Self { device }
    }
}

impl Drop for DeviceLock {
    fn drop(&mut self) {
        let mut table = lock(&LOCK_TABLE);
        table.entry(self.device).and_modify(|(_, count)| *count -= 1);
        table.retain(|_, (_, count)| *count > 0);
        RELEASED.notify_all();
    }
}
