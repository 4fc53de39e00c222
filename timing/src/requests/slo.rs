//! Service-level objectives, as flags write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::requests::tier::{Tier, TierError};
use crate::units::parse_duration;

/// A latency that an SLO can be set on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Indicator {
    /// A request's time to its first token.
    Ttft,
    /// A gap between two tokens.
    Itl,
    /// A request's mean gap.
    Tpot,
    /// A request's whole time.
    E2e,
    /// A decode step's wall time.
    Step,
}

impl Indicator {
    pub(crate) const ALL: [Indicator; 5] = [Self::Ttft, Self::Itl, Self::Tpot, Self::E2e, Self::Step];

    /// As an SLO writes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ttft => "ttft",
            Self::Itl => "itl",
            Self::Tpot => "tpot",
            Self::E2e => "e2e",
            Self::Step => "step",
        }
    }
}

/// The share of events that must be faster than a threshold, such as `ttft<500ms@99%`.
///
/// With a prefix, as in `chat:ttft<500ms@99%`, it judges the requests of that [`Tier`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slo {
    pub(crate) tier: Tier,
    pub(crate) indicator: Indicator,
    pub(crate) threshold: Duration,
    percent: f64,
}

impl Slo {
    /// The tier whose requests it judges.
    pub fn tier(&self) -> Tier {
        self.tier
    }

    /// The latency that it is on.
    pub fn indicator(&self) -> Indicator {
        self.indicator
    }

    /// An event is good below this.
    pub fn threshold(&self) -> Duration {
        self.threshold
    }

    /// The share of events that must be good.
    pub fn objective(&self) -> f64 {
        // Rounded, or 99.9% would be exported as 0.9990000000000001.
        (self.percent * 1e10).round() / 1e12
    }
}

/// Text that does not describe an [`Slo`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}; write an SLO as in 'ttft<500ms@99%'")]
pub struct SloError(String);

impl FromStr for Slo {
    type Err = SloError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let missing = |what| SloError(format!("{text:?} has no {what}"));
        let (name, rest) = text.split_once('<').ok_or_else(|| missing("<threshold (a shell needs quotes around <)"))?;
        let (threshold, share) = rest.split_once('@').ok_or_else(|| missing("@share"))?;

        let (tier, name) = name.split_once(':').unwrap_or(("default", name));
        let tier: Tier = tier.parse().map_err(|cause: TierError| SloError(cause.to_string()))?;
        let name = name.trim();
        let share = share.trim();
        let indicator = Indicator::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name));
        let indicator = indicator.ok_or_else(|| {
            SloError(format!("{name:?} is not one of {}", Indicator::ALL.map(Indicator::name).join(", ")))
        })?;
        if indicator == Indicator::Step && !tier.is_default() {
            return Err(SloError("all tiers share each step, so a step SLO takes no tier".into()));
        }
        let threshold = parse_duration(threshold).map_err(|cause| SloError(cause.to_string()))?;
        if threshold.is_zero() {
            return Err(SloError("nothing is faster than a threshold of zero".into()));
        }
        let percent = share.strip_suffix('%').and_then(|number| number.trim().parse().ok());
        let slo = percent.map(|percent| Self { tier, indicator, threshold, percent });
        // 100% leaves no error budget, and so no burn rate.
        slo.filter(|slo| 0.0 < slo.objective() && slo.objective() < 1.0)
            .ok_or_else(|| SloError(format!("{share:?} is not a percentage above 0% and below 100%")))
    }
}

impl fmt::Display for Slo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ns = self.threshold.as_nanos() as f64;
        let (per_unit, unit) =
            [(1e9, "s"), (1e6, "ms")].into_iter().find(|&(size, _)| ns >= size).unwrap_or((1e3, "us"));
        if !self.tier.is_default() {
            write!(f, "{}:", self.tier)?;
        }
        write!(f, "{}<{}{unit}@{}%", self.indicator.name(), ns / per_unit, self.percent)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn spacing_and_case_do_not_matter() {
        let slo: Slo = " TTFT < 0.5 s @ 99.9 % ".parse().unwrap();
        assert_eq!(slo.to_string(), "ttft<500ms@99.9%");
        assert_eq!(slo.objective(), 0.999);
        assert_eq!("default:ttft<0.5s@99.9%".parse::<Slo>().unwrap(), slo);
        assert_eq!(" Chat : itl<1s@50%".parse::<Slo>().unwrap().to_string(), "chat:itl<1s@50%");
    }

    #[test]
    fn a_bad_slo_names_its_cause_and_gives_an_example() {
        for (text, cause) in [
            ("ttft", "a shell needs quotes"),
            ("ttft>5ms@99%", "has no <threshold"),
            ("ttft<5ms", "has no @share"),
            ("goodput<5ms@99%", "\"goodput\" is not one of ttft, itl, tpot, e2e, step"),
            ("itl<5@99%", "\"5\" is not a duration"),
            ("itl<0ms@99%", "threshold of zero"),
            ("itl<5ms@0.99", "\"0.99\" is not a percentage"),
            ("a\"b:itl<5ms@99%", "cannot name a tier"),
            ("chat:step<5ms@99%", "takes no tier"),
            ("itl<5ms@100%", "below 100%"),
            ("itl<5ms@NaN%", "not a percentage"),
        ] {
            let message = text.parse::<Slo>().unwrap_err().to_string();
            assert!(message.contains(cause) && message.contains("ttft<500ms@99%"), "{message}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn an_slo_reads_back_as_it_prints(text in "(ttft|itl|tpot|e2e|step)<[1-9][0-9]{0,3}(\\.[0-9]{1,3})?(us|ms|s)@[1-9][0-9]?(\\.[0-9]{1,4})?%") {
            let slo: Slo = text.parse().unwrap();
            prop_assert_eq!(slo.to_string().parse::<Slo>().unwrap(), slo);
        }
    }
}
