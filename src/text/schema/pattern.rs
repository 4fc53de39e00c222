//! A schema's `pattern`, as regular expressions that a whole string must match or must not.
//!
//! A pattern matches anywhere unless it is anchored. Lookaheads right after its `^`, with which zod and pydantic write
//! emails, decimals and passwords, each become one more expression.

use std::fmt::Write;
use std::sync::LazyLock;

use regex::{Captures, Regex, RegexBuilder};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Dot, Hir, HirKind, Look, Repetition};

/// A class such as `\p{L}` is parsed into hundreds of ranges.
const UNICODE_CLASS_WORK: usize = 16 << 10;
const MAX_MATCHER_BYTES: usize = 4 << 20;

/// How a string's characters are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Spelling {
    Bare,
    /// As between a JSON string's quotes, with only the escapes that JSON needs. So a string has just one spelling, and
    /// a complement of spellings is the spelling of the complement.
    Json,
}

impl Spelling {
    /// The regular expression of any one character.
    pub fn any_character(self) -> String {
        self.class(&ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)]))
    }

    /// The regular expression of `hir`'s strings. It needs no escaping between Lark's slashes.
    fn write(self, hir: &Hir, out: &mut String) -> Result<(), String> {
        *out += "(?:";
        match hir.kind() {
            HirKind::Empty => {}
            HirKind::Literal(literal) => *out += &self.literal(&String::from_utf8_lossy(&literal.0)),
            HirKind::Class(Class::Unicode(class)) => *out += &self.class(class),
            HirKind::Class(Class::Bytes(class)) => {
                *out += &self.class(&class.to_unicode_class().unwrap_or_else(ClassUnicode::empty))
            }
            HirKind::Look(_) => return Err("it has a word boundary, or an anchor in its middle".into()),
            HirKind::Repetition(Repetition { min, max, sub, .. }) => {
                self.write(sub, out)?;
                let _ = write!(out, "{{{min},{}}}", max.map(|max| max.to_string()).unwrap_or_default());
            }
            HirKind::Capture(capture) => self.write(&capture.sub, out)?,
            HirKind::Concat(parts) => parts.iter().try_for_each(|part| self.write(part, out))?,
            HirKind::Alternation(options) => {
                for (index, option) in options.iter().enumerate() {
                    *out += if index > 0 { "|" } else { "" };
                    self.write(option, out)?;
                }
            }
        }
        *out += ")";
        Ok(())
    }

    /// The text that stands for `text`.
    pub fn spell(self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if self == Self::Json { quoted[1..quoted.len() - 1].to_owned() } else { text.to_owned() }
    }

    fn literal(self, text: &str) -> String {
        self.spell(text).chars().map(escaped).collect()
    }

    fn class(self, class: &ClassUnicode) -> String {
        let ranges = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')].map(|(start, end)| ClassUnicodeRange::new(start, end));
        let mut with_escapes = ClassUnicode::new(ranges.into_iter().filter(|_| self == Self::Json));
        with_escapes.intersect(class);
        let mut plain = class.clone();
        plain.difference(&with_escapes);

        let plain: String =
            plain.iter().map(|range| format!("{}-{}", escaped(range.start()), escaped(range.end()))).collect();
        let plain = if plain.is_empty() { r"[^\s\S]".to_owned() } else { format!("[{plain}]") };
        let characters = with_escapes.iter().flat_map(|range| range.start()..=range.end());
        let escapes = characters.map(|character| self.literal(character.encode_utf8(&mut [0; 4])));
        format!("(?:{})", Vec::from_iter([plain].into_iter().chain(escapes)).join("|"))
    }
}

fn escaped(character: char) -> String {
    if character.is_alphanumeric() { character.into() } else { format!(r"\x{{{:x}}}", u32::from(character)) }
}

/// Each expression, with whether a string must match it or must not.
pub(crate) struct Pattern(Vec<(bool, Hir)>);

impl Pattern {
    /// About how many bytes its parse takes.
    pub fn parse_work(pattern: &str) -> usize {
        let unicode_classes = pattern.matches(r"\p").count() + pattern.matches(r"\P").count();
        let folded_classes = if pattern.contains("(?i") { 1 + pattern.matches('[').count() } else { 0 };
        64 * pattern.len() + UNICODE_CLASS_WORK * (unicode_classes + 2 * folded_classes)
    }

    pub fn parse(pattern: &str) -> Result<Self, String> {
        let mut parts = Vec::new();
        let mut rest = pattern.to_owned();
        while let Some((is_wanted, ahead, after)) = leading_lookahead(&rest) {
            parts.push((is_wanted, format!("^(?:{ahead})")));
            rest = format!("^{after}");
        }
        let parse = |(is_wanted, part): (bool, String)| {
            let part = from_ecmascript(&part);
            let hir = regex_syntax::parse(&part).map_err(|cause| unreadable(pattern, &last_line(&cause)))?;
            Ok((is_wanted, open_at(Side::End, open_at(Side::Start, hir, false), false)))
        };
        parts.into_iter().chain([(true, rest)]).map(parse).collect::<Result<_, _>>().map(Self)
    }

    /// `source` is for the error.
    pub fn regexes(&self, source: &str, spelling: Spelling) -> Result<Vec<(bool, String)>, String> {
        let write = |(is_wanted, hir): &(bool, Hir)| {
            let mut regex = String::new();
            spelling.write(hir, &mut regex).map_err(|cause| unreadable(source, &cause))?;
            Ok((*is_wanted, regex))
        };
        self.0.iter().map(write).collect()
    }
}

/// In ECMAScript, `\d` and `\w` are ASCII, `[^]` is any character, a class has no operators, and a brace that starts no count is text.
fn from_ecmascript(pattern: &str) -> String {
    static PIECE: LazyLock<Regex> = LazyLock::new(|| {
        let escape = r"\\[pPxu]\{[^}]*\}|\\(?s:.)";
        Regex::new(&format!(r"{escape}|\[(?:{escape}|\[:\w+:\]|[^\]])*\]|\{{[0-9]+,?[0-9]*\}}|\{{"))
            .expect("the expression is valid")
    });
    static IN_CLASS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\(?s:.)|\[:\w+:\]|([\[&~])").expect("the expression is valid"));
    let escape_operator = |piece: &Captures| format!("{}{}", if piece.get(1).is_some() { "\\" } else { "" }, &piece[0]);
    let translate = |piece: &Captures| match &piece[0] {
        "{" => r"\{".to_owned(),
        "[^]" => r"[\s\S]".to_owned(),
        class if class.starts_with('[') => format!("[{}", IN_CLASS.replace_all(&class[1..], escape_operator)),
        other => other.to_owned(),
    };
    llguidance::regex_to_lark(&PIECE.replace_all(pattern, translate), "dw")
}

fn unreadable(pattern: &str, cause: &str) -> String {
    format!("the pattern {:.200} cannot be enforced: {cause}", format!("{pattern:?}"))
}

/// The regex crates quote the whole expression above their message.
fn last_line(error: &impl ToString) -> String {
    error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
}

/// Whether it is a positive one, its contents, and the rest of the pattern.
fn leading_lookahead(pattern: &str) -> Option<(bool, &str, &str)> {
    let is_wanted = pattern.starts_with("^(?=");
    let inside = pattern.strip_prefix(if is_wanted { "^(?=" } else { "^(?!" })?;
    let mut depth = 1;
    let mut is_in_class = false;
    let mut end = None;
    let mut bytes = inside.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'[' | b']' => is_in_class = byte == b'[',
            _ if is_in_class => {}
            b'(' => depth += 1,
            b')' => depth -= 1,
            // The lookahead would hold for the first option alone.
            b'|' if depth == 0 => return None,
            _ => {}
        }
        end = end.or((depth == 0).then_some(at));
    }
    end.map(|end| (is_wanted, &inside[..end], &inside[end + 1..]))
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Start,
    End,
}

/// Takes the anchors off one side of `hir`, and allows any text there wherever it had none.
fn open_at(side: Side, hir: Hir, is_anchored: bool) -> Hir {
    let anchor = Hir::look(if side == Side::Start { Look::Start } else { Look::End });
    let properties = hir.properties();
    let edge = if side == Side::Start { properties.look_set_prefix_any() } else { properties.look_set_suffix_any() };
    let joined = |outer: Hir, mut inner: Vec<Hir>| {
        inner.insert(if side == Side::Start { 0 } else { inner.len() }, outer);
        Hir::concat(inner)
    };
    let padded = |hir: Hir| {
        let any_text = Repetition { min: 0, max: None, greedy: true, sub: Box::new(Hir::dot(Dot::AnyChar)) };
        if is_anchored { hir } else { joined(Hir::repetition(any_text), vec![hir]) }
    };
    if hir == anchor {
        return Hir::empty();
    }
    if edge.is_empty() {
        return padded(hir);
    }
    match hir.kind().clone() {
        HirKind::Capture(capture) => open_at(side, *capture.sub, is_anchored),
        HirKind::Alternation(options) => {
            Hir::alternation(options.into_iter().map(|option| open_at(side, option, is_anchored)).collect())
        }
        HirKind::Concat(mut parts) => match parts.remove(if side == Side::Start { 0 } else { parts.len() - 1 }) {
            outer if outer == anchor => open_at(side, Hir::concat(parts), true),
            outer => joined(open_at(side, outer, is_anchored), parts),
        },
        _ => padded(hir),
    }
}

pub(super) struct Matcher(Vec<(bool, Regex)>);

impl Matcher {
    pub fn new(pattern: &str) -> Result<Self, String> {
        let compile = |(is_wanted, regex): (bool, String)| {
            let compiled = RegexBuilder::new(&format!("^{regex}$")).size_limit(MAX_MATCHER_BYTES).build();
            Ok((is_wanted, compiled.map_err(|cause| unreadable(pattern, &last_line(&cause)))?))
        };
        let regexes = Pattern::parse(pattern)?.regexes(pattern, Spelling::Bare)?;
        regexes.into_iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    pub fn is_match(&self, text: &str) -> bool {
        self.0.iter().all(|(is_wanted, regex)| regex.is_match(text) == *is_wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_anywhere_but_where_it_is_anchored_and_its_lookaheads_hold() {
        for (pattern, matching, others) in [
            ("b", &["b", "a\nbc"][..], &["", "a"][..]),
            (r"^{{[^[\]&&]{2}}}\p{Lu}[[:digit:]][^]$", &["{{ab}}É1\n"], &["{{a[}}É1x", "{{a&}}É1x"]),
            ("^a|b$", &["ax", "xb"], &["xa", "bx"]),
            ("(^a$)|^$", &["a", ""], &["aa"]),
            ("^(a|b$)", &["ax", "b"], &["bx"]),
            (r"^\d\w$", &["1a"], &["٣a", "1é"]),
            (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", &["-1.5", ".5"], &["-.", ""]),
            (r"^(?=.*[A-Z])(?!.*[)|]).{3,}$", &["abC"], &["abc", "aB", "abC|"]),
        ] {
            let matcher = Matcher::new(pattern).unwrap();
            matching.iter().for_each(|text| assert!(matcher.is_match(text), "{pattern} on {text:?}"));
            others.iter().for_each(|text| assert!(!matcher.is_match(text), "{pattern} on {text:?}"));
        }
        for (pattern, cause) in [("^(?=a)b|c", "look-around"), (r"\bword", "word boundary"), ("(a", "unclosed group")] {
            assert!(Matcher::new(pattern).err().unwrap().contains(cause), "{pattern}");
        }
    }
}
