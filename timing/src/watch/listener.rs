//! Accepts reporters, and keeps time for the engines that they make up.

use std::collections::{HashSet, VecDeque};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use super::connection::{Connection, HELLO_TIMEOUT, WatcherState};
use super::parse::Refusal;
use super::registry::{Registry, SharedEngine};
use crate::health::Health;
use crate::monitor::aggregator::Aggregator;
use crate::monitor::fleet::FleetReader;
use crate::monitor::handle::Monitor;
use crate::sync::lock;

/// More than a whole fleet connecting at once. The oldest makes room for a newcomer.
const MAX_PENDING: usize = 1024;
/// With those that were admitted, and those that have been replaced and not yet noticed.
const MAX_CONNECTIONS: usize = 3 * MAX_PENDING;
/// Reporters try again each second, so a refusal is logged once in this time, and only a few are.
const REFUSALS_INTERVAL: Duration = Duration::from_secs(60);
const REFUSALS_LOGGED: usize = 16;
/// The default of 2 MiB would take gigabytes of address space for a fleet.
const READER_STACK_BYTES: usize = 512 << 10;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// A [`Watcher`]'s settings. Start from the default and set fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct WatchConfig {
    /// What reporters on other machines must give. Without it, only this machine's are taken.
    pub api_key: Option<String>,
    /// An engine that makes no progress in a step for this long is hung. Default 10 s.
    pub step_timeout: Duration,
    /// What to call the first engine, whatever its id. Any other is called by its id, or without one by the
    /// watcher's [`MonitorConfig::name`](crate::MonitorConfig::name).
    pub name: Option<String>,
}

impl Default for WatchConfig {
    fn default() -> Self {
        Self { api_key: None, step_timeout: Duration::from_secs(10), name: None }
    }
}

/// Takes the reports of any number of engines, with a [`Monitor`] for each. Clones share everything, and it
/// stops with the last.
#[derive(Clone)]
pub struct Watcher(Arc<Listener>);

struct Listener {
    state: Arc<WatcherState>,
    address: SocketAddr,
    limiter: Arc<Mutex<ConnectionLimiter>>,
}

#[derive(Default)]
struct ConnectionLimiter {
    open: Vec<Weak<TcpStream>>,
    /// Those that have yet to say hello, oldest first.
    pending: VecDeque<(Instant, Weak<TcpStream>)>,
    logged: HashSet<String>,
    logged_since: Option<Instant>,
}

impl Watcher {
    /// Listens on `address`. Each engine's monitor has the SLOs of `monitor`, and writes to its files.
    pub fn start(address: impl ToSocketAddrs, monitor: Monitor, config: WatchConfig) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        monitor.writer().describe_listener(listener.local_addr()?);
        let registry = Mutex::new(Registry::new(monitor.clone(), config.name, config.step_timeout));
        monitor.collect_in_background()?;
        let state = Arc::new(WatcherState { api_key: config.api_key, registry });
        let server = Arc::new(Listener { state, address: listener.local_addr()?, limiter: Arc::default() });

        let for_listener = Arc::downgrade(&server);
        thread::Builder::new().name("watch-accept".into()).spawn(move || accept(&listener, &for_listener))?;
        let for_timer = Arc::downgrade(&server);
        thread::Builder::new().name("watch-timer".into()).spawn(move || keep_time(&for_timer))?;
        Ok(Self(server))
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.address
    }

    /// Reads the engines.
    pub fn fleet(&self) -> FleetReader {
        lock(&self.0.state.registry).fleet()
    }

    /// Says that the engines have been told to stop. Their processes may then go without a `bye`, as vLLM's do, and not
    /// count as dead.
    pub fn expect_stop(&self) {
        self.0.engines().iter().for_each(|engine| lock(engine).expect_stop(Instant::now()));
    }

    /// Takes in the last reports of engines that have exited, and ends the requests that they left open. It waits up to
    /// 2 s for their connections to close.
    pub fn drain(&self) {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        let engines = self.0.engines();
        while engines.iter().any(|engine| lock(engine).is_connected()) && Instant::now() < deadline {
            thread::sleep(Aggregator::PERIOD);
        }
        engines.iter().for_each(|engine| lock(engine).drain(Instant::now()));
    }

    /// Hands the files all that is known of the engines' steps. Call it before the last [`Monitor::flush`].
    pub fn end_intervals(&self) {
        self.0.engines().iter().for_each(|engine| lock(engine).monitor.end_intervals());
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher").field("address", &self.0.address).finish_non_exhaustive()
    }
}

fn accept(listener: &TcpListener, server: &Weak<Listener>) {
    for stream in listener.incoming() {
        let Some(server) = server.upgrade() else { return };
        // As when too many files are open: others will close.
        if stream.and_then(|stream| server.serve(stream)).is_err() {
            thread::sleep(Aggregator::PERIOD);
        }
    }
}

fn keep_time(server: &Weak<Listener>) {
    while server.upgrade().map(|server| server.tick()).is_some() {
        thread::sleep(Aggregator::PERIOD);
    }
}

impl Listener {
    fn serve(&self, stream: TcpStream) -> io::Result<()> {
        let stream = Arc::new(stream);
        if !lock(&self.limiter).accept(&stream) {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let state = Arc::clone(&self.state);
        let limiter = Arc::clone(&self.limiter);
        let serve = move || {
            let peer = stream.peer_addr();
            let admitted = || lock(&limiter).pending.retain(|(_, other)| other.as_ptr() != Arc::as_ptr(&stream));
            let refusal = Connection::serve(&state, &stream, admitted);
            if let (Some(Refusal(reason)), Ok(peer)) = (refusal.filter(|refusal| lock(&limiter).is_news(refusal)), peer)
            {
                tracing::warn!("refused {peer}: {reason}");
            }
        };
        thread::Builder::new().name("watch-read".into()).stack_size(READER_STACK_BYTES).spawn(serve).map(drop)
    }

    fn tick(&self) {
        let now = Instant::now();
        lock(&self.limiter).close_pending_while(|since, _| now - since >= HELLO_TIMEOUT);
        for engine in self.engines() {
            let mut watched = lock(&engine);
            let Some(health) = watched.tick(Instant::now()) else { continue };
            let engine = watched.monitor.name().to_owned();
            // A log can block, so no lock is held.
            drop(watched);
            match health {
                Health::Hung(_) | Health::Failed { .. } => tracing::error!(engine, "{health}"),
                _ => tracing::info!(engine, "{health}"),
            }
        }
        lock(&self.state.registry).retire_absent(Instant::now());
    }

    fn engines(&self) -> Vec<SharedEngine> {
        lock(&self.state.registry).engines()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        lock(&self.limiter).open.iter().for_each(close);
        // Wakes the thread that accepts, which then finds nobody.
        let _ = TcpStream::connect_timeout(&self.address, HELLO_TIMEOUT);
    }
}

impl ConnectionLimiter {
    fn accept(&mut self, stream: &Arc<TcpStream>) -> bool {
        self.open.retain(|open| open.strong_count() > 0);
        self.pending.retain(|(_, open)| open.strong_count() > 0);
        self.close_pending_while(|_, waiting| waiting >= MAX_PENDING);
        if self.open.len() >= MAX_CONNECTIONS {
            return false;
        }
        self.open.push(Arc::downgrade(stream));
        self.pending.push_back((Instant::now(), Arc::downgrade(stream)));
        true
    }

    /// `should_close` is given when the oldest came, and how many there are.
    fn close_pending_while(&mut self, should_close: impl Fn(Instant, usize) -> bool) {
        while self.pending.front().is_some_and(|&(since, _)| should_close(since, self.pending.len())) {
            self.pending.pop_front().iter().for_each(|(_, stream)| close(stream));
        }
    }

    fn is_news(&mut self, Refusal(reason): &Refusal) -> bool {
        if self.logged_since.is_none_or(|since| since.elapsed() >= REFUSALS_INTERVAL) {
            self.logged.clear();
            self.logged_since = Some(Instant::now());
        }
        self.logged.len() < REFUSALS_LOGGED && self.logged.insert(reason.clone())
    }
}

fn close(stream: &Weak<TcpStream>) {
    if let Some(stream) = stream.upgrade() {
        // It may have closed by itself.
        let _ = stream.shutdown(Shutdown::Both);
    }
}
