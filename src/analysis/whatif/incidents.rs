//! The best change for each incident, which `why` and `report` quote.

use std::cmp::Reverse;
use std::time::{Duration, Instant, SystemTime};

use stepwatch_timing::replay::{Traffic, TrafficQuery};
use stepwatch_timing::{Incident, Period, RecordReader};

use super::doubts::is_of_load;
use super::sample;
use super::study::Study;
use super::workload::Workload;

const MAX_INCIDENTS: usize = 8;
/// No further incident is searched after this long.
const TIME_BUDGET: Duration = Duration::from_secs(1);
/// The work that each replay aims at, and the most that it may take where no smaller sample would do.
const WORK: f64 = 2e5;
const MAX_WORK: f64 = 1e6;
/// Of a longer incident, only the time in which about this many requests arrived is read.
const MAX_REQUESTS: f64 = 20_000.0;
/// A change is worth quoting if it saves this share of the recorded misses.
const MIN_SAVED_SHARE: f64 = 1.0 / 3.0;

/// Fills in the `best_change` of the largest `incidents` that were due to load, where `records` show one that helps.
pub fn quote_best_changes(records: &[RecordReader], incidents: &mut [Incident]) {
    let mut chosen: Vec<&mut Incident> = incidents.iter_mut().filter(|incident| is_due_to_load(incident)).collect();
    chosen.sort_by_key(|incident| Reverse(incident.missed));
    chosen.truncate(MAX_INCIDENTS);
    if chosen.is_empty() {
        return;
    }
    let queries: Vec<TrafficQuery> = chosen.iter().map(|incident| query(incident)).collect();
    // The incidents stand without their changes, and a record that cannot be read has been reported already.
    let Ok(traffics) = Traffic::read(records, &queries) else { return };
    let started = Instant::now();
    for (incident, traffic) in chosen.into_iter().zip(traffics).take_while(|_| started.elapsed() < TIME_BUDGET) {
        incident.best_change = best_change(traffic);
    }
}

fn is_due_to_load(incident: &Incident) -> bool {
    let of_load = incident.causes.iter().filter(|cause| is_of_load(cause.cause));
    2 * of_load.map(|cause| cause.requests).sum::<u64>() > incident.missed
}

fn query(incident: &Incident) -> TrafficQuery {
    let began = SystemTime::from(incident.began);
    let length = SystemTime::from(incident.ended).duration_since(began).unwrap_or_default();
    let until = began + length.mul_f64((MAX_REQUESTS / incident.requests as f64).min(1.0));
    TrafficQuery {
        period: Period { since: Some(incident.began), until: Some(until.into()) },
        engines: incident.engines.clone(),
    }
}

fn best_change(traffic: Traffic) -> Option<String> {
    let workload = Workload::new(traffic, Period::default()).ok()?;
    let sample = sample::choose(&workload, WORK);
    if sample::work(&workload, &sample) > MAX_WORK {
        return None;
    }
    let study = Study::new(&workload, sample);
    let best = study.search().into_iter().next()?;
    let trust = study.trust(study.measure);
    let gain = best.replay.figures.share(study.measure) - trust.simulated;
    (gain >= MIN_SAVED_SHARE * (1.0 - trust.recorded)).then(|| study.predict(best).summary)
}
