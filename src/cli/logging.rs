//! Logs, which go to standard error.

use std::io::{IsTerminal, stderr};

use clap::{Args, ValueEnum};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::flag_names::with_flags;

#[derive(Args)]
#[command(next_help_heading = "Logs")]
pub struct Logging {
    /// The least important of stepwatch's messages to log: off, error, warn, info, debug or trace
    #[arg(long, env = "STEPWATCH_LOG_LEVEL", global = true, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,

    /// How to write the log
    #[arg(long, env = "STEPWATCH_LOG_FORMAT", global = true, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    pub fn install(&self) {
        // Other crates stay at warnings, because the tokenizer's trace messages quote the prompt.
        let others = self.log_level.min(LevelFilter::WARN);
        let filter = Targets::new().with_default(others).with_target("stepwatch", self.log_level);
        let lines = tracing_subscriber::fmt::layer().with_writer(stderr);
        let lines = match self.log_format {
            Format::Text => lines.with_target(false).with_ansi(stderr().is_terminal()).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();
        if let Format::Json = self.log_format {
            std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
        }
    }

    /// Says in one line why the command failed.
    pub fn report(&self, error: &anyhow::Error) {
        let message = with_flags(&format!("{error:#}"));
        match self.log_format {
            Format::Text => eprintln!("error: {message}"),
            Format::Json => tracing::error!("{message}"),
        }
    }
}
