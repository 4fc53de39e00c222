//! `stepwatch why`.

use std::fmt::Display;
use std::io::{Write, stdout};

use anyhow::{Result, anyhow, bail};
use clap::{ArgMatches, Args};
use serde::Serialize;

use super::history::HistoryFlags;
use crate::analysis::why::{DigestReport, RequestReport};
use crate::analysis::{printable, printable_json};

#[derive(Args)]
pub struct Why {
    /// A request's X-Request-Id, or the id in its reply. Without one: the incidents, the worst requests and the events
    id: Option<String>,

    #[command(flatten)]
    history: HistoryFlags,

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
        let period = self.history.period()?;
        let source = self.history.source(matches);
        match self.id.as_deref().map(str::trim) {
            Some("") => bail!("the id is empty; leave it out to see all requests"),
            Some(id) => {
                let answer = source.find(id, period)?;
                self.render(&answer, RequestReport(&answer))
            }
            None => {
                let digest = source.digest(period)?;
                self.render(&digest, DigestReport { digest: &digest, period })
            }
        }
    }

    fn render(&self, value: &impl Serialize, for_people: impl Display) -> Result<String> {
        Ok(if self.json { printable_json(value)? } else { for_people.to_string() })
    }
}
