//! Keeping special tokens out of users' data.
//!
//! The template's own special tokens and those typed in a message look alike once it is rendered.
//! So the data is marked first, wherever a special token starts or might, and the rendered text is
//! cut at the marks that fall inside one. Tokenised apart, the two sides are plain text.

use std::hash::{BuildHasher, RandomState};

use serde_json::Value;

/// A noncharacter, which starts each mark and is in no vocabulary.
pub(super) const MARK: char = '\u{fdd0}';

pub(super) struct SpecialTokenGuard {
    /// Sorted, and none is a prefix of another, so a binary search finds the only token that a text can start with.
    tokens: Vec<String>,
    /// The mark is random, so that no message contains it, and has no letters, so that a filter such as `upper` keeps
    /// it.
    mark: String,
}

/// A rendered chat.
pub(super) struct Rendered {
    pub text: String,
    /// Ascending offsets that no token may span.
    cuts: Vec<usize>,
}

impl SpecialTokenGuard {
    pub fn new(tokens: impl IntoIterator<Item = String>) -> Self {
        let mut tokens: Vec<String> = tokens.into_iter().filter(|token| !token.is_empty()).collect();
        tokens.sort_unstable();
        tokens.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
        Self { tokens, mark: format!("{MARK}{:020}", RandomState::new().hash_one(0)) }
    }

    /// Marks every string of `value`, keys included.
    pub fn mark(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.mark_text(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.mark(item)).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, field)| (self.mark_text(&key), self.mark(field))).collect()
            }
            other => other,
        }
    }

    /// Takes the marks out of what the template made of marked data.
    pub fn unmark(&self, rendered: &str) -> Rendered {
        let mut text = String::with_capacity(rendered.len());
        let mut cuts = Vec::new();
        for piece in rendered.split(&self.mark) {
            cuts.push(text.len());
            text += piece;
        }
        // Any other cut would give tokens that the model has not seen for this text.
        cuts.retain(|&cut| cut > 0 && self.starts_with_token(&text[text.floor_char_boundary(cut - 1)..]));
        Rendered { text, cuts }
    }

    /// A mark follows a token's first character. The start of a token at the text's end gets one
    /// too, because the template may trim the text and write the token's rest after it.
    fn mark_text(&self, text: &str) -> String {
        let trimmed = text.trim_end();
        let mut marked = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            marked.push(character);
            if self.starts_with_token(&text[at..]) || (at < trimmed.len() && self.is_start_of_token(&trimmed[at..])) {
                marked += &self.mark;
            }
        }
        marked
    }

    fn starts_with_token(&self, text: &str) -> bool {
        let above = self.tokens.partition_point(|token| token.as_str() <= text);
        self.tokens[..above].last().is_some_and(|token| text.starts_with(token))
    }

    fn is_start_of_token(&self, text: &str) -> bool {
        let below = self.tokens.partition_point(|token| token.as_str() < text);
        self.tokens.get(below).is_some_and(|token| token.starts_with(text))
    }
}

impl Rendered {
    /// The text between the cuts.
    pub fn pieces(&self) -> impl Iterator<Item = &str> {
        let starts = [0].into_iter().chain(self.cuts.iter().copied());
        let ends = self.cuts.iter().copied().chain([self.text.len()]);
        starts.zip(ends).map(|(start, end)| &self.text[start..end])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn strings_written_side_by_side_are_cut_inside_each_token_and_nowhere_else(
            strings in prop::collection::vec("[ab世]{0,5}", 0..4),
            tokens in prop::collection::vec("[ab世]{2,4}", 0..4),
        ) {
            let guard = SpecialTokenGuard::new(tokens.clone());
            let rendered = guard.unmark(&strings.iter().map(|string| guard.mark_text(string)).collect::<String>());
            let text = strings.concat();
            let starts = text.char_indices().filter(|&(at, _)| tokens.iter().any(|token| text[at..].starts_with(token)));
            prop_assert_eq!(&rendered.cuts, &starts.map(|(at, first)| at + first.len_utf8()).collect::<Vec<_>>());
            prop_assert_eq!(rendered.pieces().collect::<String>(), text);
        }
    }
}
