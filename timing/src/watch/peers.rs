//! The processes that may report: one for each rank and for the step loop, all of one engine.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, Instant};

use super::parse::{Refusal, ensure};
use crate::events::stall::Process;
use crate::health::{Hang, Health, Position, Positions};
use crate::remote::protocol::{Hello, Role};

const MAX_FRONTENDS: usize = 64;
/// A frontend is frozen once it, or its event loop, has not answered for this long. Reporters speak at least each second.
const FREEZE_TIMEOUT: Duration = Duration::from_millis(2_500);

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
    pub presence: Presence,
    /// Its latest line, or the close of its connection.
    pub heard: Instant,
    pub position: Option<Position>,
    /// How long its event loop had not answered, when it last said.
    pub blocked: Duration,
}

impl Peer {
    fn is_present(&self, timeout: Duration, now: Instant) -> bool {
        self.presence == Presence::Connected && now - self.heard < timeout
    }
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
pub(super) struct Peers {
    /// A peer that is silent for this long has gone.
    pub timeout: Duration,
    run: Option<String>,
    pub ranks: Option<usize>,
    pub members: BTreeMap<Process, Peer>,
    /// When this engine was told to stop, unless it has since shown that it goes on.
    pub stopping_since: Option<Instant>,
    leases: u64,
}

impl Peers {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, run: None, ranks: None, members: BTreeMap::new(), stopping_since: None, leases: 0 }
    }

    pub fn admit(&mut self, hello: &Hello, now: Instant) -> Result<(Lease, Newcomer), Refusal> {
        let process = process_of(hello);
        let timeout = self.timeout;
        self.members.retain(|process, peer| !process.is_frontend() || peer.is_present(timeout, now));

        let ranks = hello.ranks.filter(|_| hello.role != Role::Frontend);
        let fits = hello.run == self.run && ranks.zip(self.ranks).is_none_or(|(theirs, ours)| theirs == ours);
        let other = self.members.get(&process).filter(|peer| peer.instance != hello.instance);
        let newcomer = match other {
            _ if self.is_vacant(now) && (!fits || other.is_some() || self.members.is_empty()) => Newcomer::NewEngine,
            _ if !fits => return Err(occupied("with another number of ranks")),
            Some(peer) if peer.is_present(timeout, now) => return Err(occupied(&format!("and has {process} already"))),
            Some(_) => Newcomer::Successor,
            None => Newcomer::Member,
        };
        if newcomer == Newcomer::NewEngine {
            *self = Self { run: hello.run.clone(), leases: self.leases, ..Self::new(timeout) };
        }
        Ok((self.register(hello, process, now)?, newcomer))
    }

    /// `None` once the role has gone to another connection.
    pub fn peer(&mut self, lease: &Lease) -> Option<&mut Peer> {
        self.members.get_mut(&lease.process).filter(|peer| peer.lease == lease.number)
    }

    pub fn is_vacant(&self, now: Instant) -> bool {
        !self.members.values().any(|peer| peer.is_present(self.timeout, now))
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
        let members = || self.members.iter().filter(|(process, _)| !process.is_frontend());
        if members().next().is_none() {
            return Some(Health::default());
        }
        // One process's end brings the others down, so the first to go is named.
        let gone = members().filter(|(_, peer)| !peer.is_present(self.timeout, now));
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

    fn register(&mut self, hello: &Hello, process: Process, now: Instant) -> Result<Lease, Refusal> {
        let frontends = self.members.keys().filter(|&other| other.is_frontend() && *other != process);
        let has_room = hello.role != Role::Frontend || frontends.count() < MAX_FRONTENDS;
        ensure(has_room, || format!("there are {MAX_FRONTENDS} frontends already"))?;
        self.ranks = self.ranks.or(hello.ranks.filter(|_| hello.role != Role::Frontend));
        self.leases += 1;
        let peer = Peer {
            instance: hello.instance.clone(),
            lease: self.leases,
            presence: Presence::Connected,
            heard: now,
            position: None,
            blocked: Duration::ZERO,
        };
        self.members.insert(process, peer);
        Ok(Lease { process, number: self.leases })
    }
}

fn occupied(how: &str) -> Refusal {
    Refusal::new(format!("another engine reports under this id, {how}; give each engine its own STEPWATCH_ENGINE"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reporters are named as "a0": an engine's letter, and a rank or "L".
    struct Rig {
        peers: Peers,
        now: Instant,
    }

    impl Rig {
        fn with(names: &[&str]) -> Self {
            let mut rig = Self { peers: Peers::new(Duration::from_secs(10)), now: Instant::now() };
            names.iter().for_each(|name| assert!(rig.connect(name).is_ok()));
            rig
        }

        fn connect(&mut self, name: &str) -> Result<Newcomer, String> {
            let rank: Option<usize> = name[1..].parse().ok();
            let role = if rank.is_some() { "rank" } else { "loop" };
            let hello =
                serde_json::json!({"version": 1, "role": role, "rank": rank, "ranks": 2, "instance": name, "now": 0});
            let admitted = self.peers.admit(&serde_json::from_value(hello).unwrap(), self.now);
            admitted.map(|(_, newcomer)| newcomer).map_err(|Refusal(reason)| reason)
        }

        fn kill(&mut self, name: &str) {
            self.peers.members.values_mut().find(|peer| peer.instance == name).unwrap().presence = Presence::Died;
        }
    }

    #[test]
    fn a_second_engine_with_the_same_id_is_refused_until_the_first_has_gone() {
        let mut rig = Rig::with(&["aL", "a0", "a1"]);
        assert!(rig.connect("b1").unwrap_err().contains("another engine"));
        assert_eq!(rig.connect("a1"), Ok(Newcomer::Member), "a reconnection");
        rig.kill("a1");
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
}
