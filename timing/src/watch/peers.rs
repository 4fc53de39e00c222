//! The processes that may report: one for each rank and for the step loop, all of one engine.
//!
//! Engines need not have ids, so two are also told apart by claiming the same role. If that happens
//! before the first whole step, their processes may already be mixed, and both are refused.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, Instant};

use super::parse::{Refusal, ensure};
use crate::events::stall::Process;
use crate::health::{Hang, Health, Position, Positions};
use crate::remote::protocol::{Hello, Role};

const MAX_FRONTENDS: usize = 64;
/// A frontend is frozen once it, or its event loop, has not answered for this long. Reporters speak at least each second.
const FREEZE_TIMEOUT: Duration = Duration::from_millis(2_500);
const MAX_RIVALS: usize = 4_096;
/// Reporters try each second, so two that still claim one role will have met again by then.
const CONTEST: Duration = Duration::from_secs(4);

pub(super) const CONTESTED: &str = "two engines report to this watcher and cannot be told apart; give each its own watcher, or its own STEPWATCH_ENGINE";

fn process_of(hello: &Hello) -> Process {
    match hello.role {
        Role::Rank => Process::Rank(hello.rank.unwrap_or(0)),
        Role::Loop => Process::Scheduler,
        Role::Frontend => Process::Frontend(BuildHasherDefault::<DefaultHasher>::new().hash_one(&hello.instance) | 1),
    }
}

/// One connection's right to report as one process.
#[derive(Clone, Debug)]
pub(super) struct Lease {
    pub process: Process,
    number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    Connected,
    Left,
    Died,
}

#[derive(Debug)]
pub(super) struct Peer {
    instance: String,
    lease: u64,
    /// It took over from another process, so it may be the first of a new engine.
    is_successor: bool,
    pub presence: Presence,
    /// Its latest line, or the close of its connection.
    pub heard: Instant,
    pub position: Option<Position>,
    /// How long its event loop had not answered, when it last said.
    pub blocked: Duration,
}

/// What a newcomer means for the figures kept so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Newcomer {
    Member,
    /// It takes the place of a process that has gone, beside others that have not.
    Successor,
    NewEngine,
}

#[derive(Debug)]
struct Contest {
    claims: BTreeMap<Process, String>,
    until: Instant,
}

#[derive(Debug)]
pub(super) struct Peers {
    /// A peer that is silent for this long has gone.
    pub timeout: Duration,
    engine: Option<String>,
    pub ranks: Option<usize>,
    pub members: BTreeMap<Process, Peer>,
    /// When this engine was told to stop, unless it has since shown that it goes on.
    pub stopping_since: Option<Instant>,
    /// Instances that were refused a role, and so must not get it when its present process dies.
    rivals: HashSet<String>,
    contest: Option<Contest>,
    leases: u64,
}

impl Peers {
    pub fn new(timeout: Duration) -> Self {
        let members = BTreeMap::new();
        Self {
            timeout,
            engine: None,
            ranks: None,
            members,
            stopping_since: None,
            rivals: HashSet::new(),
            contest: None,
            leases: 0,
        }
    }

    /// `has_stepped` says whether the present engine has made a whole step.
    pub fn admit(
        &mut self,
        hello: &Hello,
        now: Instant,
        has_stepped: impl FnOnce() -> bool,
    ) -> Result<(Lease, Newcomer), Refusal> {
        let process = process_of(hello);
        self.check_contest(hello, process, now)?;
        self.forget_absent(now);

        let ranks = hello.ranks.filter(|_| hello.role != Role::Frontend);
        let same_ranks = ranks.zip(self.ranks).is_none_or(|(theirs, ours)| theirs == ours);
        let fits = hello.engine == self.engine && same_ranks;
        let other = self.members.get(&process).filter(|peer| peer.instance != hello.instance);
        let is_taken = other.is_some_and(|peer| self.is_present(peer, now));
        let is_vacant = !self.members.values().any(|peer| self.is_present(peer, now));
        let newcomer = match other {
            _ if is_vacant && (!fits || other.is_some() || self.members.is_empty()) => Newcomer::NewEngine,
            _ if !fits || self.rivals.contains(&hello.instance) => return Err(self.occupied()),
            Some(_) if is_taken => return Err(self.refuse_rival(hello, now, has_stepped())),
            Some(_) => Newcomer::Successor,
            None => Newcomer::Member,
        };
        if newcomer == Newcomer::NewEngine {
            *self = Self { engine: hello.engine.clone(), leases: self.leases, ..Self::new(self.timeout) };
        }
        Ok((self.register(hello, process, newcomer, now)?, newcomer))
    }

    /// `None` once the role has gone to another connection.
    pub fn peer(&mut self, lease: &Lease) -> Option<&mut Peer> {
        self.members.get_mut(&lease.process).filter(|peer| peer.lease == lease.number)
    }

    pub fn is_present(&self, peer: &Peer, now: Instant) -> bool {
        peer.presence == Presence::Connected && now - peer.heard < self.timeout
    }

    pub fn is_contested(&self, now: Instant) -> bool {
        self.contest.as_ref().is_some_and(|contest| now < contest.until)
    }

    pub fn positions(&self) -> Positions {
        let of = |process| self.members.get(&process).and_then(|peer| peer.position);
        Positions {
            step_loop: of(Process::Scheduler),
            ranks: (0..self.ranks.unwrap_or(0)).map(Process::Rank).map(of).collect(),
        }
    }

    /// The engine's health if a rank or the step loop is missing, and `None` if all report.
    pub fn incomplete(&self, now: Instant) -> Option<Health> {
        if self.is_contested(now) {
            return Some(Health::Starting(CONTESTED.into()));
        }
        let members = || self.members.iter().filter(|(process, _)| !process.is_frontend());
        if members().next().is_none() {
            return Some(Health::default());
        }
        // One process's end brings the others down, so the first to go is named.
        let gone = members().filter(|(_, peer)| !self.is_present(peer, now));
        let Some((process, peer)) = gone.min_by_key(|(_, peer)| (peer.presence == Presence::Left, peer.heard)) else {
            let mut expected = (0..self.ranks.unwrap_or(0)).map(Process::Rank).chain([Process::Scheduler]);
            let missing = expected.find(|process| !self.members.contains_key(process))?;
            return Some(Health::Starting(format!("{missing} has not reported yet")));
        };
        let is_any_connected = members().any(|(_, peer)| peer.presence == Presence::Connected);
        Some(match peer.presence {
            Presence::Connected => {
                Health::Hung(Hang { rank: process.rank(), reason: format!("{process} has stopped answering") })
            }
            Presence::Died => {
                Health::Failed { rank: process.rank(), reason: format!("{process} has died"), detail: None }
            }
            // An engine's processes take a while to stop, one after the other.
            Presence::Left if is_any_connected && self.stopping_since.is_none() && now - peer.heard >= self.timeout => {
                Health::Failed { rank: process.rank(), reason: format!("{process} has exited"), detail: None }
            }
            Presence::Left => Health::Stopped,
        })
    }

    pub fn has_frozen_frontend(&self, now: Instant) -> bool {
        let is_frozen =
            |peer: &Peer| peer.presence == Presence::Connected && peer.blocked.max(now - peer.heard) >= FREEZE_TIMEOUT;
        self.members.iter().any(|(process, peer)| process.is_frontend() && is_frozen(peer))
    }

    fn register(
        &mut self,
        hello: &Hello,
        process: Process,
        newcomer: Newcomer,
        now: Instant,
    ) -> Result<Lease, Refusal> {
        let frontends = self.members.keys().filter(|&other| other.is_frontend() && *other != process);
        let has_room = hello.role != Role::Frontend || frontends.count() < MAX_FRONTENDS;
        ensure(has_room, || format!("there are {MAX_FRONTENDS} frontends already"))?;
        self.ranks = self.ranks.or(hello.ranks.filter(|_| hello.role != Role::Frontend));
        self.leases += 1;
        let peer = Peer {
            instance: hello.instance.clone(),
            lease: self.leases,
            is_successor: newcomer == Newcomer::Successor,
            presence: Presence::Connected,
            heard: now,
            position: None,
            blocked: Duration::ZERO,
        };
        self.members.insert(process, peer);
        Ok(Lease { process, number: self.leases })
    }

    /// Once all of an engine's first processes have gone, those that it kept out may be their successors.
    fn forget_absent(&mut self, now: Instant) {
        let timeout = self.timeout;
        let is_present = |peer: &Peer| peer.presence == Presence::Connected && now - peer.heard < timeout;
        self.members.retain(|process, peer| is_present(peer) || !process.is_frontend());
        if self.members.values().all(|peer| peer.is_successor || !is_present(peer)) {
            self.rivals.clear();
            self.members.values_mut().for_each(|peer| peer.is_successor = false);
        }
    }

    fn check_contest(&mut self, hello: &Hello, process: Process, now: Instant) -> Result<(), Refusal> {
        let contest = self.contest.as_mut().filter(|contest| now < contest.until && hello.engine == self.engine);
        let Some(contest) = contest else { return Ok(()) };
        if hello.role != Role::Frontend {
            let earlier = contest.claims.insert(process, hello.instance.clone());
            if earlier.is_some_and(|instance| instance != hello.instance) {
                contest.until = now + CONTEST;
            }
        }
        Err(Refusal::new(CONTESTED))
    }

    fn refuse_rival(&mut self, hello: &Hello, now: Instant, has_stepped: bool) -> Refusal {
        if has_stepped && self.rivals.len() < MAX_RIVALS {
            self.rivals.insert(hello.instance.clone());
        }
        if has_stepped {
            return self.occupied();
        }
        self.members.clear();
        self.contest = Some(Contest { claims: BTreeMap::new(), until: now + CONTEST });
        Refusal::new(CONTESTED)
    }

    fn occupied(&self) -> Refusal {
        let id = self.engine.as_ref().map(|id| format!(" with the id {id:?}")).unwrap_or_default();
        let ranks = self.ranks.map(|ranks| format!(" (ranks: {ranks})")).unwrap_or_default();
        Refusal::new(format!("another engine{id}{ranks} reports to this watcher; start a watcher for each engine"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reporters are named as "a0": an engine's letter, and a rank or "L".
    struct Rig {
        peers: Peers,
        now: Instant,
        has_stepped: bool,
    }

    impl Rig {
        fn with(names: &[&str]) -> Self {
            let mut rig = Self { peers: Peers::new(Duration::from_secs(10)), now: Instant::now(), has_stepped: true };
            names.iter().for_each(|name| assert!(rig.connect(name).is_ok()));
            rig
        }

        fn connect(&mut self, name: &str) -> Result<Newcomer, String> {
            let rank: Option<usize> = name[1..].parse().ok();
            let role = if rank.is_some() { "rank" } else { "loop" };
            let hello =
                serde_json::json!({"version": 1, "role": role, "rank": rank, "ranks": 2, "instance": name, "now": 0});
            let admitted = self.peers.admit(&serde_json::from_value(hello).unwrap(), self.now, || self.has_stepped);
            admitted.map(|(_, newcomer)| newcomer).map_err(|Refusal(reason)| reason)
        }

        fn kill(&mut self, name: &str) {
            self.peers.members.values_mut().find(|peer| peer.instance == name).unwrap().presence = Presence::Died;
        }
    }

    #[test]
    fn a_second_engine_gets_no_role_until_all_of_the_first_has_gone() {
        let mut rig = Rig::with(&["aL", "a0", "a1"]);
        assert!(rig.connect("b1").unwrap_err().contains("another engine"));
        assert_eq!(rig.connect("a1"), Ok(Newcomer::Member), "a reconnection");
        rig.kill("a1");
        assert!(rig.connect("b1").is_err());
        rig.kill("a0");
        rig.now += Duration::from_secs(10);
        assert_eq!([rig.connect("b1"), rig.connect("bL")], [Ok(Newcomer::NewEngine), Ok(Newcomer::Member)]);
    }

    #[test]
    fn a_restart_that_overlaps_the_old_engine_s_exit_ends_with_every_role_taken() {
        let mut rig = Rig::with(&["aL", "a0"]);
        rig.kill("a0");
        assert_eq!(rig.connect("b0"), Ok(Newcomer::Successor));
        assert!(rig.connect("bL").is_err());
        rig.kill("aL");
        assert_eq!(rig.connect("bL"), Ok(Newcomer::Successor));
    }

    #[test]
    fn engines_that_start_together_are_both_refused_until_one_gives_up() {
        let mut rig = Rig { has_stepped: false, ..Rig::with(&["aL", "a0", "b1"]) };
        for _ in 0..10 {
            assert!(["a1", "b1", "aL", "a0"].iter().all(|name| rig.connect(name) == Err(CONTESTED.into())));
            rig.now += Duration::from_secs(1);
        }
        assert!(rig.peers.members.is_empty() && rig.connect("b1").is_err());
        rig.now += CONTEST;
        assert_eq!(rig.connect("b1"), Ok(Newcomer::NewEngine));
    }
}
