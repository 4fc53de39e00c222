//! Estimates what llguidance builds from a JSON schema.
//!
//! A `$ref` that stands alone is compiled once. Beside other keywords it is copied in, and keywords beside an `anyOf`
//! are copied into each option, so a small schema can expand exponentially. This walk expands a schema in the same way,
//! but only counts.

use std::collections::{BTreeSet, HashSet};

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use super::{Work, regex_cost, schema};

const CAUSE: &str = "its subschemas, once $ref, allOf, anyOf and oneOf are expanded,";
const SUBSCHEMA_WORK: usize = 128;
/// llguidance checks that each pattern can match, and each pair of `patternProperties` that they cannot both.
const PATTERN_WORK: usize = 2 << 10;
/// A string with two constraints gets a search for a text that meets both, which can take milliseconds.
const SEARCH_WORK: usize = 32 << 10;
/// The depth of one definition, with all that is copied into it.
const MAX_DEPTH: usize = 512;
/// The sum of the definitions' depths, which bounds llguidance's recursion through references.
const MAX_TOTAL_DEPTH: usize = 10_000;
/// Any optional property may come next, so each mask's work grows with the square of their number.
const MAX_OPTIONAL_PROPERTIES: usize = 2_000;

const APPLICATORS: &[&str] = &["$ref", "allOf", "anyOf", "oneOf", "const", "enum"];
#[rustfmt::skip]
const ASSERTIONS: &[&str] = &[
    "type", "items", "additionalItems", "prefixItems", "minItems", "maxItems", "properties", "additionalProperties",
    "patternProperties", "required", "minProperties", "maxProperties", "minLength", "maxLength", "pattern", "format",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
];
/// The keywords that llguidance skips. One that it does not know makes it copy a `$ref` beside it.
#[rustfmt::skip]
const ANNOTATIONS: &[&str] = &[
    "$anchor", "$defs", "definitions", "$schema", "$id", "id", "$comment", "title", "description", "default",
    "readOnly", "writeOnly", "examples", "contentMediaType", "contentEncoding", "x-guidance",
];

type Keywords = Map<String, Value>;

pub fn check(root: &Value, work: &mut Work) -> Result<(), String> {
    let mut walk = Walk {
        root,
        named: Vec::new(),
        pending: vec![root],
        defined: HashSet::new(),
        checked_patterns: HashSet::new(),
        depth: 0,
        work,
    };
    walk.find_named(root);
    for separator in values(root.get("x-guidance")).filter_map(Value::as_str) {
        walk.patterns(vec![separator], 1)?;
    }
    let mut total_depth = 0;
    while let Some(definition) = walk.pending.pop() {
        walk.depth = 0;
        walk.visit(Intersection::default(), &[definition], 1, 1)?;
        total_depth += walk.depth;
        if total_depth > MAX_TOTAL_DEPTH {
            return Err(format!("it is too deep: its definitions have over {MAX_TOTAL_DEPTH} levels in all"));
        }
    }
    Ok(())
}

/// All the subschemas that apply to one value of the answer.
#[derive(Clone, Default)]
struct Intersection<'a> {
    assertions: Vec<&'a Keywords>,
    references: Vec<&'a str>,
    /// Each `anyOf` and `oneOf`.
    unions: Vec<&'a [Value]>,
    /// Each `const` and `enum`.
    constants: Vec<&'a Value>,
}

impl Intersection<'_> {
    fn len(&self) -> usize {
        self.assertions.len() + self.references.len() + self.unions.len() + self.constants.len()
    }
}

struct Walk<'a, 'w> {
    root: &'a Value,
    /// The subschemas that have an `$id` or an `$anchor`, with that name.
    named: Vec<(&'a str, &'a Value)>,
    pending: Vec<&'a Value>,
    defined: HashSet<*const Value>,
    checked_patterns: HashSet<Vec<&'a str>>,
    /// The greatest depth so far in this definition.
    depth: usize,
    work: &'w mut Work,
}

impl<'a> Walk<'a, '_> {
    /// Counts `copies` of the intersection of `all` and `schemas`.
    fn visit(
        &mut self,
        mut all: Intersection<'a>,
        schemas: &[&'a Value],
        copies: usize,
        depth: usize,
    ) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err("it is too deep, or has a circular $ref with other keywords beside it".into());
        }
        self.depth = self.depth.max(depth);
        self.add(SUBSCHEMA_WORK + all.len(), copies)?;
        for schema in schemas {
            self.intersect(&mut all, schema, depth)?;
        }
        if let Some(options) = all.unions.pop() {
            return options.iter().try_for_each(|option| self.visit(all.clone(), &[option], copies, depth + 1));
        }
        let Some(reference) = all.references.pop() else { return self.assertions(&all, copies, depth) };
        for target in self.targets(reference)? {
            if all.len() > 0 {
                self.visit(all.clone(), &[target], copies, depth + 1)?;
            } else if self.defined.insert(target) {
                self.pending.push(target);
            }
        }
        Ok(())
    }

    fn intersect(&mut self, all: &mut Intersection<'a>, schema: &'a Value, depth: usize) -> Result<(), String> {
        let Some(fields) = schema.as_object() else { return Ok(()) };
        self.depth = self.depth.max(depth);
        self.add(16, 1 + fields.len())?;
        let keys = || fields.keys().map(String::as_str);
        if !keys().any(|key| APPLICATORS.contains(&key) || ASSERTIONS.contains(&key)) {
            return Ok(());
        }
        if keys().any(|key| !APPLICATORS.contains(&key) && !ANNOTATIONS.contains(&key)) {
            all.assertions.push(fields);
        }
        all.references.extend(schema["$ref"].as_str());
        all.unions.extend(["anyOf", "oneOf"].iter().filter_map(|key| Some(schema[key].as_array()?.as_slice())));
        all.constants.extend(["const", "enum"].iter().filter_map(|key| schema.get(key)));
        // The options of a `oneOf` are compared in pairs.
        self.add(values(schema.get("oneOf")).count().pow(2) / 8, 1)?;
        values(schema.get("allOf")).try_for_each(|part| self.intersect(all, part, depth + 1))
    }

    fn assertions(&mut self, all: &Intersection<'a>, mut copies: usize, depth: usize) -> Result<(), String> {
        for constant in &all.constants {
            schema::check_constant(constant)?;
            copies = copies.saturating_mul(count_values(constant));
        }
        for constant in &all.constants {
            self.add(constant.to_string().len().div_ceil(count_values(constant)) + SUBSCHEMA_WORK, copies)?;
        }
        for fields in &all.assertions {
            schema::check_bounds(fields)?;
            self.add(schema::range_work(fields), copies)?;
            // A type that is listed again is compiled again.
            let kinds = values(fields.get("type"));
            let distinct: HashSet<_> = kinds.clone().map(Value::as_str).collect();
            copies = copies.saturating_mul(1 + kinds.count() - distinct.len());
            self.add(16, copies)?;
        }
        schema::check_divisors(&all.assertions)?;
        self.string(&all.assertions, copies)?;
        self.properties(&all.assertions, copies, depth)?;
        self.items(&all.assertions, copies, depth)
    }

    fn string(&mut self, strings: &[&'a Keywords], copies: usize) -> Result<(), String> {
        let all = |key| strings.iter().filter_map(move |fields| fields.get(key));
        let regexes = all("pattern").count() + all("format").count();
        let has_length = all("minLength").chain(all("maxLength")).next().is_some();
        let search_work = if regexes + usize::from(has_length) > 1 { SEARCH_WORK } else { 0 };
        let format_work = all("format").count() * PATTERN_WORK;
        self.work.add((search_work + format_work).saturating_mul(copies), "its patterns and formats")?;
        self.patterns(all("pattern").filter_map(Value::as_str).collect(), copies)
    }

    fn properties(&mut self, objects: &[&'a Keywords], copies: usize, depth: usize) -> Result<(), String> {
        let keys_of = |key| objects.iter().filter_map(move |fields| fields.get(key)?.as_object()).flat_map(Map::keys);
        let required = objects.iter().flat_map(|fields| values(fields.get("required"))).filter_map(Value::as_str);
        let all_names = keys_of("properties").map(String::as_str).chain(required.clone());
        self.add(all_names.clone().map(|name| 16 + name.len()).sum(), copies)?;
        let names: BTreeSet<&str> = all_names.collect();
        let optional = names.len() - required.collect::<HashSet<_>>().len();
        if optional > MAX_OPTIONAL_PROPERTIES {
            return Err(format!("it is too complex: an object has over {MAX_OPTIONAL_PROPERTIES} optional properties"));
        }
        // Every suffix of the properties is hashed. With a bound on their number, that is done for each optional one.
        let is_counted =
            |fields: &&Keywords| fields.contains_key("minProperties") || fields.contains_key("maxProperties");
        let orders = if objects.iter().any(is_counted) { optional.max(1) } else { 1 };
        self.add(names.len() * (SUBSCHEMA_WORK + names.len() / 4), copies.saturating_mul(orders))?;

        let patterns: Vec<&'a String> = keys_of("patternProperties").collect();
        for pattern in &patterns {
            self.patterns(vec![pattern], copies.saturating_mul(patterns.len()))?;
            self.add(names.iter().map(|name| name.len() + pattern.len()).sum(), copies)?;
        }
        let by_pattern: Vec<&Value> =
            objects.iter().flat_map(|fields| values(fields.get("patternProperties"))).collect();
        let additional = |fields: &&'a Keywords| fields.get("additionalProperties");
        for name in names {
            let schema =
                |fields: &&'a Keywords| fields.get("properties").and_then(|all| all.get(name)).or(additional(fields));
            let schemas: Vec<&Value> = objects.iter().filter_map(schema).collect();
            self.add(objects.len(), 1)?;
            self.child(&schemas, copies, depth)?;
            for &matching in &by_pattern {
                self.child(&[&schemas[..], &[matching]].concat(), copies, depth)?;
            }
        }
        let mut others: Vec<&Value> = objects.iter().filter_map(additional).collect();
        self.child(&others, copies, depth)?;
        if objects.len() > 1 {
            others.extend(&by_pattern);
            self.child(&others, copies.saturating_mul(by_pattern.len()), depth)?;
        }
        by_pattern.iter().try_for_each(|&schema| self.child(&[schema], copies, depth))
    }

    fn items(&mut self, arrays: &[&'a Keywords], copies: usize, depth: usize) -> Result<(), String> {
        let prefixes =
            |fields: &&'a Keywords| ["prefixItems", "items"].into_iter().filter_map(|key| fields.get(key)?.as_array());
        let rest = |fields: &'a Keywords| ["items", "additionalItems"].into_iter().filter_map(|key| fields.get(key));
        let prefix_len = arrays.iter().flat_map(|fields| prefixes(fields).map(Vec::len).max()).max().unwrap_or(0);
        // The last position stands for all the items after the prefix.
        for position in 0..=prefix_len {
            let mut schemas = Vec::new();
            for fields in arrays {
                let before = schemas.len();
                schemas.extend(prefixes(fields).filter_map(|prefix| prefix.get(position)));
                if schemas.len() == before {
                    schemas.extend(rest(fields));
                }
            }
            self.add(arrays.len(), 1)?;
            self.child(&schemas, copies, depth)?;
        }
        Ok(())
    }

    fn child(&mut self, schemas: &[&'a Value], copies: usize, depth: usize) -> Result<(), String> {
        if schemas.is_empty() || copies == 0 {
            return Ok(());
        }
        self.visit(Intersection::default(), schemas, copies, depth + 1)
    }

    /// Counts `copies` of a string that must match all of `patterns`.
    fn patterns(&mut self, patterns: Vec<&'a str>, copies: usize) -> Result<(), String> {
        let bytes: usize = patterns.iter().map(|pattern| pattern.len()).sum();
        self.work.add((PATTERN_WORK * patterns.len() + 8 * bytes).saturating_mul(copies), "its patterns")?;
        // The work of a long pattern is counted again wherever it is used.
        if self.checked_patterns.insert(patterns.clone()) || bytes > 256 {
            regex_cost::check_patterns(&patterns, self.work)?;
        }
        Ok(())
    }

    fn add(&mut self, units: usize, copies: usize) -> Result<(), String> {
        self.work.add(units.saturating_mul(copies), CAUSE)
    }

    fn find_named(&mut self, value: &'a Value) {
        let names = ["$id", "id", "$anchor", "$dynamicAnchor"].iter().filter_map(|key| value[key].as_str());
        self.named.extend(names.map(|name| (name, value)));
        values(Some(value)).for_each(|child| self.find_named(child));
    }

    /// Every subschema that `reference` may mean. Which one it does mean depends on the `$id`s around it.
    fn targets(&mut self, reference: &str) -> Result<Vec<&'a Value>, String> {
        self.add(reference.len() + self.named.len(), 1)?;
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let fragment = percent_decode_str(fragment).decode_utf8_lossy();
        let named = self.named.iter();
        let targets: Vec<&Value> = if fragment.is_empty() || fragment.starts_with('/') {
            let is_document = |name: &str| match document {
                "" => !name.starts_with('#') && !fragment.is_empty(),
                _ => last_segment(name) == last_segment(document),
            };
            let documents = named.filter(|(name, _)| is_document(name)).map(|(_, schema)| *schema);
            let documents = documents.filter(|schema| !document.is_empty() || !std::ptr::eq(*schema, self.root));
            let root = document.is_empty().then_some(self.root);
            documents.chain(root).filter_map(|schema| schema.pointer(&fragment)).collect()
        } else {
            named.filter(|(name, _)| name.trim_start_matches('#') == fragment).map(|(_, schema)| *schema).collect()
        };
        if targets.is_empty() {
            return Err(format!("$ref {reference:?} does not exist in the schema"));
        }
        Ok(targets)
    }
}

fn last_segment(uri: &str) -> &str {
    uri.trim_end_matches('#').rsplit('/').next().unwrap_or(uri)
}

/// The items of an array or the values of an object.
fn values(value: Option<&Value>) -> impl Iterator<Item = &Value> + Clone {
    let items = value.and_then(Value::as_array).into_iter().flatten();
    items.chain(value.and_then(Value::as_object).into_iter().flat_map(Map::values))
}

fn count_values(value: &Value) -> usize {
    values(Some(value)).map(count_values).sum::<usize>().max(1)
}
