//! Finding stop strings in text that arrives in pieces.

use std::sync::Arc;

/// Passes text on, holding back whatever may yet turn out to be the start of a stop string.
#[derive(Clone, Debug)]
pub(crate) struct StopMatcher {
    stops: Arc<[String]>,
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
        Self { stops: stops.into_iter().filter(|stop| !stop.is_empty()).collect(), held: String::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.stops.is_empty()
    }

    /// The stop that ends first wins, so the result does not depend on where the pieces were cut.
    pub fn push(&mut self, piece: &str) -> Scanned {
        let mut text = std::mem::take(&mut self.held) + piece;
        let span = |stop: &String| text.find(stop).map(|start| (start + stop.len(), start));
        if let Some((end, start)) = self.stops.iter().filter_map(span).min() {
            let after = text.split_off(end);
            let stop = text.split_off(start);
            return Scanned { before: text, stop: Some((stop, after)) };
        }
        let may_start = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[at..]));
        let held_from = text.char_indices().map(|(at, _)| at).find(may_start).unwrap_or(text.len());
        self.held = text.split_off(held_from);
        Scanned { before: text, stop: None }
    }

    /// Releases what was held, when no more text will come.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn any_pieces_give_the_text_before_the_first_stop_to_end(
            pieces in prop::collection::vec("[ab世]{0,3}", 0..8),
            stops in prop::collection::vec("[ab世]{1,4}", 0..3),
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
            prop_assert_eq!(passed + &matcher.finish(), cut.unwrap_or(&text));
        }
    }
}
