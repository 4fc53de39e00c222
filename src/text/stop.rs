//! Finding stop strings in text that arrives in pieces.

use std::sync::Arc;

/// Passes text on, holding back whatever may yet turn out to be the start of a stop string.
///
/// Clones share the stops' tables. Each byte is looked at once for each stop, however much is held.
#[derive(Clone, Debug)]
pub(crate) struct StopMatcher {
    stops: Arc<[Stop]>,
    /// For each stop, the length of its longest start that the text ends with.
    matched: Vec<usize>,
    held: String,
}

/// What one piece of text released.
pub(crate) struct Scanned {
    /// Text that is no part of a stop string.
    pub before: String,
    /// A stop string that followed it, then the rest of the piece.
    pub stop: Option<(String, String)>,
}

impl StopMatcher {
    pub fn new(stops: impl IntoIterator<Item = String>) -> Self {
        let stops: Arc<[Stop]> = stops.into_iter().filter(|stop| !stop.is_empty()).map(Stop::new).collect();
        Self { matched: vec![0; stops.len()], stops, held: String::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.stops.is_empty()
    }

    /// The stop that ends first wins, and the longest of those that end together, so the result
    /// does not depend on where the pieces were cut.
    pub fn push(&mut self, piece: &str) -> Scanned {
        for (at, byte) in piece.bytes().enumerate() {
            if let Some(stop_len) = self.advance(byte) {
                let (through_stop, after) = piece.split_at(at + 1);
                let mut before = self.finish() + through_stop;
                let stop = before.split_off(before.len() - stop_len);
                return Scanned { before, stop: Some((stop, after.to_owned())) };
            }
        }
        self.held += piece;
        let released = self.held.len() - self.matched.iter().max().unwrap_or(&0);
        Scanned { before: self.held.drain(..released).collect(), stop: None }
    }

    /// The text that may yet turn out to be the start of a stop string.
    pub fn held(&self) -> &str {
        &self.held
    }

    /// Releases what was held, when no more text will come.
    pub fn finish(&mut self) -> String {
        self.matched.fill(0);
        std::mem::take(&mut self.held)
    }

    /// The length of the longest stop that `byte` completes.
    fn advance(&mut self, byte: u8) -> Option<usize> {
        let completed = self.stops.iter().zip(&mut self.matched).filter_map(|(stop, matched)| {
            *matched = stop.advance(*matched, byte);
            (*matched == stop.bytes.len()).then_some(*matched)
        });
        completed.max()
    }
}

/// A stop string with its Knuth-Morris-Pratt table.
#[derive(Debug)]
struct Stop {
    bytes: Vec<u8>,
    /// The next shorter match to try when the byte at this index fails. It skips those that would
    /// fail on the same byte, so that one byte of text costs at most a logarithm of the length.
    fallbacks: Vec<usize>,
}

impl Stop {
    fn new(text: String) -> Self {
        let mut stop = Self { bytes: text.into_bytes(), fallbacks: vec![0] };
        let mut border = 0;
        for at in 1..stop.bytes.len() {
            let byte = stop.bytes[at];
            let fallback = if byte == stop.bytes[border] { stop.fallbacks[border] } else { border };
            stop.fallbacks.push(fallback);
            border = stop.advance(border, byte);
        }
        stop
    }

    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        while matched > 0 && self.bytes[matched] != byte {
            matched = self.fallbacks[matched];
        }
        matched + usize::from(self.bytes[matched] == byte)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_mismatch_after_a_long_match_takes_few_steps() {
        for text in ["a".repeat(1023) + "b", "ab".repeat(512), "aab".repeat(341)] {
            let stop = Stop::new(text);
            let steps =
                |from| std::iter::successors(Some(from), |&at: &usize| (at > 0).then(|| stop.fallbacks[at])).count();
            assert!((0..stop.bytes.len()).all(|matched| steps(matched) <= 4));
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn any_pieces_give_the_text_before_the_first_stop_to_end(
            pieces in prop::collection::vec("[ab世]{0,3}", 0..12),
            stops in prop::collection::vec("[ab世]{1,6}", 0..4),
        ) {
            let text = pieces.concat();
            let prefixes = (1..=text.len()).filter_map(|end| text.get(..end));
            let cut = prefixes.filter_map(|prefix| stops.iter().filter_map(|stop| prefix.strip_suffix(stop)).min()).next();

            let mut matcher = StopMatcher::new(stops.clone());
            let mut passed = String::new();
            let stopped = pieces.iter().any(|piece| {
                let scanned = matcher.push(piece);
                passed += &scanned.before;
                scanned.stop.is_some()
            });
            prop_assert_eq!(stopped, cut.is_some());
            if !stopped {
                let may_start = |&at: &usize| text.get(at..).is_some_and(|end| stops.iter().any(|stop| stop.starts_with(end)));
                prop_assert_eq!(passed.len(), (0..text.len()).find(may_start).unwrap_or(text.len()), "it holds no more than it must");
            }
            prop_assert_eq!(passed + &matcher.finish(), cut.unwrap_or(&text));
        }
    }
}
