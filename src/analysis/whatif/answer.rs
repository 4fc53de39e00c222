//! What `whatif` prints.

use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value};
use stepwatch_timing::readable;

use super::figures::{Figures, Measure};
use super::words::percent;
use crate::analysis::printable;

/// What a change would have done.
#[derive(Clone, Debug, Serialize)]
pub struct Prediction {
    /// The new values, by the engine's own flags.
    pub set: Map<String, Value>,
    /// The same in words.
    #[serde(skip)]
    pub label: String,
    /// Such as "--max-num-seqs 16: 29% → 97% good (90 to 100)".
    pub summary: String,
    #[serde(flatten)]
    pub figures: Figures,
    /// The range of the goodput.
    pub low: f64,
    pub high: f64,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Answer {
    pub requests: usize,
    /// How many of them were replayed.
    pub replayed: usize,
    pub engines: Vec<String>,
    /// What changes are ranked and summed up by.
    pub measure: Measure,
    pub recorded: Figures,
    pub simulated: Figures,
    /// Whether `simulated` is near `recorded`.
    pub is_close: bool,
    /// The change that was asked about. After a search it is the best, or no change if none helps.
    pub changed: Prediction,
    /// After a search, the changes that help, the best first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranked: Option<Vec<Prediction>>,
    pub warnings: Vec<String>,
}

impl Answer {
    fn write_table(&self, f: &mut fmt::Formatter, predictions: &[Prediction]) -> fmt::Result {
        let changed = predictions.iter().map(|prediction| (prediction.label.as_str(), &prediction.figures));
        let rows: Vec<_> =
            [("recorded", &self.recorded), ("simulated", &self.simulated)].into_iter().chain(changed).collect();
        let width = rows.iter().map(|(label, _)| label.chars().count()).max().unwrap_or(0);
        let differ =
            |(_, figures): &(&str, &Figures)| figures.share(Measure::Goodput) != figures.share(Measure::MetEverySlo);
        let shown = if rows.iter().any(differ) { Measure::ALL.len() } else { 1 };

        let requests = format!("{} requests", self.requests);
        let width = width.max(requests.len());
        let titles = ["good", "every SLO"][..shown].iter().chain(&["ttft p50", "tpot p50", "e2e p50"]);
        writeln!(f, "  {requests:<width$}{}", titles.map(|title| format!("{title:>11}")).collect::<String>())?;
        for (label, figures) in rows {
            let shares = Measure::ALL[..shown].iter().map(|&measure| percent(figures.share(measure)));
            let medians = [figures.ttft_p50_ns, figures.tpot_p50_ns, figures.e2e_p50_ns];
            let cells = shares.chain(medians.map(|ns| ns.map_or("-".to_owned(), readable)));
            writeln!(f, "  {label:<width$}{}", cells.map(|cell| format!("{cell:>11}")).collect::<String>())?;
        }
        Ok(())
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let predictions = self.ranked.as_deref().unwrap_or(std::slice::from_ref(&self.changed));
        if predictions.is_empty() && self.recorded.share(self.measure) == 1.0 {
            writeln!(
                f,
                "No request missed an SLO, so there is nothing to gain. Try --set rate=2 to see what room is left."
            )?;
        } else if predictions.is_empty() {
            writeln!(f, "No change of these settings would have helped.")?;
        }
        for prediction in predictions {
            writeln!(f, "{}", prediction.summary)?;
            prediction.warnings.iter().try_for_each(|warning| writeln!(f, "  {warning}"))?;
        }
        writeln!(f)?;
        self.write_table(f, predictions)?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "\n{}", printable(warning)))
    }
}
