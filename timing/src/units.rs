//! Times as flags write them, as metrics count them, as formulas use them and as people read them.

use std::cmp::Ordering;
use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Div, Mul, Sub};
use std::time::Duration;

/// A year. Every duration can then be added to the present, or counted in nanoseconds, without overflow.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// Text that is not a duration, or is more than a year.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct DurationError(String);

/// Reads `300us`, `500ms`, `1.5s`, `5m` or `2h`.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    // humantime refuses `.5s` and `33.3333333ms`, so it reads only the unit.
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let unit = humantime::parse_duration(&format!("1{}", &text.trim()[number.len()..]));
    match number.trim().parse::<f64>().ok().zip(unit.ok()).map(|(count, unit)| count * unit.as_nanos() as f64) {
        Some(ns) if ns > MAX_DURATION.as_nanos() as f64 => {
            Err(DurationError(format!("{text:?} is too long; the longest duration is 8760h, a year")))
        }
        Some(ns) if ns >= 0.0 => Ok(Duration::from_nanos(ns.round() as u64)),
        _ => {
            Err(DurationError(format!("{text:?} is not a duration; write a number and us, ms, s, m or h, as in 500ms")))
        }
    }
}

/// A duration in whole nanoseconds, saturating after 584 years.
pub fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// Divides once, so that a time equal to a bucket's bound becomes the same float as the bound.
pub(crate) fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

/// Nanoseconds with three significant digits, for people.
pub fn readable(ns: u64) -> String {
    let (value, unit) = match ns {
        0..999_500 => (ns as f64 / 1e3, "µs"),
        999_500..999_500_000 => (ns as f64 / 1e6, "ms"),
        _ => (seconds(ns), "s"),
    };
    let decimals = usize::from(value < 9.995) + usize::from(value < 99.95);
    format!("{value:.decimals$} {unit}")
}

/// A span of time for arithmetic. Unlike a [`Duration`] it can be fractional, negative for a deadline that has
/// passed, and infinite where there is no SLO.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Nanos(pub f64);

impl Nanos {
    /// No time.
    pub const ZERO: Self = Self(0.0);
    /// Longer than any time.
    pub const INFINITY: Self = Self(f64::INFINITY);

    /// The shorter of the two.
    pub fn min(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }

    /// The longer of the two.
    pub fn max(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }

    /// Whether it is a real time.
    pub fn is_finite(self) -> bool {
        self.0.is_finite()
    }

    /// This as a share or a multiple of `whole`, which counts as at least a nanosecond.
    pub fn share_of(self, whole: Self) -> f64 {
        self.0 / whole.0.max(1.0)
    }

    /// For sorting.
    pub fn total_cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }

    /// Whole nanoseconds, for sorting and reporting. Infinity becomes `u64::MAX`.
    pub fn whole(self) -> u64 {
        self.0 as u64
    }
}

impl From<Duration> for Nanos {
    fn from(duration: Duration) -> Self {
        Self(duration.as_nanos() as f64)
    }
}

impl Add for Nanos {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl AddAssign for Nanos {
    fn add_assign(&mut self, other: Self) {
        self.0 += other.0;
    }
}

impl Sub for Nanos {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

impl Mul<f64> for Nanos {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(self.0 * factor)
    }
}

impl Div<f64> for Nanos {
    type Output = Self;

    fn div(self, divisor: f64) -> Self {
        Self(self.0 / divisor)
    }
}

impl From<u64> for Nanos {
    fn from(ns: u64) -> Self {
        Self(ns as f64)
    }
}

impl Sum for Nanos {
    fn sum<I: Iterator<Item = Self>>(times: I) -> Self {
        times.fold(Self::ZERO, Add::add)
    }
}

/// As [`readable`] writes it.
impl fmt::Display for Nanos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&readable(self.whole()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_unit_and_refuses_the_rest() {
        for (text, micros) in [("300us", 300), (" 0.3 ms", 300), ("1.5s", 1_500_000), ("5m", 300_000_000)] {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_micros(micros));
        }
        for (text, ns) in [(".5s", 500_000_000), ("1e3ms", 1_000_000_000), ("33.3333333ms", 33_333_333)] {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_nanos(ns));
        }
        assert_eq!(parse_duration("8760h").unwrap(), MAX_DURATION);
        for text in ["", "30", "-1s", "NaNs", "ms", "5 parsecs"] {
            assert!(parse_duration(text).unwrap_err().to_string().contains("is not a duration"), "{text}");
        }
        for text in ["9999999999999s", "8761h"] {
            assert!(parse_duration(text).unwrap_err().to_string().contains("is too long"), "{text}");
        }
    }

    #[test]
    fn a_time_reads_with_three_digits_in_the_nearest_unit() {
        let times = [1_234, 9_995, 99_950, 999_499, 999_500, 999_500_000, 12_340_000_000];
        assert_eq!(times.map(readable), ["1.23 µs", "10.0 µs", "100 µs", "999 µs", "1.00 ms", "1.00 s", "12.3 s"]);
    }
}
