//! Making other people's text safe to print. An id could otherwise clear the screen or forge a line.

use serde::Serialize;

/// With each character that does not print written as an escape, such as `\u{1b}`.
pub fn text(text: &str) -> String {
    text.chars().map(|c| if prints(c) { c.to_string() } else { c.escape_debug().to_string() }).collect()
}

/// serde_json escapes only the ASCII controls, and terminals obey others too.
pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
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
        assert_eq!(text(given), r#"a"\' 3.0× µs\u{1b}[2J\r\n\u{7f}\u{9b}\u{202e}\u{e0001}"#);
        let json = json(&given).unwrap();
        assert!(json.trim_end().chars().all(prints), "{json:?}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), given);
    }
}
