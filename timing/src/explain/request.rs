//! Puts a request's choices, its SLOs and its steps together into a record.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::description::EngineDescription;
use crate::events::stall::{Stall, StallKind};
use crate::explain::attribution_history::AttributionHistory;
use crate::explain::diagnosis::{Diagnosis, Evidence, is_own};
use crate::explain::remedy::{DRAFTS_REMEDY, graph_remedy, remedies, stack_remedy};
use crate::explain::shares::Subject;
use crate::explain::stalls::CATCH_UP;
use crate::requests::budget::{Budget, Budgets};
use crate::requests::cause::{Cause, CauseTime};
use crate::requests::record::RequestRecord;
use crate::requests::slo::Indicator;
use crate::requests::timeline::{Interval, Outcome, RequestTimeline};
use crate::sync::lock;
use crate::units::{Nanos, nanos, readable};

/// A part under this share of a request is not worth a mention, nor is a cause under this share of the lost time.
const MENTIONED_SHARE: f64 = 0.1;
/// A request that arrives at the end of a stall this long may have waited in the kernel's queue.
const MIN_FREEZE: Duration = Duration::from_millis(500);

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

/// Explains one engine's requests. The aggregator keeps it up to date, and readers use it for running requests.
#[derive(Debug)]
pub(crate) struct Explainer {
    budgets: Arc<Budgets>,
    pub history: Mutex<AttributionHistory>,
    description: Mutex<Arc<EngineDescription>>,
    /// A watched engine's events take effect late, and have done so up to this time. A running request is judged as it
    /// was then, since the tokens that it has had since would otherwise count as a wait.
    known_until: Mutex<Option<Instant>>,
}

impl Explainer {
    pub fn new(budgets: Arc<Budgets>, description: EngineDescription) -> Self {
        let description = Mutex::new(Arc::new(description));
        Self { budgets, history: Mutex::default(), description, known_until: Mutex::default() }
    }

    pub fn note_known_until(&self, until: Instant) {
        let mut known_until = lock(&self.known_until);
        *known_until = known_until.max(Some(until));
    }

    /// The latest time up to `now` at which running requests can be judged.
    fn known_until(&self, now: Instant) -> Instant {
        lock(&self.known_until).map_or(now, |until| until.min(now))
    }

    pub fn description(&self) -> Arc<EngineDescription> {
        Arc::clone(&lock(&self.description))
    }

    pub fn describe(&self, change: impl FnOnce(&mut EngineDescription)) {
        change(Arc::make_mut(&mut lock(&self.description)));
    }

    /// `timelines` are those of one request. It gives `None` without any.
    pub fn explain(&self, timelines: &[RequestTimeline], now: Instant) -> Option<Explained<'_>> {
        let now = self.known_until(now);
        let mut records = Vec::new();
        let mut misses = Vec::new();
        let mut uncounted_prompt = timelines.iter().map(|timeline| timeline.prompt_tokens).max()?;
        let own_prompt_tokens = computed_prompt_tokens(timelines);
        for timeline in timelines {
            let mut choice = self.explain_choice(Subject { timeline, own_prompt_tokens, history: &self.history }, now);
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

    fn explain_choice(&self, subject: Subject, now: Instant) -> Explained<'_> {
        let timeline = subject.timeline;
        let budgets = self.budgets.of(timeline.info.tier);
        let whole = timeline.whole(now);
        let lifetime = Evidence::new(subject, Indicator::E2e, whole, None);
        let diagnose = |(budget, late): (_, Option<Interval>)| {
            let miss = Miss { budget, late };
            let evidence = |late: Interval| {
                Evidence::new(
                    subject,
                    miss.budget.slo.indicator,
                    late,
                    Some((miss.threshold_ns() * late.events).into()),
                )
            };
            let diagnosis = late.map_or_else(|| lifetime.diagnose(), |late| evidence(late).diagnose());
            (miss, diagnosis)
        };
        let mut misses: Vec<(Miss, Diagnosis)> = budgets.missed_by(timeline, now).map(diagnose).collect();
        // A failure is worse than any lateness.
        let severity = |(miss, found): &(Miss, Diagnosis)| {
            if found.cause == Cause::Failed { f64::INFINITY } else { miss.severity() }
        };
        misses.sort_by(|a, b| severity(b).total_cmp(&severity(a)));
        let main = misses.first().map_or_else(|| lifetime.diagnose(), |(_, diagnosis)| diagnosis.clone());

        let mut explanation = match misses.first().and_then(|(miss, _)| miss.summary(timeline)) {
            Some(summary) => format!("{summary}: {}.", main.evidence),
            None => describe(timeline, &whole, &main),
        };
        if let Some(failure) = timeline.failure.as_ref().filter(|_| main.cause != Cause::Failed) {
            explanation += &format!(" A hang or a crash of the engine ended it ({}).", failure.reason);
        }
        if timeline.was_stopped {
            explanation += " An orderly stop of the engine ended it.";
        }
        let freeze = freeze_before(subject);
        let may_have_waited_ns = freeze.map(|freeze| nanos(timeline.arrived - freeze.at));
        if let Some((Stall { kind, process, .. }, ns)) = freeze.zip(may_have_waited_ns) {
            let wait = readable(ns);
            explanation += &format!(
                " It may have waited up to {wait} more before it was seen, since {process} {} until then.",
                kind.predicate()
            );
        }

        if misses.is_empty() && matches!(timeline.outcome(), Some(Outcome::Stop | Outcome::Length)) {
            let mut history = lock(&self.history);
            let (prompt_tokens, output_tokens) = history.longest_in_time.get_or_insert_default();
            *prompt_tokens = subject.own_prompt_tokens.max(*prompt_tokens);
            *output_tokens = timeline.output_tokens.max(*output_tokens);
        }
        let has_lost_time = !misses.is_empty() || !(is_own(main.cause) || main.cause == Cause::Unknown);
        let needs_remedies = has_lost_time || main.cause == Cause::LongPrompt;
        let description = self.description();
        let cache_reason = timeline.cache_miss.map(|miss| miss.reason);
        let causes = all_causes(main.cause, misses.iter().map(|(_, diagnosis)| diagnosis).chain([&main]), &lifetime);
        let for_graph = main.fell_out_of_graph.then(|| graph_remedy(&description));
        let for_cause = |cause, stall_kind| match main.stack.as_ref().and_then(|stack| stack_remedy(cause, stack)) {
            Some(remedy) => vec![remedy],
            None if cause == Cause::HeavySteps && main.is_for_drafts => vec![DRAFTS_REMEDY.to_owned()],
            None => remedies(cause, stall_kind, cache_reason, &description),
        };
        let all_remedies = || {
            let for_slowdown =
                main.behind.into_iter().flat_map(|culprit| for_cause(culprit.cause(), culprit.stall_kind()));
            for_graph.into_iter().chain(for_slowdown).chain(for_cause(main.cause, main.stall_kind)).collect()
        };
        let record = RequestRecord {
            id: timeline.info.id.clone(),
            response_id: timeline.info.response_id.clone(),
            engine: description.name.clone(),
            outcome: timeline.outcome().map_or(RequestRecord::RUNNING, Outcome::name).to_owned(),
            tier: budgets.tier.name().to_owned(),
            arrived: timeline.arrived_by_clock,
            choices: timeline.is_choice.into(),
            prompt_tokens: timeline.prompt_tokens as u64,
            cached_tokens: timeline.cached_tokens as u64,
            output_tokens: timeline.output_tokens,
            draft_tokens: timeline.draft_tokens,
            accepted_tokens: timeline.accepted_tokens,
            ttft_ns: timeline.ttft_ns(),
            max_itl_ns: timeline.max_itl_ns(),
            e2e_ns: whole.ns(),
            parts: whole.parts,
            missed: misses.iter().map(|(miss, _)| miss.budget.label.clone()).collect(),
            cause: misses.first().map(|_| main.cause),
            factor: main.cause,
            evidence: main.cause.evidence(),
            causes: if has_lost_time { causes } else { Vec::new() },
            process: main.process.map(|process| process.label()),
            rank: main.rank,
            phase: main.phase.map(str::to_owned),
            stack: main.stack.clone(),
            cache: timeline.cache_miss,
            may_have_waited_ns,
            explanation,
            remedies: if needs_remedies { all_remedies() } else { Vec::new() },
        };
        Explained { record, misses: misses.into_iter().map(|(miss, found)| (miss.budget, found.cause)).collect() }
    }
}

/// A choice that shares its prompt with another may be admitted with no prompt tokens, but computes what it does not find cached.
fn computed_prompt_tokens(timelines: &[RequestTimeline]) -> usize {
    let counted = || timelines.iter().map(|timeline| timeline.admitted_tokens).filter(|&tokens| tokens > 0);
    let all_prompts = timelines.iter().map(|timeline| timeline.prompt_tokens).max().unwrap_or(0);
    let mean_prompt = counted().sum::<usize>().checked_div(counted().count()).unwrap_or(all_prompts);
    let computed = |timeline: &RequestTimeline| {
        let prompt = if timeline.admitted_tokens > 0 { timeline.admitted_tokens } else { mean_prompt };
        prompt.saturating_sub(timeline.cached_tokens)
    };
    timelines.iter().filter(|timeline| timeline.is_choice).map(computed).sum()
}

/// The causes of all of a request's misses, and the stalls in the rest of its life. A cause of several counts with its
/// longest time, since their intervals may be the same.
fn all_causes<'a>(main: Cause, diagnoses: impl Iterator<Item = &'a Diagnosis>, lifetime: &Evidence) -> Vec<CauseTime> {
    let losses = &lifetime.shares.losses;
    let is_exact_stall = |kind: Option<StallKind>| kind.is_some_and(|kind| !kind.is_sampled());
    let stalled =
        |cause| (cause, losses.of(|culprit| culprit.cause() == cause && is_exact_stall(culprit.stall_kind())));
    let mut longest = Cause::ALL.map(stalled);
    for &(cause, time) in diagnoses.flat_map(|diagnosis| &diagnosis.lost) {
        let (_, known) = &mut longest[cause as usize];
        *known = known.max(time);
    }
    let total: Nanos = longest.iter().map(|&(_, time)| time).sum();
    longest.sort_by(|a, b| b.1.total_cmp(&a.1));
    let is_listed =
        |&(cause, time): &(Cause, Nanos)| time > Nanos::ZERO && (cause == main || time >= total * MENTIONED_SHARE);
    longest.into_iter().filter(is_listed).map(|(cause, time)| CauseTime { cause, ns: time.0.round() as u64 }).collect()
}

/// The stall of the process that faces clients at whose end the request arrived. Its client may have sent it at any time
/// during that stall.
fn freeze_before(subject: Subject) -> Option<Stall> {
    let arrived = subject.timeline.arrived;
    let faces_clients = |stall: &Stall| {
        subject.is_own_frontend(stall.process)
            || (subject.has_no_separate_frontend() && stall.kind == StallKind::Paused)
    };
    let stalls = lock(subject.history).stalls_between(arrived.checked_sub(CATCH_UP)?, arrived);
    let freezes = stalls.into_iter().filter(|stall| !stall.kind.is_sampled() && arrived - stall.at >= MIN_FREEZE);
    freezes.filter(faces_clients).min_by_key(|stall| (stall.kind, stall.at))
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
