//! The names that traces give their three columns.

const TIME: &[&str] = &["timestamp", "time", "arrived", "arrival", "arrivaltime"];
/// What may follow the name of the time, as in `timestamp_ms`, and the seconds in that unit.
const TIME_UNITS: [(&str, Option<f64>); 3] = [("", None), ("seconds", Some(1.0)), ("ms", Some(1e-3))];
const PROMPT: &[&str] = &["contexttokens", "inputlength", "inputtokens", "prompttokens", "requesttokens"];
const OUTPUT: &[&str] = &["generatedtokens", "outputlength", "outputtokens", "completiontokens", "responsetokens"];
const MAX_TOKENS: f64 = 1e9;

/// The public traces whose units their names do not state.
#[derive(Clone, Copy, PartialEq)]
pub enum Publisher {
    Mooncake,
    /// Qwen's traces have Mooncake's names and some more, but other units.
    Bailian,
    BurstGpt,
}

#[derive(PartialEq)]
pub struct Columns {
    /// The column numbers of the time, the prompt's length and the output's length.
    pub places: [usize; 3],
    /// The seconds in the unit that the time's name states.
    pub unit_seconds: Option<f64>,
    pub publisher: Option<Publisher>,
}

/// Case and punctuation in `names` do not matter.
pub fn find<'a>(names: impl Iterator<Item = &'a str>) -> Option<Columns> {
    let plain = |name: &str| name.chars().filter(char::is_ascii_alphabetic).collect::<String>().to_ascii_lowercase();
    let names: Vec<String> = names.map(plain).collect();
    let place = |known: &[&str], suffix: &str| {
        known.iter().find_map(|&known| names.iter().position(|name| name.strip_suffix(suffix) == Some(known)))
    };
    let (time, unit_seconds) = TIME_UNITS.iter().find_map(|&(suffix, unit)| Some((place(TIME, suffix)?, unit)))?;
    let has = |known: &str| names.iter().any(|name| name == known);
    let publisher = if has("chatid") && has("inputlength") {
        Some(Publisher::Bailian)
    } else if has("timestamp") && has("inputlength") {
        Some(Publisher::Mooncake)
    } else {
        has("requesttokens").then_some(Publisher::BurstGpt)
    };
    Some(Columns { places: [time, place(PROMPT, "")?, place(OUTPUT, "")?], unit_seconds, publisher })
}

/// A number of tokens. It is whole, so a separator before three digits can only be for thousands.
pub fn count(text: &str) -> Option<usize> {
    let groups: Vec<&str> = text.trim().split([',', '.', ' ', '\'', '\u{a0}', '\u{202f}', '\u{2019}']).collect();
    let (first, rest) = groups.split_first()?;
    let is_zero_fraction = |group: &&str| group.len() != 3 && group.bytes().all(|digit| digit == b'0');
    let thousands = &rest[..rest.len() - usize::from(rest.last().is_some_and(is_zero_fraction))];
    let digits = [*first].iter().chain(thousands).copied().collect::<String>();
    let is_grouped = thousands.is_empty() || (first.len() <= 3 && thousands.iter().all(|group| group.len() == 3));
    let number: f64 = if is_grouped { digits.parse().ok()? } else { text.trim().parse().ok()? };
    (number.fract() == 0.0 && (0.0..=MAX_TOKENS).contains(&number)).then_some(number as usize)
}
