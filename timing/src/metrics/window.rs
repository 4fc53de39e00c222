//! HDR quantiles over a sliding minute, and the named latencies that have them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::units::seconds;

pub(crate) type Hdr = hdrhistogram::Histogram<u32>;

/// How far back "recent" reaches.
pub(crate) const WINDOW: Duration = Duration::from_secs(60);
/// Samples leave the window together, one slice at a time.
const SLICE: Duration = Duration::from_secs(5);

/// From a nanosecond to a day. Two digits make a bucket at most 1/128 of its value wide.
pub(crate) fn new_hdr() -> Hdr {
    Hdr::new_with_bounds(1, 86_400_000_000_000, 2).expect("the bounds are valid")
}

/// The samples of the last minute, and `N` quantiles of them.
#[derive(Debug)]
pub(crate) struct Window<const N: usize> {
    /// Oldest first.
    slices: VecDeque<Slice>,
    /// The slices added up, kept so that a scrape merges nothing.
    all: Hdr,
    cursors: [Cursor; N],
}

/// A histogram takes 21 kB, and a slice's samples fall in few of its buckets, so a slice keeps only those.
#[derive(Debug)]
struct Slice {
    began: Instant,
    /// Each bucket's lowest value and its count, in order.
    counts: Vec<(u64, u32)>,
}

impl Slice {
    fn count(&mut self, bucket: u64) {
        match self.counts.binary_search_by_key(&bucket, |&(value, _)| value) {
            Ok(index) => self.counts[index].1 = self.counts[index].1.saturating_add(1),
            Err(index) => self.counts.insert(index, (bucket, 1)),
        }
    }
}

impl<const N: usize> Window<N> {
    pub fn new(quantiles: [f64; N]) -> Self {
        Self { slices: VecDeque::new(), all: new_hdr(), cursors: quantiles.map(Cursor::new) }
    }

    pub fn record(&mut self, now: Instant, ns: u64) {
        if self.slices.back().is_none_or(|slice| now - slice.began >= SLICE) {
            self.expire(now);
            self.slices.back_mut().into_iter().for_each(|full| full.counts.shrink_to_fit());
            self.slices.push_back(Slice { began: now, counts: Vec::new() });
        }
        let ns = ns.min(self.all.high());
        self.slices.back_mut().expect("there is a current slice").count(self.all.lowest_equivalent(ns));
        self.all.saturating_record(ns);
        self.cursors.iter_mut().for_each(|cursor| cursor.below += u64::from(ns < cursor.bucket));
    }

    /// The value at each quantile, or `None` without samples.
    pub fn quantiles(&mut self, now: Instant) -> Option<[u64; N]> {
        self.expire(now);
        (!self.all.is_empty()).then(|| self.cursors.each_mut().map(|cursor| cursor.seek(&self.all)))
    }

    fn expire(&mut self, now: Instant) {
        let expired = self.slices.partition_point(|slice| now - slice.began >= WINDOW);
        if expired == 0 {
            return;
        }
        self.slices.drain(..expired);
        self.all.reset();
        for &(value, count) in self.slices.iter().flat_map(|slice| &slice.counts) {
            self.all.saturating_record_n(value, count);
        }
        self.cursors.iter_mut().for_each(|cursor| *cursor = Cursor::new(cursor.quantile));
    }
}

/// Where a quantile was last found. It has seldom moved far by the next scrape, whereas the
/// histogram's own search counts up through thousands of buckets each time.
#[derive(Debug)]
struct Cursor {
    quantile: f64,
    /// The lowest value of a bucket.
    bucket: u64,
    /// How many samples are in lower buckets.
    below: u64,
}

impl Cursor {
    fn new(quantile: f64) -> Self {
        Self { quantile, bucket: 0, below: 0 }
    }

    /// `all` must have samples, and the quantile be above zero.
    fn seek(&mut self, all: &Hdr) -> u64 {
        let wanted = (self.quantile * all.len() as f64).ceil() as u64;
        let count_at = |bucket| u64::from(all.count_at(bucket));
        if self.below == 0 {
            self.bucket = all.lowest_equivalent(all.min());
        }
        while self.below >= wanted {
            self.bucket = all.lowest_equivalent(self.bucket - 1);
            self.below -= count_at(self.bucket);
        }
        while self.below + count_at(self.bucket) < wanted {
            self.below += count_at(self.bucket);
            self.bucket = all.next_non_equivalent(self.bucket);
        }
        all.highest_equivalent(self.bucket)
    }
}

pub(crate) const QUANTILES: [f64; 5] = [0.5, 0.9, 0.99, 0.999, 1.0];

/// One named latency: its recent quantiles, and what the interval log has yet to write.
#[derive(Debug)]
pub(crate) struct Series {
    name: &'static str,
    window: Window<{ QUANTILES.len() }>,
    count: u64,
    sum_ns: u128,
    unlogged: Option<Hdr>,
}

/// A series as a scrape sees it. The count and sum run from the start.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub(crate) struct Reading {
    pub name: &'static str,
    pub quantiles_ns: Option<[u64; QUANTILES.len()]>,
    pub count: u64,
    pub sum_seconds: f64,
}

impl Reading {
    /// A quantile without samples is NaN, as in Prometheus's own clients: zero would read as fast.
    pub fn quantiles_seconds(&self) -> [f64; QUANTILES.len()] {
        self.quantiles_ns.map_or([f64::NAN; QUANTILES.len()], |values| values.map(seconds))
    }
}

impl Series {
    pub fn new(name: &'static str, logged: bool) -> Self {
        Self { name, window: Window::new(QUANTILES), count: 0, sum_ns: 0, unlogged: logged.then(new_hdr) }
    }

    pub fn record(&mut self, now: Instant, ns: u64) {
        self.window.record(now, ns);
        self.count += 1;
        self.sum_ns += u128::from(ns);
        if let Some(unlogged) = &mut self.unlogged {
            unlogged.saturating_record(ns);
        }
    }

    pub fn read(&mut self, now: Instant) -> Reading {
        let quantiles_ns = self.window.quantiles(now);
        Reading { name: self.name, quantiles_ns, count: self.count, sum_seconds: self.sum_ns as f64 / 1e9 }
    }

    /// The samples since the last call, if the series is logged and has any.
    pub fn take_interval(&mut self) -> Option<(&'static str, Hdr)> {
        let unlogged = self.unlogged.as_mut().filter(|unlogged| !unlogged.is_empty())?;
        Some((self.name, std::mem::replace(unlogged, new_hdr())))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::metrics::window::QUANTILES;

    #[test]
    fn samples_leave_after_a_minute_and_memory_stays_flat() {
        let mut window = Window::new([1.0]);
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        for second in 0..1_000 {
            window.record(at(second), if second == 900 { 200 } else { 100 });
            assert!(window.slices.len() <= 12);
            let max = if (900..960).contains(&second) { 200 } else { 100 };
            assert_eq!(window.quantiles(at(second)), Some([max]), "at {second} s");
        }
        assert_eq!(window.quantiles(at(1_060)), None);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(64))]

        #[test]
        fn quantiles_are_within_one_percent_of_the_exact_ones(
            mut samples in prop::collection::vec((0..44u32).prop_flat_map(|bits| 0..=1u64 << bits), 1..1_500),
        ) {
            let mut window = Window::new(QUANTILES);
            let start = Instant::now();
            for (&ns, index) in samples.iter().zip(0..) {
                window.record(start + Duration::from_millis(index * 30), ns);
            }
            samples.sort_unstable();
            let reported = window.quantiles(start + Duration::from_secs(50)).unwrap();
            for (quantile, reported) in QUANTILES.into_iter().zip(reported) {
                let exact = samples[(quantile * samples.len() as f64).ceil() as usize - 1];
                prop_assert!(reported.abs_diff(exact) * 100 <= exact, "{quantile}: {reported} for {exact}");
            }
        }

        #[test]
        fn the_cursors_agree_with_a_full_count_as_samples_come_and_go(
            events in prop::collection::vec(
                (0..9_000u64, (0..50u32).prop_flat_map(|bits| 0..=1u64 << bits), any::<bool>()),
                1..200,
            ),
        ) {
            let mut window = Window::new(QUANTILES);
            let mut now = Instant::now();
            for (pause_ms, ns, read) in events {
                now += Duration::from_millis(pause_ms);
                window.record(now, ns);
                if read {
                    let followed = window.quantiles(now).unwrap();
                    prop_assert_eq!(followed, QUANTILES.map(|quantile| window.all.value_at_quantile(quantile)));
                }
            }
        }
    }
}
