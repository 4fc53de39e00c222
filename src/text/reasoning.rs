//! Separating a model's reasoning from its answer.

use super::detokenizer::Detokenizer;
use super::stop::StopMatcher;
use super::tokenizer::Tokenizer;
use super::tools::ToolCall;

pub(super) const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

/// Some of a model's output, without its tags.
#[derive(Clone, Debug, Default)]
pub(crate) struct ChatText {
    pub reasoning: String,
    pub answer: String,
    pub calls: Vec<ToolCall>,
}

/// The state of the reasoning parser.
#[derive(Clone, Debug)]
pub(crate) enum ReasoningSplit {
    /// All the output so far, held because it may still become the opening tag.
    Undecided(String),
    Reasoning(StopMatcher),
    /// In the blank lines that follow the closing tag.
    Closed,
    Answering,
}

impl ReasoningSplit {
    /// The state after `prompt`. Some templates end the prompt with the opening tag. Otherwise, only the start of the
    /// output can open the reasoning.
    pub fn after_prompt(tokenizer: &Tokenizer, prompt: &[u32]) -> Self {
        let mut detokenizer = Detokenizer::new(tokenizer).keep_tags(true);
        // A tag may be spelt a character at a time.
        let ending: String = prompt[prompt.len().saturating_sub(16)..].iter().map(|&id| detokenizer.push(id)).collect();
        let knows_tags = tokenizer.token_id(CLOSE).is_some() || tokenizer.template_source().contains("think>");
        if !knows_tags || ending.trim_end().ends_with(CLOSE) {
            Self::Answering
        } else if ending.trim_end().ends_with(OPEN) {
            Self::opened()
        } else {
            Self::Undecided(String::new())
        }
    }

    fn opened() -> Self {
        Self::Reasoning(StopMatcher::new([CLOSE.to_owned()]))
    }

    pub fn push(&mut self, piece: &str, output: &mut ChatText) {
        match self {
            Self::Undecided(held) => {
                let text = std::mem::take(held) + piece;
                if let Some(rest) = text.trim_start().strip_prefix(OPEN) {
                    *self = Self::opened();
                    self.push(rest, output);
                } else if OPEN.starts_with(text.trim_start()) {
                    *held = text;
                } else {
                    *self = Self::Answering;
                    output.answer += &text;
                }
            }
            Self::Reasoning(closing_tag) => {
                let scanned = closing_tag.push(piece);
                output.reasoning += &scanned.before;
                if let Some((_, rest)) = scanned.stop {
                    *self = Self::Closed;
                    self.push(&rest, output);
                }
            }
            Self::Closed if piece.trim_start_matches('\n').is_empty() => {}
            Self::Closed => {
                *self = Self::Answering;
                output.answer += piece.trim_start_matches('\n');
            }
            Self::Answering => output.answer += piece,
        }
    }

    /// Releases what was held, when no more text will come.
    pub fn finish(&mut self, output: &mut ChatText) {
        match std::mem::replace(self, Self::Answering) {
            Self::Undecided(held) => output.answer += &held,
            Self::Reasoning(mut closing_tag) => output.reasoning += &closing_tag.finish(),
            Self::Closed | Self::Answering => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_alike_wherever_the_pieces_are_cut() {
        let undecided = ReasoningSplit::Undecided(String::new());
        for (start, text, reasoning, answer) in [
            (&undecided, "\n<think>a < b</think>\n\n yes\n</think>", "a < b", " yes\n</think>"),
            (&undecided, " <thin air>", "", " <thin air>"),
            (&undecided, "see <think>this</think>", "", "see <think>this</think>"),
            (&undecided, "<thi", "", "<thi"),
            (&ReasoningSplit::opened(), "hm\n</think>\n\nno", "hm\n", "no"),
            (&ReasoningSplit::opened(), "cut short </thi", "cut short </thi", ""),
        ] {
            for size in 1..=text.len() {
                let mut split = start.clone();
                let mut output = ChatText::default();
                for piece in text.as_bytes().chunks(size) {
                    split.push(std::str::from_utf8(piece).unwrap(), &mut output);
                }
                split.finish(&mut output);
                assert_eq!((&*output.reasoning, &*output.answer), (reasoning, answer), "{text:?} in pieces of {size}");
            }
        }
    }
}
