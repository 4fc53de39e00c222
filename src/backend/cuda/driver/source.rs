//! The text of a module: constants, then files of `kernels/`.

use std::fmt::Write;

pub const WARP: usize = 32;
pub const BLOCK: usize = 128;
/// Threads that share a row of the residual stream, or a piece of a row of logits.
pub const WIDE_BLOCK: usize = 256;

/// These files of `kernels/`, one after another.
macro_rules! files {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name))),*)
    };
}
pub(crate) use files;

pub struct Source(String);

impl Source {
    /// What every module starts with.
    pub fn new() -> Self {
        let constants = [("WARP", WARP), ("BLOCK", BLOCK), ("WIDE_BLOCK", WIDE_BLOCK)];
        Self(String::new()).with(&constants, files!("common.cuh", "hardware.cuh", "clock.cuh"))
    }

    pub fn with(mut self, constants: &[(&str, usize)], text: &str) -> Self {
        for (name, value) in constants {
            writeln!(self.0, "constexpr unsigned {name} = {value};").expect("strings take any text");
        }
        Self(self.0 + text)
    }

    pub fn with_floats(mut self, constants: &[(&str, f32)]) -> Self {
        for (name, value) in constants {
            writeln!(self.0, "constexpr float {name} = {value:e}f;").expect("strings take any text");
        }
        self
    }

    pub fn text(&self) -> &str {
        &self.0
    }
}
