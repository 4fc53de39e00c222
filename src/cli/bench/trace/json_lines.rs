//! A trace as JSON objects, such as Mooncake's: one after another, or in an array.

use anyhow::{Context, Result};
use serde_json::{Deserializer, Value};

use super::arrival::Arrival;
use super::{columns, times};

/// Mooncake counts milliseconds.
const UNIT_SECONDS: f64 = 1e-3;

pub fn parse(text: &str) -> Result<Vec<Arrival>> {
    let mut moments = Vec::new();
    let mut arrivals = Vec::new();
    for value in Deserializer::from_str(text).into_iter() {
        let objects = match value? {
            Value::Array(objects) => objects,
            object => vec![object],
        };
        for object in objects {
            let number = arrivals.len() as u64 + 1;
            let (moment, arrival) = read(&object).with_context(|| format!("line {number}"))?;
            moments.push((number, moment));
            arrivals.push(arrival);
        }
    }
    arrivals
        .iter_mut()
        .zip(times::seconds(&moments, UNIT_SECONDS)?)
        .for_each(|(arrival, seconds)| arrival.seconds = seconds);
    Ok(arrivals)
}

fn read(object: &Value) -> Result<(String, Arrival)> {
    let fields = object.as_object().context("it is not an object")?;
    let places = columns::find(fields.keys().map(String::as_str))
        .context("it needs timestamp, input_length and output_length")?;
    let values: Vec<&Value> = fields.values().collect();
    let [time, prompt, output] =
        places.map(|place| values[place].as_str().map_or_else(|| values[place].to_string(), Into::into));
    let count = |text: &str| columns::count(text).with_context(|| format!("{text:?} is not a number of tokens"));
    let mut arrival = Arrival::new(0.0, count(&prompt)?, count(&output)?);
    arrival.blocks = object["hash_ids"].as_array().into_iter().flatten().map_while(Value::as_u64).collect();
    arrival.tier = object["tier"].as_str().and_then(|name| name.parse().ok()).unwrap_or_default();
    Ok((time, arrival))
}
