//! Rewrites a JSON schema into one that llguidance reads as it was meant, and refuses the numbers that it would not.
//!
//! llguidance reads every number as an `f64`, and builds ranges from `i64`s.

use serde_json::{Map, Number, Value};

/// The keywords whose values map names to schemas.
const SCHEMA_MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// The keywords whose values are data.
const INSTANCES: [&str; 4] = ["const", "enum", "default", "examples"];
/// Annotations that llguidance does not know, most of them OpenAPI's. `nullable` only ever allows more.
const FOREIGN_ANNOTATIONS: [&str; 6] = ["deprecated", "nullable", "example", "discriminator", "externalDocs", "xml"];

/// An `f64` holds every integer below this, and its neighbours.
pub const MAX_SAFE: f64 = (1_u64 << 53) as f64;
/// derivre keeps `10 * remainder + 9 * 10^decimals` in a `u32`, which these keep from overflowing.
const MAX_DIVISOR_DIGITS: f64 = 3e8;
const MAX_DIVISOR_DECIMALS: usize = 8;
const DIGIT_PAIR_WORK: usize = 8;
/// Each bound's keyword, with the sign of the values that make the range wider.
const BOUNDS: [(&str, f64); 4] =
    [("minimum", -1.0), ("exclusiveMinimum", -1.0), ("maximum", 1.0), ("exclusiveMaximum", 1.0)];

/// Rewrites `schema` and every schema inside it. Every answer still fits the original.
pub fn normalize(schema: &mut Value) {
    let fields = match schema {
        Value::Object(fields) => fields,
        Value::Array(schemas) => return schemas.iter_mut().for_each(normalize),
        _ => return,
    };
    narrow_bounds(fields);
    adjust_divisor(fields);
    drop_foreign_annotations(fields);
    for (key, value) in fields {
        match value {
            _ if INSTANCES.contains(&key.as_str()) => {}
            Value::Object(named) if SCHEMA_MAPS.contains(&key.as_str()) => named.values_mut().for_each(normalize),
            other => normalize(other),
        }
    }
}

/// Beside any keyword that it does not know, llguidance copies a `$ref` in, which fails on recursive models.
fn drop_foreign_annotations(fields: &mut Map<String, Value>) {
    let has_list = |key: &str| fields.get(key).is_some_and(Value::is_array);
    if !fields.get("$ref").is_some_and(Value::is_string) && !["allOf", "anyOf", "oneOf"].into_iter().any(has_list) {
        return;
    }
    // An extension that holds an object may be where a `$ref` points.
    let is_extension = |key: &str, value: &Value| key.starts_with("x-") && !value.is_object();
    fields.retain(|key, value| !FOREIGN_ANNOTATIONS.contains(&key.as_str()) && !is_extension(key, value));
}

/// Moves each large bound that faces away from zero, such as an int64's, inwards to one that llguidance reads exactly.
/// Every answer then fits the bound as it was given.
fn narrow_bounds(fields: &mut Map<String, Value>) {
    for (key, outwards) in BOUNDS {
        if let Some(bound) = narrowed(fields, key, outwards) {
            fields[key] = bound.into();
        }
    }
}

fn narrowed(fields: &Map<String, Value>, key: &str, outwards: f64) -> Option<i64> {
    let bound = fields.get(key)?.as_number()?;
    let magnitude = bound.as_f64()? * outwards;
    if magnitude < MAX_SAFE || is_exact_bound(fields, key, bound) {
        return None;
    }
    if key == "maximum" && is_integer(fields) && !is_exclusive(fields, key) && is_int64_max_or_more(bound) {
        return Some(i64::MAX);
    }
    // The nearest `f64` may lie outside the bound, and the digits printed for the next one may too.
    let inside = magnitude.min(i64::MAX as f64).next_down().next_down();
    Some((inside * outwards) as i64)
}

fn is_int64_max_or_more(bound: &Number) -> bool {
    bound.as_i64().is_none_or(|bound| bound == i64::MAX)
}

fn is_integer(fields: &Map<String, Value>) -> bool {
    match fields.get("type") {
        Some(Value::Array(kinds)) => kinds.contains(&"integer".into()) && !kinds.contains(&"number".into()),
        kind => kind.is_some_and(|kind| kind == "integer"),
    }
}

/// Draft 4 makes a bound exclusive with a flag beside it.
fn is_exclusive(fields: &Map<String, Value>, key: &str) -> bool {
    match key {
        "minimum" => fields.get("exclusiveMinimum").is_some_and(|flag| flag == true),
        "maximum" => fields.get("exclusiveMaximum").is_some_and(|flag| flag == true),
        _ => true,
    }
}

fn is_exact_bound(fields: &Map<String, Value>, key: &str, bound: &Number) -> bool {
    !is_exclusive(fields, key) && is_exact(bound)
}

/// Whether llguidance keeps every digit, both where it casts the `f64` and where it prints it.
fn is_exact(number: &Number) -> bool {
    let float = number.as_f64().unwrap_or(f64::INFINITY);
    let survives = |integer: i64| float as i128 == i128::from(integer) && float.to_string() == integer.to_string();
    float.abs() < MAX_SAFE || number.as_i64().is_some_and(survives)
}

/// Refuses a large bound that [`narrow_bounds`] has left as it was.
pub fn check_bounds(fields: &Map<String, Value>) -> Result<(), String> {
    for (key, outwards) in BOUNDS {
        let Some(bound) = fields.get(key).and_then(Value::as_number) else { continue };
        let is_small = bound.as_f64().is_some_and(|bound| bound.abs() < MAX_SAFE);
        let is_narrowed = bound.as_i64().is_some_and(|bound| bound as f64 * outwards > 0.0);
        if !is_small && !is_narrowed && !is_exact_bound(fields, key, bound) {
            return Err(format!("{key} {bound} is beyond 2^53 and cannot be enforced exactly"));
        }
    }
    Ok(())
}

/// The regex of a range grows with the square of its bounds' digits.
pub fn range_work(fields: &Map<String, Value>) -> usize {
    let bounds = BOUNDS.iter().filter_map(|(key, _)| fields.get(*key)?.as_number());
    bounds.map(|bound| DIGIT_PAIR_WORK * bound.to_string().len().pow(2)).sum()
}

/// The digits of a `multipleOf` and how many are decimals. llguidance finds them by multiplying by ten until no
/// fraction is left, so a rounding error makes it go on: 0.07 becomes 7.000000000000001.
fn digits_of(divisor: f64) -> Option<(f64, usize)> {
    let shifts = std::iter::successors(Some(divisor.abs()), |digits| Some(digits * 10.0));
    let mut in_range = shifts.zip(0..).take_while(|&(digits, _)| digits <= f64::from(u32::MAX));
    let (mut digits, mut decimals) = in_range.find(|(digits, _)| digits.fract() == 0.0)?;
    while decimals > 0 && digits % 10.0 == 0.0 {
        digits /= 10.0;
        decimals -= 1;
    }
    (decimals <= MAX_DIVISOR_DECIMALS).then_some((digits, decimals))
}

/// Replaces a `multipleOf` with the neighbouring `f64` in which llguidance finds the digits that were written.
/// A few, such as 0.53, have no such neighbour.
fn adjust_divisor(fields: &mut Map<String, Value>) {
    let Some(divisor) = fields.get("multipleOf").and_then(Value::as_f64) else { return };
    let decimals = divisor.to_string().split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let has_those_digits = |candidate: &f64| digits_of(*candidate).is_some_and(|(_, found)| found == decimals);
    let neighbours = |next: fn(f64) -> f64| std::iter::successors(Some(divisor), move |&last| Some(next(last))).take(4);
    let adjusted = neighbours(f64::next_down).chain(neighbours(f64::next_up)).find(has_those_digits);
    if let Some(adjusted) = adjusted.filter(|&adjusted| adjusted != divisor) {
        fields["multipleOf"] = adjusted.into();
    }
}

/// Refuses the `multipleOf`s of one number if its remainders would be wrong. llguidance multiplies their digits.
pub fn check_divisors(schemas: &[&Map<String, Value>]) -> Result<(), String> {
    let divisors: Vec<f64> = schemas.iter().filter_map(|fields| fields.get("multipleOf")?.as_f64()).collect();
    let product = |all: Vec<(f64, usize)>| {
        let max_decimals = all.iter().map(|(_, decimals)| *decimals).max().unwrap_or(0);
        let scaled = |(digits, decimals): &(f64, usize)| digits * 10_f64.powi((max_decimals - decimals) as i32);
        all.iter().map(scaled).map(|digits| digits.max(1.0)).product::<f64>()
    };
    let digits: Option<Vec<_>> = divisors.iter().copied().map(digits_of).collect();
    if digits.map(product).is_some_and(|product| product <= MAX_DIVISOR_DIGITS) {
        return Ok(());
    }
    let listed: Vec<String> = divisors.iter().take(4).map(f64::to_string).collect();
    Err(format!("multipleOf {} has too many digits to be enforced exactly", listed.join(" with ")))
}

/// Refuses a `const` or an `enum` that holds a number whose digits would change.
pub fn check_constant(constant: &Value) -> Result<(), String> {
    match constant {
        Value::Number(number) if !is_exact(number) => {
            Err(format!("{number} in an enum or const is beyond 2^53 and cannot be enforced exactly; use a string"))
        }
        Value::Array(items) => items.iter().try_for_each(check_constant),
        Value::Object(fields) => fields.values().try_for_each(check_constant),
        _ => Ok(()),
    }
}
