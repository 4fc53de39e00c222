//! Loading kernels and launching them.
//!
//! Every kernel is loaded before any runs: loading one on first use can wait for the device, and so
//! for a rank that waits for this one.

use std::ffi::{CString, c_void};
use std::path::Path;
use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::cache::cached;
use super::gpu::Gpu;
use super::library::Result;
use super::memory::Ptr;
use super::nvrtc::{KernelSource, Nvrtc};

const MAX_PARAMETERS: usize = 10;

/// A value with the layout of a kernel's parameter.
pub trait Argument {}

impl Argument for f32 {}
impl Argument for u32 {}
impl Argument for u64 {}
impl<T> Argument for Ptr<T> {}

/// Kernels for one stream. Unlike cudarc's, it is not unloaded during another thread's capture.
#[derive(Debug)]
pub struct Module {
    handle: sys::CUmodule,
    pub gpu: Gpu,
}

// SAFETY: the driver lets any thread use a module and its functions.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    /// Compiles `source` for this card, unless that has been done.
    pub fn load(gpu: &Gpu, source: &KernelSource, cache: Option<&Path>) -> Result<Arc<Self>> {
        let nvrtc = Nvrtc::get()?;
        let (major, minor) = gpu.context().compute_capability()?;
        let options = nvrtc.options(major * 10 + minor);
        let cubin = cached((source.text(), &options, nvrtc.version), cache, || nvrtc.compile(source, &options))?;
        gpu.context().bind_to_thread()?;
        let _lock = gpu.hold_off_captures();
        // SAFETY: this is a whole cubin, and the cache keeps it for good.
        let handle = unsafe { result::module::load_data(cubin.as_ptr().cast()) }?;
        Ok(Arc::new(Self { handle, gpu: gpu.clone() }))
    }

    pub fn kernel(self: &Arc<Self>, name: &str, threads: usize) -> Result<Kernel> {
        let name = CString::new(name).expect("a kernel's name holds no NUL");
        let _lock = self.gpu.hold_off_captures();
        // SAFETY: the module is loaded.
        let function = unsafe { result::module::get_function(self.handle, name) }?;
        Ok(Kernel { function, threads, module: Arc::clone(self) })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // These fail only on a dead context.
        let _ = self.gpu.stream.synchronize();
        let _lock = self.gpu.hold_off_captures();
        // SAFETY: no kernel is left to launch, and the stream that ran them is idle.
        let _ = unsafe { result::module::unload(self.handle) };
    }
}

/// A kernel, with the one block size that it takes.
#[derive(Debug)]
pub struct Kernel {
    function: sys::CUfunction,
    threads: usize,
    module: Arc<Module>,
}

// SAFETY: as for `Module`.
unsafe impl Send for Kernel {}
// SAFETY: as for `Module`.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// # Safety
    /// The arguments must match the kernel's parameters, and what it touches on a grid of this
    /// size must stay allocated until it has run.
    pub unsafe fn launch(&self, grid: [usize; 3], arguments: &[&dyn Argument]) -> Result {
        // SAFETY: the caller guarantees it.
        unsafe { self.launch_with_shared(grid, 0, arguments) }
    }

    /// # Safety
    /// As for [`launch`](Self::launch), and the kernel must need no more dynamic shared memory than `bytes`.
    pub unsafe fn launch_with_shared(
        &self,
        [x, y, z]: [usize; 3],
        bytes: usize,
        arguments: &[&dyn Argument],
    ) -> Result {
        let mut parameters = [std::ptr::null_mut::<c_void>(); MAX_PARAMETERS];
        for (parameter, &argument) in parameters[..arguments.len()].iter_mut().zip(arguments) {
            *parameter = std::ptr::from_ref(argument).cast_mut().cast();
        }
        let grid = (x as u32, y as u32, z as u32);
        let block = (self.threads as u32, 1, 1);
        let stream = self.module.gpu.stream.cu_stream();
        // SAFETY: the driver copies the arguments before it returns. The caller guarantees the rest.
        Ok(unsafe { result::launch_kernel(self.function, grid, block, bytes as u32, stream, &mut parameters) }?)
    }
}
