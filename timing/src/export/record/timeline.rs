//! Counting by time, in slots of a round length.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::requests::cause::Cause;
use crate::timestamp::Timestamp;

const MAX_BUCKETS: u64 = 120;
const DAY: u64 = 86_400;

/// The round lengths in seconds. Each is a multiple of the one before, so slots add up to longer ones exactly.
fn round_lengths() -> impl Iterator<Item = u64> {
    let within_a_day = [1, 5, 10, 30, 60, 300, 900, 1_800, 3_600, 10_800, 21_600, 43_200];
    within_a_day.into_iter().chain((0..32).map(|doublings| DAY << doublings))
}

fn round_length_from(seconds: u64) -> u64 {
    round_lengths().find(|&length| length >= seconds).unwrap_or(seconds)
}

/// The requests that arrived in one stretch of time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TimelineBucket {
    /// Its start, which in UTC is a multiple of its length.
    pub at: Timestamp,
    /// Its length.
    pub seconds: u64,
    /// How many requests arrived.
    pub requests: u64,
    /// How many of those missed an SLO.
    pub missed: u64,
    /// Those, by the cause of their worst miss.
    pub misses_by_cause: BTreeMap<Cause, u64>,
}

impl TimelineBucket {
    pub(crate) fn empty(second: u64, seconds: u64) -> Self {
        Self { at: Timestamp::at_second(second), seconds, requests: 0, missed: 0, misses_by_cause: BTreeMap::new() }
    }

    pub(crate) fn add_misses(&mut self, cause: Cause, requests: u64) {
        self.missed += requests;
        *self.misses_by_cause.entry(cause).or_default() += requests;
    }
}

/// Adds `buckets` up in about [`MAX_BUCKETS`] over `span`. What arrived before it counts at its start.
pub(crate) fn rebucket(buckets: Vec<TimelineBucket>, span: RangeInclusive<Timestamp>) -> Vec<TimelineBucket> {
    let first = span.start().second();
    let needed = span.end().second().saturating_sub(first).div_ceil(MAX_BUCKETS);
    let seconds = round_length_from(buckets.iter().map(|bucket| bucket.seconds).fold(needed, u64::max));
    let mut sums: BTreeMap<u64, TimelineBucket> = BTreeMap::new();
    for bucket in buckets {
        let start = bucket.at.second().max(first) / seconds * seconds;
        let sum = sums.entry(start).or_insert_with(|| TimelineBucket::empty(start, seconds));
        sum.requests += bucket.requests;
        bucket.misses_by_cause.into_iter().for_each(|(cause, requests)| sum.add_misses(cause, requests));
    }
    sums.into_values().collect()
}

/// A value to which another can be added, with the same result in any order.
pub(crate) trait Additive: Clone {
    fn add(&mut self, other: &Self);
}

impl Additive for u64 {
    fn add(&mut self, other: &Self) {
        *self += other;
    }
}

/// A value for each key and slot of time. Slots have the shortest round length at which there are no more than `limit`
/// values, whatever the order in which they came.
#[derive(Debug)]
pub(crate) struct Slots<Key, Value> {
    pub seconds: u64,
    limit: usize,
    /// By key and the slot's first second.
    pub values: BTreeMap<(Key, u64), Value>,
}

impl<Key: Copy + Ord, Value: Additive> Slots<Key, Value> {
    pub fn new(min_seconds: u64, limit: usize) -> Self {
        Self { seconds: min_seconds, limit, values: BTreeMap::new() }
    }

    pub fn add(&mut self, key: Key, second: u64, value: &Value) {
        self.insert(key, second, value);
        while self.values.len() > self.limit {
            self.lengthen(round_length_from(self.seconds + 1));
        }
    }

    pub fn add_all(&mut self, other: &Self) {
        if other.seconds > self.seconds {
            self.lengthen(other.seconds);
        }
        other.values.iter().for_each(|(&(key, second), value)| self.add(key, second, value));
    }

    /// The values of `key` in the slots that `seconds` touches.
    pub fn within(&self, key: Key, seconds: RangeInclusive<u64>) -> impl Iterator<Item = &Value> {
        let first = seconds.start() / self.seconds * self.seconds;
        self.values.range((key, first)..=(key, *seconds.end())).map(|(_, value)| value)
    }

    fn insert(&mut self, key: Key, second: u64, value: &Value) {
        let slot = self.values.entry((key, second / self.seconds * self.seconds));
        slot.and_modify(|sum| sum.add(value)).or_insert_with(|| value.clone());
    }

    fn lengthen(&mut self, seconds: u64) {
        self.seconds = seconds;
        for ((key, second), value) in std::mem::take(&mut self.values) {
            self.insert(key, second, &value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_stay_within_their_limit_and_come_out_the_same_however_they_were_filled() {
        let filled = |seconds: &mut dyn Iterator<Item = u64>| {
            let mut slots = Slots::new(1, 100);
            seconds.for_each(|second| slots.add((), second, &1_u64));
            slots
        };
        let whole = filled(&mut (0..5_000));
        assert_eq!((whole.seconds, whole.values.len(), whole.values.values().sum::<u64>()), (60, 84, 5_000));

        let mut halves = filled(&mut (0..50).rev());
        halves.add_all(&filled(&mut (50..5_000)));
        assert_eq!(halves.values, whole.values);
    }
}
