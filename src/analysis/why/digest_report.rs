//! The text report of a period. Any string in it may come from a client or a server, so each is escaped.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};
use std::time::{Duration, SystemTime};

use stepwatch_timing::{
    Cause, Coverage, CoverageKind, Digest, Event, Incident, Period, RequestRecord, Timestamp, readable,
};

use super::report::{advise, share, unanswered};
use super::time::{describe, local};
use crate::analysis::printable;

/// The report shows no more than these. The JSON has the rest.
const SHOWN_EVENTS: usize = 20;
const SHOWN_INCIDENTS: usize = 20;
const SHOWN_ENGINES: usize = 10;
const SHOWN_SOURCES: usize = 5;
const SHOWN_NAMES: usize = 5;
const SHOWN_EVENTS_OF_INCIDENT: usize = 5;

const MAX_TIMELINE_COLUMNS: u64 = 64;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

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
        self.sources(f)?;
        unanswered(f, &digest.unanswered)?;
        self.slow_replicas(f)?;
        self.timeline(f)?;
        self.incidents(f)?;
        if !misses.is_empty() {
            writeln!(f, "\nMisses by cause")?;
            for &(cause, requests) in &misses {
                writeln!(f, "  {cause:<16}{requests:>9}{}", share(requests, digest.missed))?;
            }
        } else if let Some(longest) = digest.worst.first().filter(|longest| longest.factor != Cause::LongAnswer) {
            advise(f, "To make the longest request faster", longest.factor, &longest.advice())?;
        }
        self.engines(f)?;

        self.table(f, "Worst requests (give `stepwatch why` an id for its parts)", &digest.worst)?;
        let unfinished = format!("Still running, or cut off when their server was killed: {}", digest.unfinished);
        self.table(f, &unfinished, &digest.worst_unfinished)?;
        self.events(f)?;
        if digest.unreadable_lines > 0 {
            writeln!(f, "\nTorn or damaged lines that were skipped: {}", digest.unreadable_lines)?;
        }
        Ok(())
    }
}

impl DigestReport<'_> {
    fn headline(&self, f: &mut Formatter, commonest: Option<Cause>) -> fmt::Result {
        let Digest { requests, missed, first_arrived, last_arrived, ref sources, .. } = *self.digest;
        let Some((first, last)) = first_arrived.zip(last_arrived) else {
            if sources.iter().all(|source| !source.has_requests) {
                return writeln!(f, "No request has been reported, so none was measured.");
            }
            return writeln!(f, "There are no requests{}.", describe(self.period));
        };
        let noun = if requests == 1 { "request" } else { "requests" };
        let count = format!("{missed} of {requests} {noun} missed an SLO");
        match commonest {
            Some(Cause::Unknown) => writeln!(f, "{count}, most often with no cause that the evidence names.")?,
            Some(cause) => writeln!(f, "{count}, most often because {}.", cause.clause())?,
            None if sources.iter().any(|source| source.has_slos) => writeln!(f, "{count}.")?,
            None => writeln!(f, "No SLO was set, so none of the {requests} {noun} was judged; see --slo.")?,
        }
        writeln!(f, "This covers arrivals from {} to {}.", local(first), local(last))
    }

    /// Of many sources, it shows those that lack something, and then those that began last.
    fn sources(&self, f: &mut Formatter) -> fmt::Result {
        let mut sources: Vec<&Coverage> = self.digest.sources.iter().collect();
        if sources.len() > SHOWN_SOURCES {
            let is_whole = |source: &Coverage| source.has_requests && source.has_slos && source.notes.is_empty();
            sources.sort_by_key(|source| (is_whole(source), Reverse(source.since)));
            writeln!(f, "\nOf {} servers and records, these cover the least (--json has all)", sources.len())?;
        }
        let indent = if sources.len() > SHOWN_SOURCES { "  " } else { "" };
        for source in sources.iter().take(SHOWN_SOURCES) {
            let kind = if source.kind == CoverageKind::Record { "record" } else { "memory" };
            let reach = match (source.since, source.until) {
                (Some(since), Some(until)) => format!("reaches from {} to {}", local(since), local(until)),
                (Some(since), None) => format!("reaches back to {}", local(since)),
                (None, _) => "is empty".to_owned(),
            };
            let mut sentences = vec![format!("The {kind} of {} {reach}.", source.name)];
            sentences.extend(source.notes.iter().cloned());
            if sources.len() > 1 && !source.has_requests {
                sentences.push("No request has been reported to it.".to_owned());
            } else if sources.len() > 1 && !source.has_slos {
                sentences.push("It has no SLO.".to_owned());
            }
            writeln!(f, "{indent}{}", printable(&sentences.join(" ")))?;
        }
        Ok(())
    }

    fn slow_replicas(&self, f: &mut Formatter) -> fmt::Result {
        if !self.digest.slow_replicas.is_empty() {
            writeln!(f, "\nSlow replicas")?;
        }
        self.digest.slow_replicas.iter().try_for_each(|slow| writeln!(f, "  {}", printable(&slow.summary)))
    }

    fn timeline(&self, f: &mut Formatter) -> fmt::Result {
        let buckets = &self.digest.timeline;
        let [first, .., last] = &buckets[..] else { return Ok(()) };
        let offset = |at: Timestamp| seconds_between(first.at, at);
        let bucket_seconds = first.seconds.max(1);
        let span = offset(last.at) + bucket_seconds;
        let seconds = bucket_seconds * (span / bucket_seconds).div_ceil(MAX_TIMELINE_COLUMNS);
        let mut requests = vec![0; span.div_ceil(seconds) as usize];
        let mut missed = requests.clone();
        for bucket in buckets {
            let column = (offset(bucket.at) / seconds) as usize;
            requests[column] += bucket.requests;
            missed[column] += bucket.missed;
        }
        let length = humantime::format_duration(Duration::from_secs(seconds));
        writeln!(f, "\nArrivals from {} on, {length} to a column", local(first.at))?;
        writeln!(f, "  requests  {}", bars(&requests))?;
        writeln!(f, "  missed    {}", bars(&missed))
    }

    fn incidents(&self, f: &mut Formatter) -> fmt::Result {
        let mut shown: Vec<&Incident> = self.digest.incidents.iter().collect();
        shown.sort_by_key(|incident| Reverse(incident.gravity()));
        shown.truncate(SHOWN_INCIDENTS);
        shown.sort_by_key(|incident| incident.began);
        match self.digest.incidents.len() as u64 + self.digest.omitted_incidents {
            0 => {}
            all if all == shown.len() as u64 => writeln!(f, "\nIncidents")?,
            all => writeln!(f, "\nThe {} gravest of {all} incidents (--since and --until show others)", shown.len())?,
        }
        shown.into_iter().try_for_each(|incident| self.incident(f, incident))
    }

    fn incident(&self, f: &mut Formatter, incident: &Incident) -> fmt::Result {
        let length = Duration::from_secs(seconds_between(incident.began, incident.ended));
        let length =
            if length.is_zero() { String::new() } else { format!(", for {}", humantime::format_duration(length)) };
        writeln!(f, "\n  {}{length}\n  {}", local(incident.began), printable(&incident.summary))?;
        let mut fact = |name: &str, value: &str| writeln!(f, "    {name:<9}{}", printable(value));
        if incident.engines.len() > 2 {
            fact("engines", &names(&incident.engines))?;
        }
        match &incident.unrecovered[..] {
            [] => {}
            [_] if incident.engines.len() == 1 => fact("down", "It was not ready again in this period.")?,
            engines => fact("down", &format!("Not ready again in this period: {}", names(engines)))?,
        }
        if incident.tiers.iter().any(|tier| tier != RequestRecord::DEFAULT_TIER) {
            fact("tiers", &names(&incident.tiers))?;
        }
        if !incident.causes.is_empty() {
            let causes = incident.causes.iter().map(|share| format!("{} {}", share.cause, share.requests));
            fact("causes", &Vec::from_iter(causes).join(", "))?;
        }
        for event in incident.events.iter().take(SHOWN_EVENTS_OF_INCIDENT) {
            fact("event", &self.event(event, &event.message))?;
        }
        if let Some(worst) = incident.worst.first() {
            fact("worst", &format!("{}: {}", worst.id, worst.explanation))?;
        }
        let mut changes = incident.best_change.iter().chain(&incident.remedies);
        changes.try_for_each(|change| fact("change", change))
    }

    fn engines(&self, f: &mut Formatter) -> fmt::Result {
        let mut engines = Vec::from_iter(self.digest.engines.iter().filter(|engine| engine.requests > 0));
        engines.sort_by_key(|engine| Reverse(engine.missed));
        match engines.len() {
            0 | 1 => return Ok(()),
            2..=SHOWN_ENGINES => writeln!(f, "\nMisses by engine")?,
            all => writeln!(f, "\nThe {SHOWN_ENGINES} of {all} engines with the most misses")?,
        }
        for engine in engines.iter().take(SHOWN_ENGINES) {
            writeln!(f, "  {:>9} of {:<9} {}", engine.missed, engine.requests, printable(&engine.name))?;
        }
        Ok(())
    }

    fn table(&self, f: &mut Formatter, heading: &str, requests: &[RequestRecord]) -> fmt::Result {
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
                &printable(&format!("{}{}", request.id, self.on(&request.engine))),
            ])?;
        }
        Ok(())
    }

    fn events(&self, f: &mut Formatter) -> fmt::Result {
        let events = &self.digest.events;
        match events.len() {
            0 => {}
            1..=SHOWN_EVENTS => writeln!(f, "\nEvents")?,
            _ => writeln!(f, "\nThe latest {SHOWN_EVENTS} events (--until or --json shows earlier ones)")?,
        }
        for event in &events[events.len().saturating_sub(SHOWN_EVENTS)..] {
            let details = format!("{} {}", event.message, event.flags.join(" "));
            writeln!(f, "  {}", printable(&self.event(event, details.trim_end())))?;
        }
        Ok(())
    }

    fn event(&self, event: &Event, details: &str) -> String {
        format!("{}  {:<8} {details}{}", local(event.at), event.kind, self.on(&event.engine))
    }

    /// Names an engine where there are several.
    fn on(&self, engine: &str) -> String {
        if self.digest.engines.len() > 1 && !engine.is_empty() { format!(" (on {engine})") } else { String::new() }
    }
}

fn seconds_between(earlier: Timestamp, later: Timestamp) -> u64 {
    SystemTime::from(later).duration_since(earlier.into()).unwrap_or_default().as_secs()
}

/// A bar for each count, on a scale that it names. Only zero is blank.
fn bars(counts: &[u64]) -> String {
    let most = counts.iter().copied().max().unwrap_or(0);
    let bar =
        |&count: &u64| if count == 0 { ' ' } else { BARS[(count * BARS.len() as u64).div_ceil(most) as usize - 1] };
    format!("|{}| up to {most}", String::from_iter(counts.iter().map(bar)))
}

fn names(names: &[String]) -> String {
    match names.split_at_checked(SHOWN_NAMES) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
