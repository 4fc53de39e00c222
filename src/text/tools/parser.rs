//! Parsing tool calls out of an answer while it arrives.
//!
//! A stream gets each call's name as soon as it is known, and its arguments as they come. Otherwise a call is given out
//! only when it is whole, and one that turns out malformed goes back as text.

use super::calls::{Body, Calls};
use super::json::JsonCalls;
use super::xml::XmlCall;
use super::{CLOSE, CallFormat, CallPart, FUNCTION, OPEN, ToolUse};

#[derive(Clone, Debug)]
enum Place {
    Text,
    Json(Box<JsonCalls>),
    Xml(Box<XmlCall>),
    /// Where the closing tag may come.
    AfterCall,
    /// In the rest of a call that a stream has had a part of, and that then went wrong.
    Broken,
}

#[derive(Clone, Debug)]
pub(crate) struct CallParser {
    calls: Calls,
    place: Place,
    /// What may yet be part of a call, or the blank space around one.
    held: String,
    /// How much of `held` the open call has used. It is kept in case the call turns out malformed.
    used: usize,
    /// Whether the last thing given out was a call.
    follows_call: bool,
    /// The last character of the text that has been given out.
    last_character: Option<char>,
}

impl CallParser {
    /// `is_enforced` says that a grammar holds the answer to the format.
    pub fn new(format: CallFormat, tools: ToolUse, is_streamed: bool, is_enforced: bool) -> Self {
        let calls = Calls::new(format, tools, is_streamed, is_enforced);
        Self { calls, place: Place::Text, held: String::new(), used: 0, follows_call: false, last_character: None }
    }

    /// Takes more of the answer, and gives the text and the parts of calls that are now certain.
    pub fn push(&mut self, piece: &str) -> (String, Vec<CallPart>) {
        self.held += piece;
        let holds_blanks = matches!(self.place, Place::Text | Place::AfterCall) && self.may_call();
        // White space cannot start a call, and a long run of it would be searched again for each piece.
        if holds_blanks && piece.trim().is_empty() { Default::default() } else { self.read(false, false) }
    }

    /// Takes the last of the answer, which `is_cut_off` unless the model ended its turn.
    pub fn finish(&mut self, piece: &str, is_cut_off: bool) -> (String, Vec<CallPart>) {
        self.held += piece;
        self.read(true, is_cut_off)
    }

    /// Llama's calls come before any text.
    fn may_call(&self) -> bool {
        self.calls.is_tagged() || self.last_character.is_none()
    }

    fn read(&mut self, is_last: bool, is_cut_off: bool) -> (String, Vec<CallPart>) {
        let mut text = String::new();
        loop {
            let unread = &self.held[self.used..];
            let (used, body) = match &mut self.place {
                Place::Json(reader) => match reader.read(unread, &mut self.calls) {
                    (used, Body::Open) if is_last => (used, reader.ending()),
                    read => read,
                },
                Place::Xml(reader) => reader.read(unread, is_last, is_cut_off, &mut self.calls),
                place => {
                    let is_text = matches!(place, Place::Text);
                    let goes_on = if is_text { self.find_call(is_last, &mut text) } else { self.find_closing_tag() };
                    if goes_on { continue } else { break }
                }
            };
            self.used += used;
            if body == Body::Open {
                break;
            }
            self.leave_call(body, &mut text);
        }
        if is_last && !self.follows_call {
            self.release(self.held.len(), &mut text);
        }
        (text, self.calls.take())
    }

    /// Gives out the text before the next call, or before what could become one. It says whether a call has begun.
    fn find_call(&mut self, is_last: bool, text: &mut String) -> bool {
        let start = self.call_start(is_last);
        self.release(self.held[..start].trim_end().len().max(if self.may_call() { 0 } else { start }), text);
        let opening = self.held.trim_start();
        let tag_len = match self.calls.format {
            CallFormat::Llama if self.may_call() && opening.starts_with('{') => 0,
            CallFormat::Llama => return false,
            _ if opening.starts_with(OPEN) => OPEN.len(),
            CallFormat::Xml if opening.starts_with(FUNCTION) => 0,
            _ => return false,
        };
        self.used = self.held.len() - opening.len() + tag_len;
        self.calls.is_committed = false;
        self.place =
            if self.calls.format == CallFormat::Xml { Place::Xml(Box::default()) } else { Place::Json(Box::default()) };
        true
    }

    fn call_start(&self, is_last: bool) -> usize {
        let held = &self.held;
        if !self.calls.is_tagged() {
            return if self.may_call() && held.trim_start().starts_with('{') { 0 } else { held.len() };
        }
        let starts_with = |rest: &str, tag: &str| rest.starts_with(tag) || (!is_last && tag.starts_with(rest));
        let is_start = |&at: &usize| {
            // Qwen's models sometimes leave the opening tag out.
            let before = held[..at].chars().next_back().or(self.last_character.filter(|_| !self.follows_call));
            let may_lack_tag = self.calls.format == CallFormat::Xml && before.is_none_or(|before| before == '\n');
            starts_with(&held[at..], OPEN) || (may_lack_tag && starts_with(&held[at..], FUNCTION))
        };
        held.match_indices('<').map(|(at, _)| at).find(is_start).unwrap_or(held.len())
    }

    fn leave_call(&mut self, body: Body, text: &mut String) {
        let used = std::mem::take(&mut self.used);
        let is_text = body == Body::Malformed && self.calls.abandon();
        if is_text && !self.calls.is_committed {
            // At least its first character goes, so that it does not begin again.
            let first = self.held.len() - self.held.trim_start().len() + 1;
            self.release(used.max(first), text);
            self.place = Place::Text;
            return;
        }
        self.held.drain(..used);
        self.follows_call = true;
        self.place = if body == Body::Ended { Place::AfterCall } else { Place::Broken };
    }

    /// Drops the closing tag, and says whether text may follow now. Some models end their turn in place of that tag.
    fn find_closing_tag(&mut self) -> bool {
        let is_broken = matches!(self.place, Place::Broken);
        let rest = self.held.trim_start();
        let start = if is_broken {
            self.held.find(CLOSE)
        } else {
            rest.starts_with(CLOSE).then(|| self.held.len() - rest.len())
        };
        match start {
            Some(start) => _ = self.held.drain(..start + CLOSE.len()),
            None if is_broken => {
                self.held.drain(..self.held.floor_char_boundary(self.held.len().saturating_sub(CLOSE.len())));
                return false;
            }
            None if CLOSE.starts_with(rest) => return false,
            None => {}
        }
        self.place = Place::Text;
        true
    }

    fn release(&mut self, len: usize, text: &mut String) {
        if len > 0 {
            text.extend(self.held.drain(..len));
            self.follows_call = false;
            self.last_character = text.chars().next_back();
        }
    }
}
