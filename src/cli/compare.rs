//! `stepwatch compare`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use clap::builder::BoolishValueParser;

use crate::analysis::compare::Comparison;
use crate::analysis::printable_json;

#[derive(Args)]
pub struct Compare {
    /// The earlier run: a file from `bench --json`, or a --record folder
    before: PathBuf,

    /// The later run, of the same kind
    after: PathBuf,

    /// A change of up to this many percent counts as none, however steady the runs were
    #[arg(long, env = "STEPWATCH_TOLERANCE", value_name = "PERCENT", default_value = "10", value_parser = percent)]
    tolerance: f64,

    /// Exit with 1 if a rate, a step or a latency got worse beyond the noise
    #[arg(long, env = "STEPWATCH_FAIL_ON_REGRESSION", value_parser = BoolishValueParser::new())]
    fail_on_regression: bool,

    /// Print a JSON array with an object for each figure
    #[arg(long, env = "STEPWATCH_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').parse().ok();
    number.filter(|percent| (0.0..=1e6).contains(percent)).ok_or("write a percentage, such as 10")
}

impl Compare {
    pub fn run(self) -> Result<()> {
        let comparison = Comparison::of(&self.before, &self.after, self.tolerance)?;
        let text = if self.json { printable_json(&comparison)? } else { comparison.to_string() };
        stdout().write_all(text.as_bytes())?;
        match comparison.regression() {
            Some(regression) if self.fail_on_regression => bail!(regression),
            _ => Ok(()),
        }
    }
}
