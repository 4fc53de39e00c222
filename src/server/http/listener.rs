//! Accepting connections, and making room for them.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use stepwatch_timing::{EngineEvent, Monitor, MonitorWriter, Stall, StallKind};
use tokio::net::{TcpListener, TcpSocket, ToSocketAddrs, lookup_host};
use tokio::task::{AbortHandle, Id, JoinError, JoinSet};
use tokio::time::{Instant, sleep_until};

use super::connection::Handler;
use super::sites::AllowedSites;
use super::socket::Activity;
use crate::config_error::ConfigError;

/// The length of the kernel's accept queue. It is long so that a burst of clients does not make a health probe's SYN be
/// dropped. The kernel may lower it.
const BACKLOG: u32 = 4096;

/// A connection must be idle for this long before it is closed to make room, so that a new one has time to send its
/// request.
const MIN_IDLE: Duration = Duration::from_millis(250);

/// How often the runtime's responsiveness is checked, and from what lag that is a stall.
const LAG_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const MIN_LAG: Duration = Duration::from_millis(20);

/// An [`HttpServer`]'s limits, and the sites that may use it. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HttpConfig {
    /// The most connections, which must be at least 2. A sixteenth of them are reserved for requests other than `POST`.
    /// The process must be allowed to open more files than this. Default 10,000.
    pub max_connections: usize,
    /// How long a client may stay idle, take to send a request's head or its body, or leave a reply unread.
    /// Default 30 s.
    pub client_timeout: Duration,
    /// The origins, such as `http://localhost:3000`, whose pages may call the routes; `*` is any.
    pub allowed_origins: Vec<String>,
    /// Names, besides this machine's own, that requests may give as their `Host`; `*` is any.
    pub allowed_hosts: Vec<String>,
    /// Whether the routes ask for a key. If they do not, a server on loopback refuses every origin and
    /// host that is neither its own nor allowed above. Default false.
    pub has_key: bool,
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self {
            max_connections: 10_000,
            client_timeout: Duration::from_secs(30),
            allowed_origins: Vec::new(),
            allowed_hosts: Vec::new(),
            has_key: false,
        }
    }
}

/// Serves a router so that no number of clients, idle or busy, keeps a probe from being answered.
#[derive(Debug)]
pub struct HttpServer {
    listener: TcpListener,
    config: HttpConfig,
}

impl HttpServer {
    /// Listens on the first of `address`'s addresses that can be bound.
    pub async fn bind(address: impl ToSocketAddrs, config: HttpConfig) -> io::Result<Self> {
        let invalid = |field, message| io::Error::new(io::ErrorKind::InvalidInput, ConfigError::new(&[field], message));
        if !(2..=1 << 24).contains(&config.max_connections) {
            return Err(invalid("max_connections", "max_connections must be from 2 to 16777216"));
        }
        if config.client_timeout.is_zero() || Instant::now().checked_add(config.client_timeout).is_none() {
            return Err(invalid(
                "client_timeout",
                "client_timeout must be more than 0, and a time that the clock can hold",
            ));
        }
        let mut listener = Err(invalid("host", "the name has no address"));
        for address in lookup_host(address).await? {
            listener = listener.or_else(|_| listen(address));
        }
        Ok(Self { listener: listener?, config })
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until `close` is ready, and then until the replies that are owed have been written.
    /// Dropping the future cuts them off. `monitor` counts the requests that there was no room for.
    pub async fn serve(self, routes: Router, monitor: Monitor, close: impl Future<Output = ()>) {
        let Self { mut listener, config } = self;
        let HttpConfig { max_connections, client_timeout, allowed_origins, mut allowed_hosts, has_key } = config;
        let is_loopback = listener.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback());
        allowed_hosts.extend(sysinfo::System::host_name());
        let routes =
            AllowedSites { origins: allowed_origins, hosts: allowed_hosts }.apply(routes, is_loopback && !has_key);
        let permits = max_connections - max_connections.div_ceil(16);
        let event_loop = report_event_loop_lag(monitor.writer());
        let handler = Arc::new(Handler::new(routes, monitor, permits, client_timeout));
        let mut connections = Connections::default();
        let accept = async {
            loop {
                // axum's `accept` waits out errors, such as having too many files open.
                let (stream, _) = Listener::accept(&mut listener).await;
                connections.make_room(max_connections).await;
                connections.spawn(|activity| Arc::clone(&handler).serve(stream, activity));
            }
        };
        tokio::select! {
            () = event_loop => {}
            () = accept => {}
            () = close => {}
        }
        drop(listener);
        handler.close();
        while connections.tasks.join_next().await.is_some() {}
    }
}

/// Runs for ever. A timer that fires late shows for how long no connection could be accepted or read.
async fn report_event_loop_lag(writer: MonitorWriter) {
    loop {
        let due = Instant::now() + LAG_CHECK_INTERVAL;
        tokio::time::sleep(LAG_CHECK_INTERVAL).await;
        let lag = due.elapsed();
        if lag >= MIN_LAG {
            writer.send(EngineEvent::Stall(Stall::new(StallKind::EventLoop, due.into_std(), lag).of_frontend()));
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

#[derive(Default)]
struct Connections {
    tasks: JoinSet<()>,
    open: HashMap<Id, (AbortHandle, Activity)>,
}

impl Connections {
    fn spawn<F: Future<Output = ()> + Send + 'static>(&mut self, serve: impl FnOnce(Activity) -> F) {
        let activity = Activity::new();
        let task = self.tasks.spawn(serve(activity.clone()));
        self.open.insert(task.id(), (task, activity));
    }

    /// Waits until fewer than `limit` are open, closing the one that has been idle longest if need be.
    async fn make_room(&mut self, limit: usize) {
        while let Some(ended) = self.tasks.try_join_next_with_id() {
            self.forget(ended);
        }
        while self.open.len() >= limit {
            let now = Instant::now();
            let idle = self.open.values().filter_map(|(task, activity)| Some((activity.idle_since()?, task)));
            let look_again = match idle.min_by_key(|&(since, _)| since) {
                Some((since, _)) if now < since + MIN_IDLE => since + MIN_IDLE,
                Some((_, task)) => {
                    task.abort();
                    now + MIN_IDLE
                }
                None => now + MIN_IDLE,
            };
            tokio::select! {
                Some(ended) = self.tasks.join_next_with_id() => self.forget(ended),
                () = sleep_until(look_again) => {}
            }
        }
    }

    fn forget(&mut self, ended: Result<(Id, ()), JoinError>) {
        self.open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
    }
}
