//! Device memory and page-locked host memory.
//!
//! cudarc's `CudaSlice` records events around each use, which graph capture forbids, and comes
//! from a pool that hides how much memory is free.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::time::Instant;

use bytemuck::Pod;
use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUresult};
use cudarc::driver::{DriverError, result};

use super::gpu::Gpu;
use super::library::Result;
use crate::backend::BackendError;
use crate::config_error::{Advice, ConfigError};

/// The advice for a buffer whose size no setting changes.
pub const FREE_THE_CARD: Advice = Advice::new("free the card", &[]);

/// An address that kernels can use.
#[repr(transparent)]
#[derive(Debug)]
pub struct Ptr<T>(pub u64, PhantomData<T>);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Ptr<T> {
    pub const NULL: Self = Self(0, PhantomData);

    pub fn skip(self, entries: usize) -> Self {
        Self(self.0 + (entries * size_of::<T>()) as u64, PhantomData)
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0, PhantomData)
    }
}

/// Device memory. Dropping it waits for the device.
#[derive(Debug)]
pub struct Buffer<T> {
    start: Ptr<T>,
    len: usize,
    gpu: Gpu,
}

impl<T: Pod> Buffer<T> {
    /// Allocates uninitialised memory. If the GPU is full, the error ends with `advice`.
    pub fn new(gpu: &Gpu, len: usize, advice: Advice) -> Result<Self> {
        gpu.context().bind_to_thread()?;
        // SAFETY: the memory is freed once, in `drop`. The driver refuses a size of zero.
        match unsafe { result::malloc_sync((len * size_of::<T>()).max(1)) } {
            Ok(address) => Ok(Self { start: Ptr(address, PhantomData), len, gpu: gpu.clone() }),
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                let message = format!("{} is out of memory: {}", gpu.name()?, advice.text);
                Err(BackendError::Config(ConfigError::new(advice.fields, message)))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub fn zeroed(gpu: &Gpu, len: usize, advice: Advice) -> Result<Self> {
        let buffer = Self::new(gpu, len, advice)?;
        // SAFETY: that many bytes have just been allocated.
        unsafe { result::memset_d8_async(buffer.start.0, 0, len * size_of::<T>(), gpu.stream.cu_stream()) }?;
        Ok(buffer)
    }

    pub fn holding(gpu: &Gpu, values: &[T], advice: Advice) -> Result<Self> {
        let buffer = Self::new(gpu, values.len(), advice)?;
        buffer.write(0, values)?;
        Ok(buffer)
    }

    pub fn ptr(&self) -> Ptr<T> {
        self.start
    }

    /// The address of `len` entries from `at`. Panics if they are not all in the buffer.
    pub fn span(&self, at: usize, len: usize) -> Ptr<T> {
        assert!(at + len <= self.len, "entries {at}..{} of a device buffer of {}", at + len, self.len);
        self.start.skip(at)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn write(&self, at: usize, values: &[T]) -> Result {
        // SAFETY: the stream is drained while `values` is still borrowed.
        unsafe { self.start_write(at, values) }?;
        Ok(self.gpu.stream.synchronize()?)
    }

    /// Waits for the stream.
    pub fn read(&self) -> Result<Vec<T>>
    where
        T: Default,
    {
        let mut values = Pinned::new(&self.gpu, self.len)?;
        // SAFETY: `values` is left alone until the stream is drained, even if it is dropped.
        unsafe { self.start_read(0, &mut values) }?;
        self.gpu.stream.synchronize()?;
        Ok(values.to_vec())
    }

    /// # Safety
    /// `values` must stay in place and unchanged until the stream has passed the copy.
    pub unsafe fn start_write(&self, at: usize, values: &[T]) -> Result {
        // SAFETY: `span` checks the device's side, and the caller guarantees the host's.
        Ok(unsafe { result::memcpy_htod_async(self.span(at, values.len()).0, values, self.gpu.stream.cu_stream()) }?)
    }

    /// # Safety
    /// `values` must stay in place and untouched until the stream has passed the copy.
    pub unsafe fn start_read(&self, at: usize, values: &mut [T]) -> Result {
        let from = self.span(at, values.len());
        // SAFETY: `span` checks the device's side, and the caller guarantees the host's.
        Ok(unsafe { result::memcpy_dtoh_async(values, from.0, self.gpu.stream.cu_stream()) }?)
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // These fail only on a dead context, whose memory goes with the process.
        let _ = self.gpu.stream.synchronize();
        let _lock = self.gpu.hold_off_captures();
        // SAFETY: the allocation is ours, and the stream that used it is idle.
        let _ = unsafe { result::free_sync(self.start.0) };
    }
}

/// Host memory that copies need not wait for, and that kernels can address. Whatever a kernel
/// writes while the host looks must be an atomic. Dropping it waits for the device.
#[derive(Debug)]
pub struct Pinned<T> {
    start: NonNull<T>,
    len: usize,
    gpu: Gpu,
}

// SAFETY: it owns its entries, as a `Box<[T]>` does.
unsafe impl<T: Send> Send for Pinned<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Pinned<T> {}

impl<T: Default> Pinned<T> {
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        gpu.context().bind_to_thread()?;
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the memory is freed once, in `drop`.
        let start = unsafe { result::malloc_host(len.max(1) * size_of::<T>(), flags) }?;
        let start = NonNull::new(start.cast::<T>()).expect("the allocation succeeded");
        // SAFETY: there is room for `len` entries, and the driver aligns for any type.
        (0..len).for_each(|index| unsafe { start.add(index).write(T::default()) });
        Ok(Self { start, len, gpu: gpu.clone() })
    }

    /// With unified addressing, which every supported card has, the device uses the host's address.
    pub fn ptr(&self, index: usize) -> Ptr<T> {
        Ptr(std::ptr::from_ref(&self[index]) as u64, PhantomData)
    }
}

impl<T> Deref for Pinned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `new` initialised this many entries.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for Pinned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: `new` initialised this many entries, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        let _ = self.gpu.stream.synchronize();
        let _lock = self.gpu.hold_off_captures();
        // SAFETY: the allocation is ours, and the stream that used it is idle.
        let _ = unsafe { result::free_host(self.start.as_ptr().cast()) };
    }
}

/// The copy that measures bandwidth is many times larger than any GPU's L2 cache.
const COPY_BYTES: usize = 1 << 30;
/// Enough copies in a row to hide the cost of launching and waiting.
const COPIES: usize = 8;
const TRIES: usize = 3;

/// Measures device-to-device copies, and returns the best of a few tries in bytes read and written per second.
pub fn measure_bandwidth(gpu: &Gpu) -> Result<f64> {
    let bytes = COPY_BYTES.min(gpu.context().mem_get_info()?.0 / 4 / 4096 * 4096);
    let buffer = Buffer::<u8>::zeroed(gpu, 2 * bytes, Advice::new("there is no room to measure its bandwidth", &[]))?;
    let from = buffer.span(0, bytes);
    let to = buffer.span(bytes, bytes);
    let mut best = 0f64;
    for _ in 0..TRIES {
        gpu.stream.synchronize()?;
        let started = Instant::now();
        for _ in 0..COPIES {
            // SAFETY: these are the two halves of `buffer`, which waits for the stream when it is dropped.
            unsafe { result::memcpy_dtod_async(to.0, from.0, bytes, gpu.stream.cu_stream()) }?;
        }
        gpu.stream.synchronize()?;
        best = best.max((2 * COPIES * bytes) as f64 / started.elapsed().as_secs_f64());
    }
    Ok(best)
}
