//! `stepwatch watch`: the monitor and its routes, for an engine in other processes.

use std::net::ToSocketAddrs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use stepwatch::ConfigError;
use stepwatch::server::watch_routes;
use stepwatch_timing::{Event, EventKind, Monitor, WatchConfig, Watcher, parse_duration};

use super::listen::{Listen, Signals};
use super::logging::Log;
use super::monitoring::Monitoring;

/// Reporters may send a heartbeat only once a second, so a shorter timeout would report false hangs.
const MIN_STEP_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(
    mut_arg("port", |port| port.default_value("7080")),
    mut_arg("api_key", |key| key.help("Require this key on /debug, and with reports from other machines"))
)]
pub struct Watch {
    /// Where the engine reports to, as STEPWATCH_ADDR says; other machines need --api-key
    #[arg(long, env = "STEPWATCH_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:7070")]
    listen: String,

    #[command(flatten)]
    http: Listen,

    #[command(flatten)]
    monitoring: Monitoring,

    /// An engine that makes no progress in a step for this long is hung
    #[arg(long, env = "STEPWATCH_STEP_TIMEOUT", value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    step_timeout: Duration,
}

impl Watch {
    /// Runs the command. `flags` are written to the record.
    pub fn run(self, log: &Log, flags: Vec<String>) -> Result<()> {
        let monitor = Monitor::new(0, self.monitoring.config()).map_err(ConfigError::from)?;
        log.count_drops_in(&monitor);
        monitor.writer().note(Event::start("stepwatch watch", env!("CARGO_PKG_VERSION"), flags));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(self.watch(monitor.clone()));
        runtime.shutdown_background();
        monitor.writer().note(match &result {
            Ok(()) => Event::new(EventKind::Stop, "the watcher has stopped"),
            Err(error) => Event::new(EventKind::Failure, format!("{error:#}")),
        });
        result.and(monitor.flush().map_err(Into::into))
    }

    async fn watch(&self, monitor: Monitor) -> Result<()> {
        let mut signals = Signals::new()?;
        let watcher = self.start_watcher(monitor.clone())?;
        tracing::info!("taking reports on {}", watcher.local_addr());
        let _http = self.http.start(watch_routes(monitor.reader(), self.http.api_key.clone()), monitor).await?;
        signals.next().await;
        Ok(())
    }

    fn start_watcher(&self, monitor: Monitor) -> Result<Watcher> {
        ensure!(self.step_timeout >= MIN_STEP_TIMEOUT, "--step-timeout must be at least 1s");
        let listen = self.listen.trim();
        let resolved = listen.to_socket_addrs().with_context(|| format!("--listen {listen:?} is no HOST:PORT"))?;
        let addresses: Vec<_> = resolved.collect();
        let is_local = addresses.iter().all(|address| address.ip().is_loopback());
        ensure!(
            is_local || self.http.api_key.is_some(),
            "--listen {listen} lets other machines in, so it needs --api-key"
        );

        let mut config = WatchConfig::default();
        config.api_key.clone_from(&self.http.api_key);
        config.step_timeout = self.step_timeout;
        Watcher::start(&addresses[..], monitor, config).with_context(|| format!("cannot take reports on {listen}"))
    }
}
