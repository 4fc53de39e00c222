//! Faults that can be injected, to see how an incident is detected and diagnosed.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use stepwatch_timing::Phase;

/// An injected fault. Steps count from 0 at the first request.
///
/// | text | effect |
/// |---|---|
/// | `slow,rank=1,phase=mlp,us=300` | the rank spends 300 µs more each time the phase runs |
/// | `slow,rank=1,phase=mlp,us=300,first=100,last=199` | likewise, in those steps alone; either may be left out |
/// | `panic,rank=1,step=50` | the rank panics once, in `mlp` unless `phase=` says otherwise |
/// | `hang,rank=1,step=50` | the rank stops for good, likewise |
/// | `aggregator,step=50` | the aggregator panics once, soon after that step |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault(FaultKind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FaultKind {
    Slow { rank: usize, phase: Phase, delay: Duration, first: u64, last: u64 },
    Crash { rank: usize, step: u64, crash: Crash },
    Aggregator { step: u64 },
}

/// A panic or a hang.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Crash {
    pub phase: Phase,
    hangs: bool,
}

impl Crash {
    pub fn is_due_in(&self, phase: Phase) -> bool {
        starts(self.phase, phase)
    }

    pub fn trigger(self) -> ! {
        assert!(self.hangs, "injected panic");
        loop {
            std::thread::park();
        }
    }
}

/// Whether `wanted` starts when `entered` does. DeltaNet is entered through its first part.
fn starts(wanted: Phase, entered: Phase) -> bool {
    wanted == entered || (wanted == Phase::LinearAttn && entered == Phase::DeltaProj)
}

impl Fault {
    /// The rank that it affects, if any.
    pub(crate) fn rank(&self) -> Option<usize> {
        match self.0 {
            FaultKind::Slow { rank, .. } | FaultKind::Crash { rank, .. } => Some(rank),
            FaultKind::Aggregator { .. } => None,
        }
    }

    /// The steps in which it delays `entered`, and by how much.
    pub(crate) fn delay(&self, on_rank: usize, entered: Phase) -> Option<(RangeInclusive<u64>, Duration)> {
        let FaultKind::Slow { rank, phase, delay, first, last } = self.0 else { return None };
        (rank == on_rank && starts(phase, entered)).then_some((first..=last, delay))
    }

    pub(crate) fn crash(&self, on_rank: usize, in_step: u64) -> Option<Crash> {
        match self.0 {
            FaultKind::Crash { rank, step, crash } if rank == on_rank && step == in_step => Some(crash),
            _ => None,
        }
    }

    pub(crate) fn aggregator_step(&self) -> Option<u64> {
        match self.0 {
            FaultKind::Aggregator { step } => Some(step),
            _ => None,
        }
    }
}

/// Text that does not describe a [`Fault`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}; write slow,rank=1,phase=mlp,us=300 or panic,rank=1,step=50 or hang,rank=1,step=50")]
pub struct FaultError(String);

struct FaultFields<'a>(BTreeMap<&'a str, &'a str>);

impl FaultFields<'_> {
    fn optional<T: FromStr<Err: std::fmt::Display>>(&mut self, key: &str) -> Result<Option<T>, FaultError> {
        let parse = |value: &str| value.parse().map_err(|cause| FaultError(format!("bad {key}={value}: {cause}")));
        self.0.remove(key).map(parse).transpose()
    }

    fn required<T: FromStr<Err: std::fmt::Display>>(&mut self, key: &str) -> Result<T, FaultError> {
        self.optional(key)?.ok_or_else(|| FaultError(format!("{key}= is missing")))
    }
}

impl FromStr for Fault {
    type Err = FaultError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.split(',').map(str::trim);
        let name = parts.next().unwrap_or_default();
        let mut fields = FaultFields(BTreeMap::new());
        for part in parts.filter(|part| !part.is_empty()) {
            let (key, value) = part.split_once('=').ok_or_else(|| FaultError(format!("{part:?} is not key=value")))?;
            if fields.0.insert(key.trim(), value.trim()).is_some() {
                return Err(FaultError(format!("{key}= is given twice")));
            }
        }
        let kind = match name {
            "slow" => FaultKind::Slow {
                rank: fields.required("rank")?,
                phase: fields.required("phase")?,
                delay: Duration::from_micros(fields.required::<u32>("us")?.into()),
                first: fields.optional("first")?.unwrap_or(0),
                last: fields.optional("last")?.unwrap_or(u64::MAX),
            },
            "panic" | "hang" => FaultKind::Crash {
                rank: fields.required("rank")?,
                step: fields.required("step")?,
                crash: Crash { phase: fields.optional("phase")?.unwrap_or(Phase::Mlp), hangs: name == "hang" },
            },
            "aggregator" => FaultKind::Aggregator { step: fields.required("step")? },
            _ => return Err(FaultError(format!("{name:?} is not a fault"))),
        };
        if let FaultKind::Slow { first, last, .. } = kind
            && first > last
        {
            return Err(FaultError(format!("first={first} is after last={last}")));
        }
        match fields.0.pop_first() {
            Some((key, _)) => Err(FaultError(format!("{name} takes no {key}="))),
            None => Ok(Self(kind)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_bad_fault_names_its_cause() {
        for (text, cause) in [
            ("sloow,rank=1", "\"sloow\" is not a fault"),
            ("slow,rank=1,us=3", "phase= is missing"),
            ("slow,rank=1,phase=ffn,us=3", "\"ffn\" is not a phase"),
            ("panic,rank=-1,step=1", "bad rank=-1"),
            ("panic,rank=1,step=1,us=3", "panic takes no us="),
            ("hang,rank=1,rank=2,step=1", "rank= is given twice"),
            ("slow,rank=1,phase=mlp,us=3,first=9,last=8", "first=9 is after last=8"),
            ("hang,1", "\"1\" is not key=value"),
        ] {
            let message = text.parse::<Fault>().unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn a_delay_reads_the_same_in_any_order_and_spacing(
            rank in 0..64usize,
            us: u32,
            phase in prop::sample::select(Phase::all().collect::<Vec<_>>()),
            turn in 0..3usize,
            space in " {0,2}",
        ) {
            let mut fields = [format!("rank={rank}"), format!("phase{space}={space}{phase}"), format!("us={us}")];
            fields.rotate_left(turn);
            let fault: Fault = format!("slow,{space}{}", fields.join(&format!(",{space}"))).parse().unwrap();
            prop_assert_eq!(fault.delay(rank, phase), Some((0..=u64::MAX, Duration::from_micros(us.into()))));
            prop_assert_eq!(fault.delay(rank + 1, phase), None);
        }

        #[test]
        fn any_text_is_a_fault_or_an_error_with_an_example(text in "(slow|hang|\\PC{0,4})(,(rank|step|us|\\PC{0,3})=?[0-9a-z-]{0,22}){0,4}") {
            if let Err(error) = text.parse::<Fault>() {
                prop_assert!(error.to_string().contains("slow,rank=1,phase=mlp,us=300"));
            }
        }
    }
}
