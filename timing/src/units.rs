//! Times as flags write them, as metrics count them and as people read them.

use std::time::Duration;

/// Text that is not a number followed by `us`, `ms` or `s`.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0:?} is not a duration; write a number and us, ms or s, as in 500ms")]
pub struct DurationError(String);

/// Reads `300us`, `500ms` or `1.5s`.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    let trimmed = text.trim();
    [("us", 1e6), ("µs", 1e6), ("ms", 1e3), ("s", 1.0)]
        .into_iter()
        .find_map(|(unit, per_second)| Some(trimmed.strip_suffix(unit)?.trim().parse::<f64>().ok()? / per_second))
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| DurationError(text.to_owned()))
}

/// A duration in whole nanoseconds, saturating after 584 years.
pub fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// Divides once, so that a time equal to a bucket's bound becomes the same float as the bound.
pub(crate) fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

/// A time with three significant digits, for people.
pub(crate) fn readable(ns: u64) -> String {
    let (value, unit) = match ns {
        0..999_500 => (ns as f64 / 1e3, "µs"),
        999_500..999_500_000 => (ns as f64 / 1e6, "ms"),
        _ => (seconds(ns), "s"),
    };
    let decimals = usize::from(value < 9.995) + usize::from(value < 99.95);
    format!("{value:.decimals$} {unit}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_unit_and_refuses_the_rest() {
        for (text, nanos) in [("300us", 300_000), (" 0.3 ms", 300_000), ("1.5s", 1_500_000_000)] {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_nanos(nanos));
        }
        for text in ["", "30", "-1s", "NaNs", "infs", "1e99s", "5m", "ms"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
