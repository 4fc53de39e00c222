//! The one reading of a JSON schema, which the grammars and the parser of calls share.
//!
//! A value's schemas are expanded into [`Branch`]es, one for each way through their `$ref`s, `allOf`s, `anyOf`s and
//! `oneOf`s. That happens one value at a time, so a recursive schema needs no special care.

mod formats;
mod kinds;
mod pattern;
mod validate;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{HashMap, HashSet};

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

pub(super) use self::kinds::Kinds;
pub(super) use self::pattern::{Pattern, Spelling};
pub(super) use self::validate::{are_equal, is_multiple};

/// The `$ref`s and applicators that may lead from a value's schema to its keywords.
const MAX_DEPTH: usize = 128;
/// A unit of fuel is about one keyword that is read or copied.
const BRANCH_FUEL: usize = 8;

pub(super) const NUMBER_KEYWORDS: &[&str] =
    &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const STRING_KEYWORDS: &[&str] = &["minLength", "maxLength", "pattern", "format"];
const ARRAY_KEYWORDS: &[&str] = &["items", "additionalItems", "prefixItems", "minItems", "maxItems"];
#[rustfmt::skip]
const OBJECT_KEYWORDS: &[&str] = &[
    "properties", "additionalProperties", "patternProperties", "propertyNames", "required", "minProperties", "maxProperties",
];
/// The assertions that are not read, each with the kinds of value that it is about.
const UNREAD_KEYWORDS: [(&str, Kinds); 10] = [
    ("uniqueItems", Kinds::ARRAY),
    ("contains", Kinds::ARRAY),
    ("unevaluatedItems", Kinds::ARRAY),
    ("dependentRequired", Kinds::OBJECT),
    ("dependentSchemas", Kinds::OBJECT),
    ("dependencies", Kinds::OBJECT),
    ("unevaluatedProperties", Kinds::OBJECT),
    ("if", Kinds::ALL),
    ("$dynamicRef", Kinds::ALL),
    ("$recursiveRef", Kinds::ALL),
];

pub(super) type Keywords = Map<String, Value>;

/// A value fits it if it is of its `kinds`, meets all its `keywords`, and fits none of the schemas that are `excluded`.
#[derive(Clone, Debug)]
pub(super) struct Branch<'a> {
    pub kinds: Kinds,
    pub keywords: Vec<&'a Keywords>,
    /// Each `not`, and the other options of each `oneOf`.
    pub excluded: Vec<&'a Value>,
}

impl<'a> Branch<'a> {
    pub fn any() -> Self {
        Self { kinds: Kinds::ALL, keywords: Vec::new(), excluded: Vec::new() }
    }

    /// Every value of one keyword.
    pub fn all(&self, keyword: &'static str) -> impl Iterator<Item = &'a Value> + Clone {
        self.keywords.iter().filter_map(move |keywords| keywords.get(keyword))
    }

    pub fn has_any(&self, keywords: &[&str]) -> bool {
        self.keywords.iter().any(|own| keywords.iter().any(|keyword| own.contains_key(*keyword)))
    }

    /// Whether any value of these `kinds` fits.
    pub fn has_every(&self, kinds: Kinds) -> bool {
        let groups =
            [(Kinds::NUMBER, NUMBER_KEYWORDS), (Kinds::ARRAY, ARRAY_KEYWORDS), (Kinds::OBJECT, OBJECT_KEYWORDS)];
        let limits_strings = self.counts("minLength", "maxLength") != (0, None) || self.patterns().next().is_some();
        let is_limited = groups.iter().any(|(about, keywords)| about.overlaps(kinds) && self.has_any(keywords))
            || (kinds.overlaps(Kinds::STRING) && limits_strings)
            || self.has_any(&["const", "enum"])
            || self.unread_keyword(kinds).is_some();
        self.kinds & kinds == kinds && self.excluded.is_empty() && !is_limited
    }

    /// The tightest of two bounds on a count, such as `minItems` and `maxItems`.
    pub fn counts(&self, min: &'static str, max: &'static str) -> (usize, Option<usize>) {
        let values = |keyword| self.all(keyword).filter_map(Value::as_f64).map(|count| count as usize);
        (values(min).max().unwrap_or(0), values(max).min())
    }

    /// The names under `properties` in their order, and then the other required ones.
    pub fn names(&self) -> Vec<&'a str> {
        let declared = self.all("properties").filter_map(Value::as_object).flat_map(Map::keys).map(String::as_str);
        let mut seen = HashSet::new();
        declared.chain(self.required()).filter(|name| seen.insert(*name)).collect()
    }

    pub fn required(&self) -> impl Iterator<Item = &'a str> {
        self.all("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str)
    }

    /// How many of an array's first items have schemas of their own.
    pub fn prefix_len(&self) -> usize {
        self.keywords.iter().map(|keywords| split_items(keywords).0.len()).max().unwrap_or(0)
    }

    pub fn item(&self, position: usize) -> Vec<&'a Value> {
        let split = self.keywords.iter().map(|keywords| split_items(keywords));
        split.filter_map(|(prefix, rest)| prefix.get(position).or(rest)).collect()
    }

    /// A keyword that asserts something of these `kinds`, and that this reading does not cover.
    pub fn unread_keyword(&self, kinds: Kinds) -> Option<&'static str> {
        let asserts = |keyword, value: &Value| match keyword {
            "uniqueItems" => *value == true && self.counts("minItems", "maxItems").1.is_none_or(|max| max > 1),
            _ => *value != true,
        };
        let about_kinds = UNREAD_KEYWORDS.into_iter().filter(|(_, about)| about.overlaps(kinds));
        about_kinds.map(|(keyword, _)| keyword).find(|&keyword| self.all(keyword).any(|value| asserts(keyword, value)))
    }

    fn size(&self) -> usize {
        BRANCH_FUEL + self.keywords.len() + self.excluded.len()
    }
}

/// The schemas of an array's first items, and that of the rest. Drafts before 2020 have a list under `items`.
fn split_items(keywords: &Keywords) -> (&[Value], Option<&Value>) {
    match (keywords.get("items"), keywords.get("prefixItems")) {
        (Some(Value::Array(prefix)), _) => (prefix, keywords.get("additionalItems")),
        (rest, Some(Value::Array(prefix))) => (prefix, rest),
        (rest, _) => (&[], rest),
    }
}

/// Reads one document, within a limit on its work. Every error is a sentence about the schema.
pub(super) struct Reader<'a> {
    root: &'a Value,
    fuel: Cell<usize>,
    /// The subschemas that have an `$id` or an `$anchor`, with that name.
    named: OnceCell<Vec<(&'a str, &'a Value)>>,
    matchers: RefCell<HashMap<&'a str, pattern::Matcher>>,
    /// How many validations are under way, one inside the other.
    nesting: Cell<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(root: &'a Value, fuel: usize) -> Self {
        Self { root, fuel: fuel.into(), named: OnceCell::new(), matchers: RefCell::default(), nesting: Cell::new(0) }
    }

    pub fn fuel_left(&self) -> usize {
        self.fuel.get()
    }

    pub fn spend(&self, fuel: usize) -> Result<(), String> {
        let left = self.fuel.get().checked_sub(fuel);
        self.fuel.set(left.unwrap_or(0));
        let cause = "it is too complex: its subschemas are too many, once $ref, allOf, anyOf and oneOf are expanded";
        left.map(drop).ok_or_else(|| cause.to_owned())
    }

    /// The ways to fit all of `schemas`. There are none if no type is left.
    pub fn branches(&self, schemas: &[&'a Value]) -> Result<Vec<Branch<'a>>, String> {
        schemas.iter().try_fold(vec![Branch::any()], |branches, schema| self.narrow(branches, schema, 0))
    }

    /// The schemas of one member of an object.
    pub fn member(&self, object: &Branch<'a>, name: &str) -> Result<Vec<&'a Value>, String> {
        self.spend(object.size())?;
        let mut schemas = Vec::new();
        for keywords in &object.keywords {
            let before = schemas.len();
            schemas.extend(keywords.get("properties").and_then(|properties| properties.get(name)));
            for (pattern, schema) in keywords.get("patternProperties").and_then(Value::as_object).into_iter().flatten()
            {
                schemas.extend(self.matches(pattern, name)?.then_some(schema));
            }
            if schemas.len() == before {
                schemas.extend(keywords.get("additionalProperties"));
            }
        }
        if !self.accepts_all(&Vec::from_iter(object.all("propertyNames")), &name.into())? {
            schemas.push(&Value::Bool(false));
        }
        Ok(schemas)
    }

    fn narrow(
        &self,
        mut branches: Vec<Branch<'a>>,
        schema: &'a Value,
        depth: usize,
    ) -> Result<Vec<Branch<'a>>, String> {
        let keywords = match schema {
            Value::Bool(is_open) => return Ok(if *is_open { branches } else { Vec::new() }),
            Value::Object(keywords) => keywords,
            _ => return Err("a schema must be an object or a boolean".into()),
        };
        if depth > MAX_DEPTH {
            return Err("it is too deep, or has a circular $ref that leads to no value".into());
        }
        self.spend(keywords.len() + branches.iter().map(Branch::size).sum::<usize>())?;
        let kinds = Kinds::of_schema(keywords)?;
        let has_assertions = keywords.keys().any(|keyword| is_assertion(keyword));
        branches.retain_mut(|branch| {
            branch.kinds = branch.kinds & kinds;
            if has_assertions && !branch.keywords.iter().any(|known| std::ptr::eq(*known, keywords)) {
                branch.keywords.push(keywords);
            }
            branch.excluded.extend(keywords.get("not"));
            branch.kinds != Kinds::NONE
        });
        if let Some(reference) = keywords.get("$ref") {
            let reference = reference.as_str().ok_or("$ref must be a string")?;
            branches = self.narrow(branches, self.target(reference)?, depth + 1)?;
        }
        for part in list(keywords, "allOf")?.unwrap_or_default() {
            branches = self.narrow(branches, part, depth + 1)?;
        }
        for (keyword, is_exclusive) in [("anyOf", false), ("oneOf", true)] {
            if let Some(options) = list(keywords, keyword)? {
                branches = self.narrow_to_one_of(&branches, options, is_exclusive, depth + 1)?;
            }
        }
        Ok(branches)
    }

    fn narrow_to_one_of(
        &self,
        branches: &[Branch<'a>],
        options: &'a [Value],
        is_exclusive: bool,
        depth: usize,
    ) -> Result<Vec<Branch<'a>>, String> {
        // A list of labelled constants can be long, and its options exclude each other as they are.
        let constants: HashSet<&Value> = options.iter().filter_map(|option| option.get("const")).collect();
        let is_exclusive = is_exclusive && constants.len() < options.len();
        let mut union = Vec::new();
        for option in options {
            self.spend(branches.iter().map(Branch::size).sum())?;
            for mut branch in self.narrow(branches.to_vec(), option, depth)? {
                if is_exclusive {
                    self.spend(options.len())?;
                    branch.excluded.extend(options.iter().filter(|other| !std::ptr::eq(*other, option)));
                }
                union.push(branch);
            }
        }
        Ok(union)
    }

    /// A pointer is followed from the document that the reference names, or else from the root or any named subschema.
    fn target(&self, reference: &str) -> Result<&'a Value, String> {
        self.spend(reference.len() / BRANCH_FUEL)?;
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let fragment = percent_decode_str(fragment).decode_utf8_lossy();
        if let Some(target) = self.root.pointer(&fragment).filter(|_| document.is_empty()) {
            return Ok(target);
        }
        let named = self.named.get_or_init(|| named_subschemas(self.root));
        self.spend(named.len())?;
        let found = named.iter().find_map(|&(name, schema)| {
            if !fragment.is_empty() && !fragment.starts_with('/') {
                return (name.trim_start_matches('#') == fragment).then_some(schema);
            }
            schema.pointer(&fragment).filter(|_| document.is_empty() || last_segment(name) == last_segment(document))
        });
        found.ok_or_else(|| format!("$ref {reference:?} does not exist in the schema"))
    }
}

fn is_assertion(keyword: &str) -> bool {
    let read = [&["const", "enum"], NUMBER_KEYWORDS, STRING_KEYWORDS, ARRAY_KEYWORDS, OBJECT_KEYWORDS];
    read.iter().any(|group| group.contains(&keyword)) || UNREAD_KEYWORDS.iter().any(|(unread, _)| *unread == keyword)
}

fn list<'a>(keywords: &'a Keywords, keyword: &str) -> Result<Option<&'a [Value]>, String> {
    let as_list =
        |value: &'a Value| value.as_array().map(Vec::as_slice).ok_or_else(|| format!("{keyword} must be a list"));
    keywords.get(keyword).map(as_list).transpose()
}

fn named_subschemas(root: &Value) -> Vec<(&str, &Value)> {
    let mut named = Vec::new();
    let mut pending = vec![root];
    while let Some(value) = pending.pop() {
        named.extend(["$id", "id", "$anchor"].iter().filter_map(|key| Some((value[key].as_str()?, value))));
        pending.extend(value.as_array().into_iter().flatten());
        pending.extend(value.as_object().into_iter().flat_map(Map::values));
    }
    named
}

fn last_segment(uri: &str) -> &str {
    uri.trim_end_matches('#').rsplit('/').next().unwrap_or(uri)
}
