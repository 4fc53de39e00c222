//! Standard error behind a bounded queue, so that a pipe that nobody reads blocks only one thread.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use stepwatch_timing::Monitor;

const CAPACITY: usize = 1024;

pub struct LogQueue {
    messages: Sender<Message>,
    /// Lines dropped since the log last said so.
    dropped: AtomicU64,
    monitor: OnceLock<Monitor>,
}

enum Message {
    Line(Vec<u8>),
    /// Dropped, which its receiver sees, once the lines before it are written.
    Flush(Sender<()>),
}

impl LogQueue {
    pub fn spawn() -> io::Result<Arc<Self>> {
        let (messages, receiver) = bounded(CAPACITY);
        let queue = Arc::new(Self { messages, dropped: AtomicU64::new(0), monitor: OnceLock::new() });
        let writer = Arc::clone(&queue);
        std::thread::Builder::new().name("stepwatch-log".to_owned()).spawn(move || writer.write_out(&receiver))?;
        Ok(queue)
    }

    /// Counts dropped lines in `monitor`'s metrics from now on.
    pub fn count_drops_in(&self, monitor: &Monitor) {
        self.monitor.get_or_init(|| monitor.clone());
    }

    /// Never waits: a line that finds the queue full is dropped.
    pub fn push(&self, line: impl Into<Vec<u8>>) {
        if self.messages.try_send(Message::Line(line.into())).is_err() {
            self.count_drop();
        }
    }

    /// Waits until the lines so far are written, but for no longer than `timeout`.
    pub fn flush(&self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        let (done, written) = bounded(0);
        if self.messages.send_deadline(Message::Flush(done), deadline).is_ok() {
            let _ = written.recv_deadline(deadline);
        }
    }

    fn write_out(&self, messages: &Receiver<Message>) {
        for message in messages {
            match message {
                Message::Flush(done) => drop(done),
                Message::Line(line) => match io::stderr().write_all(&line) {
                    Ok(()) => self.report_drops(),
                    Err(_) => self.count_drop(),
                },
            }
        }
    }

    fn count_drop(&self) {
        self.dropped.fetch_add(1, Ordering::Relaxed);
        if let Some(monitor) = self.monitor.get() {
            monitor.writer().count_dropped_log_lines(1);
        }
    }

    /// The report is a line like any other, so it waits until there is room to spare.
    fn report_drops(&self) {
        if self.messages.len() > CAPACITY / 2 {
            return;
        }
        let dropped = self.dropped.swap(0, Ordering::Relaxed);
        if dropped > 0 {
            tracing::warn!("dropped {dropped} log lines that standard error did not take");
        }
    }
}

/// tracing's formatter gives each event in one write.
impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
