//! Calls as JSON objects with a `name` and `arguments`: one, several in a row, or a list of them.

use super::calls::{Body, Calls};
use super::literal::{LiteralReader, Progress};

/// A key or a name is never this long.
const MAX_NAME_BYTES: usize = 1024;

#[derive(Clone, Debug, Default)]
enum Place {
    /// Before an object, or between two.
    #[default]
    Outside,
    BeforeKey,
    Key(LiteralReader),
    BeforeColon,
    Value(LiteralReader),
}

#[derive(Clone, Debug, Default)]
pub(super) struct JsonCalls {
    place: Place,
    key: String,
    /// The JSON of the key or the value that is being read, as far as it has not been passed on.
    json: String,
    name: Option<String>,
    /// Arguments that came before the name, or inside a string.
    arguments: Option<String>,
    is_passing_on: bool,
    /// Whether this object's call has been made.
    has_ended: bool,
    has_other_keys: bool,
    has_called: bool,
}

impl JsonCalls {
    /// Reads on from the start of `text`, and gives how much of it belongs to the calls.
    pub fn read(&mut self, text: &str, calls: &mut Calls) -> (usize, Body) {
        let mut characters = text.char_indices().peekable();
        let mut ending = (text.len(), Body::Open);
        while let Some(&(at, character)) = characters.peek() {
            match self.push(character, calls) {
                Progress::More | Progress::Done => _ = characters.next(),
                Progress::DoneBefore => {}
                Progress::Malformed => {
                    ending = (at, self.ending());
                    break;
                }
            }
        }
        self.pass_on(calls);
        ending
    }

    /// A call whose arguments are whole stands, even if its object lacks the last brace.
    pub fn ending(&self) -> Body {
        let is_whole = self.has_ended || (self.has_called && matches!(self.place, Place::Outside));
        if is_whole { Body::Ended } else { Body::Malformed }
    }

    fn push(&mut self, character: char, calls: &mut Calls) -> Progress {
        match (&mut self.place, character) {
            (Place::Key(_), _) if self.json.len() > MAX_NAME_BYTES => return Progress::Malformed,
            (Place::Key(reader), _) => match reader.push(character, &mut self.json) {
                Progress::Done => {
                    self.key = std::mem::take(&mut self.json);
                    self.place = Place::BeforeColon;
                }
                other => return other,
            },
            (Place::Value(reader), _) => {
                let progress = reader.push(character, &mut self.json);
                let is_sound = match progress {
                    Progress::More => self.begin_if_due(calls),
                    Progress::Done | Progress::DoneBefore => self.end_value(calls),
                    Progress::Malformed => false,
                };
                return if is_sound { progress } else { Progress::Malformed };
            }
            _ if character.is_whitespace() => {}
            (Place::Outside, '{') => {
                *self = Self { place: Place::BeforeKey, has_called: self.has_called, ..Self::default() }
            }
            (Place::Outside, '[' | ']' | ',' | ';') | (Place::BeforeKey, ',') => {}
            (Place::Outside, '}') if self.has_called => {}
            (Place::BeforeKey, '"' | '\'') => {
                self.place = Place::Key(LiteralReader::default());
                return Progress::DoneBefore;
            }
            (Place::BeforeKey, '}') => {
                if !self.has_ended && !self.call_without_arguments(calls) {
                    return Progress::Malformed;
                }
                self.place = Place::Outside;
            }
            (Place::BeforeKey, ']') if self.has_ended => self.place = Place::Outside,
            (Place::BeforeColon, ':') => self.place = Place::Value(LiteralReader::default()),
            _ => return Progress::Malformed,
        }
        Progress::More
    }

    fn is_at_arguments(&self) -> bool {
        [r#""arguments""#, r#""parameters""#].contains(&self.key.as_str()) && !self.has_ended
    }

    /// Says whether all is well.
    fn begin_if_due(&mut self, calls: &mut Calls) -> bool {
        let is_due = self.json == "{" && self.is_at_arguments() && !self.is_passing_on;
        let Some(name) = self.name.as_ref().filter(|_| is_due) else { return true };
        self.is_passing_on = calls.begin(name);
        self.is_passing_on
    }

    fn pass_on(&mut self, calls: &mut Calls) {
        if self.is_passing_on {
            calls.add(&std::mem::take(&mut self.json));
        }
    }

    /// Says whether all is well.
    fn end_value(&mut self, calls: &mut Calls) -> bool {
        self.place = Place::BeforeKey;
        self.pass_on(calls);
        let json = std::mem::take(&mut self.json);
        if std::mem::take(&mut self.is_passing_on) {
            self.end_call(calls);
        } else if self.is_at_arguments() {
            let unquoted =
                serde_json::from_str::<Option<String>>(&json).map(|text| text.filter(|text| !text.is_empty()));
            let json = unquoted.map_or(Some(json), |text| LiteralReader::rewrite(text.as_deref().unwrap_or("{}")));
            self.arguments = json.filter(|json| json.starts_with('{'));
            if self.arguments.is_none() {
                return false;
            }
        } else if self.key == r#""name""# {
            self.name = serde_json::from_str(&json).ok();
        } else {
            self.has_other_keys = true;
        }
        match self.arguments.take_if(|_| self.name.is_some()) {
            Some(arguments) => self.call(&arguments, calls),
            None => true,
        }
    }

    /// Any object may have a name, so that alone makes a call only of a tool that was offered.
    fn call_without_arguments(&mut self, calls: &mut Calls) -> bool {
        let is_call = self.name.as_ref().is_some_and(|name| calls.is_tagged() || calls.tool(name).is_some());
        is_call && !self.has_other_keys && self.call("{}", calls)
    }

    fn call(&mut self, arguments: &str, calls: &mut Calls) -> bool {
        if !self.name.as_ref().is_some_and(|name| calls.begin(name)) {
            return false;
        }
        calls.add(arguments);
        self.end_call(calls);
        true
    }

    fn end_call(&mut self, calls: &mut Calls) {
        calls.end();
        self.has_ended = true;
        self.has_called = true;
    }
}
