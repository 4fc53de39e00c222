//! `stepwatch watch`: the monitor and its routes, for an engine in other processes.

use std::env;
use std::ffi::OsString;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use stepwatch::ConfigError;
use stepwatch::server::watch_routes;
use stepwatch_timing::{Event, EventKind, Monitor, WatchConfig, Watcher, parse_duration};

use super::child::{Child, exit_code};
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

    /// The engine to run, such as `vllm serve MODEL`; the watcher passes signals on, and exits as it does
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Watch {
    /// Watches, and gives the exit code. `flags` are written to the record.
    pub fn run(self, log: &Log, flags: Vec<String>) -> Result<i32> {
        let monitor = Monitor::new(0, self.monitoring.config()).map_err(ConfigError::from)?;
        log.count_drops_in(&monitor);
        monitor.writer().note(Event::start("stepwatch watch", env!("CARGO_PKG_VERSION"), flags));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(self.watch(monitor.clone()));
        runtime.shutdown_background();
        monitor.writer().note(match &result {
            Ok(_) => Event::new(EventKind::Stop, "the watcher has stopped"),
            Err(error) => Event::new(EventKind::Failure, format!("{error:#}")),
        });
        let flushed = monitor.flush();
        let Some(status) = result? else { return Ok(flushed.map(|()| 0)?) };
        // A supervisor acts on the engine's code, which a fault of the watcher must not change.
        flushed.unwrap_or_else(|error| tracing::error!("{error}"));
        Ok(exit_code(status))
    }

    /// Gives the status of the engine's command, if there is one.
    async fn watch(&self, monitor: Monitor) -> Result<Option<ExitStatus>> {
        let signals = self.command.is_empty().then(Signals::new).transpose()?;
        let watcher = self.start_watcher(monitor.clone())?;
        tracing::info!("taking reports on {}", watcher.local_addr());
        let routes = watch_routes(watcher.fleet(), self.http.api_key.clone());
        // The listener raises this limit, and the engine should run as it would without a watcher.
        let open_files = rlimit::Resource::NOFILE.get()?;
        let _http = self.http.start(routes, monitor.clone()).await?;
        let status = if let Some(mut signals) = signals {
            signals.next().await;
            None
        } else {
            let mut command = self.engine_command(watcher.local_addr(), monitor.name());
            let child = Child::spawn(&mut command, open_files);
            let child = child.with_context(|| format!("cannot run {:?}", self.command[0]))?;
            let watcher = watcher.clone();
            Some(tokio::task::spawn_blocking(move || follow(child, &watcher, &monitor)).await?)
        };
        watcher.end_intervals();
        Ok(status)
    }

    /// The engine's command, with the variables that make its processes report to `address` as the engine `name`.
    fn engine_command(&self, mut address: SocketAddr, name: &str) -> Command {
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env("STEPWATCH_ADDR", address.to_string());
        if let Some(key) = &self.http.api_key {
            command.env("STEPWATCH_API_KEY", key);
        }
        if env::var_os("STEPWATCH_ENGINE").is_none() {
            command.env("STEPWATCH_ENGINE", name);
        }
        // Each engine loads only the plugins that its variable lists. An empty list is none to vLLM, and all to SGLang.
        let sglang_plugins = env::var_os("SGLANG_PLUGINS").filter(|plugins| !plugins.is_empty());
        for (variable, plugins) in [("VLLM_PLUGINS", env::var_os("VLLM_PLUGINS")), ("SGLANG_PLUGINS", sglang_plugins)] {
            if let Some(mut plugins) = plugins {
                plugins.push(",stepwatch");
                command.env(variable, plugins);
            }
        }
        command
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
        config.name.clone_from(&self.monitoring.name);
        Watcher::start(&addresses[..], monitor, config).with_context(|| format!("cannot take reports on {listen}"))
    }
}

/// Waits for the engine to exit, and for its last reports.
fn follow(child: Child, watcher: &Watcher, monitor: &Monitor) -> ExitStatus {
    let mut was_stopped = false;
    let status = child.wait(|| {
        was_stopped = true;
        watcher.expect_stop();
    });
    watcher.drain();
    let kind = if status.success() || was_stopped { EventKind::Stop } else { EventKind::Failure };
    let message = format!("the engine's command ended with {status}");
    tracing::info!("{message}");
    monitor.writer().note(Event::new(kind, message));
    status
}
