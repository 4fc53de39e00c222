//! `stepwatch whatif`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Args;
use clap::builder::BoolishValueParser;

use super::history::PeriodFlags;
use crate::analysis::whatif::{Assignment, ask};
use crate::analysis::why::Source;
use crate::analysis::{printable, printable_json};

#[derive(Args)]
pub struct WhatIf {
    /// Read this folder of `serve --record` or `watch --record`, or a folder of such folders. The flag may be repeated
    #[arg(long, env = "STEPWATCH_RECORD", value_name = "DIR", required = true)]
    record: Vec<PathBuf>,

    #[command(flatten)]
    period: PeriodFlags,

    /// A change to try: max-batch, step-tokens, kv-tokens, replicas, hold-slos or rate, or the engine's flag for one.
    /// Repeat the flag to make several at once. Without it, changes are searched for and ranked
    #[arg(long, env = "STEPWATCH_SET", value_name = "NAME=VALUE", value_delimiter = ',', allow_hyphen_values = true)]
    set: Vec<Assignment>,

    /// Print JSON
    #[arg(long, env = "STEPWATCH_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

impl WhatIf {
    pub fn run(self) -> Result<()> {
        // An error can quote a file's name, or what an engine called itself.
        let text = self.answer().map_err(|error| anyhow!(printable(&format!("{error:#}"))))?;
        Ok(stdout().write_all(text.as_bytes())?)
    }

    fn answer(&self) -> Result<String> {
        let mut source = Source::default();
        source.add_records(&self.record);
        let answer = ask(source.records()?, self.period.checked()?, &self.set)?;
        Ok(if self.json { printable_json(&answer)? } else { answer.to_string() })
    }
}
