//! Data-parallel replicas that wait for each other in every step, as those of a mixture of experts do.
//!
//! They leave a collective together, so the replica that spent least time in a round's collectives is the one that the
//! others waited for. Only durations are compared.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::sync::lock;

/// Far more than the rounds between two replicas' reports of the same one.
const KEPT_ROUNDS: usize = 1024;
/// Every replica pads its batch to the largest, or runs its experts on all of their tokens. A step of this many times a
/// replica's own tokens, and this many more, can therefore be why it was slow.
const HEAVIER_RATIO: u64 = 2;
const HEAVIER_TOKENS: u64 = 64;

/// One rank's part in one round. `docs/protocol.md` gives its JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LockstepReport {
    pub round: u64,
    /// The time in collectives across replicas.
    pub ns: u64,
    #[serde(default)]
    pub tokens: u32,
}

/// By replica, the report of its rank that waited least.
type Round = Mutex<BTreeMap<u32, LockstepReport>>;
type NumberedRound = (u64, Arc<Round>);

/// The latest rounds of one group of replicas.
#[derive(Debug)]
pub(crate) struct LockstepGroup(Mutex<Vec<Option<NumberedRound>>>);

impl Default for LockstepGroup {
    fn default() -> Self {
        Self(Mutex::new(vec![None; KEPT_ROUNDS]))
    }
}

impl LockstepGroup {
    pub fn add(&self, replica: u32, report: LockstepReport) -> ReplicaRound {
        let mut rounds = lock(&self.0);
        let place = &mut rounds[report.round as usize % KEPT_ROUNDS];
        place.take_if(|(number, _)| *number != report.round);
        let (_, round) = place.get_or_insert_with(|| (report.round, Arc::default()));
        let mut replicas = lock(round);
        let own = replicas.entry(replica).or_insert(report);
        own.ns = own.ns.min(report.ns);
        ReplicaRound { replica, round: Arc::clone(round) }
    }

    /// A replica that was started again counts its rounds from the start.
    pub fn clear(&self) {
        lock(&self.0).fill(None);
    }
}

/// One replica's view of a round, to which the others may still be adding.
#[derive(Clone, Debug)]
pub(crate) struct ReplicaRound {
    replica: u32,
    round: Arc<Round>,
}

/// What the other replicas did to one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lockstep {
    /// The replica that came last, and how long this one waited for it.
    pub waited_for: Option<(u32, u64)>,
    /// A replica whose step had far more tokens.
    pub heavier: Option<u32>,
}

impl ReplicaRound {
    pub fn resolve(&self) -> Lockstep {
        let replicas = lock(&self.round);
        let own = replicas[&self.replica];
        let last = replicas.iter().min_by_key(|(_, other)| other.ns).filter(|(_, last)| last.ns < own.ns);
        let min_heavier_tokens = HEAVIER_RATIO * u64::from(own.tokens) + HEAVIER_TOKENS;
        let heaviest = replicas.iter().max_by_key(|(_, other)| other.tokens);
        let heavier = heaviest.filter(|(_, other)| u64::from(other.tokens) >= min_heavier_tokens);
        Lockstep {
            waited_for: last.map(|(&replica, last)| (replica, own.ns - last.ns)),
            heavier: heavier.map(|(&replica, _)| replica),
        }
    }
}
