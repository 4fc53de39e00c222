//! Whether a value fits a schema. It picks among the readings of a bare value, and sifts an `enum` for a grammar.

use serde_json::Value;

use super::pattern::Matcher;
use super::{Branch, Kinds, Reader, formats};

/// Values and `not`s may nest this deep, on a thread with an ordinary stack.
const MAX_NESTING: usize = 64;
const PATTERN_FUEL: usize = 2 << 10;
const TEXT_BYTES_PER_FUEL: usize = 64;
const COMPARISONS_PER_FUEL: usize = 16;
/// The quotient of two decimals is off by a few units in the last place.
const DIVISION_TOLERANCE: f64 = 4.0 * f64::EPSILON;

impl<'a> Reader<'a> {
    pub fn accepts_all(&self, schemas: &[&'a Value], value: &Value) -> Result<bool, String> {
        if self.nesting.replace(self.nesting.get() + 1) > MAX_NESTING {
            return Err("it is too deep, or has a circular $ref that leads to no value".into());
        }
        let accepted = self.branches(schemas).and_then(|branches| any(&branches, |branch| self.accepts(branch, value)));
        self.nesting.set(self.nesting.get() - 1);
        accepted
    }

    pub fn accepts(&self, branch: &Branch<'a>, value: &Value) -> Result<bool, String> {
        Ok(self.is_in_lists(lists(branch), value)? && self.meets_the_rest(branch, value)?)
    }

    /// All the values of a branch that has a `const` or an `enum`.
    pub fn constants(&self, branch: &Branch<'a>) -> Result<Option<Vec<&'a Value>>, String> {
        let Some(listed) = lists(branch).next() else { return Ok(None) };
        let mut constants = Vec::new();
        for value in listed {
            let fits = self.is_in_lists(lists(branch).skip(1), value)? && self.meets_the_rest(branch, value)?;
            constants.extend(fits.then_some(value));
        }
        Ok(Some(constants))
    }

    /// Whether `pattern` matches anywhere in `text`.
    pub(super) fn matches(&self, pattern: &'a str, text: &str) -> Result<bool, String> {
        self.spend(1 + text.len() / TEXT_BYTES_PER_FUEL)?;
        let mut matchers = self.matchers.borrow_mut();
        if !matchers.contains_key(pattern) {
            self.spend(PATTERN_FUEL + super::Pattern::parse_work(pattern) / TEXT_BYTES_PER_FUEL)?;
            matchers.insert(pattern, Matcher::new(pattern)?);
        }
        Ok(matchers[pattern].is_match(text))
    }

    fn is_in_lists(&self, lists: impl Iterator<Item = &'a [Value]>, value: &Value) -> Result<bool, String> {
        all(lists, |list| {
            self.spend(1 + list.len() / COMPARISONS_PER_FUEL)?;
            Ok(list.iter().any(|listed| are_equal(listed, value)))
        })
    }

    fn meets_the_rest(&self, branch: &Branch<'a>, value: &Value) -> Result<bool, String> {
        self.spend(branch.size())?;
        let has_count = |count: usize, min, max| {
            let (min, max) = branch.counts(min, max);
            (min..=max.unwrap_or(usize::MAX)).contains(&count)
        };
        let meets_keywords = match value {
            _ if !branch.kinds.overlaps(Kinds::of(value)) => false,
            Value::Null | Value::Bool(_) => true,
            Value::Number(number) => number.as_f64().is_some_and(|number| branch.has_number(number)),
            Value::String(text) => {
                has_count(text.chars().count(), "minLength", "maxLength")
                    && all(branch.patterns(), |pattern| self.matches(pattern, text))?
            }
            Value::Array(items) => {
                has_count(items.len(), "minItems", "maxItems")
                    && all(items.iter().enumerate(), |(position, item)| self.accepts_all(&branch.item(position), item))?
            }
            Value::Object(members) => {
                has_count(members.len(), "minProperties", "maxProperties")
                    && branch.required().all(|name| members.contains_key(name))
                    && all(members, |(name, member)| self.accepts_all(&self.member(branch, name)?, member))?
            }
        };
        Ok(meets_keywords && !any(&branch.excluded, |&other| self.accepts_all(&[other], value))?)
    }
}

impl<'a> Branch<'a> {
    /// Those of its `pattern`s and of its `format`s. A format that is not known is only an annotation.
    pub fn patterns(&self) -> impl Iterator<Item = &'a str> {
        let of_formats = self.all("format").filter_map(|name| -> Option<&'a str> { formats::pattern(name.as_str()?) });
        self.all("pattern").filter_map(Value::as_str).map(formats::enforceable).chain(of_formats)
    }

    /// The least and the greatest number that it allows.
    pub fn range(&self) -> (f64, f64) {
        let mut range = (f64::NEG_INFINITY, f64::INFINITY);
        for keywords in &self.keywords {
            let number = |keyword| keywords.get(keyword).and_then(Value::as_f64);
            // Draft 4 makes a bound exclusive with a flag beside it.
            let exclusive =
                |flag, bound| if keywords.get(flag) == Some(&true.into()) { number(bound) } else { number(flag) };
            let lower = number("minimum").into_iter().chain(exclusive("exclusiveMinimum", "minimum").map(f64::next_up));
            let upper =
                number("maximum").into_iter().chain(exclusive("exclusiveMaximum", "maximum").map(f64::next_down));
            range = (lower.fold(range.0, f64::max), upper.fold(range.1, f64::min));
        }
        range
    }

    fn has_number(&self, number: f64) -> bool {
        let (min, max) = self.range();
        let mut divisors = self.all("multipleOf").filter_map(Value::as_f64);
        (min..=max).contains(&number) && divisors.all(|divisor| is_multiple(number, divisor))
    }
}

pub(crate) fn is_multiple(number: f64, divisor: f64) -> bool {
    let quotient = number / divisor;
    (quotient - quotient.round()).abs() <= quotient.abs() * DIVISION_TOLERANCE
}

fn lists<'a>(branch: &Branch<'a>) -> impl Iterator<Item = &'a [Value]> {
    let constants = branch.all("const").map(std::slice::from_ref);
    constants.chain(branch.all("enum").filter_map(|list| Some(list.as_array()?.as_slice())))
}

/// In a schema, 1 and 1.0 are the same number.
pub(crate) fn are_equal(a: &Value, b: &Value) -> bool {
    a == b || ((a.is_f64() || b.is_f64()) && a.as_f64() == b.as_f64())
}

fn any<T>(items: impl IntoIterator<Item = T>, test: impl FnMut(T) -> Result<bool, String>) -> Result<bool, String> {
    items.into_iter().map(test).find(|result| *result != Ok(false)).unwrap_or(Ok(false))
}

fn all<T>(items: impl IntoIterator<Item = T>, test: impl FnMut(T) -> Result<bool, String>) -> Result<bool, String> {
    items.into_iter().map(test).find(|result| *result != Ok(true)).unwrap_or(Ok(true))
}
