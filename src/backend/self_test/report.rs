//! What a check of a device found.

use serde::Serialize;

/// What a bug report needs to say about a device. What was not reached is empty.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Each device, in words.
    pub devices: Vec<String>,
    /// Each library, with its version and its file.
    pub libraries: Vec<String>,
    /// What the machine lacks, each with its remedy.
    pub missing: Vec<String>,
    /// The operations that gave the right result, in the order in which they were tried.
    pub passed: Vec<Passed>,
    /// How long those took, without compiling the kernels.
    pub self_test_seconds: Option<f64>,
    /// The resolution of a GPU's clock; of several, the coarsest.
    pub timer_tick_ns: Option<u64>,
    /// How fast the memory is, as `bench` measures it.
    pub bandwidth_bytes_per_second: Option<f64>,
    /// Why the device cannot be used, if it cannot.
    pub failure: Option<String>,
}

/// An operation that gave the right result.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Passed {
    /// Such as "attention".
    pub operation: &'static str,
    /// What was seen.
    pub result: String,
}

impl Report {
    /// Notes that `operation` passed, or turns its failure into a sentence that names it.
    pub(crate) fn note(
        &mut self,
        operation: &'static str,
        result: Result<String, impl ToString>,
    ) -> Result<(), String> {
        let result = result.map_err(|cause| format!("the self-test failed in {operation}: {}", cause.to_string()))?;
        self.passed.push(Passed { operation, result });
        Ok(())
    }
}
