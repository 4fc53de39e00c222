//! Counts of restarts and losses.

use prometheus::IntCounter;

use crate::metrics::catalog::Catalog;

pub(crate) struct Counters {
    pub preemptions: IntCounter,
    pub rank_restarts: IntCounter,
    pub aggregator_restarts: IntCounter,
    pub lost_reports: IntCounter,
    pub lost_log_lines: IntCounter,
    pub lost_intervals: IntCounter,
    pub lost_record_lines: IntCounter,
}

impl Counters {
    pub fn new(catalog: &mut Catalog) -> Self {
        let mut count = |name, help| catalog.count(name, help);
        Self {
            preemptions: count("preemptions_total", "Requests put back in the queue to free memory."),
            rank_restarts: count("rank_restarts_total", "Times that the ranks were rebuilt after a failure."),
            aggregator_restarts: count("aggregator_restarts_total", "Times that the aggregator was restarted."),
            lost_reports: count("timing_dropped_total", "Timing reports lost to a full channel or a partial step."),
            lost_log_lines: count("log_lines_dropped_total", "Log lines dropped because nothing was reading them."),
            lost_intervals: count("hdr_intervals_dropped_total", "HDR log intervals dropped behind a slow disk."),
            lost_record_lines: count(
                "record_lines_dropped_total",
                "Lines of the record dropped by a full or slow disk.",
            ),
        }
    }
}
