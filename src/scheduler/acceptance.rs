//! How often a drafter has been right lately.

/// The estimate follows about this many of the latest drafts.
const MEMORY_DRAFTS: f64 = 32.0;
/// Evidence also fades over this many steps, so that a drafter that was given up on is tried again.
const MEMORY_STEPS: f64 = 96.0;
/// The prior weighs as much as this many drafts.
const PRIOR_DRAFTS: f64 = 2.0;

/// Counts only drafts whose forerunners were all right, since the others were made for another text.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Acceptance {
    right: f64,
    tried: f64,
}

impl Acceptance {
    pub fn note(&mut self, is_right: bool) {
        self.fade(MEMORY_DRAFTS);
        self.right += f64::from(is_right);
        self.tried += 1.0;
    }

    /// A step has passed.
    pub fn age(&mut self) {
        self.fade(MEMORY_STEPS);
    }

    /// The chance that the next draft is right.
    pub fn rate(&self, prior: f64) -> f64 {
        (self.right + PRIOR_DRAFTS * prior) / (self.tried + PRIOR_DRAFTS)
    }

    fn fade(&mut self, memory: f64) {
        self.right -= self.right / memory;
        self.tried -= self.tried / memory;
    }
}
