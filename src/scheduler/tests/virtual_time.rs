//! The policy on a virtual clock, against a made-up device.

use stepwatch_timing::{Nanos, StepShape};

use crate::backend::{Memory, Sampled, Sampling};
use crate::random;
use crate::scheduler::{
    Limits, Policy, PriorityPolicy, RequestEvent, ScheduledStep, Scheduler, Sequence, SloPolicy, SloState, SloTargets,
};

pub const MS: f64 = 1e6;
/// The device's step is bound by memory up to a few tokens, and by arithmetic beyond.
pub const LONE_STEP: f64 = 2.0 * MS;
pub const TOKEN: f64 = 0.25 * MS;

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
pub fn serve(mode: Mode, mut requests: Vec<Request>) -> Vec<Request> {
    let tightest_ttft = requests.iter().map(|request| request.slos.ttft).fold(Nanos::INFINITY, Nanos::min);
    let (step_tokens, mut policy): (_, Box<dyn Policy>) = match mode {
        Mode::Fixed { step_tokens } => (step_tokens, Box::new(PriorityPolicy)),
        Mode::Hold { sheds } => (512, Box::new(SloPolicy::new(tightest_ttft, sheds))),
    };
    let memory = Memory::Paged { pages: 4_096 };
    let max_batch = step_tokens.min(32);
    let mut scheduler = Scheduler::new(Limits { max_batch, step_tokens, vocab_size: 1, memory, prefix_cache: false });
    let mut now = 0.0;
    let mut arrived = 0;
    loop {
        while requests.get(arrived).is_some_and(|request| request.arrives <= now) {
            let count = 1 + requests[arrived + 1..].iter().take_while(|request| request.joins_previous).count();
            let submission = &mut requests[arrived..arrived + count];
            let mut sequences = Vec::new();
            for (request, id) in submission.iter().zip(arrived as u64..) {
                let mut sequence =
                    Sequence::new(id, vec![0; request.prompt], request.prompt + request.output, Sampling::default());
                if matches!(mode, Mode::Hold { .. }) {
                    sequence.slo = SloState::new(request.slos, Nanos(request.arrives));
                }
                sequences.push(sequence);
            }
            if submission.iter().any(|request| request.is_sibling) {
                crate::scheduler::group_equal_prompts(&mut sequences);
            }
            let retry_after = scheduler.submit(&*policy, sequences, Nanos(now)).err();
            submission.iter_mut().for_each(|request| request.retry_after = retry_after.map(|wait| wait.0));
            arrived += count;
        }
        let Some(ScheduledStep { step, shape, .. }) = scheduler.schedule(&mut *policy, Nanos(now)) else {
            assert_eq!(scheduler.running() + scheduler.waiting(), 0);
            let Some(next) = requests.get(arrived) else { return requests };
            now = next.arrives;
            continue;
        };
        let wall_ns = device_ns(&shape) * (0.95 + 0.1 * f64::from(random::uniform(99, step.number())));
        now += wall_ns;
        policy.observe(&shape, Nanos(wall_ns));
        scheduler.apply(step.samples().map(|_| Sampled::new(0)).collect());
        for (id, event) in scheduler.take_events() {
            match event {
                RequestEvent::Token(..) => requests[id as usize].tokens.push(now),
                RequestEvent::Admitted { cached_tokens, .. } => requests[id as usize].cached_tokens = cached_tokens,
                _ => {}
            }
        }
    }
}

fn device_ns(shape: &StepShape) -> f64 {
    let tokens = (shape.decode_rows + shape.prompt_tokens) as f64;
    LONE_STEP.max(0.3 * LONE_STEP + TOKEN * tokens)
        + 400.0 * shape.decode_context as f64
        + 100.0 * shape.prompt_context as f64
}
