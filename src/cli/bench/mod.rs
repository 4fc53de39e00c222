//! `stepwatch bench`: the real engine, driven through its public handle.

mod batches;
mod goodput;
mod replay;
mod subject;
mod trace;

use anyhow::Result;
use clap::Args;
use clap::builder::BoolishValueParser;

use super::options::Options;

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    batches: batches::Batches,

    /// Print a JSON array with an object for each batch size, or for each rate of a trace
    #[arg(long, env = "STEPWATCH_JSON", value_parser = BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    replay: replay::Replay,

    #[command(flatten)]
    options: Options,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        match &self.replay.trace {
            Some(trace) => self.replay.run(trace, &self.options, self.json),
            None => self.batches.run(&self.options, self.json),
        }
    }
}
