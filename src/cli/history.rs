//! The flags of a command that asks about the past: whom to ask, and about what time.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::parser::ValueSource;
use clap::{ArgGroup, ArgMatches, Args};
use stepwatch_timing::{Period, Timestamp};

use crate::analysis::why::{Source, time};

const SOURCE_FLAGS: [&str; 3] = ["url", "record", "prometheus"];

#[derive(Args)]
#[command(group = ArgGroup::new("source").args(SOURCE_FLAGS).required(true).multiple(true))]
pub struct HistoryFlags {
    /// Ask this running server, such as http://127.0.0.1:8000. Repeat the flag, or put commas between URLs
    #[arg(long, env = "STEPWATCH_URL", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    url: Vec<String>,

    /// Read this folder of `serve --record`, one file of it, or a folder of such folders. The flag may be repeated
    #[arg(long, env = "STEPWATCH_RECORD", value_name = "DIR")]
    record: Vec<PathBuf>,

    /// Ask every stepwatch server that this Prometheus scrapes
    #[arg(long, env = "STEPWATCH_PROMETHEUS", value_name = "URL", value_parser = NonEmptyStringValueParser::new())]
    prometheus: Vec<String>,

    #[command(flatten)]
    period: PeriodFlags,

    /// The servers' key. It is not sent to Prometheus
    #[arg(long, env = "STEPWATCH_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
}

impl HistoryFlags {
    pub fn period(&self) -> Result<Period> {
        self.period.checked()
    }

    /// A typed flag outranks the others' environment variables, because a server's container often sets
    /// `STEPWATCH_RECORD`. `matches` are the subcommand's.
    pub fn source(&self, matches: &ArgMatches) -> Source {
        let is_typed = |flag| matches.value_source(flag) == Some(ValueSource::CommandLine);
        let counts = |flag| is_typed(flag) || !SOURCE_FLAGS.into_iter().any(is_typed);
        let api_key = self.api_key.as_deref();
        let mut source = Source::default();
        if counts("record") {
            source.add_records(&self.record);
        }
        if counts("url") {
            self.url.iter().for_each(|url| source.add_server(url, api_key));
        }
        if counts("prometheus") {
            self.prometheus.iter().for_each(|url| source.add_prometheus(url, api_key));
        }
        source
    }
}

#[derive(Args)]
pub struct PeriodFlags {
    /// Leave out what ended before this: 10m (ago), 07:30, yesterday, 'yesterday 14:00', '2026-12-27 07:30', or RFC 3339
    #[arg(long, env = "STEPWATCH_SINCE", value_name = "T", allow_hyphen_values = true, value_parser = time::parse)]
    since: Option<Timestamp>,

    /// Leave out what arrived after this
    #[arg(long, env = "STEPWATCH_UNTIL", value_name = "T", allow_hyphen_values = true, value_parser = time::parse)]
    until: Option<Timestamp>,
}

impl PeriodFlags {
    pub fn checked(&self) -> Result<Period> {
        if let Some((since, until)) = self.since.zip(self.until) {
            ensure!(since <= until, "--since {} is after --until {}", time::local(since), time::local(until));
        }
        Ok(Period { since: self.since, until: self.until })
    }
}
