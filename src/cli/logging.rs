//! Logs, which go to standard error.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, IsTerminal, stderr};
use std::panic::PanicHookInfo;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use stepwatch_timing::Monitor;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::log_queue::LogQueue;

/// How long an exit waits for standard error to take the last lines.
const EXIT_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The same for a panic, which may end the process but is usually caught.
const PANIC_FLUSH_TIMEOUT: Duration = Duration::from_millis(200);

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
    pub fn install(&self) -> io::Result<Log> {
        let queue = LogQueue::spawn()?;
        // Other crates stay at warnings, because the tokenizer's trace messages quote the prompt.
        let others = self.log_level.min(LevelFilter::WARN);
        let filter = Targets::new().with_default(others).with_target("stepwatch", self.log_level);
        // What it logs, it also returns as an error.
        let filter = filter.with_target("rustls_platform_verifier", LevelFilter::OFF);
        let lines = tracing_subscriber::fmt::layer().with_writer(Arc::clone(&queue));
        let lines = match self.log_format {
            Format::Text => lines.with_target(false).with_ansi(stderr().is_terminal()).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();

        let log = Log { queue, format: self.log_format };
        // The default hook would block on standard error, and with it the rank that is to be restarted.
        let for_panics = log.clone();
        std::panic::set_hook(Box::new(move |panic| for_panics.report_panic(panic)));
        Ok(log)
    }
}

/// The installed log.
#[derive(Clone)]
pub struct Log {
    queue: Arc<LogQueue>,
    format: Format,
}

impl Log {
    pub fn count_drops_in(&self, monitor: &Monitor) {
        self.queue.count_drops_in(monitor);
    }

    /// Says in one line why the command failed.
    pub fn report_error(&self, message: &str) {
        match self.format {
            Format::Text => self.queue.push(format!("error: {message}\n")),
            Format::Json => tracing::error!("{message}"),
        }
    }

    /// To be called before the process exits.
    pub fn flush(&self) {
        self.queue.flush(EXIT_FLUSH_TIMEOUT);
    }

    fn report_panic(&self, panic: &PanicHookInfo) {
        let thread = std::thread::current();
        let mut message = format!("thread '{}' {panic}", thread.name().unwrap_or("<unnamed>"));
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            message += &format!("\n{backtrace}");
        }
        match self.format {
            Format::Text => self.queue.push(message + "\n"),
            Format::Json => tracing::error!("{message}"),
        }
        self.queue.flush(PANIC_FLUSH_TIMEOUT);
    }
}
