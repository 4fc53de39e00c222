//! Separating a model's reasoning from its answer.

use super::detokenizer::Detokenizer;
use super::stop::StopMatcher;
use super::tokenizer::Tokenizer;
use super::tools::{self, CallPart};

pub(super) const OPEN: &str = "<think>";
pub(super) const CLOSE: &str = "</think>";

/// Some of a model's output, without its tags.
#[derive(Clone, Debug, Default)]
pub(crate) struct ChatText {
    pub reasoning: String,
    pub answer: String,
    pub calls: Vec<CallPart>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// All the output so far is held, because it may still become the opening tag.
    Undecided,
    Reasoning,
    /// A line of the reasoning began a tool call. All from there is held: it is the answer if the model ends its turn,
    /// and only a draft if the reasoning is closed first.
    EarlyCall,
    /// In the blank lines that follow the closing tag.
    Closed,
    Answering,
}

/// The state of the reasoning parser.
#[derive(Clone, Debug)]
pub(crate) struct ReasoningSplit {
    stage: Stage,
    held: String,
    closing_tag: StopMatcher,
    /// Finds a call at the start of a line, if tools may be called.
    call_start: StopMatcher,
    /// Whether `call_start` holds a line break that stands for the start of the reasoning.
    holds_first_break: bool,
}

impl ReasoningSplit {
    /// The state after `prompt`. Some templates end the prompt with the opening tag. Otherwise, only the start of the
    /// output can open the reasoning.
    pub fn after_prompt(tokenizer: &Tokenizer, prompt: &[u32], may_call: bool) -> Self {
        let mut detokenizer = Detokenizer::new(tokenizer).keep_tags(true);
        // A tag may be spelt a character at a time.
        let ending: String = prompt[prompt.len().saturating_sub(16)..].iter().map(|&id| detokenizer.push(id)).collect();
        let knows_tags = tokenizer.token_id(CLOSE).is_some() || tokenizer.template_source().contains("think>");
        let stage = if !knows_tags || ending.trim_end().ends_with(CLOSE) {
            Stage::Answering
        } else if ending.trim_end().ends_with(OPEN) {
            Stage::Reasoning
        } else {
            Stage::Undecided
        };
        Self::new(stage, may_call)
    }

    /// For output that has no reasoning.
    pub fn answering() -> Self {
        Self::new(Stage::Answering, false)
    }

    fn new(stage: Stage, may_call: bool) -> Self {
        let mut call_start = StopMatcher::new(may_call.then(|| format!("\n{}", tools::OPEN)));
        call_start.push("\n");
        let closing_tag = StopMatcher::new([CLOSE.to_owned()]);
        Self { stage, held: String::new(), closing_tag, call_start, holds_first_break: may_call }
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.stage, Stage::Reasoning | Stage::EarlyCall)
    }

    /// Whether the latest text may yet turn out to be reasoning or the answer.
    pub fn is_undecided(&self) -> bool {
        let may_start_call = self.stage == Stage::Reasoning && !self.call_start.held().is_empty();
        matches!(self.stage, Stage::Undecided | Stage::EarlyCall) || may_start_call
    }

    /// What has come of a call inside the reasoning.
    pub fn early_call(&self) -> String {
        self.held.trim_start().to_owned() + self.closing_tag.held()
    }

    pub fn push(&mut self, piece: &str, output: &mut ChatText) {
        match self.stage {
            Stage::Undecided => {
                let text = std::mem::take(&mut self.held) + piece;
                if let Some(rest) = text.trim_start().strip_prefix(OPEN) {
                    self.stage = Stage::Reasoning;
                    self.push(rest, output);
                } else if OPEN.starts_with(text.trim_start()) {
                    self.held = text;
                } else {
                    self.stage = Stage::Answering;
                    output.answer += &text;
                }
            }
            Stage::Reasoning | Stage::EarlyCall => {
                let scanned = self.closing_tag.push(piece);
                self.add_reasoning(&scanned.before, output);
                if let Some((_, rest)) = scanned.stop {
                    self.release_reasoning(output);
                    self.stage = Stage::Closed;
                    self.push(&rest, output);
                }
            }
            Stage::Closed if piece.trim_start_matches('\n').is_empty() => {}
            Stage::Closed => {
                self.stage = Stage::Answering;
                output.answer += piece.trim_start_matches('\n');
            }
            Stage::Answering => output.answer += piece,
        }
    }

    /// Releases what was held, when no more text will come. The output `is_cut_off` unless the model ended its turn.
    pub fn finish(&mut self, is_cut_off: bool, output: &mut ChatText) {
        let rest = self.closing_tag.finish();
        match self.stage {
            Stage::Undecided => output.answer += &self.held,
            Stage::EarlyCall if !is_cut_off => output.answer += &(std::mem::take(&mut self.held) + &rest),
            Stage::Reasoning | Stage::EarlyCall => {
                self.add_reasoning(&rest, output);
                self.release_reasoning(output);
            }
            Stage::Closed | Stage::Answering => {}
        }
        self.stage = Stage::Answering;
    }

    fn add_reasoning(&mut self, text: &str, output: &mut ChatText) {
        if self.stage == Stage::EarlyCall {
            self.held += text;
            return;
        }
        let scanned = self.call_start.push(text);
        output.reasoning += self.without_first_break(&scanned.before);
        if let Some((tag, rest)) = scanned.stop {
            self.stage = Stage::EarlyCall;
            self.held = self.without_first_break(&tag).to_owned() + &rest;
        }
    }

    fn release_reasoning(&mut self, output: &mut ChatText) {
        let rest = self.call_start.finish();
        output.reasoning += self.without_first_break(&rest);
        output.reasoning += &std::mem::take(&mut self.held);
    }

    fn without_first_break<'t>(&mut self, text: &'t str) -> &'t str {
        if !text.is_empty() && std::mem::take(&mut self.holds_first_break) { &text[1..] } else { text }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_alike_wherever_the_pieces_are_cut() {
        use Stage::{Reasoning, Undecided};
        for (start, is_cut_off, text, reasoning, answer) in [
            (Undecided, false, "\n<think>a < b</think>\n\n yes\n</think>", "a < b", " yes\n</think>"),
            (Undecided, false, " <thin air>", "", " <thin air>"),
            (Undecided, false, "see <think>this</think>", "", "see <think>this</think>"),
            (Undecided, false, "<thi", "", "<thi"),
            (Reasoning, false, "hm\n</think>\n\nno", "hm\n", "no"),
            (Reasoning, false, "cut short </thi", "cut short </thi", ""),
            (Reasoning, false, "hm\n<tool_call>f</tool_call>", "hm", "\n<tool_call>f</tool_call>"),
            (Reasoning, false, "<tool_call>f</t", "", "<tool_call>f</t"),
            (Reasoning, true, "hm\n<tool_call>f", "hm\n<tool_call>f", ""),
            (Reasoning, false, "use <tool_call> so", "use <tool_call> so", ""),
            (Reasoning, false, "\n<tool_call>f</tool_call>\nno</think>yes", "\n<tool_call>f</tool_call>\nno", "yes"),
        ] {
            for size in 1..=text.len() {
                let mut split = ReasoningSplit::new(start, true);
                let mut output = ChatText::default();
                for piece in text.as_bytes().chunks(size) {
                    split.push(std::str::from_utf8(piece).unwrap(), &mut output);
                }
                split.finish(is_cut_off, &mut output);
                assert_eq!((&*output.reasoning, &*output.answer), (reasoning, answer), "{text:?} in pieces of {size}");
            }
        }
    }
}
