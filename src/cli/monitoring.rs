//! The flags of a command that runs a monitor.

use std::path::PathBuf;
use std::time::SystemTime;

use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command};
use stepwatch_timing::{MonitorConfig, Slo};

#[derive(Args)]
pub struct Monitoring {
    /// A latency SLO, such as 'ttft<500ms@99%'. Repeat the flag, or put commas between SLOs
    #[arg(long = "slo", env = "STEPWATCH_SLO", value_name = "SLO", value_delimiter = ',')]
    pub slos: Vec<Slo>,

    /// The engine's name, which each request carries [default: the host's name]
    #[arg(long, env = "STEPWATCH_NAME", value_parser = NonEmptyStringValueParser::new())]
    pub name: Option<String>,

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
        config.name = self.name.clone().or(sysinfo::System::host_name().ok()).unwrap_or_default();
        config.slos.clone_from(&self.slos);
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

/// The flags that were given, on the command line or in the environment, each as `--name=value` for the record.
/// A flag whose help hides its variable's value is a secret, and is hidden here too.
pub fn given_flags(command: &Command, matches: &ArgMatches) -> Vec<String> {
    let is_given = |flag: &&Arg| {
        matches!(
            matches.value_source(flag.get_id().as_str()),
            Some(ValueSource::CommandLine | ValueSource::EnvVariable)
        )
    };
    let mut given = Vec::new();
    for flag in command.get_arguments().filter(is_given) {
        let Some(name) = flag.get_long() else { continue };
        for value in matches.get_raw(flag.get_id().as_str()).into_iter().flatten() {
            let shown = if flag.is_hide_env_values_set() { "(hidden)".into() } else { value.to_string_lossy() };
            given.push(format!("--{name}={shown}"));
        }
    }
    given
}
