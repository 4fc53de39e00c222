//! The scheduler on a virtual clock, with no model: requests are lengths, and a step takes what the caller says.

#![allow(missing_docs, reason = "it is hidden, and exists for `stepwatch whatif`")]

mod scenario;
mod virtual_engine;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use stepwatch_timing::Nanos;

pub use self::scenario::{Event, Lengths, Observer, Overlap, Request, Scheduling, Setup};
use self::virtual_engine::{LaunchedStep, VirtualEngine};
use super::core::{RequestEvent, ScheduledStep};
use super::sequence::{RequestId, Sequence, group_equal_prompts};
use super::slo_state::SloState;
pub use super::slo_state::SloTargets;
use crate::backend::{Sampled, Sampling};

/// Serves all of `requests`.
pub fn simulate(setups: &[Setup], requests: &[Request], observer: &mut impl Observer) {
    let mut own_requests = vec![Vec::new(); setups.len()];
    requests.iter().for_each(|request| own_requests[request.engine].push(request));
    let mut simulation = Simulation {
        engines: setups.iter().zip(own_requests).map(|(setup, own)| VirtualEngine::new(*setup, &own)).collect(),
        requests,
        progress: vec![Progress::default(); requests.len()],
        followers: HashMap::new(),
        owners: Vec::new(),
        agenda: BinaryHeap::new(),
        observer,
    };
    for (index, request) in requests.iter().enumerate() {
        match request.follows {
            Some(earlier) => simulation.followers.entry(earlier).or_default().push(index),
            None => simulation.arrive(index, request.arrives),
        }
    }
    while let Some(Reverse((time_bits, task))) = simulation.agenda.pop() {
        let now = Nanos(f64::from_bits(time_bits));
        match task {
            Task::Cancel(request) => simulation.cancel(request, now),
            Task::Enqueue(request) => simulation.enqueue(request, now),
            Task::Step(engine) => simulation.step(engine, now),
        }
    }
}

/// Of tasks at the same time, a step comes last, so that it sees all that has arrived.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Cancel(usize),
    Enqueue(usize),
    Step(usize),
}

#[derive(Clone, Copy, Default)]
struct Progress {
    arrived: Nanos,
    /// Set once the scheduler has its choices, whose ids follow from this one.
    first_id: Option<RequestId>,
    open_choices: usize,
    has_ended: bool,
}

struct Simulation<'a, O> {
    engines: Vec<VirtualEngine>,
    requests: &'a [Request],
    progress: Vec<Progress>,
    /// The requests that arrive once another has ended.
    followers: HashMap<usize, Vec<usize>>,
    /// The request and the choice of each sequence, by its id.
    owners: Vec<(usize, usize)>,
    /// Times are never negative, so their bits sort as they do.
    agenda: BinaryHeap<Reverse<(u64, Task)>>,
    observer: &'a mut O,
}

impl<O: Observer> Simulation<'_, O> {
    fn plan(&mut self, at: Nanos, task: Task) {
        self.agenda.push(Reverse((at.0.to_bits(), task)));
    }

    fn arrive(&mut self, index: usize, at: Nanos) {
        let Request { intake, timeout, .. } = self.requests[index];
        self.progress[index].arrived = at;
        self.observer.note(index, at, Event::Arrived);
        self.plan(at + intake, Task::Enqueue(index));
        if timeout.is_finite() {
            self.plan(at + timeout, Task::Cancel(index));
        }
    }

    fn enqueue(&mut self, index: usize, now: Nanos) {
        let request = &self.requests[index];
        let engine = &mut self.engines[request.engine];
        if self.progress[index].has_ended {
            return;
        }
        if !engine.has_room_for(request) {
            return self.end(index, now, Event::Refused { retry_after: None });
        }
        engine.open_choices += request.choices.len();
        self.progress[index].open_choices = request.choices.len();
        engine.mailbox.push(index);
        if !std::mem::replace(&mut engine.is_busy, true) {
            self.plan(now, Task::Step(request.engine));
        }
    }

    fn cancel(&mut self, index: usize, now: Nanos) {
        let Request { engine, choices, .. } = &self.requests[index];
        let engine = &mut self.engines[*engine];
        match self.progress[index] {
            Progress { has_ended: true, .. } => return,
            Progress { first_id: Some(first), .. } => {
                (first..).take(choices.len()).for_each(|id| engine.scheduler.cancel(id))
            }
            _ => engine.mailbox.retain(|&waiting| waiting != index),
        }
        self.end(index, now, Event::Cancelled);
    }

    fn end(&mut self, index: usize, now: Nanos, event: Event) {
        let progress = &mut self.progress[index];
        progress.has_ended = true;
        self.engines[self.requests[index].engine].open_choices -= std::mem::take(&mut progress.open_choices);
        self.observer.note(index, now, event);
        for follower in self.followers.remove(&index).unwrap_or_default() {
            self.arrive(follower, now + self.requests[follower].arrives);
        }
    }

    /// The engine's running step has ended, or it was idle and has a request.
    fn step(&mut self, engine: usize, now: Nanos) {
        let overlap = self.engines[engine].setup.overlap;
        if overlap != Overlap::DeliversLate || self.engines[engine].launched.len() > 1 {
            self.apply(engine, now);
        }
        for request in std::mem::take(&mut self.engines[engine].mailbox) {
            self.submit(request, now);
        }
        let has_launched = self.launch(engine, now);
        match overlap {
            Overlap::PlansAhead if has_launched && self.engines[engine].launched.len() == 1 => {
                self.launch(engine, now);
            }
            Overlap::DeliversLate if !has_launched => {
                self.apply(engine, now);
                self.launch(engine, now);
            }
            _ => {}
        }

        let VirtualEngine { launched, is_busy, .. } = &mut self.engines[engine];
        let running = if overlap == Overlap::DeliversLate { launched.back() } else { launched.front() };
        *is_busy = running.is_some();
        if let Some(wall) = running.map(|running| running.wall) {
            self.plan(now + wall, Task::Step(engine));
        }
    }

    fn submit(&mut self, index: usize, now: Nanos) {
        let request = &self.requests[index];
        let engine = &mut self.engines[request.engine];
        let holds_slos = matches!(engine.setup.scheduling, Scheduling::HoldSlos { .. });
        let targets = if holds_slos { request.targets } else { SloTargets::default() };
        let first_id = self.owners.len() as RequestId;
        let mut sequences = Vec::new();
        for (choice, &Lengths { prompt, cached, output }) in request.choices.iter().enumerate() {
            let id = first_id + choice as RequestId;
            let mut sequence = Sequence::new(id, vec![0; prompt], prompt + output, Sampling::default());
            sequence.slo = SloState::new(targets, self.progress[index].arrived);
            sequence.cache_salt = Some(index as u128);
            sequence.assumed_cached = cached.min(prompt - 1);
            sequences.push(sequence);
            self.owners.push((index, choice));
        }
        if request.shares_prompt {
            group_equal_prompts(&mut sequences);
        }
        match engine.scheduler.submit(&*engine.policy, sequences, now) {
            Ok(()) => self.progress[index].first_id = Some(first_id),
            Err(wait) => self.end(index, now, Event::Refused { retry_after: Some(wait) }),
        }
    }

    /// Says whether there was a step to launch.
    fn launch(&mut self, engine: usize, now: Nanos) -> bool {
        let VirtualEngine { scheduler, policy, launched, .. } = &mut self.engines[engine];
        let Some(ScheduledStep { step, shape, .. }) = scheduler.schedule(&mut **policy, now) else { return false };
        // Each row gets a token of its own, so that choices share no pages beyond their prompt.
        let results = step.samples().map(|(row, _)| Sampled::new(row.slot)).collect();
        launched.push_back(LaunchedStep {
            shape,
            wall: self.observer.step_time(engine, step.number(), &shape),
            results,
        });
        true
    }

    /// Applies the oldest launched step, if there is one.
    fn apply(&mut self, engine: usize, now: Nanos) {
        let VirtualEngine { scheduler, policy, launched, .. } = &mut self.engines[engine];
        let Some(LaunchedStep { shape, wall, results }) = launched.pop_front() else { return };
        policy.observe(&shape, wall);
        scheduler.apply(results);
        for (id, event) in scheduler.take_events() {
            let (request, choice) = self.owners[id as usize];
            match event {
                RequestEvent::Admitted { cached_tokens, .. } if !self.progress[request].has_ended => {
                    self.observer.note(request, now, Event::Admitted { choice, cached_tokens })
                }
                RequestEvent::Token(_, finish) => {
                    self.observer.note(request, now, Event::Token { choice });
                    finish.into_iter().for_each(|_| self.complete_choice(request, now));
                }
                RequestEvent::Prefilled => self.complete_choice(request, now),
                _ => {}
            }
        }
    }

    fn complete_choice(&mut self, request: usize, now: Nanos) {
        self.engines[self.requests[request].engine].open_choices -= 1;
        self.progress[request].open_choices -= 1;
        if self.progress[request].open_choices == 0 {
            self.end(request, now, Event::Completed);
        }
    }
}
