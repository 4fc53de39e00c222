//! Writing and reading llguidance's Lark.

use serde_json::Value;

use super::gbnf;

/// Lark's strings are JSON's, except that they take no bare DEL.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

pub(super) enum Lexeme<'a> {
    /// White space or a comment.
    Blank,
    /// `%json` with its schema.
    Schema(Value),
    Regex {
        pattern: &'a str,
        flags: &'a str,
    },
    /// A name, a literal, a directive or punctuation.
    Other,
}

/// Each lexeme with its text, split where llguidance's lexer splits a grammar that it accepts.
pub(super) fn lexemes(mut rest: &str) -> impl Iterator<Item = (Lexeme<'_>, &str)> {
    std::iter::from_fn(move || {
        let (lexeme, len) = first_lexeme(rest, rest.chars().next()?);
        let (text, after) = rest.split_at(len);
        rest = after;
        Some((lexeme, text))
    })
}

fn first_lexeme(text: &str, first: char) -> (Lexeme<'_>, usize) {
    let run_from = |start: usize, is_part: &dyn Fn(char) -> bool| {
        text[start..].find(|each| !is_part(each)).map_or(text.len(), |len| start + len)
    };
    let name_len = |is_letter: fn(&char) -> bool| {
        run_from(1, &|each| is_letter(&each) || each.is_ascii_digit() || "_-".contains(each))
    };
    if let Some(directive) = ["%json", "%regex", "%llguidance"].into_iter().find(|each| text.starts_with(each)) {
        let mut values = serde_json::Deserializer::from_str(&text[directive.len()..]).into_iter();
        return match values.next() {
            Some(Ok(schema)) if directive == "%json" => {
                (Lexeme::Schema(schema), directive.len() + values.byte_offset())
            }
            Some(Ok(_)) => (Lexeme::Other, directive.len() + values.byte_offset()),
            _ => (Lexeme::Other, text.len()),
        };
    }
    if let Some(word) = ["::", "%ignore", "%import"].into_iter().find(|each| text.starts_with(each)) {
        return (Lexeme::Other, word.len());
    }
    match first {
        _ if first == '#' || text.starts_with("//") => (Lexeme::Blank, run_from(0, &|each| each != '\n')),
        _ if first.is_whitespace() => (Lexeme::Blank, first.len_utf8()),
        '/' => match gbnf::quoted_len(text, '/') {
            Some(end) => {
                let len = run_from(end, &|flag| "imslux".contains(flag));
                (Lexeme::Regex { pattern: &text[1..end - 1], flags: &text[end..len] }, len)
            }
            None => (Lexeme::Other, text.len()),
        },
        '"' => (Lexeme::Other, gbnf::quoted_len(text, '"').unwrap_or(text.len())),
        '<' => (Lexeme::Other, text.find('>').map_or(text.len(), |end| end + 1)),
        '@' => (Lexeme::Other, name_len(char::is_ascii_alphabetic)),
        'a'..='z' => (Lexeme::Other, name_len(char::is_ascii_lowercase)),
        '_' if text[1..].starts_with(|next: char| next.is_ascii_uppercase()) => {
            (Lexeme::Other, name_len(char::is_ascii_uppercase))
        }
        'A'..='Z' => (Lexeme::Other, name_len(char::is_ascii_uppercase)),
        _ => (Lexeme::Other, first.len_utf8()),
    }
}
