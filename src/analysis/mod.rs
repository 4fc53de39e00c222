//! Answers from measurements that were already taken. Nothing here needs an engine or a tokenizer.

pub mod compare;
pub mod report;
pub mod spread;
pub mod whatif;
pub mod why;

use serde::Serialize;

/// Escapes each character that does not print, as in `\u{1b}`. Reports quote other people's text, and a request's
/// id could otherwise clear the screen or forge a line.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if prints(c) { c.to_string() } else { c.escape_debug().to_string() }).collect()
}

/// Pretty JSON that is safe to print. serde_json escapes only the ASCII controls, and terminals obey others too.
pub fn printable_json(value: &impl Serialize) -> serde_json::Result<String> {
    let escape = |c: char| c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
    let json = serde_json::to_string_pretty(value)? + "\n";
    Ok(json.chars().map(|c| if prints(c) || c == '\n' { c.to_string() } else { escape(c) }).collect())
}

fn prints(c: char) -> bool {
    c.is_ascii_graphic() || c.escape_debug().len() == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_become_escapes_and_the_rest_stays() {
        let given = "a\"\\' 3.0× µs\x1b[2J\r\n\x7f\u{9b}\u{202e}\u{e0001}";
        assert_eq!(printable(given), r#"a"\' 3.0× µs\u{1b}[2J\r\n\u{7f}\u{9b}\u{202e}\u{e0001}"#);
        let json = printable_json(&given).unwrap();
        assert!(json.trim_end().chars().all(prints), "{json:?}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), given);
    }
}
