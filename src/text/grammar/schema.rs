//! Rewrites a JSON schema into one that llguidance reads as it was meant. Every answer still fits the original.

use serde_json::{Map, Value};

use super::numbers;

/// The keywords whose values map names to schemas.
const SCHEMA_MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// The keywords whose values are data.
const INSTANCES: [&str; 4] = ["const", "enum", "default", "examples"];
/// Annotations that llguidance does not know, most of them OpenAPI's. `nullable` only ever allows more.
const FOREIGN_ANNOTATIONS: [&str; 6] = ["deprecated", "nullable", "example", "discriminator", "externalDocs", "xml"];

pub fn normalize(schema: &mut Value) {
    let fields = match schema {
        Value::Object(fields) => fields,
        Value::Array(schemas) => return schemas.iter_mut().for_each(normalize),
        _ => return,
    };
    numbers::narrow_bounds(fields);
    numbers::adjust_divisor(fields);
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
