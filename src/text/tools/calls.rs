//! The calls of one answer, between the reader of their format and the parser that gives them out.

use super::{CallFormat, CallPart, Tool, ToolUse, is_plain_name};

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
    pub format: CallFormat,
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
    pub is_committed: bool,
}

impl Calls {
    pub fn new(format: CallFormat, tools: ToolUse, is_streamed: bool, is_enforced: bool) -> Self {
        Self { format, tools, is_streamed, is_enforced, parts: Vec::new(), count: 0, open: None, is_committed: false }
    }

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
    pub fn abandon(&mut self) -> bool {
        let was_open = self.open.take().is_some();
        if was_open && !self.is_streamed {
            self.parts.pop();
            self.count -= 1;
        }
        !(was_open && self.is_streamed)
    }

    pub fn take(&mut self) -> Vec<CallPart> {
        let held = usize::from(self.open.is_some() && !self.is_streamed);
        let parts = self.parts.drain(..self.parts.len() - held);
        parts.filter(|part| part.name.is_some() || part.is_last || !part.arguments.is_empty()).collect()
    }
}
