//! `stepwatch report`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use clap::{ArgMatches, Args};

use super::history::HistoryFlags;
use crate::analysis::{printable, report};

#[derive(Args)]
pub struct Report {
    #[command(flatten)]
    history: HistoryFlags,

    /// The file to write. Only you can read it, since it holds requests' ids
    #[arg(short, long, env = "STEPWATCH_OUTPUT", value_name = "FILE.html")]
    output: PathBuf,
}

impl Report {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        // An error can quote a server or a file's name.
        self.write(matches).map_err(|error| anyhow!(printable(&format!("{error:#}"))))
    }

    fn write(&self, matches: &ArgMatches) -> Result<()> {
        let period = self.history.period()?;
        let digest = self.history.source(matches).digest(period)?;
        for silent in &digest.unanswered {
            tracing::warn!("the report is incomplete: {}", printable(&silent.reason));
        }
        let written = report::write_privately(&self.output, &report::html(&digest, period));
        written.with_context(|| format!("cannot write {}", self.output.display()))
    }
}
