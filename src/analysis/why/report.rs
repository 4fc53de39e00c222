//! The text reports of one request and of a period. Any string in them may come from a client, so each is escaped.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};

use stepwatch_timing::{Cause, Digest, Event, EvidenceKind, Outcome, Period, RequestRecord, readable};

use super::time::{describe, local};
use crate::analysis::printable;

const BAR_WIDTH: f64 = 30.0;
/// The report shows only the latest events. The JSON has all of them.
const SHOWN_EVENTS: usize = 20;

pub struct RequestReport<'a>(pub &'a RequestRecord);

impl Display for RequestReport<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let request = self.0;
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
}

impl RequestReport<'_> {
    fn facts(&self, f: &mut Formatter) -> fmt::Result {
        let request = self.0;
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

pub struct DigestReport<'a> {
    pub digest: &'a Digest,
    pub period: Period,
}

impl Display for DigestReport<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let digest = self.digest;
        let mut misses: Vec<(Cause, u64)> = digest.misses_by_cause.clone().into_iter().collect();
        misses.sort_by_key(|&(_, requests)| Reverse(requests));
        self.headline(f, misses.first().map(|&(cause, _)| cause))?;
        if let Some(&(commonest, _)) = misses.first() {
            writeln!(f, "\nMisses by cause")?;
            for &(cause, requests) in &misses {
                writeln!(f, "  {cause:<16}{requests:>9}{}", share(requests, digest.missed))?;
            }
            advise(f, "What to change", commonest, digest.remedies.get(&commonest).map_or(&[], Vec::as_slice))?;
        } else if let Some(longest) = digest.worst.first() {
            advise(f, "To make the longest request faster", longest.factor, &longest.advice())?;
        }

        table(f, "Worst requests (give `stepwatch why` an id for its parts)", &digest.worst)?;
        let unfinished = format!("Still running, or cut off when their server was killed: {}", digest.unfinished);
        table(f, &unfinished, &digest.worst_unfinished)?;
        events(f, &digest.events)?;
        if digest.unreadable_lines > 0 {
            writeln!(f, "\nTorn or damaged lines that were skipped: {}", digest.unreadable_lines)?;
        }
        Ok(())
    }
}

impl DigestReport<'_> {
    fn headline(&self, f: &mut Formatter, commonest: Option<Cause>) -> fmt::Result {
        let Digest { requests, missed, first_arrived, last_arrived, .. } = *self.digest;
        let Some((first, last)) = first_arrived.zip(last_arrived) else {
            return writeln!(f, "There are no requests{}.", describe(self.period));
        };
        let noun = if requests == 1 { "request" } else { "requests" };
        write!(f, "{missed} of {requests} {noun} missed an SLO")?;
        match commonest {
            Some(Cause::Unknown) => writeln!(f, ", most often with no cause that the evidence names.")?,
            Some(cause) => writeln!(f, ", most often because {}.", cause.clause())?,
            None => writeln!(f, ".")?,
        }
        writeln!(f, "This covers arrivals from {} to {}.", local(first), local(last))
    }
}

fn advise(f: &mut Formatter, heading: &str, cause: Cause, remedies: &[String]) -> fmt::Result {
    writeln!(f, "\n{heading} ({})", cause.clause())?;
    remedies.iter().try_for_each(|remedy| writeln!(f, "  {}", printable(remedy)))
}

fn table(f: &mut Formatter, heading: &str, requests: &[RequestRecord]) -> fmt::Result {
    if requests.is_empty() {
        return Ok(());
    }
    writeln!(f, "\n{heading}")?;
    let mut row = |[arrived, ttft, itl, e2e, missed, cause, id]: [&str; 7]| {
        writeln!(f, "  {arrived:<26}{ttft:>9}{itl:>9}{e2e:>9}  {missed:<8} {cause:<14} {id}")
    };
    row(["arrived", "ttft", "max itl", "total", "missed", "mostly", "id"])?;
    for request in requests {
        let latency = |ns: Option<u64>| ns.map_or("-".to_owned(), readable);
        row([
            &local(request.arrived),
            &latency(request.ttft_ns),
            &latency(request.max_itl_ns),
            &readable(request.e2e_ns),
            &printable(request.missed.first().map_or("-", String::as_str)),
            request.factor.name(),
            &printable(&request.id),
        ])?;
    }
    Ok(())
}

fn events(f: &mut Formatter, events: &[Event]) -> fmt::Result {
    match events.len() {
        0 => {}
        1..=SHOWN_EVENTS => writeln!(f, "\nEvents")?,
        _ => writeln!(f, "\nThe latest {SHOWN_EVENTS} events (--until or --json shows earlier ones)")?,
    }
    for event in &events[events.len().saturating_sub(SHOWN_EVENTS)..] {
        let details = format!("{} {}", event.message, event.flags.join(" "));
        writeln!(f, "  {}  {:<8} {}", local(event.at), printable(&event.kind), printable(details.trim_end()))?;
    }
    Ok(())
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
fn share(part: u64, whole: u64) -> String {
    let share = (part as f64 / whole.max(1) as f64).min(1.0);
    let bar = "█".repeat((share * BAR_WIDTH).round() as usize);
    format!("{:>5.0}%  {bar}", share * 100.0).trim_end().to_owned()
}
