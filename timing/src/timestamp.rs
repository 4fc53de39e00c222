//! Times as they are written: wall-clock times, and readings of a monotonic clock.

use std::fmt;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::sync::lock;

/// A larger difference between the two clocks means that the wall clock was set.
const CLOCK_STEP: Duration = Duration::from_millis(100);

/// The same moment on both clocks. One is kept, so that an instant always gives the same time.
static ANCHOR: Mutex<Option<(Instant, SystemTime)>> = Mutex::new(None);

/// A wall-clock time in whole microseconds. It displays and serialises as RFC 3339, in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(SystemTime);

impl Timestamp {
    /// The present.
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// When `instant` was.
    pub fn of(instant: Instant) -> Self {
        let now = (Instant::now(), SystemTime::now());
        let still_holds = |&anchor: &(Instant, SystemTime)| {
            let drift = translate(anchor, now.0).duration_since(now.1).unwrap_or_else(|behind| behind.duration());
            drift < CLOCK_STEP
        };
        let mut anchor = lock(&ANCHOR);
        let current = anchor.filter(still_holds).unwrap_or(now);
        *anchor = Some(current);
        translate(current, instant).into()
    }

    /// The whole seconds since 1970.
    pub(crate) fn second(self) -> u64 {
        self.0.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
    }

    pub(crate) fn at_second(second: u64) -> Self {
        (UNIX_EPOCH + Duration::from_secs(second)).into()
    }

    pub(crate) fn after(self, ns: u64) -> Self {
        (self.0 + Duration::from_nanos(ns)).into()
    }
}

fn translate((anchor, time): (Instant, SystemTime), instant: Instant) -> SystemTime {
    time + (instant - anchor) - (anchor - instant)
}

/// A time outside the years 1970 to 9999, which RFC 3339 cannot write, becomes the nearest inside.
impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        const LAST_MICROSECOND: u128 = 253_402_300_799_999_999;
        let micros = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros().min(LAST_MICROSECOND);
        Self(UNIX_EPOCH + Duration::from_micros(micros as u64))
    }
}

impl From<Timestamp> for SystemTime {
    fn from(timestamp: Timestamp) -> Self {
        timestamp.0
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_micros(self.0).fmt(f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(deserializer)?).map(Self::from).map_err(de::Error::custom)
    }
}

/// An [`Instant`] as nanoseconds on its process's clock, for `#[serde(with)]`.
///
/// One that was read back is still on its sender's clock. Only its distance from that sender's other
/// readings has a meaning, until the watcher has placed it on ours.
pub(crate) mod clock_reading {
    use std::sync::LazyLock;

    use super::{Deserialize, Deserializer, Duration, Instant, Serializer, de};
    use crate::units::nanos;

    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    /// The reading at `ORIGIN`, which leaves room for earlier moments.
    const ORIGIN_NS: u64 = 1 << 50;

    pub fn serialize<S: Serializer>(&at: &Instant, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64((ORIGIN_NS + nanos(at - *ORIGIN)).saturating_sub(nanos(*ORIGIN - at)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Instant, D::Error> {
        let reading = Duration::from_nanos(u64::deserialize(deserializer)?);
        ORIGIN.checked_add(reading).ok_or_else(|| de::Error::custom("a clock reading is too large"))
    }

    pub mod optional {
        use serde::{Deserialize, Deserializer, Serialize, Serializer};

        use super::Instant;

        #[derive(Serialize, Deserialize)]
        struct Reading(#[serde(with = "super")] Instant);

        pub fn serialize<S: Serializer>(at: &Option<Instant>, serializer: S) -> Result<S::Ok, S::Error> {
            at.map(Reading).serialize(serializer)
        }

        pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Instant>, D::Error> {
            Ok(Option::deserialize(deserializer)?.map(|Reading(at)| at))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_written_in_utc_to_the_microsecond_and_reads_back() {
        let time = Timestamp::from(UNIX_EPOCH + Duration::new(1_700_000_000, 123_456_789));
        let json = serde_json::to_string(&time).unwrap();
        assert_eq!(json, "\"2023-11-14T22:13:20.123456Z\"");
        assert_eq!(serde_json::from_str::<Timestamp>(&json).unwrap(), time);
    }

    #[test]
    fn instants_keep_their_distance_and_lie_around_the_present() {
        let minute = Duration::from_secs(60);
        let now = Instant::now();
        let [earlier, later] = [now - minute, now + minute].map(Timestamp::of);
        assert_eq!(later.0.duration_since(earlier.0).unwrap(), 2 * minute);
        assert!(earlier < Timestamp::now() && Timestamp::now() < later);
    }
}
