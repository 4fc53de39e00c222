//! Writes the rules for the values of a JSON schema. What they allow is valid, or else the schema is refused.
//!
//! Each function gives `None` for a schema that no value fits.

mod arrays;
mod numbers;
mod objects;
mod overlap;
mod parameters;
mod strings;

use std::collections::HashMap;

use serde_json::Value;

use super::lark::literal;
use super::rules::Rules;
use super::{check_size, schema};
use crate::text::schema::{Branch, Keywords, Kinds, Reader, Spelling};

/// Rules may lead to other rules this deep, which bounds llguidance's recursion and ours.
const MAX_DEPTH: usize = 10_000;

type Written = Result<Option<String>, String>;

/// What a value is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    /// Its members come in the schema's order. Its spaces are fixed, because a model that is allowed endless
    /// whitespace sometimes writes it.
    Answer,
    /// Its members come in any order, and the space after a comma or a colon may be left out.
    Arguments,
}

impl Layout {
    /// The terminal of a comma or a colon.
    pub fn punctuation(self, mark: char) -> String {
        format!("/{mark} {}/", if self == Self::Arguments { "?" } else { "" })
    }
}

/// The rule for a JSON value of `schema`.
pub(super) fn value(rules: &mut Rules, schema: &Value, layout: Layout) -> Result<String, String> {
    write(rules, schema, layout, |writer| writer.value(&[schema]))
}

/// The rule for the `<parameter=…>` elements of an object of `schema`, from after the first `<` through `</function>`.
pub(super) fn parameters(rules: &mut Rules, schema: &Value) -> Result<String, String> {
    write(rules, schema, Layout::Arguments, |writer| writer.parameters(schema))
}

fn write<'a>(
    rules: &mut Rules,
    root: &'a Value,
    layout: Layout,
    start: impl FnOnce(&mut Writer<'a, '_>) -> Written,
) -> Result<String, String> {
    check_size(root.to_string().len())?;
    let reader = Reader::new(root, rules.fuel);
    let mut writer = Writer { reader, rules, layout, written: HashMap::new(), patterns: HashMap::new(), depth: 0 };
    let rule = start(&mut writer);
    writer.rules.fuel = writer.reader.fuel_left();
    rule?.ok_or_else(|| "no text can satisfy the schema".to_owned())
}

/// A branch, by the addresses of its parts.
type BranchKey = (Kinds, Vec<*const Keywords>, Vec<*const Value>);

struct Writer<'a, 'r> {
    reader: Reader<'a>,
    rules: &'r mut Rules,
    layout: Layout,
    written: HashMap<BranchKey, Option<String>>,
    /// The terminal of each pattern.
    patterns: HashMap<(String, Spelling), String>,
    depth: usize,
}

impl<'a> Writer<'a, '_> {
    fn value(&mut self, schemas: &[&'a Value]) -> Written {
        let mut options = Vec::new();
        for branch in self.reader.branches(schemas)? {
            options.extend(self.branch(&branch)?);
        }
        if options.len() == 1 { Ok(options.pop()) } else { self.rules.one_of(options) }
    }

    /// The rule has its name before its parts are written, so that they can lead back to it.
    fn branch(&mut self, branch: &Branch<'a>) -> Written {
        let keywords = branch.keywords.iter().map(|&keywords| keywords as *const Keywords).collect();
        let key = (branch.kinds, keywords, branch.excluded.iter().map(|&schema| schema as *const Value).collect());
        if let Some(written) = self.written.get(&key) {
            return Ok(written.clone());
        }
        let name = self.rules.reserve();
        self.written.insert(key.clone(), Some(name.clone()));
        let options = self.nested(1, |writer| writer.options(branch))?;
        if options.is_empty() {
            let nothing = self.rules.regex(r"[^\s\S]")?;
            self.rules.define(&name, &nothing)?;
            self.written.insert(key, None);
            return Ok(None);
        }
        self.rules.define(&name, &options.join(" | "))?;
        Ok(Some(name))
    }

    fn nested<T>(&mut self, levels: usize, write: impl FnOnce(&mut Self) -> Result<T, String>) -> Result<T, String> {
        self.depth += levels;
        if self.depth > MAX_DEPTH {
            return Err(format!("it is too deep: its definitions have over {MAX_DEPTH} levels in all"));
        }
        let written = write(self);
        self.depth -= levels;
        written
    }

    fn options(&mut self, branch: &Branch<'a>) -> Result<Vec<String>, String> {
        refuse_unread(branch)?;
        if let Some(constants) = self.reader.constants(branch)? {
            return Ok(Vec::from_iter(self.constants(&constants)?));
        }
        let mut options = Vec::from_iter(self.constants(&self.words(branch)?)?);
        options.extend(self.number(branch)?);
        options.extend(self.json_string(branch)?);
        options.extend(self.array(branch)?);
        options.extend(self.json_object(branch)?);
        Ok(options)
    }

    /// Those of `null`, `true` and `false` that fit.
    fn words(&self, branch: &Branch<'a>) -> Result<Vec<&'a Value>, String> {
        let mut words = Vec::new();
        for word in [&Value::Null, &Value::Bool(true), &Value::Bool(false)] {
            words.extend(self.reader.accepts(branch, word)?.then_some(word));
        }
        Ok(words)
    }

    /// As one terminal they are one item for the parser, however many they are.
    fn constants(&mut self, constants: &[&Value]) -> Written {
        let spellings: Vec<String> =
            constants.iter().map(|constant| self.constant(constant)).collect::<Result<_, _>>()?;
        (!spellings.is_empty()).then(|| self.rules.terminal(&spellings.join(" | "))).transpose()
    }

    fn constant(&self, constant: &Value) -> Result<String, String> {
        let comma = format!(" {} ", self.layout.punctuation(','));
        let colon = self.layout.punctuation(':');
        match constant {
            Value::Array(items) => {
                let items: Vec<String> = items.iter().map(|item| self.constant(item)).collect::<Result<_, _>>()?;
                Ok(format!(r#""[" {} "]""#, items.join(&comma)))
            }
            Value::Object(members) => {
                let member = |(name, value): (&String, &Value)| {
                    Ok(format!(
                        "{} {colon} {}",
                        literal(&Value::from(name.as_str()).to_string()),
                        self.constant(value)?
                    ))
                };
                let members: Vec<String> = members.iter().map(member).collect::<Result<_, String>>()?;
                Ok(format!(r#""{{" {} "}}""#, members.join(&comma)))
            }
            // An integer of 64 bits is written out digit for digit. A longer one was rounded when it was read.
            Value::Number(number) if number.is_f64() => {
                schema::check_constant(constant)?;
                Ok(numbers::spellings(number.as_f64().unwrap_or_default()))
            }
            other => Ok(literal(&other.to_string())),
        }
    }
}

fn refuse_unread(branch: &Branch) -> Result<(), String> {
    match branch.unread_keyword(branch.kinds) {
        Some(keyword) => Err(format!("the keyword {keyword} cannot be enforced")),
        None => Ok(()),
    }
}
