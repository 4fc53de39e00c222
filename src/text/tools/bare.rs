//! Turns the bare values of a call into a JSON object. Their types come from the tool's schema.

use serde_json::Value;

use super::calls::Calls;
use super::literal::{LiteralReader, Progress, push_escaped};
use crate::text::schema::{Branch, Kinds, Reader};

/// The work on one value, which is done on a thread that writes streams. Past it, the value counts as having no type.
const FUEL: usize = 256 << 10;
/// No text that starts with a letter and is longer than this is a value of JSON's or Python's.
const MAX_WORD_BYTES: usize = "false".len();

/// How far the value that is being read has been passed on.
#[derive(Clone, Debug, Default)]
enum Passing {
    #[default]
    NotYet,
    String,
    Compound(LiteralReader),
    /// A list or an object has ended, and only white space may follow.
    Ended,
    Malformed,
}

#[derive(Clone, Debug, Default)]
pub(super) struct BareArguments {
    tool: String,
    /// The names and the texts of the values so far, and the JSON of each that has been passed on.
    values: Vec<(String, String, Option<String>)>,
    kinds: Option<Kinds>,
    passing: Passing,
    has_members: bool,
}

impl BareArguments {
    pub fn begin(tool: &str, calls: &mut Calls) -> Self {
        calls.add("{");
        Self { tool: tool.to_owned(), ..Self::default() }
    }

    /// Whether `name` is a parameter's, as far as the schema says.
    pub fn may_have(&self, name: &str, calls: &Calls) -> bool {
        let (_, objects) = self.read_schema(calls);
        let is_open = |object: &Branch| {
            let names = object.names();
            names.is_empty()
                || names.contains(&name)
                || object.all("additionalProperties").any(|schema| *schema != false)
        };
        objects.iter().any(is_open)
    }

    pub fn begin_value(&mut self, name: &str, calls: &Calls) {
        let (reader, objects) = self.read_schema(calls);
        let branches = objects.iter().flat_map(|object| member(&reader, object, name));
        self.kinds = branches.map(|branch| branch.kinds).reduce(|a, b| a | b);
        self.passing = Passing::NotYet;
        self.values.push((name.to_owned(), String::new(), None));
    }

    /// A stream gets a value as it comes, once its type is certain. That leaves no second reading if it turns out malformed.
    pub fn add_to_value(&mut self, more: &str, calls: &mut Calls) {
        let (name, text, _) = self.values.last_mut().expect("a value has begun");
        let mut start = text.len();
        *text += more;
        let mut json = String::new();
        if matches!(self.passing, Passing::NotYet) && calls.is_streamed() {
            let kinds = self.kinds.unwrap_or(Kinds::ALL);
            self.passing = match kind_by_start(text) {
                Some(kind) if kinds.overlaps(Kinds::STRING) && (kind == Kinds::STRING || !kinds.overlaps(kind)) => {
                    Passing::String
                }
                Some(kind @ (Kinds::ARRAY | Kinds::OBJECT))
                    if kinds.overlaps(kind) && !kinds.overlaps(Kinds::STRING) =>
                {
                    Passing::Compound(LiteralReader::default())
                }
                _ => return,
            };
            json = key(name, &mut self.has_members);
            json += if matches!(self.passing, Passing::String) { "\"" } else { "" };
            start = 0;
        }
        for character in text[start..].chars() {
            match &mut self.passing {
                Passing::NotYet | Passing::Malformed => break,
                Passing::String => push_escaped(character, &mut json),
                Passing::Compound(reader) => match reader.push(character, &mut json) {
                    Progress::More => {}
                    Progress::Done => self.passing = Passing::Ended,
                    Progress::DoneBefore | Progress::Malformed => self.passing = Passing::Malformed,
                },
                Passing::Ended if character.is_whitespace() => {}
                Passing::Ended => self.passing = Passing::Malformed,
            }
        }
        calls.add(&json);
    }

    /// Says whether the value was sound. One whose type depends on the other values is kept until they have all come.
    pub fn end_value(&mut self, calls: &mut Calls) -> bool {
        let (name, text, _) = self.values.last().expect("a value has begun");
        let (reader, objects) = self.read_schema(calls);
        let mut readings: Vec<_> = objects.iter().map(|object| reading(&reader, object, name, text)).collect();
        readings.dedup();
        let json = match (&self.passing, &readings[..]) {
            (Passing::Compound(_) | Passing::Malformed, _) => return false,
            (Passing::String, _) => Some(Value::from(text.as_str()).to_string()),
            (Passing::Ended, _) => LiteralReader::rewrite(text),
            (Passing::NotYet, [only]) => only.clone(),
            (Passing::NotYet, _) => None,
        };
        match (&self.passing, &json) {
            (Passing::String, _) => calls.add("\""),
            (Passing::NotYet, Some(json)) => calls.add(&(key(name, &mut self.has_members) + json)),
            _ => {}
        }
        self.values.last_mut().expect("a value has begun").2 = json;
        true
    }

    pub fn end(&mut self, calls: &mut Calls) {
        let kept =
            if self.values.iter().all(|(.., json)| json.is_some()) { Vec::new() } else { self.read_kept_values(calls) };
        for ((name, _, passed_on), json) in self.values.iter().zip(kept) {
            if let (None, Some(json)) = (passed_on, json) {
                calls.add(&(key(name, &mut self.has_members) + &json));
            }
        }
        calls.add("}");
        calls.end();
    }

    /// The JSON of all the values, under the first option of the schema that they fit together.
    fn read_kept_values(&self, calls: &Calls) -> Vec<Option<String>> {
        let (reader, objects) = self.read_schema(calls);
        let under = |object| -> Vec<Option<String>> {
            self.values
                .iter()
                .map(|(name, text, json)| json.clone().or_else(|| reading(&reader, object, name, text)))
                .collect()
        };
        let fits = |object| {
            let members = self.values.iter().zip(under(object));
            let members =
                members.filter_map(|((name, ..), json)| Some((name, serde_json::from_str::<Value>(&json?).ok()?)));
            reader.accepts(object, &Value::from_iter(members)) == Ok(true)
        };
        under(objects.iter().find(|&object| fits(object)).unwrap_or(&objects[0]))
    }

    /// The options for all the arguments, of which there is at least one.
    fn read_schema<'c>(&self, calls: &'c Calls) -> (Reader<'c>, Vec<Branch<'c>>) {
        let schema = calls.tool(&self.tool).map_or(&Value::Bool(true), |tool| &tool.parameters);
        let reader = Reader::new(schema, FUEL);
        let objects = reader.branches(&[schema]).ok().filter(|objects| !objects.is_empty());
        (reader, objects.unwrap_or_else(|| vec![Branch::any()]))
    }
}

fn key(name: &str, has_members: &mut bool) -> String {
    format!("{}{}:", if std::mem::replace(has_members, true) { "," } else { "" }, Value::from(name))
}

fn member<'a>(reader: &Reader<'a>, object: &Branch<'a>, name: &str) -> Vec<Branch<'a>> {
    reader.member(object, name).and_then(|schemas| reader.branches(&schemas)).unwrap_or_else(|_| vec![Branch::any()])
}

/// The one type besides a string that a text can have, going by its start. It is `None` while more text could change that.
fn kind_by_start(text: &str) -> Option<Kinds> {
    match text.chars().next()? {
        '[' => Some(Kinds::ARRAY),
        '{' => Some(Kinds::OBJECT),
        _ if text.len() <= MAX_WORD_BYTES || is_short_quotation(text) => None,
        '-' | '0'..='9' => Some(Kinds::NUMBER),
        _ => Some(Kinds::STRING),
    }
}

/// A model may put quotes or spaces around one of an `enum`'s strings, which shows only once the value is whole.
fn is_short_quotation(text: &str) -> bool {
    text.len() <= 64 && text.starts_with(['"', '\'', ' ', '\n'])
}

/// The JSON of one value, or `None` if it is to be left out. Of the ways to read it, that is the first that is valid, or
/// else the first that has the right type.
fn reading<'a>(reader: &Reader<'a>, object: &Branch<'a>, name: &str, text: &str) -> Option<String> {
    let mut branches = member(reader, object, name);
    if branches.is_empty() {
        branches.push(Branch::any());
    }
    let kinds = branches.iter().fold(Kinds::NONE, |kinds, branch| kinds | branch.kinds);
    let as_string = |text: &str| Value::from(text).to_string();
    if text.trim().is_empty() && !kinds.overlaps(Kinds::STRING) {
        return kinds.overlaps(Kinds::NULL).then(|| "null".to_owned());
    }
    let literal = LiteralReader::rewrite(text);
    let is_listed =
        |branch: &Branch<'a>| matches!(reader.constants(branch), Ok(Some(all)) if all.iter().any(|&one| one == text));
    // Where it may be a string, only the way in which a template writes another value makes it one.
    let is_as_templates_write = |json: &&String| !json.starts_with('"') && is_written_by_template(text);
    let first = literal.as_ref().filter(is_as_templates_write).filter(|_| !branches.iter().any(is_listed));
    let later =
        literal.clone().filter(|_| text.len() <= 64 || !kinds.overlaps(Kinds::STRING) || text.starts_with(['[', '{']));
    let trimmed = (text.len() <= 64).then(|| as_string(text.trim()));
    let mut readings: Vec<String> =
        [first.cloned(), Some(as_string(text)), later, trimmed].into_iter().flatten().collect();
    readings.retain(|json| kinds.overlaps(kind_of(json)));
    readings.dedup();
    let is_valid = |json: &&String| {
        let value = serde_json::from_str(json);
        value.is_ok_and(|value| branches.iter().any(|branch| reader.accepts(branch, &value) != Ok(false)))
    };
    let valid = readings.iter().filter(|_| readings.len() > 1).find(is_valid);
    Some(valid.or(readings.first()).cloned().unwrap_or_else(|| as_string(text)))
}

fn is_written_by_template(text: &str) -> bool {
    ["True", "False", "None"].contains(&text)
        || (text.trim() == text && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok())
}

fn kind_of(json: &str) -> Kinds {
    match json.as_bytes()[0] {
        b'"' => Kinds::STRING,
        b'[' => Kinds::ARRAY,
        b'{' => Kinds::OBJECT,
        b't' | b'f' => Kinds::BOOLEAN,
        b'n' => Kinds::NULL,
        _ => Kinds::NUMBER,
    }
}
