//! Puts a request's choices, its SLOs and its steps together into a record.

use std::time::Instant;

use crate::explain::attribution_history::StepTotals;
use crate::explain::diagnosis::{Diagnosis, Evidence};
use crate::requests::budget::{Budget, Budgets};
use crate::requests::cause::Cause;
use crate::requests::record::RequestRecord;
use crate::requests::slo::Indicator;
use crate::requests::timeline::{Interval, Outcome, RequestTimeline};
use crate::units::{nanos, readable};

/// A part under this share of a request is not worth a mention.
const MENTIONED_SHARE: f64 = 0.1;

/// A request's record, and the cause of each miss of each choice.
pub(crate) struct Explained<'a> {
    pub record: RequestRecord,
    pub misses: Vec<(&'a Budget, Cause)>,
}

struct Miss<'a> {
    budget: &'a Budget,
    /// `None` if the request was not late, but failed before it could meet the SLO.
    late: Option<Interval>,
}

impl Miss<'_> {
    /// The latency over its threshold.
    fn severity(&self) -> f64 {
        self.late.map_or(0.0, |interval| interval.latency_ns() as f64 / self.threshold_ns() as f64)
    }

    fn threshold_ns(&self) -> u64 {
        nanos(self.budget.slo.threshold)
    }

    fn summary(&self, timeline: &RequestTimeline) -> Option<String> {
        let took = readable(self.late?.latency_ns());
        let what = match self.budget.slo.indicator {
            Indicator::Ttft if timeline.output_tokens == 0 => format!("It had no token after {took}"),
            Indicator::Ttft => format!("Its first token took {took}"),
            Indicator::Itl => format!("Its longest wait between tokens was {took}"),
            Indicator::Tpot => format!("Its tokens took {took} each"),
            Indicator::E2e | Indicator::Step => ending(timeline, &took),
        };
        Some(format!("{what}, against an SLO of {}", readable(self.threshold_ns())))
    }
}

/// `timelines` are those of one request, and `steps` sums the steps between two moments. It gives `None` without timelines.
pub(crate) fn explain<'a>(
    timelines: &[RequestTimeline],
    budgets: &'a Budgets,
    steps: impl Fn(Instant, Instant) -> StepTotals,
    now: Instant,
) -> Option<Explained<'a>> {
    let mut records = Vec::new();
    let mut misses = Vec::new();
    let mut uncounted_prompt = timelines.iter().map(|timeline| timeline.prompt_tokens).max()?;
    for timeline in timelines {
        let mut choice = explain_choice(timeline, budgets, &steps, now);
        // Some engines report a shared prompt for every choice, and what later choices find cached is no saving.
        match uncounted_prompt.checked_sub(timeline.admitted_tokens) {
            Some(rest) => uncounted_prompt = rest,
            None => choice.record.cached_tokens = 0,
        }
        records.push(choice.record);
        misses.extend(choice.misses);
    }
    let mut record = RequestRecord::merge(&records)?;
    record.choices = record.choices.max(timelines.last()?.info.choices as u64);
    Some(Explained { record, misses })
}

fn explain_choice<'a>(
    timeline: &RequestTimeline,
    budgets: &'a Budgets,
    steps: impl Fn(Instant, Instant) -> StepTotals,
    now: Instant,
) -> Explained<'a> {
    let diagnose = |indicator, interval: &Interval, allowed| {
        Evidence::new(timeline, indicator, interval, allowed, &steps).diagnose()
    };
    let budgets = budgets.of(timeline.info.tier);
    let whole = timeline.whole(now);
    let mut misses: Vec<Miss> = budgets.missed_by(timeline, now).map(|(budget, late)| Miss { budget, late }).collect();
    misses.sort_by(|a, b| b.severity().total_cmp(&a.severity()));
    let diagnoses = misses.iter().map(|miss| match &miss.late {
        Some(interval) => {
            diagnose(miss.budget.slo.indicator, interval, Some((miss.threshold_ns() * interval.events).into()))
        }
        None => diagnose(Indicator::E2e, &whole, None),
    });
    let diagnoses: Vec<Diagnosis> = diagnoses.collect();
    let main = diagnoses.first().cloned().unwrap_or_else(|| diagnose(Indicator::E2e, &whole, None));
    let explanation = match misses.first().and_then(|miss| miss.summary(timeline)) {
        Some(summary) => format!("{summary}: {}.", main.evidence),
        None => describe(timeline, &whole, &main),
    };

    let record = RequestRecord {
        id: timeline.info.id.clone(),
        response_id: timeline.info.response_id.clone(),
        outcome: timeline.outcome().map_or(RequestRecord::RUNNING, Outcome::name).to_owned(),
        tier: budgets.tier.name().to_owned(),
        arrived: timeline.arrived_by_clock,
        choices: timeline.is_choice.into(),
        prompt_tokens: timeline.prompt_tokens as u64,
        cached_tokens: timeline.cached_tokens as u64,
        output_tokens: timeline.output_tokens,
        ttft_ns: timeline.ttft_ns(),
        max_itl_ns: timeline.max_itl_ns(),
        e2e_ns: whole.ns(),
        parts: whole.parts,
        missed: misses.iter().map(|miss| miss.budget.label.clone()).collect(),
        cause: misses.first().map(|_| main.cause),
        factor: main.cause,
        evidence: main.cause.evidence(),
        causes: if misses.is_empty() { Vec::new() } else { main.causes },
        process: main.process.map(|process| process.to_string()),
        rank: main.rank,
        phase: main.phase.map(str::to_owned),
        explanation,
    };
    Explained { record, misses: misses.iter().zip(diagnoses).map(|(miss, found)| (miss.budget, found.cause)).collect() }
}

fn ending(timeline: &RequestTimeline, took: &str) -> String {
    match timeline.outcome() {
        None => format!("It has run for {took} so far"),
        Some(Outcome::Stop | Outcome::Length) => format!("It took {took}"),
        Some(Outcome::Cancelled) => format!("Its client left after {took}"),
        Some(Outcome::Rejected) => format!("It was refused after {took}"),
        Some(Outcome::Invalid) => format!("It was found invalid after {took}"),
        Some(Outcome::Error) => format!("It failed after {took}"),
    }
}

/// For a request that was late for nothing: its largest parts.
fn describe(timeline: &RequestTimeline, whole: &Interval, main: &Diagnosis) -> String {
    let ending = ending(timeline, &readable(whole.ns()));
    match timeline.outcome() {
        Some(Outcome::Invalid) => return format!("{ending}."),
        Some(Outcome::Rejected) => return format!("{ending}: {}.", main.evidence),
        _ => {}
    }
    let mut shares: Vec<_> =
        whole.parts.iter().map(|(part, ns)| (part, ns as f64 / whole.ns().max(1) as f64)).collect();
    shares.retain(|&(_, share)| share >= MENTIONED_SHARE);
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));
    let parts: String =
        shares.iter().map(|(part, share)| format!(", {:.0}% in {}", 100.0 * share, part.name())).collect();
    match main.cause {
        Cause::Unknown => format!("{ending}{parts}."),
        _ => format!("{ending}{parts}: {}.", main.evidence),
    }
}
