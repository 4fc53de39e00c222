//! Reads metrics back from the text format.

use std::collections::BTreeMap;

use stepwatch_timing::MonitorReader;

/// Every sample, by its name and labels as they are written, less the prefix `stepwatch_`.
pub struct Scrape(pub BTreeMap<String, f64>);

impl Scrape {
    pub fn of(monitor: &MonitorReader) -> Self {
        let text = monitor.metrics_text();
        let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
        let parse = |(key, value): (&str, &str)| (key.trim_start_matches("stepwatch_").into(), value.parse().unwrap());
        Self(samples.map(parse).collect())
    }

    /// The sum of the samples that `query` selects: a name, then `label=value` after spaces.
    #[track_caller]
    pub fn get(&self, query: &str) -> f64 {
        let mut words = query.split(' ');
        let name = words.next();
        let labels: Vec<String> = words.map(|pair| pair.replacen('=', "=\"", 1) + "\"").collect();
        let selected = |key: &str| key.split('{').next() == name && labels.iter().all(|label| key.contains(label));
        let values: Vec<f64> = self.0.iter().filter(|(key, _)| selected(key)).map(|(_, &value)| value).collect();
        assert!(!values.is_empty(), "no sample matches {query}");
        values.iter().sum()
    }

    /// [`get`](Self::get), from seconds to whole nanoseconds.
    #[track_caller]
    pub fn ns(&self, query: &str) -> u64 {
        (self.get(query) * 1e9).round() as u64
    }

    /// The good and the bad events of an SLO.
    #[track_caller]
    pub fn slo(&self, name: &str) -> (u64, u64) {
        let count = |result| self.get(&format!("slo_events_total slo={name} result={result}")) as u64;
        (count("good"), count("bad"))
    }
}
