//! Who may report: one process for each rank and for the loop, all of one engine.
//!
//! Engines need not have ids, so two are also told apart by their claims to the same seat. If that
//! happens before the first whole step, the seats may already be mixed, and both are turned away.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::time::{Duration, Instant};

use stepwatch_timing::protocol::{Hello, Position, Role};

use super::parse::{Refusal, ensure};

const MOST_FRONTENDS: usize = 64;
const MOST_RIVALS: usize = 4_096;
/// Reporters try each second, so two that still want one seat will have met again by then.
const CONTEST: Duration = Duration::from_secs(4);

pub(super) const CONTESTED: &str = "two engines report to this watcher and cannot be told apart; give each its own watcher, or its own STEPWATCH_ENGINE";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Seat {
    Rank(usize),
    Loop,
    /// By its instance.
    Frontend(String),
}

impl Seat {
    fn of(hello: &Hello) -> Self {
        match hello.role {
            Role::Rank => Self::Rank(hello.rank.unwrap_or(0)),
            Role::Loop => Self::Loop,
            Role::Frontend => Self::Frontend(hello.instance.clone()),
        }
    }
}

impl fmt::Display for Seat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(rank) => write!(f, "rank {rank}"),
            Self::Loop => f.write_str("the step loop"),
            Self::Frontend(_) => f.write_str("a frontend"),
        }
    }
}

/// One connection's right to a seat.
#[derive(Clone, Debug)]
pub(super) struct Ticket {
    pub seat: Seat,
    number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    Connected,
    Left,
    Died,
}

#[derive(Debug)]
pub(super) struct Holder {
    instance: String,
    ticket: u64,
    /// It took over from another process, so it may be the first of a new engine.
    is_successor: bool,
    pub presence: Presence,
    /// Its latest line, or the close of its connection.
    pub heard: Instant,
    pub position: Option<Position>,
    /// When its position last changed.
    pub moved: Instant,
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
    claims: BTreeMap<Seat, String>,
    until: Instant,
}

#[derive(Debug)]
pub(super) struct Seats {
    /// A holder that is silent for this long has gone.
    pub timeout: Duration,
    engine: Option<String>,
    pub ranks: Option<usize>,
    pub holders: BTreeMap<Seat, Holder>,
    /// Instances that were refused a seat, and so must not get it when its holder dies.
    rivals: HashSet<String>,
    contest: Option<Contest>,
    tickets: u64,
}

impl Seats {
    pub fn new(timeout: Duration) -> Self {
        let holders = BTreeMap::new();
        Self { timeout, engine: None, ranks: None, holders, rivals: HashSet::new(), contest: None, tickets: 0 }
    }

    /// `has_stepped` says whether the seated engine has made a whole step.
    pub fn admit(
        &mut self,
        hello: &Hello,
        now: Instant,
        has_stepped: impl FnOnce() -> bool,
    ) -> Result<(Ticket, Newcomer), Refusal> {
        let seat = Seat::of(hello);
        self.check_contest(hello, &seat, now)?;
        self.forget_the_gone(now);

        let ranks = hello.ranks.filter(|_| hello.role != Role::Frontend);
        let same_ranks = ranks.zip(self.ranks).is_none_or(|(theirs, ours)| theirs == ours);
        let fits = hello.engine == self.engine && same_ranks;
        let other = self.holders.get(&seat).filter(|holder| holder.instance != hello.instance);
        let is_taken = other.is_some_and(|holder| self.is_present(holder, now));
        let is_vacant = !self.holders.values().any(|holder| self.is_present(holder, now));
        let newcomer = match other {
            _ if is_vacant && (!fits || other.is_some() || self.holders.is_empty()) => Newcomer::NewEngine,
            _ if !fits || self.rivals.contains(&hello.instance) => return Err(self.occupied()),
            Some(_) if is_taken => return Err(self.turn_away(hello, now, has_stepped())),
            Some(_) => Newcomer::Successor,
            None => Newcomer::Member,
        };
        if newcomer == Newcomer::NewEngine {
            *self = Self { engine: hello.engine.clone(), tickets: self.tickets, ..Self::new(self.timeout) };
        }
        Ok((self.seat(hello, seat, newcomer, now)?, newcomer))
    }

    /// `None` once the seat has gone to another connection.
    pub fn holder(&mut self, ticket: &Ticket) -> Option<&mut Holder> {
        self.holders.get_mut(&ticket.seat).filter(|holder| holder.ticket == ticket.number)
    }

    pub fn is_present(&self, holder: &Holder, now: Instant) -> bool {
        holder.presence == Presence::Connected && now - holder.heard < self.timeout
    }

    pub fn is_contested(&self, now: Instant) -> bool {
        self.contest.as_ref().is_some_and(|contest| now < contest.until)
    }

    fn seat(&mut self, hello: &Hello, seat: Seat, newcomer: Newcomer, now: Instant) -> Result<Ticket, Refusal> {
        let frontends = self.holders.keys().filter(|&other| matches!(other, Seat::Frontend(_)) && *other != seat);
        let has_room = hello.role != Role::Frontend || frontends.count() < MOST_FRONTENDS;
        ensure(has_room, || format!("there are {MOST_FRONTENDS} frontends already"))?;
        self.ranks = self.ranks.or(hello.ranks.filter(|_| hello.role != Role::Frontend));
        self.tickets += 1;
        let holder = Holder {
            instance: hello.instance.clone(),
            ticket: self.tickets,
            is_successor: newcomer == Newcomer::Successor,
            presence: Presence::Connected,
            heard: now,
            position: None,
            moved: now,
        };
        self.holders.insert(seat.clone(), holder);
        Ok(Ticket { seat, number: self.tickets })
    }

    /// Once all of an engine's first processes have gone, those that it kept out may be their successors.
    fn forget_the_gone(&mut self, now: Instant) {
        let timeout = self.timeout;
        let is_present = |holder: &Holder| holder.presence == Presence::Connected && now - holder.heard < timeout;
        self.holders.retain(|seat, holder| is_present(holder) || !matches!(seat, Seat::Frontend(_)));
        if self.holders.values().all(|holder| holder.is_successor || !is_present(holder)) {
            self.rivals.clear();
            self.holders.values_mut().for_each(|holder| holder.is_successor = false);
        }
    }

    fn check_contest(&mut self, hello: &Hello, seat: &Seat, now: Instant) -> Result<(), Refusal> {
        let contest = self.contest.as_mut().filter(|contest| now < contest.until && hello.engine == self.engine);
        let Some(contest) = contest else { return Ok(()) };
        if hello.role != Role::Frontend {
            let earlier = contest.claims.insert(seat.clone(), hello.instance.clone());
            if earlier.is_some_and(|instance| instance != hello.instance) {
                contest.until = now + CONTEST;
            }
        }
        Err(Refusal::new(CONTESTED))
    }

    fn turn_away(&mut self, hello: &Hello, now: Instant, has_stepped: bool) -> Refusal {
        if has_stepped && self.rivals.len() < MOST_RIVALS {
            self.rivals.insert(hello.instance.clone());
        }
        if has_stepped {
            return self.occupied();
        }
        self.holders.clear();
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
    struct Room {
        seats: Seats,
        now: Instant,
        has_stepped: bool,
    }

    impl Room {
        fn with(names: &[&str]) -> Self {
            let mut room = Self { seats: Seats::new(Duration::from_secs(10)), now: Instant::now(), has_stepped: true };
            names.iter().for_each(|name| assert!(room.knock(name).is_ok()));
            room
        }

        fn knock(&mut self, name: &str) -> Result<Newcomer, String> {
            let rank: Option<usize> = name[1..].parse().ok();
            let role = if rank.is_some() { "rank" } else { "loop" };
            let hello =
                serde_json::json!({"version": 1, "role": role, "rank": rank, "ranks": 2, "instance": name, "now": 0});
            let admitted = self.seats.admit(&serde_json::from_value(hello).unwrap(), self.now, || self.has_stepped);
            admitted.map(|(_, newcomer)| newcomer).map_err(|Refusal(reason)| reason)
        }

        fn kill(&mut self, name: &str) {
            self.seats.holders.values_mut().find(|holder| holder.instance == name).unwrap().presence = Presence::Died;
        }
    }

    #[test]
    fn a_second_engine_gets_no_seat_until_all_of_the_first_has_gone() {
        let mut room = Room::with(&["aL", "a0", "a1"]);
        assert!(room.knock("b1").unwrap_err().contains("another engine"));
        assert_eq!(room.knock("a1"), Ok(Newcomer::Member), "a reconnection");
        room.kill("a1");
        assert!(room.knock("b1").is_err());
        room.kill("a0");
        room.now += Duration::from_secs(10);
        assert_eq!([room.knock("b1"), room.knock("bL")], [Ok(Newcomer::NewEngine), Ok(Newcomer::Member)]);
    }

    #[test]
    fn a_restart_that_overlaps_the_old_engine_s_exit_ends_with_every_seat_taken() {
        let mut room = Room::with(&["aL", "a0"]);
        room.kill("a0");
        assert_eq!(room.knock("b0"), Ok(Newcomer::Successor));
        assert!(room.knock("bL").is_err());
        room.kill("aL");
        assert_eq!(room.knock("bL"), Ok(Newcomer::Successor));
    }

    #[test]
    fn engines_that_start_together_are_both_refused_until_one_gives_up() {
        let mut room = Room { has_stepped: false, ..Room::with(&["aL", "a0", "b1"]) };
        for _ in 0..10 {
            assert!(["a1", "b1", "aL", "a0"].iter().all(|name| room.knock(name) == Err(CONTESTED.into())));
            room.now += Duration::from_secs(1);
        }
        assert!(room.seats.holders.is_empty() && room.knock("b1").is_err());
        room.now += CONTEST;
        assert_eq!(room.knock("b1"), Ok(Newcomer::NewEngine));
    }
}
