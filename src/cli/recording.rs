//! The flags of a command that can keep a record.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use stepwatch::MonitorConfig;

#[derive(Args)]
pub struct Recording {
    /// Keep every request, the slow steps and the events in this folder, for `stepwatch why`
    #[arg(long, env = "STEPWATCH_RECORD", value_name = "DIR")]
    record: Option<PathBuf>,

    /// The most that the record may take; then its oldest files go
    #[arg(long, env = "STEPWATCH_RECORD_LIMIT", value_name = "SIZE", default_value = "1GiB", value_parser = size)]
    record_limit: u64,
}

impl Recording {
    pub fn apply(&self, config: &mut MonitorConfig) {
        config.record.clone_from(&self.record);
        config.record_limit = self.record_limit;
    }
}

fn size(text: &str) -> Result<u64, &'static str> {
    text.trim().parse().map(|ByteSize(bytes)| bytes).map_err(|_| "write a number and a unit, as in 500MB or 1.5GiB")
}
