//! Asking a process about its past, which is in its record if it keeps one and otherwise in its memory.
//!
//! A first question reads the whole record, and can take seconds. It holds no lock that the aggregator or a scrape needs.

use std::sync::Arc;
use std::time::Instant;

use crate::export::record::coverage::{Coverage, CoverageKind};
use crate::export::record::digest::Digest;
use crate::export::record::file::RecordError;
use crate::export::record::index::RecordIndex;
use crate::export::record::request_header::Period;
use crate::export::record::scan::Scan;
use crate::export::record::search::{Found, RequestQuery, Search};
use crate::export::record::tally::Tally;
use crate::monitor::fleet::FleetReader;
use crate::monitor::reader::MonitorReader;
use crate::requests::choices::TrackedRequest;
use crate::requests::record::RequestRecord;
use crate::sync::lock;

impl FleetReader {
    /// Sums up the requests and events of `period`, those still running too, on all engines or on the one of this name.
    pub fn digest(&self, period: Period, engine: Option<&str>) -> Digest {
        let (mut tally, coverage) = match self.tally_record(period) {
            Some(Ok(recorded)) => recorded,
            Some(Err(error)) => self.tally_memory(period, format!("Its record is left out: {error}.")),
            None => self.tally_memory(period, "With --record it would reach back beyond its start.".to_owned()),
        };
        tally.engines.retain(|name, _| engine.is_none_or(|wanted| wanted == &**name));
        Digest { sources: vec![coverage], ..Digest::of_tally(&tally, period) }
    }

    /// The latest request to arrive that `query` describes, in memory or in the record, with the others that had its id.
    pub fn search(&self, query: &RequestQuery) -> Option<Found> {
        let mut search = Search::new(query);
        // A record that cannot be read must not hide what is in memory. A digest tells of the error.
        drop(self.read_record(|index, _| index.search(&mut search)));
        for monitor in self.monitors() {
            let running = monitor.open_requests(|request| request.has_id(&query.id));
            let ended = monitor.shared_requests(usize::MAX).into_iter().filter(|request| request.has_id(&query.id));
            running.into_iter().chain(ended).for_each(|request| search.add_from_memory(request));
        }
        search.finish()
    }

    /// `read` gets the index, up to date, and the name of this process's run. Gives `None` if no record is kept.
    fn read_record<T>(
        &self,
        read: impl FnOnce(&RecordIndex, &str) -> Result<T, RecordError>,
    ) -> Option<Result<T, RecordError>> {
        let monitors = self.monitors();
        let own = &monitors[0].0;
        let (folder, recorder) = own.config.record.as_ref().zip(own.sinks.recorder.as_ref())?;
        monitors.iter().for_each(|monitor| drop(monitor.current()));
        // The record counts and tells of what it could not write.
        drop(recorder.drain());
        let mut index = lock(&own.sinks.record_index);
        Some(index.update(folder).and_then(|()| read(&index, &recorder.run)))
    }

    fn tally_record(&self, period: Period) -> Option<Result<(Tally, Coverage), RecordError>> {
        let recorded = self.read_record(|index, own_run| index.tally(period, own_run))?;
        Some(recorded.map(|(mut tally, runs)| {
            let monitors = self.monitors();
            let mut coverage = Coverage { until: None, ..runs.coverage(monitors[0].name().to_owned()) };
            let mut scan = Scan::new(period);
            for request in monitors.iter().flat_map(MonitorReader::running_requests) {
                coverage.has_requests = true;
                scan.add_from_memory(request);
            }
            tally.add_all(&scan.finish());
            (tally, coverage)
        }))
    }

    fn tally_memory(&self, period: Period, note: String) -> (Tally, Coverage) {
        let monitors = self.monitors();
        let own = &monitors[0];
        let started = own.0.sinks.opened_at;
        let mut scan = Scan::new(period);
        let mut since = started;
        let mut has_requests = false;
        for monitor in &monitors {
            // In this order, a request that ends meanwhile is in both lists rather than in neither.
            let running = monitor.running_requests();
            let ended = monitor.shared_requests(usize::MAX);
            let like_steps = monitor.current().like_steps.clone();
            like_steps.iter().for_each(|steps| scan.add_like_steps(steps));
            if monitor.current().requests.has_forgotten {
                since = since.max(ended[0].arrived.after(ended[0].e2e_ns));
            }
            has_requests |= !running.is_empty() || !ended.is_empty();
            running.into_iter().chain(ended).for_each(|request| scan.add_from_memory(request));
            monitor.recent_events().into_iter().for_each(|event| scan.add_event(event));
        }
        if self.may_have_forgotten_engines() {
            since = monitors[1].recent_events().last().map_or(since, |last| since.max(last.at));
        }
        let limit = if since > started { "It has forgotten earlier requests." } else { "That is when it started." };
        let coverage = Coverage {
            name: own.name().to_owned(),
            id: format!("{}-{started}", std::process::id()),
            kind: CoverageKind::Memory,
            since: Some(since),
            until: None,
            has_requests,
            has_slos: !own.0.config.slos.is_empty(),
            notes: vec![limit.to_owned(), note],
        };
        (scan.finish(), coverage)
    }
}

impl MonitorReader {
    fn running_requests(&self) -> Vec<Arc<RequestRecord>> {
        let mut requests = self.open_requests(|_| true);
        requests.retain(|request| request.outcome == RequestRecord::RUNNING);
        requests
    }

    /// The `wanted` requests whose end the aggregator has not seen yet, as they are now.
    fn open_requests(&self, wanted: impl Fn(&TrackedRequest) -> bool) -> Vec<Arc<RequestRecord>> {
        let running = self.current().requests.running();
        let explain = |request: &Arc<TrackedRequest>| self.0.explainer.explain(&request.timelines(), Instant::now());
        let records =
            running.iter().filter(|request| wanted(request)).filter_map(explain).map(|explained| explained.record);
        records.map(Arc::new).collect()
    }
}
