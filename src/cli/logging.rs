//! The log. It reaches standard error through a bounded queue, so a pipe that nobody reads blocks only one thread.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, IsTerminal, Write, stderr};
use std::panic::PanicHookInfo;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use clap::{Args, ValueEnum};
use stepwatch_timing::{Monitor, QueuedWriter};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

const QUEUE_LINES: usize = 1024;

/// How long an exit waits for standard error to take the last lines.
const EXIT_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a panic waits for its message to be written. It may end the process, but is usually caught.
const PANIC_FLUSH_TIMEOUT: Duration = Duration::from_millis(200);

static LOG: OnceLock<Log> = OnceLock::new();

#[derive(Args)]
#[command(next_help_heading = "Logs")]
pub struct Logging {
    /// The least important of stepwatch's messages to log: off, error, warn, info, debug or trace
    #[arg(long, env = "STEPWATCH_LOG_LEVEL", global = true, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,

    /// How to write the log
    #[arg(long, env = "STEPWATCH_LOG_FORMAT", global = true, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Logging {
    pub fn install(&self, reports_slow_steps: bool) -> io::Result<&'static Log> {
        let queue = QueuedWriter::spawn("the log", QUEUE_LINES, |line: Vec<u8>| {
            LOG.wait().write_out(&line);
            Ok(())
        })?;
        let log = LOG.get_or_init(|| Log {
            queue,
            format: self.log_format,
            unreported_drops: AtomicU64::new(0),
            monitor: OnceLock::new(),
        });
        // Other crates stay at warnings, because the tokenizer's trace messages quote the prompt.
        let others = self.log_level.min(LevelFilter::WARN);
        let filter = Targets::new().with_default(others).with_target("stepwatch", self.log_level);
        // The certificate verifier returns everything that it logs as an error too.
        let filter = filter.with_target("rustls_platform_verifier", LevelFilter::OFF);
        let slow_steps = if reports_slow_steps { self.log_level } else { LevelFilter::OFF };
        let filter = filter.with_target("stepwatch_timing::explain::slow_steps", slow_steps);
        let lines = tracing_subscriber::fmt::layer().with_writer(move || log);
        let lines = match self.log_format {
            LogFormat::Text => lines.with_target(false).with_ansi(stderr().is_terminal()).boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();

        // The default hook would block on standard error, and with it the rank that is to be restarted.
        std::panic::set_hook(Box::new(move |panic| log.report_panic(panic)));
        Ok(log)
    }
}

/// The installed log.
pub struct Log {
    queue: QueuedWriter<Vec<u8>>,
    format: LogFormat,
    /// The lines dropped since the log last said so.
    unreported_drops: AtomicU64,
    monitor: OnceLock<Monitor>,
}

impl Log {
    /// Counts dropped lines in `monitor`'s metrics from now on.
    pub fn count_drops_in(&self, monitor: &Monitor) {
        self.monitor.get_or_init(|| monitor.clone());
    }

    /// Says in one line why the command failed.
    pub fn report_error(&self, message: &str) {
        match self.format {
            LogFormat::Text => self.push(format!("error: {message}\n").into()),
            LogFormat::Json => tracing::error!("{message}"),
        }
    }

    /// Waits a short time for the queued lines. Call it before the process exits.
    pub fn finish(&self) {
        let _ = self.queue.flush_within(EXIT_FLUSH_TIMEOUT);
    }

    fn push(&self, line: Vec<u8>) {
        if !self.queue.offer(line) {
            self.count_drop();
        }
    }

    /// Runs on the queue's thread.
    fn write_out(&self, line: &[u8]) {
        if stderr().write_all(line).is_err() {
            return self.count_drop();
        }
        // The report of drops is queued like any other line, so it waits until the queue has room to spare.
        if self.queue.backlog() <= QUEUE_LINES / 2
            && let dropped @ 1.. = self.unreported_drops.swap(0, Ordering::Relaxed)
        {
            tracing::warn!("dropped {dropped} log lines that standard error did not take");
        }
    }

    fn count_drop(&self) {
        self.unreported_drops.fetch_add(1, Ordering::Relaxed);
        if let Some(monitor) = self.monitor.get() {
            monitor.writer().count_dropped_log_lines(1);
        }
    }

    fn report_panic(&self, panic: &PanicHookInfo) {
        let thread = std::thread::current();
        let mut message = format!("thread '{}' {panic}", thread.name().unwrap_or("<unnamed>"));
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            message += &format!("\n{backtrace}");
        }
        match self.format {
            LogFormat::Text => self.push((message + "\n").into()),
            LogFormat::Json => tracing::error!("{message}"),
        }
        let _ = self.queue.flush_within(PANIC_FLUSH_TIMEOUT);
    }
}

/// tracing's formatter gives each event in one write.
impl Write for &Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
