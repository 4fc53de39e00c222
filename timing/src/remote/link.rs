//! A bounded queue to the watcher, and the thread that connects, sends and reconnects.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};

use crate::remote::protocol::{Answer, Clock, Hello, Opening, Position, Report, Role, VERSION, encode};
use crate::sync::lock;
use crate::units::nanos;

const QUEUED_REPORTS: usize = 4_096;
const SEND_EVERY: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(1);
/// For a connection, an answer or a write.
const TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_PATIENCE: Duration = Duration::from_secs(1);
const LONGEST_ANSWER: u64 = 4_096;
/// Clock readings start here, so that a moment before the link was made can be sent.
const EPOCH_NS: u64 = 1 << 50;

/// Where a [`RemoteRank`](crate::RemoteRank) or a [`RemoteLoop`](crate::RemoteLoop) reports to.
#[derive(Clone)]
#[non_exhaustive]
pub struct RemoteConfig {
    /// The watcher's `--listen`, as `host:port`.
    pub address: String,
    /// The watcher's `--api-key`. Only a digest of it is sent.
    pub api_key: Option<String>,
    /// An id that all of this engine's processes share, and no other engine has.
    pub engine: Option<String>,
    /// The model's name, for the page and the metrics.
    pub model: Option<String>,
    /// What a rank runs on.
    pub device: Option<String>,
    /// Whether a rank's spans are a device's times.
    pub device_clock: bool,
}

impl RemoteConfig {
    /// For the watcher at `address`, with no key.
    pub fn new(address: impl Into<String>) -> Self {
        Self { address: address.into(), api_key: None, engine: None, model: None, device: None, device_clock: false }
    }

    /// From `STEPWATCH_ADDR`, `STEPWATCH_API_KEY` and `STEPWATCH_ENGINE`, if the first is set.
    pub fn from_env() -> Option<Self> {
        let read = |name| env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let config = Self::new(read("STEPWATCH_ADDR")?);
        Some(Self { api_key: read("STEPWATCH_API_KEY"), engine: read("STEPWATCH_ENGINE"), ..config })
    }
}

impl fmt::Debug for RemoteConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteConfig").field("address", &self.address).finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct Shared {
    origin: Instant,
    dropped: AtomicU32,
    /// Locked only to copy it.
    position: Mutex<Option<Position>>,
}

impl Shared {
    fn reading(&self, at: Instant) -> u64 {
        (EPOCH_NS + nanos(at - self.origin)).saturating_sub(nanos(self.origin - at))
    }
}

/// Dropping it sends what is left, and waits a second at most.
#[derive(Debug)]
pub(crate) struct Link {
    shared: Arc<Shared>,
    reports: Sender<Report>,
    close: Option<Sender<()>>,
    closed: Receiver<()>,
}

impl Link {
    /// `rank` is `None` for the step loop.
    pub fn open(config: RemoteConfig, rank: Option<usize>, ranks: usize) -> io::Result<Self> {
        let hello = Hello {
            version: VERSION,
            role: if rank.is_some() { Role::Rank } else { Role::Loop },
            rank,
            ranks: Some(ranks),
            instance: format!("{:016x}", RandomState::new().hash_one(())),
            now: 0,
            engine: config.engine,
            key: config.api_key.as_deref().map(super::protocol::report_key),
            model: config.model,
            device: config.device,
            clock: config.device_clock.then_some(Clock::Device),
        };
        let shared = Arc::new(Shared { origin: Instant::now(), dropped: 0.into(), position: Mutex::default() });
        let (reports, queue) = bounded(QUEUED_REPORTS);
        let (close, closing) = bounded(0);
        let (done, closed) = bounded(0);
        let sender = Courier { address: config.address, hello, shared: Arc::clone(&shared), queue, closing };
        thread::Builder::new().name("stepwatch-report".into()).spawn(move || {
            sender.run();
            drop(done);
        })?;
        Ok(Self { shared, reports, close: Some(close), closed })
    }

    pub fn send(&self, report: Report) {
        if self.reports.try_send(report).is_err() {
            self.shared.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn set_position(&self, position: Position) {
        *lock(&self.shared.position) = Some(position);
    }

    /// `at` on the clock that the watcher is told of.
    pub fn reading(&self, at: Instant) -> u64 {
        self.shared.reading(at)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close = None;
        let _ = self.closed.recv_timeout(CLOSE_PATIENCE);
    }
}

struct Courier {
    address: String,
    hello: Hello,
    shared: Arc<Shared>,
    queue: Receiver<Report>,
    closing: Receiver<()>,
}

impl Courier {
    fn run(&self) {
        let mut said = String::new();
        while let Err(error) = self.connect().and_then(|stream| self.deliver(stream)) {
            let reason = error.to_string();
            if reason != said {
                tracing::warn!("cannot report to {}: {reason}; trying each second", self.address);
                said = reason;
            }
            // Old reports would only mislead the next watcher.
            let stale = self.queue.try_iter().take(QUEUED_REPORTS).count();
            self.shared.dropped.fetch_add(stale as u32, Ordering::Relaxed);
            if self.is_closed_within(RETRY) {
                return;
            }
        }
    }

    fn connect(&self) -> io::Result<TcpStream> {
        let mut stream = Err(io::Error::other("the name has no address"));
        for address in self.address.to_socket_addrs()? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
        }
        let mut stream = stream?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;

        let mut line = Vec::new();
        encode(&Opening::Hello(Hello { now: self.shared.reading(Instant::now()), ..self.hello.clone() }), &mut line);
        stream.write_all(&line)?;
        line.clear();
        BufReader::new((&stream).take(LONGEST_ANSWER)).read_until(b'\n', &mut line)?;
        match serde_json::from_slice(&line)? {
            Answer::Welcome {} => Ok(stream),
            Answer::Refused { reason } => Err(io::Error::other(reason)),
        }
    }

    /// Returns `Ok` once the link is closed.
    fn deliver(&self, mut stream: TcpStream) -> io::Result<()> {
        let mut lines = Vec::new();
        while !self.is_closed_within(SEND_EVERY) {
            self.write_batch(&mut stream, &mut lines)?;
        }
        self.write_batch(&mut stream, &mut lines)?;
        encode(&Report::Bye {}, &mut lines);
        stream.write_all(&lines)?;
        stream.read(&mut [0]).map(drop)
    }

    fn write_batch(&self, stream: &mut TcpStream, lines: &mut Vec<u8>) -> io::Result<()> {
        let reports = self.queue.try_iter().take(QUEUED_REPORTS).map(|report| encode(&report, lines)).count();
        let dropped = self.shared.dropped.swap(0, Ordering::Relaxed);
        let position = *lock(&self.shared.position);
        encode(&Report::Alive { now: self.shared.reading(Instant::now()), dropped: Some(dropped), position }, lines);
        let written = stream.write_all(lines);
        if written.is_err() {
            self.shared.dropped.fetch_add(dropped.saturating_add(reports as u32), Ordering::Relaxed);
        }
        lines.clear();
        written
    }

    fn is_closed_within(&self, wait: Duration) -> bool {
        self.closing.recv_timeout(wait) == Err(RecvTimeoutError::Disconnected)
    }
}
