//! `stepwatch why`.

use std::fmt::Display;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgGroup, ArgMatches, Args};
use serde::Serialize;
use stepwatch_timing::{Period, RecordReader, Timestamp};

use crate::analysis::why::{DigestReport, Remote, RequestReport, Source, time};
use crate::analysis::{printable, printable_json};

#[derive(Args)]
#[command(group = ArgGroup::new("source").args(["url", "record"]).required(true).multiple(true))]
pub struct Why {
    /// A request's X-Request-Id, or the id in its reply. Without one: misses by cause, the worst requests and the events
    id: Option<String>,

    /// Ask this running server, such as http://127.0.0.1:8000
    #[arg(long, env = "STEPWATCH_URL")]
    url: Option<String>,

    /// Read this folder of `serve --record`, or one file of it
    #[arg(long, env = "STEPWATCH_RECORD", value_name = "DIR")]
    record: Option<PathBuf>,

    /// Leave out what ended before this: 10m (ago), 07:30, '2026-12-27 07:30', or RFC 3339
    #[arg(long, env = "STEPWATCH_SINCE", value_name = "T", allow_hyphen_values = true, value_parser = time::parse)]
    since: Option<Timestamp>,

    /// Leave out what arrived after this
    #[arg(long, env = "STEPWATCH_UNTIL", value_name = "T", allow_hyphen_values = true, value_parser = time::parse)]
    until: Option<Timestamp>,

    /// The server's key, for --url
    #[arg(long, env = "STEPWATCH_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,

    /// Print JSON
    #[arg(long, env = "STEPWATCH_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

impl Why {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        // An error can quote a server, a file's name or an id.
        let answer = self.answer(matches).map_err(|error| anyhow!(printable(&format!("{error:#}"))))?;
        Ok(stdout().write_all(answer.as_bytes())?)
    }

    fn answer(&self, matches: &ArgMatches) -> Result<String> {
        let period = Period { since: self.since, until: self.until };
        if let Some((since, until)) = self.since.zip(self.until) {
            ensure!(since <= until, "--since {} is after --until {}", time::local(since), time::local(until));
        }
        let source = self.source(matches)?;
        match self.id.as_deref().map(str::trim) {
            Some("") => bail!("the id is empty; leave it out to see all requests"),
            Some(id) => {
                let request = source.find(id, period)?;
                self.render(&request, RequestReport(&request))
            }
            None => {
                let digest = source.digest(period)?;
                self.render(&digest, DigestReport { digest: &digest, period })
            }
        }
    }

    /// A typed flag outranks the other flag's environment variable, because a server's container often sets
    /// `STEPWATCH_RECORD`.
    fn source(&self, matches: &ArgMatches) -> Result<Source> {
        let is_typed = |flag| matches.value_source(flag) == Some(ValueSource::CommandLine);
        let url = self.url.as_ref().filter(|_| is_typed("url") || !is_typed("record"));
        let record = self.record.as_ref().filter(|_| is_typed("record") || !is_typed("url"));
        match (url, record) {
            (Some(url), None) => Ok(Source::Server(Remote::new(url, self.api_key.as_deref()))),
            (None, Some(path)) => Ok(Source::Record(RecordReader::open(path)?)),
            _ => bail!("give either --url or --record, not both"),
        }
    }

    fn render(&self, value: &impl Serialize, for_people: impl Display) -> Result<String> {
        Ok(if self.json { printable_json(value)? } else { for_people.to_string() })
    }
}
