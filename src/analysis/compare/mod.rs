//! What changed between two runs, and whether that is beyond the noise.

mod run;

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use stepwatch_timing::readable;

use self::run::{Kind, Measurement};
use super::printable;

/// A change in a part counts as noise unless it exceeds this share of the whole time.
const NOTABLE_SHARE: f64 = 0.02;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Direction {
    WithinNoise,
    Better,
    Worse,
}

#[derive(Serialize)]
struct Change {
    group: String,
    figure: String,
    #[serde(skip)]
    kind: Kind,
    before: f64,
    after: f64,
    /// A change of up to this much is noise. It is the larger of the two runs' mean spread and the tolerance.
    noise: f64,
    verdict: Direction,
    is_regression: bool,
}

/// Each figure that two runs have in common. It displays as a table.
#[derive(Serialize)]
pub struct Comparison(Vec<Change>);

impl Comparison {
    /// Each path is a file from `bench --json`, or a record. A change of up to `tolerance` percent counts as none.
    pub fn of(before: &Path, after: &Path, tolerance: f64) -> Result<Self> {
        let read = |path: &Path| run::read(path).with_context(|| path.display().to_string());
        let changes = changes(&read(before)?, &read(after)?, tolerance);
        ensure!(!changes.is_empty(), "the two runs have no batch size, rate or kind of step in common");
        Ok(Self(changes))
    }

    /// A phrase that names what got worse beyond the noise, if anything did.
    pub fn regression(&self) -> Option<String> {
        let regressions = self.0.iter().filter(|change| change.is_regression);
        let names: Vec<String> = regressions.map(|change| format!("{} of {}", change.figure, change.group)).collect();
        (!names.is_empty()).then(|| format!("a regression in {}", names.join(", ")))
    }
}

fn changes(before: &[Measurement], after: &[Measurement], tolerance: f64) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut whole = 0.0;
    for old in before {
        let Some(new) = after.iter().find(|new| new.group == old.group && new.name == old.name) else { continue };
        if old.kind == Kind::Time {
            whole = old.value;
        }
        if old.value != 0.0 || new.value != 0.0 {
            changes.push(change(old, new, tolerance, if old.kind == Kind::Part { NOTABLE_SHARE * whole } else { 0.0 }));
        }
    }
    changes
}

fn change(old: &Measurement, new: &Measurement, tolerance: f64, min_noise: f64) -> Change {
    let spread = (old.spread.unwrap_or(0.0) + new.spread.unwrap_or(0.0)) / 2.0;
    let noise = spread.max(old.value * tolerance / 100.0).max(min_noise);
    let gain = if matches!(old.kind, Kind::Rate | Kind::Share) { new.value - old.value } else { old.value - new.value };
    let verdict = match gain {
        _ if gain.abs() <= noise => Direction::WithinNoise,
        0.0.. => Direction::Better,
        _ => Direction::Worse,
    };
    Change {
        group: old.group.clone(),
        figure: old.name.clone(),
        kind: old.kind,
        before: old.value,
        after: new.value,
        noise,
        verdict,
        is_regression: verdict == Direction::Worse && old.kind != Kind::Part,
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for group in self.0.chunk_by(|a, b| a.group == b.group) {
            writeln!(f, "{:<26}{:>11}{:>11}{:>9}{:>12}", group[0].group, "before", "after", "change", "noise")?;
            writeln!(f, "{}", group.iter().map(row).collect::<String>())?;
        }
        writeln!(f, "There is {}.", self.regression().as_deref().unwrap_or("no regression"))
    }
}

fn row(change: &Change) -> String {
    let Change { figure, kind, before, after, noise, verdict, .. } = change;
    let show = |value: f64| match kind {
        Kind::Rate => format!("{value:.1}"),
        Kind::Share => format!("{:.1}%", 100.0 * value),
        Kind::Time | Kind::Part => readable(value as u64),
    };
    let name = format!("{}{}", if *kind == Kind::Part { "    " } else { "  " }, printable(figure));
    let relative = if *before == 0.0 { "new".into() } else { format!("{:+.1}%", 100.0 * (after / before - 1.0)) };
    let verdict = match verdict {
        Direction::WithinNoise => "",
        Direction::Better => "  better",
        Direction::Worse => "  worse",
    };
    format!(
        "{name:<26}{:>11}{:>11}{relative:>9}{:>12}{verdict}\n",
        show(*before),
        show(*after),
        format!("±{}", show(*noise))
    )
}
