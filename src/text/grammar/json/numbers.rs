//! Numbers. llguidance builds the expressions for ranges of integers, and for multiples.
//!
//! Its ranges of fractions take in some exclusive bounds and leave out values such as 0.9 under 0.95, so those are built here.

use serde_json::{Value, json};

use super::{Writer, Written};
use crate::text::grammar::lark::literal;
use crate::text::grammar::schema::MAX_SAFE;
use crate::text::schema::{Branch, Keywords, Kinds, NUMBER_KEYWORDS, is_multiple};

const INTEGER: &str = "-?(0|[1-9][0-9]*)";
const NUMBER: &str = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?";
const MAGNITUDE: &str = r"(0|[1-9][0-9]*)(\.[0-9]+)?";
const ANY_FRACTION: &str = r"(\.[0-9]+)?";
/// A magnitude is written out in full only between these, or as zero. A bound's expression grows with the square of its digits.
const IN_FULL: (f64, f64) = (1e-30, 1e30);
/// Python writes the magnitudes in these ranges with an exponent.
const WITH_EXPONENT: [(f64, f64); 2] = [(1e-99, 1e-4), (1e16, 1e99)];

/// A number in a constant, in each way that Python and JavaScript write it.
pub(super) fn spellings(number: f64) -> String {
    let (mantissa, exponent) = scientific(number);
    let small = (exponent < -4).then(|| format!("{mantissa}e-{:02}", -exponent));
    let all = [Value::from(number).to_string(), number.to_string()].into_iter().chain(small);
    format!("({})", Vec::from_iter(all.map(|text| literal(&text))).join(" | "))
}

fn scientific(number: f64) -> (String, i32) {
    let text = format!("{number:e}");
    let (mantissa, exponent) = text.split_once('e').expect("the number is finite");
    (mantissa.to_owned(), exponent.parse().expect("an exponent is an integer"))
}

/// The regular expression of the magnitudes that exceed `bound`, which has no sign and no exponent, or also equal it.
fn above(bound: &str, or_equal: bool) -> String {
    let (whole, fraction) = bound.split_once('.').unwrap_or((bound, ""));
    let higher = |digits: &str, at: usize| {
        let digit = digits.as_bytes()[at] - b'0';
        (digit < 9).then(|| format!("{}[{}-9]", &digits[..at], digit + 1))
    };
    let mut options = vec![format!("[0-9]{{{},}}{ANY_FRACTION}", whole.len() + 1)];
    options.extend(
        (0..whole.len())
            .filter_map(|at| Some(format!("{}[0-9]{{{}}}{ANY_FRACTION}", higher(whole, at)?, whole.len() - at - 1))),
    );
    options.extend((0..fraction.len()).filter_map(|at| Some(format!(r"{whole}\.{}[0-9]*", higher(fraction, at)?))));
    options.push(match (or_equal, fraction) {
        (true, "") => format!("{whole}{ANY_FRACTION}"),
        (true, _) => format!(r"{whole}\.{fraction}[0-9]*"),
        (false, _) => format!(r"{whole}\.{fraction}0*[1-9][0-9]*"),
    });
    options.join("|")
}

impl<'a> Writer<'a, '_> {
    /// The terminal of its numbers, unless llguidance has to build them.
    pub(super) fn number_terminal(&mut self, branch: &Branch<'a>) -> Written {
        let has_fractions = branch.kinds.overlaps(Kinds::FRACTION);
        if !self.has_numbers(branch)? {
            Ok(None)
        } else if !branch.has_any(NUMBER_KEYWORDS) {
            self.rules.regex(if has_fractions { NUMBER } else { INTEGER }).map(Some)
        } else if has_fractions && !branch.has_any(&["multipleOf"]) {
            self.range(exact_range(branch))
        } else {
            Ok(None)
        }
    }

    pub(super) fn number(&mut self, branch: &Branch<'a>) -> Written {
        let terminal = self.number_terminal(branch)?;
        if terminal.is_some() || !self.has_numbers(branch)? {
            return Ok(terminal);
        }
        let kind = if branch.kinds.overlaps(Kinds::FRACTION) { "number" } else { "integer" };
        let divisor = branch.all("multipleOf").filter_map(Value::as_f64).reduce(f64::max).filter(|_| kind == "number");
        let of_numbers = |keywords: &&Keywords| {
            let own = NUMBER_KEYWORDS.iter().filter_map(|&keyword| Some((keyword, keywords.get(keyword)?.clone())));
            Value::from_iter(own.chain([("type", kind.into())]))
        };
        let parts = branch
            .keywords
            .iter()
            .map(of_numbers)
            .chain(divisor.map(|divisor| inside_exclusive_bounds(branch, divisor)));
        self.rules.compiled_schema(json!({"allOf": Value::from_iter(parts)})).map(Some)
    }

    fn has_numbers(&self, branch: &Branch<'a>) -> Result<bool, String> {
        let (min, max) = branch.range();
        let least = if branch.kinds.overlaps(Kinds::FRACTION) { min } else { min.ceil() };
        Ok(branch.kinds.overlaps(Kinds::NUMBER) && least <= max && self.has_numbers_of_its_own(branch)?)
    }

    /// A decimal that is no less than a bound's shortest spelling is read as no less than the bound, and so on.
    fn range(&mut self, (min, max): (f64, f64)) -> Written {
        let mut options = Vec::new();
        for (sign, low, high) in [("", min, max), (r#""-" "#, -max, -min)] {
            let least = if low > 0.0 { low.max(IN_FULL.0) } else { 0.0 };
            let greatest = if high < IN_FULL.0 { 0.0 } else { high.min(IN_FULL.1) };
            if high >= 0.0 && least <= greatest {
                let greatest = high.is_finite().then(|| greatest.to_string());
                options.push(format!(
                    "{sign}{}",
                    self.magnitudes(MAGNITUDE, Some(&least.to_string()), greatest.as_deref())?
                ));
            }
            for (from, to) in WITH_EXPONENT.into_iter().filter(|&(from, to)| low.max(from) <= high.min(to)) {
                options.push(format!("{sign}{}", self.with_exponents(low.max(from), high.min(to))?));
            }
        }
        if options.is_empty() {
            return Err(format!("no number from {min:e} to {max:e} can be written"));
        }
        self.rules.terminal(&options.join(" | ")).map(Some)
    }

    fn with_exponents(&mut self, low: f64, high: f64) -> Result<String, String> {
        let [(least, first), (greatest, last)] = [low, high].map(scientific);
        let spelt = |exponent: i32| format!("{}0?{}", if exponent < 0 { "-" } else { r"\+?" }, exponent.abs());
        let mut options = Vec::new();
        for exponents in
            [first..=first, first + 1..=last - 1, last..=last].into_iter().filter(|range| !range.is_empty())
        {
            let [least, greatest] = [(&least, first), (&greatest, last)]
                .map(|(bound, at)| exponents.contains(&at).then_some(bound.as_str()));
            let mantissas = self.magnitudes(&format!("[1-9]{ANY_FRACTION}"), least, greatest)?;
            let exponents = self.rules.regex(&format!("e({})", Vec::from_iter(exponents.map(spelt)).join("|")))?;
            options.push(format!("{mantissas} {exponents}"));
        }
        self.rules.terminal(&options.join(" | "))
    }

    fn magnitudes(&mut self, syntax: &str, least: Option<&str>, greatest: Option<&str>) -> Result<String, String> {
        let mut parts = vec![self.rules.regex(syntax)?];
        parts.extend(least.map(|least| self.rules.regex(&above(least, true))).transpose()?);
        parts.extend(
            greatest
                .map(|greatest| self.rules.regex(&above(greatest, false)))
                .transpose()?
                .map(|above| format!("~{above}")),
        );
        self.rules.terminal(&parts.join(" & "))
    }
}

/// An integer bound beyond 2^53 was rounded when it was read, and its shortest spelling is rounded again. So it moves inwards.
fn exact_range(branch: &Branch) -> (f64, f64) {
    let is_rounded = |keywords: [&'static str; 2]| {
        let mut integers = keywords.into_iter().flat_map(|keyword| branch.all(keyword)).filter(|bound| !bound.is_f64());
        integers.any(|bound| bound.as_f64().is_some_and(|bound| bound.abs() >= MAX_SAFE))
    };
    let (min, max) = branch.range();
    let min = if is_rounded(["minimum", "exclusiveMinimum"]) { min.next_up().next_up() } else { min };
    let max = if is_rounded(["maximum", "exclusiveMaximum"]) { max.next_down().next_down() } else { max };
    (min, max)
}

/// Inclusive bounds that keep the multiples of `divisor` off any exclusive bound that is one itself.
fn inside_exclusive_bounds(branch: &Branch, divisor: f64) -> Value {
    let (min, max) = branch.range();
    let inside = |(keyword, exclusive, bound, inwards): (&'static str, _, f64, f64)| {
        let excluded = branch.all(exclusive).any(|flag| *flag != false)
            && !branch.all(keyword).any(|given| given.as_f64() == Some(bound));
        let multiple = (bound / divisor).round() * divisor;
        let is_on_multiple = is_multiple(bound, divisor) || bound.abs() < f64::MIN_POSITIVE;
        // Nine decimals are more than a divisor may have, and drop the error of the sum.
        (excluded && is_on_multiple).then(|| (keyword, ((multiple + inwards * divisor) * 1e9).round() / 1e9))
    };
    [("minimum", "exclusiveMinimum", min, 1.0), ("maximum", "exclusiveMaximum", max, -1.0)]
        .into_iter()
        .filter_map(inside)
        .collect()
}
