//! From token ids to text.

use super::tokenizer::Tokenizer;

/// Turns tokens into text one at a time. The pieces add up to the text of all the tokens.
#[derive(Clone, Debug)]
pub struct Detokenizer {
    tokenizer: Tokenizer,
    skips_special: bool,
    keeps_tags: bool,
    /// The start of a character that the next token may complete.
    held: Vec<u8>,
}

impl Detokenizer {
    /// A detokeniser that leaves special tokens out.
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self { tokenizer: tokenizer.clone(), skips_special: true, keeps_tags: false, held: Vec::new() }
    }

    /// Says whether special tokens are left out.
    pub(crate) fn skip_special_tokens(self, skips_special: bool) -> Self {
        Self { skips_special, ..self }
    }

    /// Keeps the tags of reasoning and of tool calls even where they are special tokens.
    pub(crate) fn keep_tags(self, keeps_tags: bool) -> Self {
        Self { keeps_tags, ..self }
    }

    /// The whole characters that this token adds. Bytes that can never be one become U+FFFD.
    pub fn push(&mut self, id: u32) -> String {
        if self.skips_special && self.tokenizer.is_special(id) && !(self.keeps_tags && self.tokenizer.is_tag(id)) {
            return String::new();
        }
        self.held.extend(self.tokenizer.token_bytes(id));
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.held.len() - if is_unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.held.drain(..ready).as_slice()).into_owned()
    }

    /// Ends the text: U+FFFD if the tokens stopped inside a character, else nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.held)).into_owned()
    }
}

impl Tokenizer {
    pub(super) fn is_tag(&self, id: u32) -> bool {
        ["<think>", "</think>", "<tool_call>", "</tool_call>"].map(str::as_bytes).contains(&&self.token_bytes(id)[..])
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut detokenizer = Detokenizer::new(self);
        let text: String = ids.iter().map(|&id| detokenizer.push(id)).collect();
        text + &detokenizer.finish()
    }
}
