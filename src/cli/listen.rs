//! What `serve` and `watch` share as servers: the HTTP flags, the listener, and the signals that stop it.

use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::Uri;
use clap::Args;
use stepwatch::server::{HttpConfig, HttpServer};
use stepwatch_timing::{Monitor, parse_duration};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

#[derive(Args)]
pub struct Listen {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, env = "STEPWATCH_HOST", default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 takes a free one, which the log names
    #[arg(long, env = "STEPWATCH_PORT", default_value = "8000")]
    port: u16,

    /// Require this key on /v1 and /debug
    #[arg(long, env = "STEPWATCH_API_KEY", hide_env_values = true, value_name = "KEY", value_parser = api_key)]
    pub api_key: Option<String>,

    /// Let pages of this origin, such as http://localhost:3000 or *, call the server. Repeat the flag, or use commas
    #[arg(long, env = "STEPWATCH_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    allow_origin: Vec<String>,

    /// With no key on loopback, also answer to this name, such as a proxy's, or to * for any. Repeat the flag, or use commas
    #[arg(long, env = "STEPWATCH_ALLOW_HOST", value_name = "NAME", value_delimiter = ',', value_parser = host_name)]
    allow_host: Vec<String>,

    /// The most connections, and no more than three quarters of the limit on open files
    #[arg(long, env = "STEPWATCH_MAX_CONNECTIONS", value_name = "N", default_value_t = HttpConfig::default().max_connections)]
    max_connections: usize,

    /// How long a client may stay idle, take to send a request, or leave a reply unread
    #[arg(long, env = "STEPWATCH_CLIENT_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    client_timeout: Duration,
}

/// Trims a key, because a secret made with `echo` ends in a newline. An empty key is refused, so that it cannot open
/// the server.
pub fn api_key(text: &str) -> Result<String, &'static str> {
    Some(text.trim()).filter(|key| !key.is_empty()).map(str::to_owned).ok_or("the key is empty")
}

/// Trims the slash that an address bar adds, which a browser's `Origin` header never has.
fn origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/');
    let is_origin = origin.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains('/'));
    if is_origin || origin == "*" {
        Ok(origin.into())
    } else {
        Err("write a scheme and a host, as in http://localhost:3000, or *")
    }
}

/// Takes a name alone, with a port, or in a whole URL, since people paste all three.
fn host_name(text: &str) -> Result<String, &'static str> {
    if text.trim() == "*" {
        return Ok("*".to_owned());
    }
    let uri = text.trim().parse::<Uri>().ok();
    let name = uri.as_ref().and_then(Uri::host).ok_or("write a name, as in llm.example.com, or *")?;
    Ok(name.trim_matches(['[', ']']).trim_end_matches('.').to_owned())
}

impl Listen {
    /// Serves `routes` in the background.
    pub async fn start(&self, routes: Router, monitor: Monitor) -> Result<Listening> {
        // The soft limit is often 1,024, so it is raised to the hard one.
        let open_files = rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")?;
        let mut config = HttpConfig::default();
        config.client_timeout = self.client_timeout;
        config.has_key = self.api_key.is_some();
        config.allowed_origins.clone_from(&self.allow_origin);
        config.allowed_hosts.clone_from(&self.allow_host);
        config.allowed_hosts.push(self.host.clone());
        // A quarter of the files is left for weights, logs, and the GPU's driver and collectives.
        config.max_connections = self.max_connections.min((open_files / 4 * 3) as usize);
        if config.max_connections < self.max_connections {
            tracing::info!("the limit of {open_files} open files allows {} connections", config.max_connections);
        }
        let server = HttpServer::bind((self.host.as_str(), self.port), config).await;
        let server = server.with_context(|| format!("cannot listen on {}:{}", self.host, self.port))?;

        let address = server.local_addr()?;
        tracing::info!("listening on http://{address}");
        if self.api_key.is_none() && !address.ip().is_loopback() {
            tracing::warn!("there is no --api-key, so anyone who can reach this address can use this server");
        }
        let (close, closed) = oneshot::channel();
        let task = tokio::spawn(server.serve(routes, monitor, async { closed.await.unwrap_or_default() }));
        Ok(Listening { close: Some(close), task })
    }
}

/// Routes that are served until this is closed or dropped.
#[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only `serve` waits for its replies"))]
pub struct Listening {
    close: Option<oneshot::Sender<()>>,
    task: JoinHandle<()>,
}

#[cfg(feature = "cli")]
impl Listening {
    /// Takes no more requests, and waits at most `limit` for the replies that are owed.
    pub async fn close(&mut self, limit: Duration) {
        self.close = None;
        let _ = tokio::time::timeout(limit, &mut self.task).await;
    }
}

/// SIGTERM and SIGINT, for a command that shuts down in order.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    /// The number of the next SIGTERM or SIGINT.
    pub async fn next(&mut self) -> i32 {
        tokio::select! {
            _ = self.terminate.recv() => libc::SIGTERM,
            _ = self.interrupt.recv() => libc::SIGINT,
        }
    }
}
