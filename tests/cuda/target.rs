//! Where a test runs, and what the tests share.

use std::time::{Duration, Instant};

use serde_json::Value;
use stepwatch::backend::cuda::{Cuda, CudaOptions};
use stepwatch::{Engine, EngineConfig, Model, Request};
use tempfile::TempDir;

use crate::stand_in::{STAND_IN, private_device};

/// A process can use only one of them, since it loads each library once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// The stand-in libraries.
    Host,
    Gpu,
}

impl Target {
    /// For a test that calls the driver before it asks for options.
    pub fn load_libraries(self) {
        if self == Self::Host {
            std::sync::LazyLock::force(&STAND_IN);
        }
    }

    /// On the host, where tests run at once, a device that no other test uses.
    pub fn own_device(self) -> usize {
        if self == Self::Host { private_device() } else { 0 }
    }

    pub fn options(self, devices: &[usize]) -> CudaOptions {
        let mut options = CudaOptions::default();
        options.devices = devices.to_vec();
        if self == Self::Host {
            options.kernel_cache = Some(STAND_IN.folder.join("stepwatch/kernels"));
        }
        // The self-test has its own tests, and would catch a fault before the test that is looking for it.
        options.self_test = false;
        options
    }

    pub fn cuda(self, model: Model, devices: &[usize]) -> Cuda {
        Cuda::new(model, self.options(devices)).unwrap()
    }

    /// Also makes sure that the engine runs where the test's name says.
    pub fn start(self, model: Model, devices: &[usize], config: EngineConfig) -> Engine {
        let engine = Engine::start(self.cuda(model, devices), config).unwrap();
        let device = &engine.info().unwrap().ranks[0].device;
        assert_eq!(device.contains("stand-in"), self == Self::Host, "{self:?} tests ran on {device}");
        engine
    }
}

pub fn fixture(name: &str) -> Model {
    Model::open(crate::reference::fixture(name)).unwrap()
}

/// Random weights in the shape that `config` gives.
pub fn random_model(config: &Value) -> Model {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Model::random(folder.path()).unwrap()
}

pub fn small_config() -> EngineConfig {
    let mut config = EngineConfig::default();
    config.max_batch = 8;
    config.step_tokens = 64;
    config.kv_tokens = Some(2048);
    config.profile = true;
    config.step_timeout = Duration::from_secs(120);
    config
}

pub fn prompt(len: u32) -> Vec<u32> {
    (0..len).map(|index| (len * 31 + index * 17) % 97).collect()
}

pub fn greedy(engine: &Engine, prompt_len: u32, tokens: usize) -> Result<Vec<u32>, String> {
    let generation = engine.submit(Request::new(prompt(prompt_len), tokens)).map_err(|error| error.to_string())?;
    Ok(generation.wait().map_err(|error| error.to_string())?.iter().map(|token| token.id).collect())
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
