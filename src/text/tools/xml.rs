//! A call as Qwen3.5 writes it, with an element for the function and one for each parameter.
//!
//! A value is bare text and may hold tags itself. Under a grammar it ends at the first [`VALUE_END`]. Otherwise it ends at
//! a closing tag that another of the format's tags follows, or where a model that left the closing tag out goes on.

use std::collections::HashSet;

use super::bare::BareArguments;
use super::calls::{Body, Calls};
use super::{CLOSE, FUNCTION, OPEN, VALUE_END};

const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";
const FUNCTION_END: &str = "</function>";
const MAX_NAME_BYTES: usize = 1024;
/// More white space than this between two tags is a part of a value.
const MAX_GAP_BYTES: usize = 256;

/// Whether some text starts with something. That is open for as long as more text could decide it.
#[derive(Clone, Copy, PartialEq)]
enum Found<T> {
    Yes(T),
    Open,
    No,
}

/// The text that has not been read, and whether any more will come.
#[derive(Clone, Copy)]
struct Rest<'t> {
    text: &'t str,
    is_last: bool,
}

impl<'t> Rest<'t> {
    fn skip(self, len: usize) -> Self {
        Self { text: &self.text[len..], ..self }
    }

    fn after_gap(self) -> Self {
        let gap = self.text.bytes().take(MAX_GAP_BYTES).take_while(u8::is_ascii_whitespace).count();
        self.skip(gap)
    }

    fn open<T>(self) -> Found<T> {
        if self.is_last { Found::No } else { Found::Open }
    }

    /// The first of `tags` that it starts with, and what follows that.
    fn tag(self, tags: &[&'static str]) -> Found<(&'static str, Self)> {
        match tags.iter().find(|tag| self.text.starts_with(**tag)) {
            Some(tag) => Found::Yes((tag, self.skip(tag.len()))),
            None if tags.iter().any(|tag| tag.starts_with(self.text)) => self.open(),
            None => Found::No,
        }
    }

    /// The name before `end`, and what follows that.
    fn name(self, end: &str) -> Found<(&'t str, Self)> {
        let head = &self.text[..self.text.floor_char_boundary(MAX_NAME_BYTES)];
        match head.find(end) {
            Some(len) => Found::Yes((&head[..len], self.skip(len + end.len()))),
            None if self.text.len() < MAX_NAME_BYTES => self.open(),
            None => Found::No,
        }
    }

    fn is_at_end(self) -> bool {
        self.is_last && self.text.is_empty()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Place {
    #[default]
    BeforeFunction,
    BetweenParameters,
    /// Where one line break may come that is no part of the value.
    BeforeValue,
    Value,
}

#[derive(Clone, Debug, Default)]
pub(super) struct XmlCall {
    place: Place,
    arguments: BareArguments,
    names: HashSet<String>,
    /// How much of the unread text has been searched for the value's end.
    searched: usize,
    /// Where in that text the call seemed to end with the value still open. A later closing tag shows that it did not.
    seeming_end: Option<usize>,
    has_called: bool,
}

impl XmlCall {
    /// Reads on from the start of `text`, and gives how much of it has been used. The rest must be given again.
    /// `is_last` says that no more will come, and `is_cut_off` that the model had not ended its turn then.
    pub fn read(&mut self, text: &str, is_last: bool, is_cut_off: bool, calls: &mut Calls) -> (usize, Body) {
        let mut rest = Rest { text, is_last };
        loop {
            let next = match self.place {
                Place::BeforeFunction => self.function(rest, calls),
                Place::BetweenParameters => self.parameter(rest, is_cut_off, calls),
                Place::BeforeValue if rest.text.is_empty() && !is_last => Found::Open,
                Place::BeforeValue => {
                    self.place = Place::Value;
                    Found::Yes(rest.skip(usize::from(rest.text.starts_with('\n'))))
                }
                Place::Value => self.value(rest, is_cut_off, calls),
            };
            let used = text.len() - rest.text.len();
            match next {
                Found::Yes(after) => rest = after,
                Found::Open => return (used, Body::Open),
                Found::No if self.has_called && self.place == Place::BeforeFunction => return (used, Body::Ended),
                Found::No => return (used, Body::Malformed),
            }
        }
    }

    fn function<'t>(&mut self, rest: Rest<'t>, calls: &mut Calls) -> Found<Rest<'t>> {
        rest.after_gap().tag(&[FUNCTION]).and(|(_, rest)| rest.name(">")).and(|(name, rest)| {
            let name = unquoted(name);
            if !calls.begin(name) {
                return Found::No;
            }
            *self = Self {
                place: Place::BetweenParameters,
                arguments: BareArguments::begin(name, calls),
                ..Self::default()
            };
            Found::Yes(rest)
        })
    }

    fn parameter<'t>(&mut self, rest: Rest<'t>, is_cut_off: bool, calls: &mut Calls) -> Found<Rest<'t>> {
        let rest = rest.after_gap();
        if rest.is_at_end() && !is_cut_off && !self.names.is_empty() {
            return self.end_function(rest, calls);
        }
        rest.tag(&[PARAMETER, FUNCTION_END, CLOSE]).and(|(tag, after)| match tag {
            PARAMETER => after.name(if calls.is_enforced() { ">\n" } else { ">" }).and(|(name, after)| {
                self.place = if calls.is_enforced() { Place::Value } else { Place::BeforeValue };
                let name = if calls.is_enforced() { name } else { unquoted(name) };
                self.names.insert(name.to_owned());
                self.arguments.begin_value(name, calls);
                Found::Yes(after)
            }),
            FUNCTION_END => self.end_function(after, calls),
            _ => self.end_function(rest, calls),
        })
    }

    fn end_function<'t>(&mut self, rest: Rest<'t>, calls: &mut Calls) -> Found<Rest<'t>> {
        self.arguments.end(calls);
        self.place = Place::BeforeFunction;
        self.has_called = true;
        Found::Yes(rest)
    }

    /// Passes on as much of the value as is certain. It is `Open` only if that is nothing.
    fn value<'t>(&mut self, rest: Rest<'t>, is_cut_off: bool, calls: &mut Calls) -> Found<Rest<'t>> {
        while let Some(offset) = rest.text[self.searched..].find(['\n', '<']) {
            let at = self.searched + offset;
            self.searched = at;
            match self.value_end(rest.skip(at), calls) {
                Found::Yes(ValueEnd::Closed(after)) => return self.end_value(&rest.text[..at], after, calls),
                Found::Yes(ValueEnd::NextCall) => return self.end_at_seeming_end(rest, calls),
                Found::Yes(ValueEnd::Seeming) => _ = self.seeming_end.get_or_insert(at),
                Found::Open => return self.pass_on(rest, calls),
                Found::No => {}
            }
            self.searched += 1;
        }
        self.searched = rest.text.len();
        match self.seeming_end {
            Some(_) if rest.is_last && !is_cut_off => self.end_at_seeming_end(rest, calls),
            _ => self.pass_on(rest, calls),
        }
    }

    fn pass_on<'t>(&mut self, rest: Rest<'t>, calls: &mut Calls) -> Found<Rest<'t>> {
        let len = self.seeming_end.unwrap_or(self.searched);
        if len == 0 {
            return rest.open();
        }
        self.arguments.add_to_value(&rest.text[..len], calls);
        self.searched -= len;
        self.seeming_end = self.seeming_end.map(|_| 0);
        Found::Yes(rest.skip(len))
    }

    fn end_at_seeming_end<'t>(&mut self, rest: Rest<'t>, calls: &mut Calls) -> Found<Rest<'t>> {
        let at = self.seeming_end.unwrap_or_default();
        self.end_value(&rest.text[..at], rest.skip(at), calls)
    }

    fn end_value<'t>(&mut self, text: &str, after: Rest<'t>, calls: &mut Calls) -> Found<Rest<'t>> {
        self.arguments.add_to_value(text, calls);
        self.searched = 0;
        self.seeming_end = None;
        self.place = Place::BetweenParameters;
        if self.arguments.end_value(calls) { Found::Yes(after) } else { Found::No }
    }

    /// Whether the value ends where `rest` starts.
    fn value_end<'t>(&self, rest: Rest<'t>, calls: &Calls) -> Found<ValueEnd<'t>> {
        if calls.is_enforced() {
            return rest.tag(&[VALUE_END]).and(|_| Found::Yes(ValueEnd::Closed(rest.skip(VALUE_END.len() - 1))));
        }
        let starts_line = rest.text.starts_with('\n');
        let tags = [PARAMETER_END, FUNCTION_END, PARAMETER, OPEN];
        rest.skip(starts_line.into()).tag(&tags).and(|(tag, after)| match tag {
            PARAMETER_END if after.after_gap().is_at_end() => Found::Yes(ValueEnd::Closed(after)),
            PARAMETER_END => {
                after.after_gap().tag(&[PARAMETER, FUNCTION_END, CLOSE]).and(|_| Found::Yes(ValueEnd::Closed(after)))
            }
            FUNCTION_END if after.after_gap().is_at_end() => Found::Yes(ValueEnd::Seeming),
            FUNCTION_END => after.after_gap().tag(&[CLOSE]).and(|_| Found::Yes(ValueEnd::Seeming)),
            OPEN if self.seeming_end.is_some() => Found::Yes(ValueEnd::NextCall),
            PARAMETER if starts_line && self.seeming_end.is_none() => after.name(">").and(|(name, _)| {
                let is_next = !self.names.contains(name) && self.arguments.may_have(name, calls);
                if is_next { Found::Yes(ValueEnd::Closed(rest)) } else { Found::No }
            }),
            _ => Found::No,
        })
    }
}

fn unquoted(name: &str) -> &str {
    name.strip_prefix('"').and_then(|name| name.strip_suffix('"')).unwrap_or(name)
}

enum ValueEnd<'t> {
    /// With what follows it.
    Closed(Rest<'t>),
    /// The function's closing tags, which may be the call's end or a part of the value.
    Seeming,
    /// Another call begins after those.
    NextCall,
}

impl<T> Found<T> {
    fn and<U>(self, next: impl FnOnce(T) -> Found<U>) -> Found<U> {
        match self {
            Self::Yes(found) => next(found),
            Self::Open => Found::Open,
            Self::No => Found::No,
        }
    }
}
