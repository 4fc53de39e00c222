//! The engines that report to one watcher: which of them a process belongs to, what each is called, and when it is forgotten.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::engine::WatchedEngine;
use super::parse::{Refusal, ensure};
use super::peers::Lease;
use crate::health::Health;
use crate::measure::LockstepGroup;
use crate::monitor::fleet::FleetReader;
use crate::monitor::handle::Monitor;
use crate::remote::protocol::Hello;
use crate::sync::lock;

const MAX_ENGINES: usize = 128;
/// While others report, an engine is retired this long after it has gone. One that was stopped goes before it can
/// raise the alert for an engine that is down, and one that died stays long enough to raise it.
const STOPPED_RETENTION: Duration = Duration::from_secs(60);
const DEAD_RETENTION: Duration = Duration::from_secs(600);

pub(super) type SharedEngine = Arc<Mutex<WatchedEngine>>;

/// What one command started: an engine, or its data-parallel replicas.
struct Deployment {
    id: Option<String>,
    run: Option<String>,
    name: String,
    lockstep: Arc<LockstepGroup>,
    engines: BTreeMap<Option<u32>, SharedEngine>,
}

impl Deployment {
    fn has_gone(&self, now: Instant) -> bool {
        self.engines.values().all(|engine| lock(engine).gone_since(now).is_some())
    }

    fn is_ending(&self) -> bool {
        let is_ending = |health| matches!(health, Health::Failed { .. } | Health::Stopped);
        self.engines.values().any(|engine| is_ending(lock(engine).monitor.health()))
    }
}

pub(super) struct Registry {
    /// The watcher's own, whose sinks and settings every engine's monitor shares.
    monitor: Monitor,
    fleet: FleetReader,
    /// The name that the user chose for the first engine.
    name: Option<String>,
    step_timeout: Duration,
    deployments: Vec<Deployment>,
}

impl Registry {
    pub fn new(monitor: Monitor, name: Option<String>, step_timeout: Duration) -> Self {
        monitor.writer().mark_remote();
        Self { fleet: monitor.reader().into(), monitor, name, step_timeout, deployments: Vec::new() }
    }

    pub fn fleet(&self) -> FleetReader {
        self.fleet.clone()
    }

    pub fn engines(&self) -> Vec<SharedEngine> {
        self.deployments.iter().flat_map(|deployment| deployment.engines.values().cloned()).collect()
    }

    pub fn admit(&mut self, hello: &Hello, now: Instant) -> Result<(SharedEngine, Lease), Refusal> {
        let predecessor = self.retire_predecessor(hello, now);
        let known = self.find_deployment(hello, now)?;
        let engine = match known.and_then(|index| self.deployments[index].engines.get(&hello.replica)) {
            Some(engine) => Arc::clone(engine),
            None => self.add_engine(known, hello)?,
        };
        let mut watched = lock(&engine);
        predecessor.inspect(|predecessor| watched.succeed(&lock(predecessor)));
        let lease = watched.admit(hello, now)?;
        drop(watched);
        Ok((engine, lease))
    }

    /// Retires the engines that have been gone for long, unless all have gone.
    pub fn retire_absent(&mut self, now: Instant) {
        if self.deployments.iter().all(|deployment| deployment.has_gone(now)) {
            return;
        }
        let is_due = |engine: &SharedEngine| {
            let engine = lock(engine);
            let retention = if engine.monitor.health() == Health::Stopped { STOPPED_RETENTION } else { DEAD_RETENTION };
            engine.gone_since(now).is_some_and(|since| now - since >= retention)
        };
        for deployment in &mut self.deployments {
            let due = deployment.engines.extract_if(.., |_, engine| is_due(engine));
            due.for_each(|(_, engine)| retire(&self.fleet, &engine, now));
        }
        self.deployments.retain(|deployment| !deployment.engines.is_empty());
    }

    /// An id may be drawn afresh at each start. A watcher's only deployment, once it has gone, is therefore taken to have
    /// been restarted as whichever comes next.
    fn retire_predecessor(&mut self, hello: &Hello, now: Instant) -> Option<SharedEngine> {
        let [only] = &self.deployments[..] else { return None };
        if only.id == hello.engine || !only.has_gone(now) {
            return None;
        }
        let engines = self.deployments.pop()?.engines;
        engines.values().for_each(|engine| retire(&self.fleet, engine, now));
        engines.into_values().next()
    }

    /// The deployment that `hello` belongs to, or that it starts again.
    fn find_deployment(&mut self, hello: &Hello, now: Instant) -> Result<Option<usize>, Refusal> {
        let namesakes = || self.deployments.iter().enumerate().filter(|(_, deployment)| deployment.id == hello.engine);
        if let Some((index, _)) = namesakes().find(|(_, deployment)| deployment.run == hello.run) {
            return Ok(Some(index));
        }
        if let Some((index, _)) = namesakes().find(|(_, deployment)| deployment.has_gone(now)) {
            self.deployments[index].run.clone_from(&hello.run);
            return Ok(Some(index));
        }
        // It is most likely that one's restart, and gets its name at the next try.
        let is_successor = namesakes().any(|(_, deployment)| deployment.is_ending());
        ensure(!is_successor, || "an earlier run of this engine has not finished stopping".into())?;
        Ok(None)
    }

    fn add_engine(&mut self, deployment: Option<usize>, hello: &Hello) -> Result<SharedEngine, Refusal> {
        ensure(self.engines().len() < MAX_ENGINES, || format!("this watcher has {MAX_ENGINES} engines already"))?;
        let name = deployment.map_or_else(|| self.deployment_name(hello), |index| self.deployments[index].name.clone());
        let own_name = hello.replica.map_or_else(|| name.clone(), |replica| format!("{name}/dp{replica}"));
        let is_taken = self.engines().iter().any(|engine| lock(engine).monitor.name() == own_name);
        ensure(!is_taken, || format!("another engine is called {own_name:?}; give this one another STEPWATCH_ENGINE"))?;
        let monitor = self.monitor.for_another_engine(&own_name, 0);
        monitor.collect_in_background().map_err(|error| Refusal::new(format!("no thread would start: {error}")))?;

        let index = deployment.unwrap_or_else(|| {
            let (id, run) = (hello.engine.clone(), hello.run.clone());
            self.deployments.push(Deployment { id, run, name, lockstep: Arc::default(), engines: BTreeMap::new() });
            self.deployments.len() - 1
        });
        let deployment = &mut self.deployments[index];
        let lockstep = hello.replica.map(|replica| (Arc::clone(&deployment.lockstep), replica));
        let engine = Arc::new(Mutex::new(WatchedEngine::new(monitor.clone(), self.step_timeout, lockstep)));
        deployment.engines.insert(hello.replica, Arc::clone(&engine));
        self.fleet.add(monitor.reader());
        Ok(engine)
    }

    /// Its id, or without one the watcher's own name, with a number after it if that is taken.
    fn deployment_name(&self, hello: &Hello) -> String {
        let chosen = self.name.as_deref().filter(|_| self.deployments.is_empty());
        let wanted = chosen.or(hello.engine.as_deref()).unwrap_or(self.monitor.name());
        let mut names = [wanted.to_owned()].into_iter().chain((2..).map(|number| format!("{wanted}-{number}")));
        let is_free = |name: &String| self.deployments.iter().all(|deployment| deployment.name != *name);
        names.find(is_free).expect("there are more numbers than engines")
    }
}

fn retire(fleet: &FleetReader, engine: &SharedEngine, now: Instant) {
    let mut engine = lock(engine);
    engine.retire(now);
    fleet.retire(engine.monitor.name());
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::MonitorConfig;
    use crate::watch::peers::Presence;

    struct Rig {
        registry: Registry,
        now: Instant,
        instances: u32,
    }

    impl Rig {
        fn new(chosen_name: Option<&str>) -> Self {
            let config = MonitorConfig { name: chosen_name.unwrap_or("host").into(), ..MonitorConfig::default() };
            let monitor = Monitor::new(0, config).unwrap();
            let registry = Registry::new(monitor, chosen_name.map(Into::into), Duration::from_secs(3_600));
            Self { registry, now: Instant::now(), instances: 0 }
        }

        /// A step loop with no ranks, unless `fields` say otherwise.
        fn connect(&mut self, fields: Value) -> Result<(SharedEngine, Lease), String> {
            self.instances += 1;
            let instance = self.instances.to_string();
            let mut hello = json!({"version": 1, "role": "loop", "ranks": 0, "instance": instance, "now": 0});
            hello.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            self.registry.admit(&serde_json::from_value(hello).unwrap(), self.now).map_err(|Refusal(reason)| reason)
        }

        fn end(&self, (engine, lease): (SharedEngine, Lease), presence: Presence) {
            lock(&engine).release(&lease, presence, self.now);
        }

        fn names(&self) -> Vec<String> {
            self.registry.fleet.engines().iter().map(|engine| engine.name().to_owned()).collect()
        }
    }

    #[test]
    fn an_engine_is_called_by_its_id_or_else_by_the_watcher_s_name() {
        let mut rig = Rig::new(None);
        for fields in [
            json!({"engine": "a"}),
            json!({"run": "1"}),
            json!({"run": "2"}),
            json!({"engine": "moe", "replica": 0}),
            json!({"engine": "moe", "replica": 1}),
        ] {
            rig.connect(fields).unwrap();
        }
        assert_eq!(rig.names(), ["a", "host", "host-2", "moe/dp0", "moe/dp1"]);
        assert!(rig.connect(json!({"engine": "a"})).err().unwrap().contains("STEPWATCH_ENGINE"));
        assert!(rig.connect(json!({"engine": "moe/dp1"})).err().unwrap().contains("is called"));

        let mut rig = Rig::new(Some("chosen"));
        ["a", "b"].into_iter().for_each(|id| assert!(rig.connect(json!({"engine": id})).is_ok()));
        assert_eq!(rig.names(), ["b", "chosen"]);
    }

    #[test]
    fn a_restart_keeps_its_name_even_if_it_overlaps_the_end_of_the_run_before() {
        let mut rig = Rig::new(None);
        let step_loop = rig.connect(json!({"run": "1"})).unwrap();
        let frontend = rig.connect(json!({"run": "1", "role": "frontend"})).unwrap();
        rig.end(step_loop, Presence::Died);
        assert!(rig.connect(json!({"run": "2"})).err().unwrap().contains("not finished stopping"));
        rig.end(frontend, Presence::Left);
        rig.connect(json!({"run": "2"})).unwrap();
        assert_eq!((rig.names(), rig.registry.fleet.unready()), (vec!["host".to_owned()], None));
        assert!(rig.registry.fleet.metrics_text().contains("stepwatch_engine_restarts_total 1\n"));
    }

    #[test]
    fn a_lone_engine_that_draws_an_id_at_each_start_is_restarted_and_not_joined() {
        let mut rig = Rig::new(None);
        for id in ["1f", "2e", "3d"] {
            let step_loop = rig.connect(json!({"engine": id})).unwrap();
            assert_eq!(rig.names(), [id]);
            rig.end(step_loop, Presence::Died);
        }
        assert!(rig.registry.fleet.metrics_text().contains("stepwatch_engine_restarts_total 2\n"));
        let deaths = rig.registry.fleet.recent_events().into_iter().filter(|event| event.kind == "failure");
        assert_eq!(deaths.map(|event| event.engine).collect::<Vec<_>>(), ["1f", "2e", "3d"]);
    }

    #[test]
    fn a_stopped_engine_is_soon_forgotten_and_a_dead_one_fails_the_health_until_it_is() {
        let mut rig = Rig::new(None);
        let [_running, stopped, dead] = ["a", "b", "c"].map(|id| rig.connect(json!({"engine": id})).unwrap());
        rig.end(stopped, Presence::Left);
        assert_eq!(rig.registry.fleet.unready(), None);
        rig.end(dead, Presence::Died);
        rig.registry.retire_absent(rig.now + STOPPED_RETENTION);
        assert_eq!(rig.names(), ["a", "c"]);
        assert_eq!(rig.registry.fleet.unready().unwrap(), "c: the step loop has died");
        rig.registry.retire_absent(rig.now + DEAD_RETENTION);
        assert_eq!((rig.names(), rig.registry.fleet.unready()), (vec!["a".to_owned()], None));
    }
}
