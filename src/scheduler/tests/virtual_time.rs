//! A made-up device and made-up traffic for the simulator.

use stepwatch_timing::{Nanos, StepShape};

use crate::random;
use crate::scheduler::SloTargets;
use crate::scheduler::simulator::{self, Event, Lengths, Observer, Overlap, Scheduling, Setup, simulate};

pub const MS: f64 = 1e6;
/// The device's step is bound by memory up to a few tokens, and by arithmetic beyond.
pub const LONE_STEP: f64 = 2.0 * MS;
pub const TOKEN: f64 = 0.25 * MS;

pub const SETUP: Setup = Setup {
    max_batch: 32,
    step_tokens: 512,
    kv_tokens: 65_536,
    max_queue: usize::MAX,
    prefix_cache: false,
    scheduling: Scheduling::Priority,
    overlap: Overlap::None,
};

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub arrives: f64,
    pub prompt: usize,
    pub output: usize,
    pub slos: SloTargets,
    /// Whether it is submitted in one call with the one before.
    pub joins_previous: bool,
    /// Whether it is another choice for the prompt of the one before, with which it must be submitted.
    pub is_sibling: bool,
    pub cached_tokens: usize,
    /// When each token came.
    pub tokens: Vec<f64>,
    pub retry_after: Option<f64>,
}

impl Request {
    pub fn new(arrives: f64, prompt: usize, output: usize, slos: SloTargets) -> Self {
        Self { arrives, prompt, output, slos, ..Self::default() }
    }

    pub fn ttft(&self) -> f64 {
        self.tokens.first().map_or(f64::INFINITY, |first| first - self.arrives)
    }

    pub fn gaps(&self) -> impl Iterator<Item = f64> {
        self.tokens.windows(2).map(|pair| pair[1] - pair[0])
    }

    pub fn is_good(&self) -> bool {
        self.ttft() < self.slos.ttft.0 && self.gaps().sum::<f64>() < self.slos.tpot.0 * (self.output as f64 - 0.999)
    }
}

/// `count` requests with scattered gaps and long-tailed lengths, which offer `load` times the device's prefill rate.
pub fn traffic(seed: u64, count: u64, load: f64, slos: SloTargets) -> Vec<Request> {
    let exponential = |index: u64, stream: u64| -f64::from(1.0 - random::uniform(3 * seed + stream, index)).ln();
    let mut arrives = 0.0;
    let request = |index| {
        arrives += exponential(index, 0) * 170.0 * TOKEN / load;
        let prompt = 20 + (120.0 * exponential(index, 1)) as usize;
        let output = 2 + (28.0 * exponential(index, 2)) as usize;
        Request::new(arrives, prompt, output, slos)
    };
    (0..count).map(request).collect()
}

#[derive(Clone, Copy)]
pub enum Mode {
    Fixed { step_tokens: usize },
    Hold { sheds: bool },
}

/// Serves `requests`, which are in order of arrival, and gives them back with their tokens' times.
pub fn serve(mode: Mode, requests: Vec<Request>) -> Vec<Request> {
    let tightest_ttft = requests.iter().map(|request| request.slos.ttft).fold(Nanos::INFINITY, Nanos::min);
    let setup = match mode {
        Mode::Fixed { step_tokens } => Setup { step_tokens, ..SETUP },
        Mode::Hold { sheds } => Setup { scheduling: Scheduling::HoldSlos { tightest_ttft, sheds }, ..SETUP },
    };
    serve_with(setup, requests, |_, _| {})
}

/// `edit` is given each submission with its index, before any is served.
pub fn serve_with(setup: Setup, mut requests: Vec<Request>, edit: fn(usize, &mut simulator::Request)) -> Vec<Request> {
    let together: Vec<_> = requests.chunk_by_mut(|_, next| next.joins_previous).collect();
    let mut submissions: Vec<_> = together.iter().map(|choices| submission(choices)).collect();
    submissions.iter_mut().enumerate().for_each(|(index, submission)| edit(index, submission));
    let mut device = Device { submissions: together, ends: 0 };
    simulate(&[setup], &submissions, &mut device);
    assert_eq!(device.ends, submissions.len());
    requests
}

fn submission(choices: &[Request]) -> simulator::Request {
    let lengths = |choice: &Request| Lengths { prompt: choice.prompt, cached: 0, output: choice.output };
    simulator::Request {
        engine: 0,
        arrives: Nanos(choices[0].arrives),
        follows: None,
        intake: Nanos::ZERO,
        timeout: Nanos::INFINITY,
        choices: choices.iter().map(lengths).collect(),
        shares_prompt: choices.iter().any(|choice| choice.is_sibling),
        targets: choices[0].slos,
    }
}

struct Device<'a> {
    submissions: Vec<&'a mut [Request]>,
    ends: usize,
}

impl Observer for Device<'_> {
    fn step_time(&mut self, _: usize, number: u64, shape: &StepShape) -> Nanos {
        Nanos(device_ns(shape) * (0.95 + 0.1 * f64::from(random::uniform(99, number))))
    }

    fn note(&mut self, request: usize, at: Nanos, event: Event) {
        let choices = &mut *self.submissions[request];
        match event {
            Event::Arrived => choices.iter_mut().for_each(|choice| choice.arrives = at.0),
            Event::Admitted { choice, cached_tokens } => choices[choice].cached_tokens = cached_tokens,
            Event::Token { choice } => choices[choice].tokens.push(at.0),
            Event::Refused { retry_after } => {
                choices.iter_mut().for_each(|choice| choice.retry_after = retry_after.map(|wait| wait.0));
                self.ends += 1;
            }
            Event::Completed | Event::Cancelled => self.ends += 1,
        }
    }
}

fn device_ns(shape: &StepShape) -> f64 {
    let tokens = (shape.decode_rows + shape.prompt_tokens) as f64;
    LONE_STEP.max(0.3 * LONE_STEP + TOKEN * tokens)
        + 400.0 * shape.decode_context as f64
        + 100.0 * shape.prompt_context as f64
}
