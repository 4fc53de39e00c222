//! The flags of a command that runs a monitor.

use std::path::PathBuf;
use std::time::SystemTime;

use bytesize::ByteSize;
use clap::Args;
use stepwatch_timing::{MonitorConfig, Slo};

#[derive(Args)]
pub struct Monitoring {
    /// A latency objective, such as 'ttft<500ms@99%'. Repeat the flag, or put commas between objectives
    #[arg(long, env = "STEPWATCH_SLO", value_name = "OBJECTIVE", value_delimiter = ',')]
    pub slo: Vec<Slo>,

    /// Write the latency histograms to this HdrHistogram interval log
    #[arg(long, env = "STEPWATCH_HDR_LOG", value_name = "FILE")]
    hdr_log: Option<PathBuf>,

    /// Append a JSON line for each request to this file, or with - to standard output
    #[arg(long, env = "STEPWATCH_ACCESS_LOG", value_name = "FILE")]
    access_log: Option<PathBuf>,

    /// Keep every request, the slow steps and the events in this folder, for `stepwatch why`
    #[arg(long, env = "STEPWATCH_RECORD", value_name = "DIR")]
    record: Option<PathBuf>,

    /// The most that the record may take; then its oldest files go
    #[arg(long, env = "STEPWATCH_RECORD_LIMIT", value_name = "SIZE", default_value = "1GiB", value_parser = size)]
    record_limit: u64,
}

impl Monitoring {
    pub fn config(&self) -> MonitorConfig {
        let mut config = MonitorConfig::default();
        config.process_start = Some(SystemTime::now());
        config.slos.clone_from(&self.slo);
        config.hdr_log.clone_from(&self.hdr_log);
        config.access_log.clone_from(&self.access_log);
        config.traces = true;
        config.record.clone_from(&self.record);
        config.record_limit = self.record_limit;
        config
    }
}

fn size(text: &str) -> Result<u64, &'static str> {
    text.trim().parse().map(|ByteSize(bytes)| bytes).map_err(|_| "write a number and a unit, as in 500MB or 1.5GiB")
}
