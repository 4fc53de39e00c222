//! Numbers. llguidance builds the expressions for ranges and multiples.

use serde_json::{Value, json};

use super::{Writer, Written};
use crate::text::grammar::lark::literal;
use crate::text::schema::{Branch, Keywords, Kinds, NUMBER_KEYWORDS};

const INTEGER: &str = "-?(0|[1-9][0-9]*)";
const NUMBER: &str = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?";
/// llguidance's ranges have no exponents, but Python writes one in every number under 1e-4 or from 1e16 up. These are
/// those forms, each with the least and the greatest magnitude that it can have.
const WITH_EXPONENT: [(&str, f64, f64); 2] = [
    (r"[1-9](\.[0-9]+)?e-(0?[5-9]|[1-9][0-9]|[12][0-9][0-9])", 1e-299, 1e-4),
    (r"[1-9](\.[0-9]+)?e\+?(1[6-9]|[2-9][0-9]|[12][0-9][0-9])", 1e16, 1e300),
];

/// A number in a constant, in each way that Python and JavaScript write it.
pub(super) fn spellings(number: f64) -> String {
    let scientific = format!("{number:e}");
    let with_two_digits = scientific.split_once("e-").map(|(digits, exponent)| format!("{digits}e-{exponent:0>2}"));
    let small = with_two_digits.filter(|_| number.abs() < 1e-4);
    let all = [Value::from(number).to_string(), number.to_string()].into_iter().chain(small);
    format!("({})", Vec::from_iter(all.map(|text| literal(&text))).join(" | "))
}

impl<'a> Writer<'a, '_> {
    /// The regular expression of its numbers, if it allows any integer or any number.
    pub(super) fn unbounded_number(&self, branch: &Branch<'a>) -> Option<&'static str> {
        let is_unbounded = !branch.has_any(NUMBER_KEYWORDS) && branch.excluded.is_empty();
        let regex = if branch.kinds.overlaps(Kinds::FRACTION) { NUMBER } else { INTEGER };
        (is_unbounded && branch.kinds.overlaps(Kinds::NUMBER)).then_some(regex)
    }

    pub(super) fn number(&mut self, branch: &Branch<'a>) -> Written {
        let (min, max) = branch.range();
        let has_fractions = branch.kinds.overlaps(Kinds::FRACTION);
        let is_empty = if has_fractions { min > max } else { min.ceil() > max };
        if !branch.kinds.overlaps(Kinds::NUMBER) || is_empty || !self.has_numbers_of_its_own(branch)? {
            return Ok(None);
        }
        if !branch.has_any(NUMBER_KEYWORDS) {
            return self.rules.regex(if has_fractions { NUMBER } else { INTEGER }).map(Some);
        }
        let of_numbers = |keywords: &&Keywords| {
            let own = NUMBER_KEYWORDS.iter().filter_map(|&keyword| Some((keyword, keywords.get(keyword)?.clone())));
            Value::from_iter(own.chain([("type", if has_fractions { "number" } else { "integer" }.into())]))
        };
        let parts = Value::from_iter(branch.keywords.iter().map(of_numbers));
        let mut options = vec![self.rules.compiled_schema(json!({"allOf": parts}))?];
        if has_fractions && !branch.has_any(&["multipleOf"]) {
            for (regex, least, greatest) in WITH_EXPONENT {
                for (sign, low, high) in [("", least, greatest), ("-", -greatest, -least)] {
                    if min <= low && high <= max {
                        options.push(self.rules.regex(&format!("{sign}{regex}"))?);
                    }
                }
            }
        }
        self.rules.one_of(options)
    }
}
