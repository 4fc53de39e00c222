//! The text report of one request. Any string in it may come from a client, so each is escaped.

use std::fmt::{self, Display, Formatter};

use stepwatch_timing::{Cause, EvidenceKind, Outcome, RequestRecord, Unanswered, readable};

use super::source::Answer;
use super::time::local;
use crate::analysis::printable;

const BAR_WIDTH: f64 = 30.0;
/// The report shows no more than these. The JSON has the rest.
const SHOWN_NAMESAKES: usize = 5;
const SHOWN_UNANSWERED: usize = 20;

pub struct RequestReport<'a>(pub &'a Answer);

impl Display for RequestReport<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.request(f)?;
        let namesakes = &self.0.found.namesakes;
        if !namesakes.is_empty() {
            writeln!(f, "\nThis id was used more than once. For another of its requests, add")?;
            namesakes.iter().rev().take(SHOWN_NAMESAKES).try_for_each(|arrived| writeln!(f, "  --until {arrived}"))?;
        }
        unanswered(f, &self.0.unanswered)
    }
}

impl RequestReport<'_> {
    fn request(&self, f: &mut Formatter) -> fmt::Result {
        let request = &self.0.found.request;
        writeln!(f, "{}\n", printable(&request.explanation))?;
        for (part, ns) in request.parts.iter().filter(|&(_, ns)| ns > 0) {
            writeln!(f, "  {:<16}{:>9}{}", part.name(), readable(ns), share(ns, request.e2e_ns))?;
        }
        writeln!(f, "  {:<16}{:>9}\n", "total", readable(request.e2e_ns))?;
        self.facts(f)?;
        if request.outcome == Outcome::Invalid.name() {
            return Ok(());
        }
        if let Some(stack) = &request.stack {
            writeln!(f, "\nWhere its process was, innermost first")?;
            stack.iter().try_for_each(|frame| writeln!(f, "  {}", printable(frame)))?;
        }
        let heading = if request.cause.is_some() { "What to change" } else { "To make it faster" };
        advise(f, heading, request.factor, &request.advice())
    }

    fn facts(&self, f: &mut Formatter) -> fmt::Result {
        let request = &self.0.found.request;
        let mut fact = |name: &str, value: &str| writeln!(f, "  {name:<9}{}", printable(value));
        fact("id", &request.id)?;
        if !request.engine.is_empty() {
            fact("engine", &request.engine)?;
        }
        fact("arrived", &local(request.arrived))?;
        match request.outcome.as_str() {
            RequestRecord::RUNNING => fact("outcome", "none yet: it is still running, or its server was killed")?,
            outcome => fact("outcome", outcome)?,
        }
        let RequestRecord { prompt_tokens, cached_tokens, output_tokens, .. } = request;
        if request.choices > 1 {
            fact("choices", &request.choices.to_string())?;
        }
        fact("tokens", &format!("{prompt_tokens} in, {cached_tokens} of them cached; {output_tokens} out"))?;
        if request.draft_tokens > 0 {
            fact("drafts", &format!("{} of {} tokens accepted", request.accepted_tokens, request.draft_tokens))?;
        }
        if let Some(miss) = request.cache.filter(|_| request.factor != Cause::CacheMiss) {
            fact("cache", &miss.to_string())?;
        }
        match request.cause {
            Some(_) => {
                fact("missed", &request.missed.join(", "))?;
                fact("cause", &culprit(request))?;
                let mut others = request.causes.iter().filter(|other| other.cause != request.factor);
                others.try_for_each(|other| fact("also", &format!("{}, for {}", other.cause, readable(other.ns))))
            }
            None => fact("missed", "no SLO"),
        }
    }
}

pub(super) fn unanswered(f: &mut Formatter, unanswered: &[Unanswered]) -> fmt::Result {
    if !unanswered.is_empty() {
        writeln!(f, "\n{} did not answer, and nothing here covers them", unanswered.len())?;
    }
    unanswered.iter().take(SHOWN_UNANSWERED).try_for_each(|one| writeln!(f, "  {}", printable(&one.reason)))
}

pub(super) fn advise(f: &mut Formatter, heading: &str, cause: Cause, remedies: &[String]) -> fmt::Result {
    writeln!(f, "\n{heading} ({})", cause.clause())?;
    remedies.iter().try_for_each(|remedy| writeln!(f, "  {}", printable(remedy)))
}

/// The cause, with the process or the rank, and the phase, that it names.
fn culprit(request: &RequestRecord) -> String {
    let who = request.process.clone().or(request.rank.map(|rank| format!("rank {rank}")));
    let who = who.map(|who| format!(", {who}")).unwrap_or_default();
    let phase = request.phase.as_ref().map(|phase| format!(", in {phase}")).unwrap_or_default();
    let evidence = match request.evidence {
        Some(EvidenceKind::Measured) => " (measured)",
        Some(EvidenceKind::Inferred) => " (inferred from the baseline)",
        None => "",
    };
    format!("{}{who}{phase}{evidence}", request.factor)
}

/// A percentage and a bar.
pub(super) fn share(part: u64, whole: u64) -> String {
    let share = (part as f64 / whole.max(1) as f64).min(1.0);
    let bar = "█".repeat((share * BAR_WIDTH).round() as usize);
    format!("{:>5.0}%  {bar}", share * 100.0).trim_end().to_owned()
}
