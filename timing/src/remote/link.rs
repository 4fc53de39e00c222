//! A bounded queue to the watcher, and the thread that connects, sends and reconnects.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};

use crate::description::Settings;
use crate::events::EngineEvent;
use crate::events::threads::PauseDetector;
use crate::events::writer::Destination;
use crate::health::Position;
use crate::remote::protocol::{
    Answer, Clock, Hello, Message, Opening, ProcessMessage, Role, VERSION, encode, report_key,
};
use crate::sync::lock;

const QUEUED_REPORTS: usize = 4_096;
const SEND_EVERY: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(1);
/// For a connection, an answer or a write.
const TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_ANSWER_BYTES: u64 = 4_096;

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
    /// The step loop's settings, for remedies to quote.
    pub settings: Settings,
    /// What a rank runs on.
    pub device: Option<String>,
    /// Whether a rank's spans are a device's times.
    pub device_clock: bool,
}

impl RemoteConfig {
    /// For the watcher at `address`, with no key.
    pub fn new(address: impl Into<String>) -> Self {
        Self {
            address: address.into(),
            api_key: None,
            engine: None,
            model: None,
            settings: Settings::new(),
            device: None,
            device_clock: false,
        }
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

#[derive(Debug, Default)]
struct LinkState {
    dropped: AtomicU32,
    /// Locked only to copy it.
    position: Mutex<Option<Position>>,
}

/// Dropping it sends what is left, and waits a second at most.
#[derive(Debug)]
pub struct Link {
    shared: Arc<LinkState>,
    reports: Sender<Message>,
    close: Option<Sender<()>>,
    closed: Receiver<()>,
}

impl Link {
    /// `rank` is `None` for the step loop.
    pub(crate) fn open(config: RemoteConfig, rank: Option<usize>, ranks: usize) -> io::Result<Self> {
        let hello = Hello {
            version: VERSION,
            role: if rank.is_some() { Role::Rank } else { Role::Loop },
            rank,
            ranks: Some(ranks),
            instance: format!("{:016x}", RandomState::new().hash_one(())),
            now: Instant::now(),
            engine: config.engine,
            run: None,
            replica: None,
            key: config.api_key.as_deref().map(report_key),
            model: config.model,
            software: None,
            software_version: None,
            settings: config.settings,
            device: config.device,
            clock: config.device_clock.then_some(Clock::Device),
        };
        let shared = Arc::<LinkState>::default();
        let (reports, queue) = bounded(QUEUED_REPORTS);
        let (close, closing) = bounded(0);
        let (done, closed) = bounded(0);
        let sender = LinkThread { address: config.address, hello, shared: Arc::clone(&shared), queue, closing };
        thread::Builder::new().name("stepwatch-report".into()).spawn(move || {
            sender.run();
            drop(done);
        })?;
        Ok(Self { shared, reports, close: Some(close), closed })
    }

    pub(crate) fn enqueue(&self, message: Message) {
        if self.reports.try_send(message).is_err() {
            self.shared.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl Destination for Link {
    fn send(&self, event: EngineEvent) {
        self.enqueue(Message::Event(event));
    }

    fn set_position(&self, position: Position) {
        *lock(&self.shared.position) = Some(position);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close = None;
        let _ = self.closed.recv_timeout(CLOSE_TIMEOUT);
    }
}

struct LinkThread {
    address: String,
    hello: Hello,
    shared: Arc<LinkState>,
    queue: Receiver<Message>,
    closing: Receiver<()>,
}

impl LinkThread {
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
        encode(&Opening::Hello(Hello { now: Instant::now(), ..self.hello.clone() }), &mut line);
        stream.write_all(&line)?;
        line.clear();
        BufReader::new((&stream).take(MAX_ANSWER_BYTES)).read_until(b'\n', &mut line)?;
        match serde_json::from_slice(&line)? {
            Answer::Welcome {} => Ok(stream),
            Answer::Refused { reason } => Err(io::Error::other(reason)),
        }
    }

    /// Returns `Ok` once the link is closed.
    fn deliver(&self, mut stream: TcpStream) -> io::Result<()> {
        let mut lines = Vec::new();
        let mut is_closed = false;
        let mut pauses = PauseDetector::new(SEND_EVERY);
        while !is_closed {
            is_closed = self.is_closed_within(SEND_EVERY);
            // It goes first, so that the watcher knows of the pause when it judges the step that was paused.
            if let Some(pause) = pauses.check() {
                encode(&EngineEvent::Stall(pause), &mut lines);
            }
            self.write_batch(&mut stream, &mut lines)?;
            // A write that blocks is no pause.
            pauses.check();
        }
        encode(&ProcessMessage::Bye {}, &mut lines);
        stream.write_all(&lines)?;
        stream.read(&mut [0]).map(drop)
    }

    fn write_batch(&self, stream: &mut TcpStream, lines: &mut Vec<u8>) -> io::Result<()> {
        let reports = self.queue.try_iter().take(QUEUED_REPORTS).map(|report| encode(&report, lines)).count();
        let dropped = self.shared.dropped.swap(0, Ordering::Relaxed);
        let position = *lock(&self.shared.position);
        encode(&ProcessMessage::Alive { now: Instant::now(), dropped, position, blocked_ns: 0 }, lines);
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
