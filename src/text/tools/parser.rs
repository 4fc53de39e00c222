//! Parsing tool calls out of a streamed answer.
//!
//! A call is given out only when it is whole, since one that turns out malformed goes back as text.

use serde_json::Value;

use super::{CLOSE, CallFormat, OPEN, ToolCall, ToolUse, xml};

#[derive(Clone, Debug)]
pub(crate) struct CallParser {
    format: CallFormat,
    tools: ToolUse,
    /// What may yet be part of a call, or the blank space around one.
    held: String,
    /// The call that `held` starts with, once its opening has come.
    open_call: Option<OpenCall>,
    calls: usize,
    /// Whether the last thing given out was a call.
    follows_call: bool,
    has_text: bool,
}

/// How far a call has been read, so that each piece costs only its own length.
#[derive(Clone, Copy, Debug, Default)]
struct OpenCall {
    /// Where its body starts in `held`.
    start: usize,
    /// How much of `held` has been searched for a closing tag.
    searched: usize,
    is_in_string: bool,
    is_escaped: bool,
    /// Whether a closing tag has already come inside one of its strings.
    quotes_tag: bool,
}

impl OpenCall {
    /// Reads on to the end of the next closing tag that may end the call, and gives where that tag starts.
    fn next_close(&mut self, held: &str) -> Option<usize> {
        while let Some(&byte) = held.as_bytes().get(self.searched) {
            self.searched += 1;
            if byte == b'"' && !self.is_escaped {
                self.is_in_string = !self.is_in_string;
            }
            self.is_escaped = byte == b'\\' && !self.is_escaped;
            let is_close = held.as_bytes()[self.start..self.searched].ends_with(CLOSE.as_bytes());
            if is_close && !(self.is_in_string && self.quotes_tag) {
                return Some(self.searched - CLOSE.len());
            }
        }
        None
    }
}

enum CallBody {
    Calls(Vec<(String, Value)>),
    /// A closing tag came inside a string.
    Unfinished,
    Malformed,
}

impl CallParser {
    pub fn new(format: CallFormat, tools: ToolUse) -> Self {
        Self { format, tools, held: String::new(), open_call: None, calls: 0, follows_call: false, has_text: false }
    }

    /// Takes more of the answer, and gives the text and the calls that are now certain.
    pub fn push(&mut self, piece: &str, is_last: bool) -> (String, Vec<ToolCall>) {
        self.held += piece;
        let mut text = String::new();
        let mut calls = Vec::new();
        // Whitespace cannot start or end a call, and a long run of it would be searched again for each piece.
        if !is_last && self.format_holds_blanks() && piece.trim().is_empty() {
            return (text, calls);
        }
        loop {
            if self.open_call.is_none() {
                let start = self.call_start(is_last);
                self.release(start, &mut text);
            }
            let Some((end, body)) = self.call_end(is_last) else { break };
            match body {
                CallBody::Calls(found) => {
                    self.held.drain(..end);
                    self.follows_call = true;
                    calls.extend(found.into_iter().filter_map(|(name, arguments)| self.number(name, &arguments)));
                }
                CallBody::Unfinished | CallBody::Malformed => self.release(end, &mut text),
            }
            self.open_call = None;
        }
        if is_last && !self.follows_call {
            self.release(self.held.len(), &mut text);
        }
        (text, calls)
    }

    /// Whether whitespace must be held back. Llama's calls come before any text, so after text nothing is held.
    fn format_holds_blanks(&self) -> bool {
        self.format != CallFormat::Llama || !self.has_text
    }

    fn opening(&self) -> &'static str {
        if self.format == CallFormat::Llama { "{" } else { OPEN }
    }

    /// Where the blank space starts that comes before a call, or before what could become one.
    fn call_start(&self, is_last: bool) -> usize {
        let held = &self.held;
        if self.format == CallFormat::Llama {
            let may_be_call = !self.has_text && (held.trim_start().starts_with('{') || held.trim().is_empty());
            return if may_be_call { 0 } else { held.len() };
        }
        let partial = (1..OPEN.len()).rev().find(|&len| !is_last && held.ends_with(&OPEN[..len])).unwrap_or(0);
        held[..held.find(OPEN).unwrap_or(held.len() - partial)].trim_end().len()
    }

    /// The end of the call that `held` starts with, once that is known.
    fn call_end(&mut self, is_last: bool) -> Option<(usize, CallBody)> {
        if self.open_call.is_none() {
            let start = self.held.len() - self.held.trim_start().strip_prefix(self.opening())?.len();
            self.open_call = Some(OpenCall { start, searched: start, ..OpenCall::default() });
        }
        if self.format == CallFormat::Llama {
            return is_last.then(|| (self.held.len(), self.parse(&self.held)));
        }
        let mut call = self.open_call?;
        while let Some(close) = call.next_close(&self.held) {
            match self.parse(&self.held[call.start..close]) {
                CallBody::Unfinished => call.quotes_tag = true,
                body => return Some((call.searched, body)),
            }
        }
        self.open_call = Some(call);
        // Some models end their turn in place of the last tag.
        is_last.then(|| (self.held.len(), self.parse(&self.held[call.start..])))
    }

    fn parse(&self, body: &str) -> CallBody {
        if self.format == CallFormat::Xml {
            return xml::parse(body, &self.tools).map_or(CallBody::Malformed, |call| CallBody::Calls(vec![call]));
        }
        let mut calls = Vec::new();
        let mut rest = body;
        while !rest.trim().is_empty() {
            let mut values = serde_json::Deserializer::from_str(rest).into_iter();
            match values.next() {
                Some(Ok(Value::Array(list))) => calls.extend(list),
                Some(Ok(call)) => calls.push(call),
                Some(Err(error))
                    if error.is_eof() && rest.replace("\\\\", "").replace("\\\"", "").matches('"').count() % 2 == 1 =>
                {
                    return CallBody::Unfinished;
                }
                _ => return CallBody::Malformed,
            }
            rest = rest[values.byte_offset()..].trim_start().trim_start_matches(';');
        }
        let calls: Option<Vec<_>> = calls.iter().map(|call| self.named(call)).collect();
        calls.filter(|calls| !calls.is_empty()).map_or(CallBody::Malformed, CallBody::Calls)
    }

    fn named(&self, call: &Value) -> Option<(String, Value)> {
        let tool = self.tools.callable().find(|tool| call["name"] == tool.name)?;
        let arguments = match call.get("arguments").or(call.get("parameters")) {
            Some(Value::String(json)) => serde_json::from_str(json).ok()?,
            Some(arguments) => arguments.clone(),
            None => serde_json::json!({}),
        };
        arguments.is_object().then(|| (tool.name.clone(), arguments))
    }

    /// `None` for a second call where only one was asked for.
    fn number(&mut self, name: String, arguments: &Value) -> Option<ToolCall> {
        let index = Some(self.calls).filter(|&index| index == 0 || self.tools.is_parallel)?;
        self.calls += 1;
        Some(ToolCall { index, name, arguments: arguments.to_string() })
    }

    fn release(&mut self, len: usize, text: &mut String) {
        if len > 0 {
            text.extend(self.held.drain(..len));
            self.follows_call = false;
            self.has_text = true;
        }
    }
}
