use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use serde::{Deserialize, Deserializer, Serialize};

use super::Snapshot;
use crate::timestamp::clock_reading;

/// Where one step's time went, over all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DecodeStepTiming {
    /// Host work before dispatch: admission, activating pages and slots, building inputs.
    pub prep_ns: u64,
    /// Host wall time from dispatch (or the previous step's end, if later) to the last rank's
    /// reply, less the logits, sampling and drafting time inside that span.
    pub forward_ns: u64,
    /// The largest forward time that a rank measured for itself.
    pub slowest_rank_ns: u64,
    /// `forward_ns − slowest_rank_ns`, saturating: dispatch and join, not all-reduce waiting.
    pub tp_barrier_ns: u64,
    /// Extracting, gathering or copying logits rows, without the wait for other ranks.
    pub logits_ns: u64,
    /// Choosing the tokens, on the clock of whatever chooses them.
    pub sample_ns: u64,
    /// The ranks' snapshots, max-merged, when profiling.
    pub profile: Option<Snapshot>,
}

thread_local! {
    static CURRENT: Rc<RefCell<DecodeStepTiming>> = Rc::default();
}

impl DecodeStepTiming {
    /// A timing with every field zero and no profile.
    pub fn new() -> Self {
        Self::default()
    }

    /// The calling thread's holder. Whoever joins the ranks fills it, records it and clears it.
    ///
    /// A [`Monitor`](crate::Monitor) joins ranks in the holder of whichever thread collects or reads
    /// from it, and then puts back what was there. Do not keep it borrowed across such a call.
    ///
    /// ```
    /// use stepwatch_timing::DecodeStepTiming;
    ///
    /// DecodeStepTiming::current().borrow_mut().prep_ns = 1_500;
    /// assert_eq!(DecodeStepTiming::current().borrow().prep_ns, 1_500);
    /// std::thread::spawn(|| assert_eq!(DecodeStepTiming::current().borrow().prep_ns, 0)).join().unwrap();
    /// DecodeStepTiming::clear();
    /// assert_eq!(*DecodeStepTiming::current().borrow(), DecodeStepTiming::new());
    /// ```
    pub fn current() -> Rc<RefCell<DecodeStepTiming>> {
        CURRENT.with(Rc::clone)
    }

    /// Resets the calling thread's holder.
    ///
    /// # Panics
    /// If the holder is still borrowed.
    pub fn clear() {
        CURRENT.with(|holder| holder.take());
    }
}

/// What a step's rows were doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StepKind {
    /// Every row fed back one generated token.
    Decode,
    /// Every row prefilled part of a prompt.
    Prefill,
    /// Some rows of each.
    Mixed,
}

impl StepKind {
    /// Every kind.
    pub const ALL: [StepKind; 3] = [Self::Decode, Self::Prefill, Self::Mixed];

    /// The value of the `kind` label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Decode => "decode",
            Self::Prefill => "prefill",
            Self::Mixed => "mixed",
        }
    }
}

/// How an engine that has CUDA graphs ran a step, from the most captured to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GraphMode {
    Full,
    Piecewise,
    /// It fell out of them.
    Eager,
}

impl GraphMode {
    /// The value of the `graph` label.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Piecewise => "piecewise",
            Self::Eager => "eager",
        }
    }
}

/// The work in a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepShape {
    /// Rows that fed back a generated token.
    pub decode_rows: usize,
    /// Prompt tokens prefilled, over all rows.
    pub prompt_tokens: usize,
    /// Draft tokens verified, over all rows.
    #[serde(skip)]
    pub draft_tokens: usize,
    /// As in [`StepReport`].
    #[serde(skip)]
    pub model_drafts: usize,
    /// As in [`StepReport`].
    pub decode_context: u64,
    /// As in [`StepReport`].
    pub prompt_context: u64,
}

impl StepShape {
    /// The tokens that its decode rows put through a model. A draft that a model made has been through two.
    pub(crate) fn decode_tokens(&self) -> usize {
        self.decode_rows.saturating_add(self.draft_tokens).saturating_add(self.model_drafts)
    }

    /// Its decode rows alone.
    pub(crate) fn without_prefill(self) -> Self {
        Self { prompt_tokens: 0, prompt_context: 0, ..self }
    }
}

/// What a scheduler that holds SLOs expected when it planned a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepForecast {
    /// The step's predicted wall time.
    pub wall_ns: u64,
    /// The scheduler does not try to hold an `itl` or `tpot` of this or less.
    pub min_itl_ns: u64,
}

/// The step loop's half of a step: its shape and the host's times. The ranks send the other half.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepReport {
    /// The number that the ranks' reports of this step carry too. It rises with every step.
    pub step: u64,
    /// What the rows were doing.
    pub kind: StepKind,
    /// Sequences in the step.
    pub rows: usize,
    /// Tokens that the step read, over all rows.
    pub tokens: usize,
    /// How many rows fed back a generated token. `None` in a mixed step counts as all but one.
    pub decode_rows: Option<usize>,
    /// How many of `tokens` were drafts to verify.
    #[serde(default, deserialize_with = "null_as_default")]
    pub draft_tokens: usize,
    /// How many of the drafts a model made in this step. It is for an engine whose other drafts cost nothing to make.
    #[serde(skip)]
    pub model_drafts: usize,
    /// The tokens before each decoding row's own, summed. Leave it 0 if it is unknown.
    #[serde(default, deserialize_with = "null_as_default")]
    pub decode_context: u64,
    /// The tokens before each prompt token, summed over those tokens. Likewise.
    #[serde(default, deserialize_with = "null_as_default")]
    pub prompt_context: u64,
    /// When the wall time began: the previous step's end, or the start of prep after idling.
    #[serde(with = "clock_reading")]
    pub started: Instant,
    /// Host work before dispatch.
    pub prep_ns: u64,
    /// Whether prep ran under the previous step, and so cost no wall time.
    #[serde(default, deserialize_with = "null_as_default")]
    pub prep_hidden: bool,
    /// From dispatch (or the previous step's end, if later) to the last rank's reply.
    pub round_trip_ns: u64,
    /// Logits work that the step loop did itself, after the round trip.
    #[serde(rename = "logits_ns", default, deserialize_with = "null_as_default")]
    pub host_logits_ns: u64,
    /// Sampling that the step loop did itself, after the round trip.
    #[serde(rename = "sample_ns", default, deserialize_with = "null_as_default")]
    pub host_sample_ns: u64,
    /// From `started` until the step's tokens were applied.
    pub wall_ns: u64,
    /// Set by a scheduler that plans with predicted times, so that the metrics judge its own model.
    #[serde(skip)]
    pub forecast: Option<StepForecast>,
}

impl StepReport {
    /// A report of a step that starts now, with every time still zero.
    pub fn new(step: u64, kind: StepKind, rows: usize, tokens: usize) -> Self {
        let started = Instant::now();
        Self {
            step,
            kind,
            rows,
            tokens,
            decode_rows: None,
            draft_tokens: 0,
            model_drafts: 0,
            decode_context: 0,
            prompt_context: 0,
            started,
            prep_ns: 0,
            prep_hidden: false,
            round_trip_ns: 0,
            host_logits_ns: 0,
            host_sample_ns: 0,
            wall_ns: 0,
            forecast: None,
        }
    }

    /// What decides how long the step should take.
    pub fn shape(&self) -> StepShape {
        let decode_rows = match self.kind {
            StepKind::Decode => self.rows,
            StepKind::Prefill => 0,
            StepKind::Mixed => self.decode_rows.unwrap_or(self.rows.saturating_sub(1)),
        };
        let decode_tokens = decode_rows.saturating_add(self.draft_tokens);
        let prompt_tokens = if self.kind == StepKind::Decode { 0 } else { self.tokens.saturating_sub(decode_tokens) };
        StepShape {
            decode_rows,
            prompt_tokens,
            draft_tokens: self.draft_tokens,
            model_drafts: self.model_drafts,
            decode_context: self.decode_context,
            prompt_context: self.prompt_context,
        }
    }
}

/// Many languages write a field that was left out as null.
pub(crate) fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    field: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(field)?.unwrap_or_default())
}
