//! `stepwatch compare`: what changed between two runs, and whether that is beyond the noise.

mod run;

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use serde::Serialize;
use stepwatch_timing::readable;

use self::run::{Figure, Kind};
use super::terminal;

/// A part's change is worth naming if it is this share of the whole.
const NOTABLE_SHARE: f64 = 0.02;

#[derive(Args)]
pub struct Compare {
    /// The earlier run: a file from `bench --json`, or a --record folder
    before: PathBuf,

    /// The later run, of the same kind
    after: PathBuf,

    /// A change of up to this many percent counts as none, however steady the runs were
    #[arg(long, env = "STEPWATCH_TOLERANCE", value_name = "PERCENT", default_value = "10", value_parser = percent)]
    tolerance: f64,

    /// Exit with 1 if a rate, a step or a latency got worse beyond the noise
    #[arg(long, env = "STEPWATCH_FAIL_ON_REGRESSION", value_parser = BoolishValueParser::new())]
    fail_on_regression: bool,

    /// Print a JSON array with an object for each figure
    #[arg(long, env = "STEPWATCH_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').parse().ok();
    number.filter(|percent| (0.0..=1e6).contains(percent)).ok_or("write a percentage, such as 10")
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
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
    /// A change of up to this much says nothing.
    noise: f64,
    verdict: Verdict,
    is_regression: bool,
}

impl Compare {
    pub fn run(self) -> Result<()> {
        let read = |path: &PathBuf| run::read(path).with_context(|| path.display().to_string());
        let changes = self.changes(&read(&self.before)?, &read(&self.after)?);
        ensure!(!changes.is_empty(), "the two runs have no batch size, rate or kind of step in common");

        let regressions: Vec<&Change> = changes.iter().filter(|change| change.is_regression).collect();
        let names: Vec<String> =
            regressions.iter().map(|change| format!("{} of {}", change.figure, change.group)).collect();
        let conclusion =
            if names.is_empty() { "no regression".into() } else { format!("a regression in {}", names.join(", ")) };
        let text =
            if self.json { terminal::json(&changes)? } else { format!("{}There is {conclusion}.\n", table(&changes)) };
        stdout().write_all(text.as_bytes())?;
        ensure!(!self.fail_on_regression || names.is_empty(), conclusion);
        Ok(())
    }

    fn changes(&self, before: &[Figure], after: &[Figure]) -> Vec<Change> {
        let mut changes = Vec::new();
        let mut whole = 0.0;
        for old in before {
            let Some(new) = after.iter().find(|new| new.group == old.group && new.name == old.name) else { continue };
            if old.kind == Kind::Time {
                whole = old.value;
            }
            if old.value != 0.0 || new.value != 0.0 {
                changes.push(self.change(old, new, if old.kind == Kind::Part { NOTABLE_SHARE * whole } else { 0.0 }));
            }
        }
        changes
    }

    fn change(&self, old: &Figure, new: &Figure, least_noise: f64) -> Change {
        let spread = (old.spread.unwrap_or(0.0) + new.spread.unwrap_or(0.0)) / 2.0;
        let noise = spread.max(old.value * self.tolerance / 100.0).max(least_noise);
        let gain =
            if matches!(old.kind, Kind::Rate | Kind::Share) { new.value - old.value } else { old.value - new.value };
        let verdict = match gain {
            _ if gain.abs() <= noise => Verdict::WithinNoise,
            0.0.. => Verdict::Better,
            _ => Verdict::Worse,
        };
        Change {
            group: old.group.clone(),
            figure: old.name.clone(),
            kind: old.kind,
            before: old.value,
            after: new.value,
            noise,
            verdict,
            is_regression: verdict == Verdict::Worse && old.kind != Kind::Part,
        }
    }
}

fn table(changes: &[Change]) -> String {
    let mut text = String::new();
    for group in changes.chunk_by(|a, b| a.group == b.group) {
        text += &format!("{:<26}{:>11}{:>11}{:>9}{:>12}\n", group[0].group, "before", "after", "change", "noise");
        group.iter().for_each(|change| text += &row(change));
        text += "\n";
    }
    text
}

fn row(change: &Change) -> String {
    let Change { figure, kind, before, after, noise, verdict, .. } = change;
    let show = |value: f64| match kind {
        Kind::Rate => format!("{value:.1}"),
        Kind::Share => format!("{:.1}%", 100.0 * value),
        Kind::Time | Kind::Part => readable(value as u64),
    };
    let name = format!("{}{}", if *kind == Kind::Part { "    " } else { "  " }, terminal::text(figure));
    let relative = if *before == 0.0 { "new".into() } else { format!("{:+.1}%", 100.0 * (after / before - 1.0)) };
    let verdict = match verdict {
        Verdict::WithinNoise => "",
        Verdict::Better => "  better",
        Verdict::Worse => "  worse",
    };
    format!(
        "{name:<26}{:>11}{:>11}{relative:>9}{:>12}{verdict}\n",
        show(*before),
        show(*after),
        format!("±{}", show(*noise))
    )
}
