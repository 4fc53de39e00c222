//! Proposing tokens, which the step then verifies beside its own.
//!
//! Every rank holds the same drafters and gets the same drafts from them, so all ranks run the same rows.

mod head;
mod lookup;
mod model;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use head::DraftHead;
pub use lookup::Guess;
pub(super) use lookup::{TokenDrafter, lookup};
pub(super) use model::DraftModel;

use crate::backend::{BackendError, Row, Sample, Sampled, Sampling, Step, Verification};

/// A model stops drafting once its own chance of all its drafts so far is under this.
const MIN_CONFIDENCE: f32 = 0.3;

/// Writes the model's output for one of a step's inputs, as its head sees it.
pub(super) type Outputs<'a> = &'a dyn Fn(usize, &mut [f32]);

pub(super) trait Drafter {
    /// Adds tokens to each of `drafts`, up to its depth.
    fn draft(&mut self, step: &Step, drafts: &mut [Draft]) -> Result<(), BackendError>;

    /// Whether it is a model, which takes time and must [`follow`](Self::follow) every step.
    fn is_model(&self) -> bool {
        true
    }

    /// The model has read `step`, with its drafts. `sequences` has the tokens of each slot.
    fn follow(&mut self, _step: &Step, _sequences: &[Vec<u32>], _outputs: Outputs) -> Result<(), BackendError> {
        Ok(())
    }
}

/// One row's drafts in the making.
pub(super) struct Draft<'a> {
    pub row: &'a Row,
    /// The row's sequence, up to and including its input.
    pub sequence: &'a [u32],
    pub depth: usize,
    pub tokens: Vec<u32>,
    confidence: f32,
}

impl Draft<'_> {
    /// Whether a model should draft another token.
    pub fn is_open(&self) -> bool {
        self.tokens.len() < self.depth && self.confidence >= MIN_CONFIDENCE
    }

    /// How a model chooses the next draft: as the request will choose the token, and with the same draw. Two models that
    /// are alike then agree far more often than by chance.
    pub fn next_sample(&self) -> Sample {
        let sample = sample_after(self.row, &self.tokens);
        let options = Sampling { logprobs: Some(0), return_logits: false, ..Sampling::clone(&sample.options) };
        Sample { options: Arc::new(options), ..sample }
    }

    /// Takes the result of [`next_sample`](Self::next_sample). A token beyond `vocab` ends the drafts.
    pub fn push(&mut self, sampled: &Sampled, vocab: usize) {
        match &sampled.logprobs {
            Some(logprobs) if (sampled.token as usize) < vocab => {
                self.tokens.push(sampled.token);
                self.confidence *= logprobs.chosen.exp();
            }
            _ => self.confidence = 0.0,
        }
    }
}

/// How to choose the token after a decode row's input and `drafts`.
fn sample_after(row: &Row, drafts: &[u32]) -> Sample {
    let first = row.sample.as_ref().expect("a decode row has a sample");
    drafts
        .len()
        .checked_sub(1)
        .map_or_else(|| first.clone(), |last| row.speculation.samples[last].following(first, drafts))
}

/// A rank's drafters, in the order in which they are asked.
pub(super) struct Drafters {
    drafters: Vec<Box<dyn Drafter>>,
    /// The tokens of the sequence in each slot. Those past its next row's position are drafts that were wrong.
    sequences: Vec<Vec<u32>>,
}

/// A step with drafts after its rows' inputs.
pub(super) struct DraftedStep {
    pub step: Step,
    /// For each row, its drafts as yet without their results.
    verifications: Vec<Option<Verification>>,
}

impl Drafters {
    pub fn new(drafters: Vec<Box<dyn Drafter>>, slots: usize) -> Self {
        Self { drafters, sequences: vec![Vec::new(); slots] }
    }

    pub fn len(&self) -> usize {
        self.drafters.len()
    }

    pub fn has_model(&self) -> bool {
        self.drafters.iter().any(|drafter| drafter.is_model())
    }

    /// It must see every step, before the model does. It gives `None` if no row has drafts.
    pub fn draft(&mut self, step: &Step) -> Result<Option<DraftedStep>, BackendError> {
        if self.drafters.is_empty() {
            return Ok(None);
        }
        for row in step.rows() {
            let sequence = &mut self.sequences[row.slot as usize];
            row.speculation.cached_prefix.iter().for_each(|prefix| sequence.clone_from(prefix));
            sequence.truncate(row.position);
            sequence.extend(&step.tokens()[row.tokens.clone()]);
        }
        let mut verifications = vec![None; step.rows().len()];
        for drafter in 0..self.drafters.len() {
            self.ask(drafter, step, &mut verifications)?;
        }
        if verifications.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut drafted = Step { number: step.number(), ..Step::default() };
        for (row, verification) in step.rows().iter().zip(&verifications) {
            let drafts = verification.as_ref().map_or(&[][..], |verification| &verification.drafts);
            self.sequences[row.slot as usize].extend(drafts);
            drafted.push(
                with_drafts(row, drafts),
                &[&step.tokens()[row.tokens.clone()], drafts].concat(),
                step.pages(row),
            );
        }
        Ok(Some(DraftedStep { step: drafted, verifications }))
    }

    /// Has a drafter try the rows that have no drafts yet.
    fn ask(
        &mut self,
        drafter: usize,
        step: &Step,
        verifications: &mut [Option<Verification>],
    ) -> Result<(), BackendError> {
        let started = Instant::now();
        let depth = |row: &Row| row.speculation.depths[drafter].min(row.speculation.samples.len());
        let open = step.rows().iter().zip(verifications).filter(|(row, done)| done.is_none() && depth(row) > 0);
        let new_draft = |row, slot: u32| {
            let sequence = &self.sequences[slot as usize];
            Draft { row, sequence, depth: depth(row), tokens: Vec::new(), confidence: 1.0 }
        };
        let (mut drafts, places): (Vec<Draft>, Vec<_>) =
            open.map(|(row, place)| (new_draft(row, row.slot), place)).unzip();
        if drafts.is_empty() {
            return Ok(());
        }
        self.drafters[drafter].draft(step, &mut drafts)?;

        let is_by_model = self.drafters[drafter].is_model();
        let rows = drafts.iter().filter(|draft| !draft.tokens.is_empty()).count();
        let drafting = started.elapsed().checked_div(rows as u32).unwrap_or(Duration::ZERO);
        for (draft, place) in drafts.into_iter().zip(places).filter(|(draft, _)| !draft.tokens.is_empty()) {
            *place = Some(Verification { drafter, drafts: draft.tokens, results: Vec::new(), drafting, is_by_model });
        }
        Ok(())
    }

    pub fn follow(&mut self, step: &Step, outputs: Outputs) -> Result<(), BackendError> {
        self.drafters.iter_mut().try_for_each(|drafter| drafter.follow(step, &self.sequences, outputs))
    }
}

/// A decode row that also reads `drafts`, and samples after each.
fn with_drafts(row: &Row, drafts: &[u32]) -> Row {
    if drafts.is_empty() {
        return row.clone();
    }
    let logits_only = || Sample::new(Arc::new(Sampling { return_logits: true, ..Sampling::default() }), 0.0);
    let sample = |count| {
        if count > 0 && row.speculation.is_constrained { logits_only() } else { sample_after(row, &drafts[..count]) }
    };
    Row {
        earlier_samples: (0..drafts.len()).map(sample).collect(),
        sample: Some(sample(drafts.len())),
        drafts: drafts.len(),
        ..row.clone()
    }
}

impl DraftedStep {
    /// Turns its results into those of the step without drafts, where a row's one result carries the others.
    pub fn fold(self, results: Vec<Sampled>) -> Vec<Sampled> {
        let mut results = results.into_iter();
        let mut folded = Vec::new();
        for (row, verification) in self.step.rows().iter().zip(self.verifications) {
            folded.extend(results.by_ref().take(row.samples().count() - row.drafts));
            if let Some((verification, first)) = verification.zip(folded.last_mut()) {
                let results = results.by_ref().take(row.drafts).collect();
                first.verification = Some(Box::new(Verification { results, ..verification }));
            }
        }
        folded
    }
}
