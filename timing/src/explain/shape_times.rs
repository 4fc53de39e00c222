//! What an engine's steps took, by shape, and the comparison that names a slow replica from that.
//!
//! For one engine, over the shapes that its peers have run too:
//!
//! - `peer_time(shape)` is the mean step of that shape on all its peers together.
//! - `times_slower = Σ its time / Σ (its steps × peer_time)`.
//!
//! The watcher, `why` and `deploy/prometheus/records.yml` all use this rule, with the same limits.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::measure::{StepKind, StepShape};
use crate::timestamp::Timestamp;

/// Steps count as alike if their tokens, and their contexts, are within this ratio. Heavier traffic can therefore make
/// an engine seem slower by no more than this, which is well under [`SLOW_REPLICA_RATIO`].
const BUCKET_RATIO: f64 = 1.25;
/// Contexts far below these cost too little to tell shapes apart.
const DECODE_CONTEXT_GRAIN: f64 = 256.0;
const PROMPT_CONTEXT_GRAIN: f64 = 4096.0;

/// An engine is a slow replica from this many times its peers' time, over at least this many steps.
pub(super) const SLOW_REPLICA_RATIO: f64 = 1.4;
const MIN_STEPS: f64 = 50.0;
/// A shape counts once the peers have run it this often.
const MIN_PEER_STEPS: f64 = 5.0;

/// A bucket of like steps. It displays as the `shape` label, such as `decode/9/4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ShapeKey {
    pub is_decode: bool,
    /// The logarithms of the tokens and of the context, to the base [`BUCKET_RATIO`].
    tokens: u8,
    context: u8,
}

impl ShapeKey {
    /// A mixed step has none, since such steps are too seldom alike.
    pub fn of(kind: StepKind, shape: &StepShape) -> Option<Self> {
        let (tokens, context) = match kind {
            StepKind::Decode => (shape.decode_tokens(), shape.decode_context as f64 / DECODE_CONTEXT_GRAIN),
            StepKind::Prefill => (shape.prompt_tokens, shape.prompt_context as f64 / PROMPT_CONTEXT_GRAIN),
            StepKind::Mixed => return None,
        };
        let bucket = |value: f64| value.log(BUCKET_RATIO) as u8;
        Some(Self {
            is_decode: kind == StepKind::Decode,
            tokens: bucket(tokens as f64),
            context: bucket(1.0 + context),
        })
    }
}

impl fmt::Display for ShapeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", if self.is_decode { "decode" } else { "prefill" }, self.tokens, self.context)
    }
}

/// Steps and their time. They are fractions once they have been aged.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Sum {
    steps: f64,
    ns: f64,
}

/// It serialises as a list of `[is_decode, tokens, context, steps, ns]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<StoredSum>", into = "Vec<StoredSum>")]
pub(crate) struct ShapeTimes(BTreeMap<ShapeKey, Sum>);

type StoredSum = (bool, u8, u8, u64, u64);

impl From<Vec<StoredSum>> for ShapeTimes {
    fn from(stored: Vec<StoredSum>) -> Self {
        let entry = |(is_decode, tokens, context, steps, ns): StoredSum| {
            (ShapeKey { is_decode, tokens, context }, Sum { steps: steps as f64, ns: ns as f64 })
        };
        Self(stored.into_iter().map(entry).collect())
    }
}

impl From<ShapeTimes> for Vec<StoredSum> {
    fn from(times: ShapeTimes) -> Self {
        let stored =
            |(key, sum): (ShapeKey, Sum)| (key.is_decode, key.tokens, key.context, sum.steps as u64, sum.ns as u64);
        times.0.into_iter().map(stored).collect()
    }
}

impl ShapeTimes {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn add_step(&mut self, shape: ShapeKey, ns: f64) {
        self.add_sum(shape, Sum { steps: 1.0, ns });
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(&shape, &sum)| self.add_sum(shape, sum));
    }

    /// Every step so far counts only `weight` times as much, and shapes that hardly count any more go.
    pub fn age(&mut self, weight: f64) {
        self.0.retain(|_, sum| {
            *sum = Sum { steps: sum.steps * weight, ns: sum.ns * weight };
            sum.steps >= 0.1
        });
    }

    /// The mean step of this shape, if there have been enough to judge another engine by.
    pub fn peer_ns(&self, shape: ShapeKey) -> Option<f64> {
        self.0.get(&shape).filter(|sum| sum.steps >= MIN_PEER_STEPS).map(|sum| sum.ns / sum.steps)
    }

    /// `None` if too few of its steps were like any of its peers'.
    pub fn times_slower_than(&self, peers: &Self) -> Option<f64> {
        let mut own = Sum::default();
        let mut on_peers_ns = 0.0;
        for (sum, peer_ns) in self.0.iter().filter_map(|(&shape, sum)| Some((sum, peers.peer_ns(shape)?))) {
            own = Sum { steps: own.steps + sum.steps, ns: own.ns + sum.ns };
            on_peers_ns += sum.steps * peer_ns;
        }
        (own.steps >= MIN_STEPS && on_peers_ns > 0.0).then(|| own.ns / on_peers_ns)
    }

    fn add_sum(&mut self, shape: ShapeKey, more: Sum) {
        let sum = self.0.entry(shape).or_default();
        *sum = Sum { steps: sum.steps + more.steps, ns: sum.ns + more.ns };
    }
}

/// One engine's steps over some time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplicaTimes {
    pub engine: String,
    /// The same for engines of the same model and settings.
    pub config: String,
    pub shapes: ShapeTimes,
}

impl ReplicaTimes {
    /// The steps of its peers among `all`, together, and how many peers those are.
    pub fn peers_among<'a>(&self, all: impl Iterator<Item = &'a Self>) -> (ShapeTimes, usize) {
        let mut shapes = ShapeTimes::default();
        let peers = all.filter(|other| other.config == self.config && other.engine != self.engine);
        let count = peers.filter(|peer| !peer.shapes.is_empty()).inspect(|peer| shapes.add(&peer.shapes)).count();
        (shapes, count)
    }
}

/// One engine's steps in an interval, as a line of the record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LikeSteps {
    pub started_at: Timestamp,
    pub ended_at: Timestamp,
    #[serde(flatten)]
    pub times: ReplicaTimes,
}

/// An engine that takes longer than its peers for the same shapes of step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SlowReplica {
    /// Its name.
    pub engine: String,
    /// The time of its steps over the time that its peers would have taken for them.
    pub times_slower: f64,
    /// A clause that says so.
    pub summary: String,
}

impl SlowReplica {
    pub(crate) fn new(engine: &str, times_slower: f64, peers: usize) -> Self {
        let peers = if peers == 1 { "its peer".to_owned() } else { format!("its {peers} peers") };
        let summary = format!("{engine} is {times_slower:.1}× slower than {peers} on the same shapes of step");
        Self { engine: engine.to_owned(), times_slower, summary }
    }

    /// Those among `replicas`, the slowest first.
    pub(crate) fn among(replicas: &[ReplicaTimes]) -> Vec<Self> {
        let judge = |replica: &ReplicaTimes| {
            let (shapes, peers) = replica.peers_among(replicas.iter());
            let times_slower =
                replica.shapes.times_slower_than(&shapes).filter(|&ratio| ratio >= SLOW_REPLICA_RATIO)?;
            Some(Self::new(&replica.engine, times_slower, peers))
        };
        let mut slow: Vec<Self> = replicas.iter().filter_map(judge).collect();
        slow.sort_by(|a, b| b.times_slower.total_cmp(&a.times_slower));
        slow
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::explain::cost_model::testing::{shape, true_ns};

    /// 100 steps of each of these rows and contexts, at `slowness` times the true cost.
    fn replica(engine: &str, config: &str, steps: &[(usize, u64)], slowness: f64) -> ReplicaTimes {
        let mut shapes = ShapeTimes::default();
        for &(rows, context) in steps.iter().cycle().take(100 * steps.len()) {
            let shape = shape(rows, 0, context);
            shapes.add_step(ShapeKey::of(StepKind::Decode, &shape).unwrap(), true_ns(&shape) * slowness);
        }
        ReplicaTimes { engine: engine.into(), config: config.into(), shapes }
    }

    #[test]
    fn only_an_engine_that_is_slow_beside_others_of_its_config_is_named() {
        let fleet = [
            replica("light", "x", &[(1, 100), (8, 100)], 1.0),
            replica("heavy", "x", &[(8, 100), (64, 4_000)], 1.0),
            replica("slow", "x", &[(1, 100), (2, 100)], 2.0),
            replica("other", "y", &[(1, 100)], 5.0),
        ];
        let named: Vec<String> = SlowReplica::among(&fleet).into_iter().map(|slow| slow.summary).collect();
        assert_eq!(named, ["slow is 2.0× slower than its 2 peers on the same shapes of step"]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(64))]

        #[test]
        fn heavier_traffic_alone_never_makes_a_replica_slow(
            steps in prop::collection::vec((1..200usize, 0..30_000u64), 1..6),
            more_rows in 1.0..2.0,
            more_context in 1.0..2.0,
        ) {
            let heavier = |&(rows, context): &(usize, u64)| ((rows as f64 * more_rows) as usize, (context as f64 * more_context) as u64);
            let heavy = replica("heavy", "x", &Vec::from_iter(steps.iter().map(heavier)), 1.0);
            let ratio = heavy.shapes.times_slower_than(&replica("light", "x", &steps, 1.0).shapes);
            prop_assert!(ratio.unwrap_or(1.0) <= BUCKET_RATIO, "{ratio:?}");
        }
    }
}
