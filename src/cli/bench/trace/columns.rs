//! The names that traces give their three columns.

const TIME: &[&str] = &["timestamp", "time", "arrived", "arrival", "arrivaltime"];
const PROMPT: &[&str] = &["contexttokens", "inputlength", "inputtokens", "prompttokens", "requesttokens"];
const OUTPUT: &[&str] = &["generatedtokens", "outputlength", "outputtokens", "completiontokens", "responsetokens"];
const MOST_TOKENS: f64 = 1e9;

/// The places among `names` of the time, the prompt's length and the output's. Case and punctuation do not matter.
pub fn find<'a>(names: impl Iterator<Item = &'a str>) -> Option<[usize; 3]> {
    let plain = |name: &str| name.chars().filter(char::is_ascii_alphabetic).collect::<String>().to_ascii_lowercase();
    let names: Vec<String> = names.map(plain).collect();
    let place = |known: &[&str]| known.iter().find_map(|known| names.iter().position(|name| name == known));
    Some([place(TIME)?, place(PROMPT)?, place(OUTPUT)?])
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
    (number.fract() == 0.0 && (0.0..=MOST_TOKENS).contains(&number)).then_some(number as usize)
}
