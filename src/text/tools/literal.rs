//! Rewrites one value as compact JSON while it arrives, with every digit kept.
//!
//! It also reads what models write in place of JSON where the meaning is plain: Python's quotes and words, a line break
//! or a stray backslash inside a string, and a comma before a closing bracket.

use std::fmt::Write;

/// A client's parser, and ours when the call comes back, refuses much deeper values.
const MAX_DEPTH: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    More,
    /// The value is whole, with this character.
    Done,
    /// The value was whole before this character, which is no part of it.
    DoneBefore,
    Malformed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Expected {
    #[default]
    Value,
    /// After an opening bracket or a comma: an item or a name, or else the closing bracket.
    Entry,
    Colon,
    CommaOrClose,
}

#[derive(Clone, Debug, Default)]
pub(super) struct LiteralReader {
    /// The closing bracket of each list or object that is open.
    closers: Vec<char>,
    expected: Expected,
    owes_comma: bool,
    /// The quote of the string that is open, and whether that is a name.
    string: Option<(char, bool)>,
    /// A number, a word or an escape that is not whole yet.
    token: String,
}

impl LiteralReader {
    /// The JSON of a whole text, if that is one value.
    pub fn rewrite(text: &str) -> Option<String> {
        let mut reader = Self::default();
        let mut json = String::new();
        let mut characters = text.trim().chars();
        loop {
            match characters.next().map(|character| reader.push(character, &mut json)) {
                Some(Progress::More) => {}
                Some(Progress::Done) => return characters.next().is_none().then_some(json),
                Some(Progress::DoneBefore | Progress::Malformed) => return None,
                None => return (reader.push(' ', &mut json) == Progress::DoneBefore).then_some(json),
            }
        }
    }

    pub fn push(&mut self, character: char, json: &mut String) -> Progress {
        if let Some((quote, is_name)) = self.string {
            return self.push_in_string(character, quote, is_name, json);
        }
        let is_of_word = character.is_ascii_alphanumeric() || "+-.".contains(character);
        if !self.token.is_empty() {
            if is_of_word {
                self.token.push(character);
                return Progress::More;
            }
            let Some(word) = json_of_word(&self.token) else { return Progress::Malformed };
            *json += word;
            self.token.clear();
            if self.end_value() == Progress::Done {
                return Progress::DoneBefore;
            }
        }
        let is_name = self.expected == Expected::Entry && self.closers.last() == Some(&'}');
        match (self.expected, character) {
            _ if character.is_whitespace() => {}
            (Expected::Entry | Expected::CommaOrClose, _) if self.closers.last() == Some(&character) => {
                self.closers.pop();
                self.owes_comma = false;
                json.push(character);
                return self.end_value();
            }
            (Expected::CommaOrClose, ',') => {
                self.expected = Expected::Entry;
                self.owes_comma = true;
            }
            (Expected::Colon, ':') => {
                self.expected = Expected::Value;
                json.push(':');
            }
            (Expected::Value | Expected::Entry, _) => return self.begin_value(character, is_name, is_of_word, json),
            _ => return Progress::Malformed,
        }
        Progress::More
    }

    fn begin_value(&mut self, character: char, is_name: bool, is_of_word: bool, json: &mut String) -> Progress {
        if std::mem::take(&mut self.owes_comma) {
            json.push(',');
        }
        match character {
            '"' | '\'' => {
                self.string = Some((character, is_name));
                json.push('"');
            }
            _ if is_name => return Progress::Malformed,
            '[' | '{' if self.closers.len() < MAX_DEPTH => {
                self.closers.push(if character == '[' { ']' } else { '}' });
                self.expected = Expected::Entry;
                json.push(character);
            }
            _ if is_of_word => self.token.push(character),
            _ => return Progress::Malformed,
        }
        Progress::More
    }

    fn end_value(&mut self) -> Progress {
        self.expected = Expected::CommaOrClose;
        if self.closers.is_empty() { Progress::Done } else { Progress::More }
    }

    fn push_in_string(&mut self, character: char, quote: char, is_name: bool, json: &mut String) -> Progress {
        if !self.token.is_empty() && self.push_in_escape(character, quote, json) {
            return Progress::More;
        }
        if character == '\\' {
            self.token.push(character);
        } else if character != quote {
            push_escaped(character, json);
        } else {
            self.string = None;
            json.push('"');
            if !is_name {
                return self.end_value();
            }
            self.expected = Expected::Colon;
        }
        Progress::More
    }

    /// Says whether the character was a part of the escape. If it was not, the backslash stood for itself.
    fn push_in_escape(&mut self, character: char, quote: char, json: &mut String) -> bool {
        let is_hex = character.is_ascii_hexdigit();
        match (&self.token[1..], character) {
            ("", '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't') => json.extend(['\\', character]),
            ("", '\'') => json.push('\''),
            ("", 'u') => return self.continue_escape(character),
            ("", 'x') if quote == '\'' => return self.continue_escape(character),
            (digits, _) if is_hex && digits.starts_with('x') && digits.len() == 2 => {
                let _ = write!(json, "\\u00{}{character}", &digits[1..]);
            }
            (digits, _) if is_hex && digits.len() == 4 => {
                let _ = write!(json, "\\{digits}{character}");
            }
            (digits, _) if is_hex && !digits.is_empty() => return self.continue_escape(character),
            _ => {
                std::mem::take(&mut self.token).chars().for_each(|held| push_escaped(held, json));
                return false;
            }
        }
        self.token.clear();
        true
    }

    fn continue_escape(&mut self, character: char) -> bool {
        self.token.push(character);
        true
    }
}

/// Adds a character to a JSON string.
pub(super) fn push_escaped(character: char, json: &mut String) {
    match character {
        '"' | '\\' => json.extend(['\\', character]),
        '\n' => *json += "\\n",
        '\r' => *json += "\\r",
        '\t' => *json += "\\t",
        '\0'..='\x1f' => _ = write!(json, "\\u{:04x}", u32::from(character)),
        _ => json.push(character),
    }
}

fn json_of_word(word: &str) -> Option<&str> {
    match word {
        "true" | "True" | "TRUE" => Some("true"),
        "false" | "False" | "FALSE" => Some("false"),
        "null" | "None" => Some("null"),
        // This checks a number's syntax, and not that it fits any type.
        _ => serde_json::from_str::<serde::de::IgnoredAny>(word).is_ok().then_some(word),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_its_digits_and_what_is_plainly_meant_as_json_becomes_it() {
        for (text, json) in [
            (
                r#" {"a": [1.50, -0, 1e400, 123456789012345678901234567890]} "#,
                r#"{"a":[1.50,-0,1e400,123456789012345678901234567890]}"#,
            ),
            (r#"{'a': ['it\'s "so"', None, True,], "b": {},}"#, r#"{"a":["it's \"so\"",null,true],"b":{}}"#),
            ("\"a\nb \\d \\u00e9 \\user\\\\\"", r#""a\nb \\d \u00e9 \\user\\""#),
            (r"'\x1b'", r#""\u001b""#),
            ("12", "12"),
        ] {
            assert_eq!(LiteralReader::rewrite(text).as_deref(), Some(json));
        }
        for text in [
            "",
            "007",
            "1 2",
            "[1 2]",
            "[,]",
            "{1: 2}",
            r#"{"a"}"#,
            r#"{"a":}"#,
            "[1}",
            "\"open",
            "NaN",
            "[] x",
            &"[".repeat(200),
        ] {
            assert_eq!(LiteralReader::rewrite(text), None, "{text}");
        }
    }
}
