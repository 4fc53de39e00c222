//! `stepwatch serve`: the process from its first answer to its exit code.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::{ArgPredicate, BoolishValueParser, NonEmptyStringValueParser};
use stepwatch::backend::{BackendError, BackendFactory, RankGroup};
use stepwatch::server::{ServerConfig, routes_while_loading};
use stepwatch::text::CallFormat;
use stepwatch::text::Tokenizer;
use stepwatch::{Engine, EngineConfig};
use stepwatch_timing::{Event, EventKind, Health, Tier, parse_duration};
use tokio::time::{Instant, sleep};

use super::listen::{Listen, Listening, Signals, api_key};
use super::logging::Log;
use super::monitoring::Monitoring;
use super::options::{Options, SloFlags};
use crate::device::Opened;

/// Parsing and tokenising run on the blocking threads, so their number bounds the memory that large requests can take.
const BLOCKING_THREADS: usize = 16;

/// Streams get at least this long to send their last event.
const LAST_EVENT_GRACE: Duration = Duration::from_secs(1);

/// The flags that change a step's speed, and that the engine does not know by name. A regression names those that changed.
const SPEED_FLAGS: [&str; 11] = [
    "device",
    "threads",
    "precision",
    "quantize",
    "kernels",
    "no-graphs",
    "no-profile",
    "revision",
    "inject",
    "speculate",
    "draft-model",
];

#[derive(Args)]
#[command(mut_arg("model", |model| {
    model.required(false).required_unless_present("named_model").default_value_if("named_model", ArgPredicate::IsPresent, "MODEL")
}))]
pub struct Serve {
    /// The model, in place of --model
    #[arg(value_name = "MODEL", value_parser = NonEmptyStringValueParser::new())]
    named_model: Option<String>,

    #[command(flatten)]
    listen: Listen,

    /// The model's name in the API and the metrics [default: the value of --model]
    #[arg(long, env = "STEPWATCH_SERVED_MODEL_NAME", value_name = "NAME")]
    served_model_name: Option<String>,

    /// How the model writes tool calls: hermes, xml, llama or listed [default: as its chat template shows]
    #[arg(long, env = "STEPWATCH_TOOL_CALL_FORMAT", value_name = "FORMAT", alias = "tool-call-parser")]
    tool_call_format: Option<CallFormat>,

    /// Requests that may wait beyond the running ones; the rest get 429
    #[arg(long, env = "STEPWATCH_MAX_QUEUE", value_name = "N", default_value_t = EngineConfig::default().max_queue)]
    max_queue: usize,

    #[command(flatten)]
    monitoring: Monitoring,

    #[command(flatten)]
    slo_flags: SloFlags,

    /// A key whose requests are of this tier, whatever they ask for. Repeat the flag, or put commas between them
    #[arg(long, env = "STEPWATCH_TIER_KEY", hide_env_values = true, value_name = "TIER:KEY", value_delimiter = ',')]
    tier_key: Vec<String>,

    /// Also export metrics under vLLM's names, for its dashboards and routers
    #[arg(long, env = "STEPWATCH_VLLM_METRICS", value_parser = BoolishValueParser::new())]
    vllm_metrics: bool,

    /// A rank that makes no progress for this long is hung
    #[arg(long, env = "STEPWATCH_STEP_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    step_timeout: Duration,

    /// Restarts of the ranks allowed in ten minutes
    #[arg(long, env = "STEPWATCH_MAX_RESTARTS", value_name = "N", default_value_t = EngineConfig::default().max_restarts)]
    max_restarts: usize,

    /// How long running requests may go on after SIGTERM
    #[arg(long, env = "STEPWATCH_DRAIN_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    drain_timeout: Duration,

    /// How long /metrics and /health still answer after the engine has hung or died
    #[arg(long, env = "STEPWATCH_EXIT_GRACE", value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    exit_grace: Duration,

    #[command(flatten)]
    options: Options,
}

impl Serve {
    /// Runs the command. `flags` are written to the record.
    pub fn run(mut self, log: &Log, mut flags: Vec<String>) -> Result<()> {
        if let Some(model) = self.named_model.take() {
            flags.push(format!("--model={model}"));
            self.options.source.model = model;
        }
        let runtime =
            tokio::runtime::Builder::new_multi_thread().enable_all().max_blocking_threads(BLOCKING_THREADS).build()?;
        let result = runtime.block_on(self.serve(log, flags));
        runtime.shutdown_background();
        result
    }

    async fn serve(&self, log: &Log, flags: Vec<String>) -> Result<()> {
        let server_config = self.server_config()?;
        let signals = Signals::new()?;
        let factory = DeferredFactory { ranks: self.options.hardware.ranks()?, opened: Arc::default() };
        let engine = Engine::spawn(factory.clone(), self.engine_config(&flags))?;
        log.count_drops_in(engine.monitor());
        engine.monitor().writer().note(Event::start("stepwatch", env!("CARGO_PKG_VERSION"), flags));
        let result = self.serve_until_stopped(&engine, factory, server_config, signals).await;
        close_record(&engine, &result);
        result
    }

    async fn serve_until_stopped(
        &self,
        engine: &Engine,
        factory: DeferredFactory,
        config: ServerConfig,
        mut signals: Signals,
    ) -> Result<()> {
        // The routes come up first, so that probes are answered during a download.
        let tokenizer = Arc::new(OnceLock::new());
        let routes = routes_while_loading(engine.clone(), Arc::clone(&tokenizer), config);
        let mut http = self.listen.start(routes, engine.monitor().clone()).await?;

        tokio::select! {
            loaded = self.load(engine, factory, tokenizer) => loaded?,
            _ = signals.next() => return Ok(()),
        }
        let stop = async {
            signals.next().await;
            tracing::info!("finishing the running requests; a second signal stops at once");
            tokio::select! {
                () = self.drain(engine, &mut http) => {}
                number = signals.next() => std::process::exit(128 + number),
            }
        };
        // A failure is checked first, because it also ends a drain and must not look like a clean stop.
        let failure = tokio::select! {
            biased;
            failure = engine.failed() => Some(failure),
            () = stop => None,
        };
        let Some(failure) = failure else {
            return Ok(());
        };
        tracing::error!("{failure}; exiting in {:?}", self.exit_grace);
        tokio::select! {
            () = sleep(self.exit_grace) => {}
            _ = signals.next() => {}
        }
        Err(failure.into())
    }

    /// The routes answer probes, and refuse requests, for as long as the engine has any open.
    async fn drain(&self, engine: &Engine, http: &mut Listening) {
        let started = Instant::now();
        engine.drain(self.drain_timeout).await;
        // A client that has stopped reading must not keep the process alive.
        http.close(self.drain_timeout.saturating_sub(started.elapsed()).max(LAST_EVENT_GRACE)).await;
        let engine = engine.clone();
        let _ = tokio::task::spawn_blocking(move || engine.shutdown()).await;
    }

    /// The tokenizer is read while the ranks read their weights.
    async fn load(&self, engine: &Engine, factory: DeferredFactory, tokenizer: Arc<OnceLock<Tokenizer>>) -> Result<()> {
        let started = Instant::now();
        let source = self.options.source.clone();
        let hardware = self.options.hardware.clone();
        let speculation = self.options.speculation.clone();
        let open = move || -> Result<()> {
            let folder = source.path(factory.ranks)?;
            let mut devices = hardware.devices()?;
            let draft_vocabulary = speculation.apply(&mut devices, &source)?;
            let opened = devices.open(source.model(&folder)?)?;
            factory.opened.get_or_init(|| opened);
            let read = source.tokenizer(&folder)?;
            draft_vocabulary.check(&read)?;
            tokenizer.get_or_init(|| read);
            Ok(())
        };
        tokio::task::spawn_blocking(open).await??;
        let info = engine.ready().await?;
        tracing::info!(
            device = info.ranks[0].device,
            ranks = info.ranks.len(),
            max_context = info.max_context,
            kv_tokens = info.kv_tokens,
            "ready after {:.2?}",
            started.elapsed()
        );
        Ok(())
    }

    fn model_name(&self) -> String {
        self.served_model_name.as_ref().unwrap_or(&self.options.source.model).clone()
    }

    fn engine_config(&self, flags: &[String]) -> EngineConfig {
        let mut config = self.options.engine.over(EngineConfig::default());
        config.max_queue = self.max_queue;
        config.step_timeout = self.step_timeout;
        config.max_restarts = self.max_restarts;
        config.monitor = self.monitoring.config();
        config.monitor.model = self.model_name();
        let given = flags.iter().filter_map(|flag| flag.strip_prefix("--")?.split_once('='));
        let of_speed = given.filter(|(name, _)| SPEED_FLAGS.contains(name));
        config.monitor.settings = of_speed.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        config.monitor.vllm_metrics = self.vllm_metrics;
        self.slo_flags.apply(&mut config);
        config
    }

    fn server_config(&self) -> Result<ServerConfig> {
        let mut config = ServerConfig::new(self.model_name());
        config.model_root.clone_from(&self.options.source.model);
        config.api_key.clone_from(&self.listen.api_key);
        config.tier_keys = self.tier_keys()?;
        config.tool_call_format = self.tool_call_format;
        Ok(config)
    }

    /// The keys are parsed here and not by clap, whose errors would quote them.
    fn tier_keys(&self) -> Result<Vec<(Tier, String)>> {
        let mut bound: Vec<(Tier, String)> = Vec::new();
        for given in &self.tier_key {
            let parsed = given.split_once(':').and_then(|(tier, key)| Some((tier.parse().ok()?, api_key(key).ok()?)));
            let (tier, key) =
                parsed.context("write --tier-key as TIER:KEY, with letters, digits, - and _ in the tier")?;
            ensure!(
                bound.iter().all(|(other, known)| *known != key || *other == tier),
                "--tier-key binds one key to two tiers"
            );
            ensure!(
                self.listen.api_key.as_ref() != Some(&key),
                "the --tier-key of {tier} is the --api-key, which opens every tier and /debug; give it a key of its own"
            );
            bound.push((tier, key));
        }
        for (tier, _) in &bound {
            ensure!(
                self.monitoring.slos.iter().any(|slo| slo.tier() == *tier),
                "--tier-key names the tier {tier}, which has no SLO; add one, as in --slo '{tier}:ttft<1s@99%'"
            );
        }
        Ok(bound)
    }
}

/// Records why the process ends, unless the engine already has, and flushes the record.
fn close_record(engine: &Engine, result: &Result<()>) {
    let monitor = engine.monitor();
    match (engine.health(), result) {
        (Health::Stopped, _) => return,
        (Health::Failed { .. } | Health::Hung(_), _) => {}
        (_, Ok(())) => monitor.writer().note(Event::new(EventKind::Stop, "a signal came while the model was loading")),
        (_, Err(error)) => monitor.writer().note(Event::new(EventKind::Failure, format!("{error:#}"))),
    }
    if let Err(error) = monitor.flush() {
        tracing::error!("{error}");
    }
}

/// A factory for a model that may still be downloading.
#[derive(Clone)]
struct DeferredFactory {
    ranks: usize,
    opened: Arc<OnceLock<Opened>>,
}

impl BackendFactory for DeferredFactory {
    fn ranks(&self) -> usize {
        self.ranks
    }

    fn group(&self) -> Result<Arc<dyn RankGroup>, BackendError> {
        self.opened.wait().group()
    }
}
