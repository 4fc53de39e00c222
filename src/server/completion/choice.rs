//! One choice's echo and tokens, turned into the text that the client receives.

use std::sync::Arc;

use super::request::{CompletionRequest, Prompt};
use crate::backend::{Logprobs, ScoredToken};
use crate::engine::StopWhen;
use crate::text::{CallParser, ChatText, Detokenizer, ReasoningSplit, Stage, StopMatcher, Tokenizer};
use crate::{Finish, Token};

/// Decodes a run of tokens into reasoning, and an answer up to a stop. Clones share the request's stops.
#[derive(Clone)]
pub(super) struct OutputDecoder {
    detokenizer: Detokenizer,
    split: ReasoningSplit,
    stop_tokens: Arc<[u32]>,
    stop_strings: StopMatcher,
    include_stop_string: bool,
    /// How many more tokens must come before a stop string can end the choice.
    min_tokens_left: usize,
    /// Whether the first text is yet to come, and starts with a space that is not part of it.
    drops_space: bool,
    /// How many have been decoded, including those that are held back.
    characters: usize,
    /// How many tokens are held that may be reasoning or the answer.
    undecided_tokens: usize,
}

/// What one token released.
struct Decoded {
    text: ChatText,
    reasoning_tokens: usize,
    has_met_stop_string: bool,
}

impl OutputDecoder {
    pub fn new(tokenizer: &Tokenizer, request: &CompletionRequest, stop_tokens: &[u32], split: ReasoningSplit) -> Self {
        Self {
            detokenizer: Detokenizer::new(tokenizer)
                .skip_special_tokens(request.skip_special_tokens)
                .keep_tags(request.is_chat()),
            split,
            stop_tokens: stop_tokens.into(),
            stop_strings: StopMatcher::new(request.stop.strings.clone()),
            include_stop_string: request.include_stop_string,
            min_tokens_left: request.min_tokens,
            drops_space: request.is_chat() && request.format.is_none() && tokenizer.prepends_space(),
            characters: 0,
            undecided_tokens: 0,
        }
    }

    /// A copy for the engine to consult, so that it stops on the right token however slowly the client reads.
    pub fn stop_when(&self) -> Option<StopWhen> {
        let mut copy = (!self.stop_strings.is_empty()).then(|| self.clone())?;
        Some(Box::new(move |id| copy.push(id, None).has_met_stop_string))
    }

    fn push(&mut self, id: u32, finish: Option<Finish>) -> Decoded {
        let mut piece = if self.stop_tokens.contains(&id) { String::new() } else { self.detokenizer.push(id) };
        if finish.is_some() {
            piece += &self.detokenizer.finish();
        }
        if !piece.is_empty() && std::mem::take(&mut self.drops_space) && piece.starts_with(' ') {
            piece.remove(0);
        }
        self.characters += piece.chars().count();

        let mut text = ChatText::default();
        let was_reasoning = self.split.is_reasoning();
        self.split.push(&piece, &mut text);
        let reasoning_tokens = self.count_reasoning(was_reasoning, finish);
        if let Some(finish) = finish {
            self.split.finish(finish == Finish::Length, &mut text);
        }
        let has_met_stop_string = self.cut_at_stop(&mut text.answer, finish.is_some());
        Decoded { text, reasoning_tokens, has_met_stop_string }
    }

    /// How many tokens have proved to be reasoning, its tags included.
    fn count_reasoning(&mut self, was_reasoning: bool, finish: Option<Finish>) -> usize {
        self.undecided_tokens += 1;
        let is_reasoning = match self.split.stage() {
            _ if self.split.is_undecided() && finish.is_none() => return 0,
            Stage::EarlyCall => finish == Some(Finish::Length),
            Stage::Reasoning => true,
            Stage::Undecided | Stage::Closed | Stage::Answering => was_reasoning,
        };
        std::mem::take(&mut self.undecided_tokens) * usize::from(is_reasoning)
    }

    /// Leaves in `answer` what is now safe to send, and says whether a stop string ended it.
    fn cut_at_stop(&mut self, answer: &mut String, is_last: bool) -> bool {
        if self.min_tokens_left > 0 {
            self.min_tokens_left -= 1;
            return false;
        }
        let scanned = self.stop_strings.push(answer);
        *answer = scanned.before;
        match &scanned.stop {
            Some((stop, _)) if self.include_stop_string => *answer += stop,
            None if is_last => *answer += &self.stop_strings.finish(),
            _ => {}
        }
        scanned.stop.is_some()
    }
}

pub(super) struct ChoiceDecoder {
    index: usize,
    counts_prompt: bool,
    decoder: OutputDecoder,
    calls: Option<CallParser>,
    has_called: bool,
    started: bool,
}

/// Some consecutive tokens of one choice: one in a stream's chunk, and all in a whole answer.
#[derive(Clone, Default)]
pub struct Delta {
    pub index: usize,
    pub is_first: bool,
    /// What this adds to the count of cached prompt tokens.
    pub cached_tokens: usize,
    /// What this adds to the count of reasoning tokens, which may be for earlier ones.
    pub reasoning_tokens: usize,
    pub text: ChatText,
    pub tokens: Vec<OutputToken>,
    pub finish: Option<Finish>,
    /// Whether the choice has called a tool, here or earlier.
    pub has_called: bool,
}

#[derive(Clone)]
pub struct OutputToken {
    pub id: u32,
    pub logprobs: Option<Logprobs>,
    /// The characters of the choice's earlier tokens.
    pub text_offset: usize,
}

impl ChoiceDecoder {
    pub fn new(index: usize, counts_prompt: bool, decoder: OutputDecoder, calls: Option<CallParser>) -> Self {
        Self { index, counts_prompt, decoder, calls, has_called: false, started: false }
    }

    /// Makes its text offsets start after an echo of this many characters.
    pub fn follow_echo(&mut self, characters: usize) {
        self.decoder.characters = characters;
    }

    pub fn push(&mut self, token: Token) -> Delta {
        let is_first = !std::mem::replace(&mut self.started, true);
        let output = OutputToken { id: token.id, logprobs: token.logprobs, text_offset: self.decoder.characters };
        let Decoded { mut text, reasoning_tokens, has_met_stop_string } = self.decoder.push(token.id, token.finish);
        if let Some(parser) = &mut self.calls {
            (text.answer, text.calls) = match token.finish {
                Some(finish) => parser.finish(&text.answer, finish == Finish::Length || has_met_stop_string),
                None => parser.push(&text.answer),
            };
            self.has_called |= !text.calls.is_empty();
        }
        let cached_tokens = if is_first && self.counts_prompt { token.cached_tokens } else { 0 };
        Delta {
            index: self.index,
            is_first,
            cached_tokens,
            reasoning_tokens,
            text,
            tokens: vec![output],
            finish: token.finish,
            has_called: self.has_called,
        }
    }
}

impl Delta {
    pub(super) fn append(&mut self, next: Delta) {
        self.text.reasoning += &next.text.reasoning;
        self.text.answer += &next.text.answer;
        self.tokens.extend(next.tokens);
        self.text.calls.extend(next.text.calls);
        self.finish = next.finish;
        self.has_called = next.has_called;
    }
}

/// A prompt that is given back at the start of each of its choices.
pub(super) struct Echo {
    delta: Delta,
    /// The number of alternatives in its logprobs, if it has any.
    alternatives: Option<usize>,
}

impl Echo {
    /// `ids` are the tokens of `prompt`. A prompt that was sent as text is echoed exactly as it was sent.
    pub fn new(tokenizer: &Tokenizer, request: &CompletionRequest, prompt: &Prompt, ids: &[u32]) -> Self {
        let text = if let Prompt::Text(text) = prompt { Some(text.as_str()) } else { None };
        let mut detokenizer = Detokenizer::new(tokenizer).skip_special_tokens(text.is_some());
        let finish = (request.max_tokens == Some(0)).then_some(Finish::Length);
        let mut delta = Delta { finish, ..Delta::default() };
        let mut text_offset = 0;
        for &id in ids {
            delta.tokens.push(OutputToken { id, logprobs: None, text_offset });
            let piece = detokenizer.push(id);
            text_offset += piece.chars().count();
            delta.text.answer += &piece;
        }
        delta.text.answer = text.map_or(delta.text.answer + &detokenizer.finish(), str::to_owned);
        Self { delta, alternatives: request.echo_logprobs() }
    }

    pub fn characters(&self) -> usize {
        self.delta.text.answer.chars().count()
    }

    /// The first delta of the choice `index`. `scores` starts at the prompt's second token.
    pub fn delta(&self, index: usize, scores: &[ScoredToken]) -> Delta {
        let mut delta = Delta { index, ..self.delta.clone() };
        let Some(alternatives) = self.alternatives else { return delta };
        for (token, scored) in delta.tokens[1..].iter_mut().zip(scores) {
            let top = scored.logprobs.top.iter().copied().take(alternatives).collect();
            token.logprobs = Some(Logprobs { chosen: scored.logprobs.chosen, top });
        }
        delta
    }
}
