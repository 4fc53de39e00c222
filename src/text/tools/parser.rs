//! Parsing tool calls out of an answer while it arrives.
//!
//! A stream gets each call's name as soon as it is known, and its arguments as they come. Otherwise a call is given out
//! only when it is whole, and one that turns out malformed goes back as text.

use super::json::JsonCalls;
use super::xml::XmlCall;
use super::{CLOSE, CallFormat, CallPart, FUNCTION, OPEN, Tool, ToolUse, is_plain_name};

/// What has become of the text between a call's tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Body {
    Open,
    Ended,
    Malformed,
}

/// The calls of one answer, as the readers of each format make them.
#[derive(Clone, Debug)]
pub(super) struct Calls {
    format: CallFormat,
    tools: ToolUse,
    is_streamed: bool,
    is_enforced: bool,
    /// What has not been given out. The last one is the open call's, if there is one.
    parts: Vec<CallPart>,
    /// How many calls have begun and were kept.
    count: usize,
    /// The index of the open call, unless it is dropped because only one was asked for.
    open: Option<usize>,
    /// Whether any call has ended since the parser last looked, or has begun in a stream.
    is_committed: bool,
}

impl Calls {
    pub fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    /// Whether a grammar has held the answer to the format.
    pub fn is_enforced(&self) -> bool {
        self.is_enforced
    }

    pub fn is_tagged(&self) -> bool {
        self.format != CallFormat::Llama
    }

    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.callable().find(|tool| tool.name == name)
    }

    /// Says whether `name` can be a tool's. One that was not offered is passed on, so that the agent can tell the model.
    pub fn begin(&mut self, name: &str) -> bool {
        if self.tool(name).is_none() && (self.is_enforced || !is_plain_name(name)) {
            return false;
        }
        self.open = Some(self.count).filter(|&index| index == 0 || self.tools.is_parallel);
        if let Some(index) = self.open {
            self.count += 1;
            self.is_committed |= self.is_streamed;
            self.parts.push(CallPart { index, name: Some(name.to_owned()), arguments: String::new(), is_last: false });
        }
        true
    }

    pub fn add(&mut self, arguments: &str) {
        if let Some(part) = self.open_part().filter(|_| !arguments.is_empty()) {
            part.arguments += arguments;
        }
    }

    pub fn end(&mut self) {
        self.open_part().into_iter().for_each(|part| part.is_last = true);
        self.open = None;
        self.is_committed = true;
    }

    fn open_part(&mut self) -> Option<&mut CallPart> {
        let index = self.open?;
        if self.parts.last().is_none_or(|last| last.index != index) {
            self.parts.push(CallPart { index, name: None, arguments: String::new(), is_last: false });
        }
        self.parts.last_mut()
    }

    /// Gives up the open call, and says whether its text is still free to go out as text.
    fn abandon(&mut self) -> bool {
        let was_open = self.open.take().is_some();
        if was_open && !self.is_streamed {
            self.parts.pop();
            self.count -= 1;
        }
        !(was_open && self.is_streamed)
    }

    fn take(&mut self) -> Vec<CallPart> {
        let held = usize::from(self.open.is_some() && !self.is_streamed);
        let parts = self.parts.drain(..self.parts.len() - held);
        parts.filter(|part| part.name.is_some() || part.is_last || !part.arguments.is_empty()).collect()
    }
}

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
        let calls = Calls {
            format,
            tools,
            is_streamed,
            is_enforced,
            parts: Vec::new(),
            count: 0,
            open: None,
            is_committed: false,
        };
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
