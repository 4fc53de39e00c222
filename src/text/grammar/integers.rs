//! Large numbers in a schema. llguidance reads every number as an `f64`, and builds ranges from `i64`s.

use serde_json::{Map, Number, Value};

/// An `f64` holds every integer below this, and its neighbours.
const MAX_SAFE: f64 = (1_u64 << 53) as f64;
/// derivre keeps `10 * remainder + 9 * 10^decimals` in a `u32`, which these keep from overflowing.
const MAX_DIVISOR_DIGITS: f64 = 3e8;
const MAX_DIVISOR_DECIMALS: usize = 8;
/// Each bound's keyword, with the sign of the values that make the range wider.
const BOUNDS: [(&str, f64); 4] =
    [("minimum", -1.0), ("exclusiveMinimum", -1.0), ("maximum", 1.0), ("exclusiveMaximum", 1.0)];
const SCHEMA_MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const INSTANCES: [&str; 4] = ["const", "enum", "default", "examples"];

/// Moves each large bound that faces away from zero, such as an int64's, inwards to one that llguidance reads exactly.
/// Every answer then fits the bound as it was given.
pub fn narrow_bounds(schema: &mut Value) {
    let fields = match schema {
        Value::Object(fields) => fields,
        Value::Array(schemas) => return schemas.iter_mut().for_each(narrow_bounds),
        _ => return,
    };
    for (key, outwards) in BOUNDS {
        if let Some(bound) = narrowed(fields, key, outwards) {
            fields[key] = bound.into();
        }
    }
    for (key, value) in fields {
        match value {
            _ if INSTANCES.contains(&key.as_str()) => {}
            Value::Object(named) if SCHEMA_MAPS.contains(&key.as_str()) => named.values_mut().for_each(narrow_bounds),
            other => narrow_bounds(other),
        }
    }
}

fn narrowed(fields: &Map<String, Value>, key: &str, outwards: f64) -> Option<i64> {
    let bound = fields.get(key)?.as_number()?;
    let magnitude = bound.as_f64()? * outwards;
    if magnitude < MAX_SAFE || is_exact_bound(fields, key, bound) {
        return None;
    }
    if magnitude > u64::MAX as f64 && !is_integer(fields) {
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

/// Refuses a `multipleOf` whose remainders would be wrong. Its digits are found as llguidance finds them.
pub fn check_divisor(fields: &Map<String, Value>) -> Result<(), String> {
    let Some(divisor) = fields.get("multipleOf").filter(|divisor| divisor.is_number()) else { return Ok(()) };
    let shifts = std::iter::successors(divisor.as_f64().map(f64::abs), |digits| Some(digits * 10.0));
    match shifts.take(MAX_DIVISOR_DECIMALS + 1).find(|digits| digits.fract() == 0.0) {
        Some(digits) if digits <= MAX_DIVISOR_DIGITS => Ok(()),
        _ => Err(format!("multipleOf {divisor} has too many digits to be enforced exactly")),
    }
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
