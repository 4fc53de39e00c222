//! A kernel's source, and how it is launched.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaModule, result};

use super::error::Result;
use super::gpu::Gpu;
use super::memory::Ptr;

pub const WARP: usize = 32;
pub const BLOCK: usize = 128;
const MAX_PARAMETERS: usize = 10;

/// The text of these files of `kernels/`, one after another.
macro_rules! files {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name))),*)
    };
}
pub(crate) use files;

/// A value with the layout of a kernel's parameter.
pub trait Argument {}

impl Argument for u32 {}
impl Argument for u64 {}
impl<T> Argument for Ptr<T> {}

/// A kernel and the stream that it runs on.
#[derive(Debug)]
pub struct Kernel {
    function: CudaFunction,
    threads: usize,
    gpu: Gpu,
}

impl Kernel {
    pub fn new(gpu: &Gpu, module: &Arc<CudaModule>, name: &str, threads: usize) -> Result<Self> {
        Ok(Self { function: module.load_function(name)?, threads, gpu: gpu.clone() })
    }

    /// # Safety
    /// The arguments must match the kernel's parameters, and what it touches on a grid of this
    /// size must stay allocated until it has run.
    pub unsafe fn launch(&self, [x, y, z]: [usize; 3], arguments: &[&dyn Argument]) -> Result {
        let mut parameters = [std::ptr::null_mut::<c_void>(); MAX_PARAMETERS];
        for (parameter, &argument) in parameters[..arguments.len()].iter_mut().zip(arguments) {
            *parameter = std::ptr::from_ref(argument).cast_mut().cast();
        }
        let grid = (x as u32, y as u32, z as u32);
        let block = (self.threads as u32, 1, 1);
        let function = self.function.cu_function();
        let stream = self.gpu.stream.cu_stream();
        // SAFETY: the driver copies the arguments before it returns. The caller answers for the rest.
        Ok(unsafe { result::launch_kernel(function, grid, block, 0, stream, &mut parameters) }?)
    }
}
