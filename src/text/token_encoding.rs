//! The bytes that a token stands for.
//!
//! The tokenizers crate decodes only to whole strings, which turns a token that ends inside a
//! character into U+FFFD. Streams and logprobs need the bytes themselves.

use tokenizers::DecoderWrapper;

/// How a vocabulary writes bytes as the characters of its entries.
#[derive(Clone, Copy)]
pub(super) enum TokenEncoding {
    /// GPT-2's: one printable character for each byte.
    ByteLevel,
    /// `▁` for a space, and `<0xNN>` for a byte that no other entry has.
    SentencePiece,
    /// There is no vocabulary, and a token reads as its id.
    Ids,
}

impl TokenEncoding {
    pub fn of(decoder: &DecoderWrapper) -> Option<Self> {
        match decoder {
            DecoderWrapper::ByteLevel(_) => Some(Self::ByteLevel),
            DecoderWrapper::Metaspace(_) | DecoderWrapper::ByteFallback(_) => Some(Self::SentencePiece),
            DecoderWrapper::Sequence(sequence) => sequence.get_decoders().iter().find_map(Self::of),
            _ => None,
        }
    }

    /// `entry` is the vocabulary's for `id`. Models have more rows than entries; the rest are empty.
    pub fn bytes(self, id: u32, entry: Option<String>) -> Vec<u8> {
        match (self, entry) {
            (Self::Ids, _) => format!(" {id}").into_bytes(),
            (_, None) => Vec::new(),
            // Added tokens are written plainly, and may have characters that stand for no byte.
            (Self::ByteLevel, Some(entry)) => entry.chars().map(byte_of).collect::<Option<_>>().unwrap_or(entry.into()),
            (Self::SentencePiece, Some(entry)) => match fallback_byte(&entry) {
                Some(byte) => vec![byte],
                None => entry.replace('▁', " ").into_bytes(),
            },
        }
    }
}

/// Printable Latin-1 stands for itself. The other 68 bytes follow in order from U+0100.
pub(super) fn byte_of(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}

fn fallback_byte(entry: &str) -> Option<u8> {
    u8::from_str_radix(entry.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn llama_2_entries_spell_spaces_and_single_bytes() {
        let decoder = r#"{"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]}"#;
        let encoding = TokenEncoding::of(&serde_json::from_str(decoder).unwrap()).unwrap();
        let bytes = ["▁caf", "<0xC3>", "<0xA9>", "<0x>"].map(|entry| encoding.bytes(0, Some(entry.to_owned())));
        assert_eq!(bytes.concat(), " café<0x>".as_bytes());
    }
}
