//! A trace as JSON objects, such as Mooncake's or Bailian's: one after another, or in an array.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use anyhow::{Context, Result, ensure};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

use super::columns::{self, Columns, Publisher};
use super::request::{MOONCAKE_BLOCK_TOKENS, TraceRequest};
use super::times;

const BAILIAN_BLOCK_TOKENS: usize = 16;

pub fn is_json(text: &str) -> bool {
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !is_comment(line));
    lines.next().is_some_and(|first| first.starts_with(['{', '[']))
}

fn is_comment(line: &str) -> bool {
    ["#", "//"].iter().any(|mark| line.trim_start().starts_with(mark))
}

pub fn parse(text: &str) -> Result<Vec<TraceRequest>> {
    // Comments become empty lines, so that errors name the right line.
    let text: String = text.lines().flat_map(|line| [if is_comment(line) { "" } else { line }, "\n"]).collect();
    let mut first_columns: Option<Columns> = None;
    let mut moments = Vec::new();
    let mut requests = Vec::new();
    for (line, object) in objects(&text)? {
        let (columns, moment, request) = read(object).with_context(|| format!("line {line}"))?;
        let units = |columns: &Columns| (columns.unit_seconds, columns.publisher);
        let own_units = units(&columns);
        let first = first_columns.get_or_insert(columns);
        ensure!(
            units(first) == own_units,
            "line {line}: its keys are another kind of trace's than the first request's"
        );
        moments.push((line, moment));
        requests.push(request);
    }
    let Some(columns) = first_columns else { return Ok(requests) };

    let block_tokens = match columns.publisher {
        Some(Publisher::Bailian) => BAILIAN_BLOCK_TOKENS,
        _ => block_tokens(&requests),
    };
    let has_fractions = moments.iter().any(|(_, moment)| moment.parse::<f64>().is_ok_and(|time| time.fract() != 0.0));
    let unit_seconds = columns.unit_seconds.or(match columns.publisher {
        // This trace has Mooncake's keys, but neither its block size nor its whole milliseconds, so its unit is
        // unknown.
        Some(Publisher::Mooncake) if block_tokens != MOONCAKE_BLOCK_TOKENS && has_fractions => None,
        Some(Publisher::Mooncake) => Some(1e-3),
        Some(Publisher::Bailian | Publisher::BurstGpt) => Some(1.0),
        None => None,
    });
    for (request, seconds) in requests.iter_mut().zip(times::seconds(&moments, unit_seconds)?) {
        request.seconds = seconds;
        request.block_tokens = block_tokens;
    }
    Ok(requests)
}

/// The text of each request, with the line on which it starts.
fn objects(text: &str) -> Result<Vec<(u64, &str)>> {
    let mut objects = Vec::new();
    let mut line = 1;
    let mut counted_bytes = 0;
    for value in Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value?;
        let items = if value.get().starts_with('[') { serde_json::from_str(value.get())? } else { vec![value] };
        for object in items.into_iter().map(RawValue::get) {
            let start = object.as_ptr().addr() - text.as_ptr().addr();
            line += text[counted_bytes..start].matches('\n').count() as u64;
            counted_bytes = start;
            objects.push((line, object));
        }
    }
    Ok(objects)
}

/// The tokens in a hashed block. This is Mooncake's size, halved until no prompt has more hashes than blocks.
fn block_tokens(requests: &[TraceRequest]) -> usize {
    let fits = |size: usize| requests.iter().all(|request| request.blocks.len() <= request.prompt_tokens / size + 1);
    let mut size = MOONCAKE_BLOCK_TOKENS;
    while size > 1 && !fits(size) {
        size /= 2;
    }
    size
}

fn read(object: &str) -> Result<(Columns, String, TraceRequest)> {
    let object: Value = serde_json::from_str(object)?;
    let fields = object.as_object().context("it is not an object")?;
    let columns = columns::find(fields.keys().map(String::as_str))
        .context("it needs timestamp, input_length and output_length")?;
    let values: Vec<&Value> = fields.values().collect();
    let [time, prompt, output] =
        columns.places.map(|place| values[place].as_str().map_or_else(|| values[place].to_string(), Into::into));
    let count = |text: &str| columns::count(text).with_context(|| format!("{text:?} is not a number of tokens"));
    let mut request = TraceRequest::new(0.0, count(&prompt)?, count(&output)?);
    request.blocks = object["hash_ids"].as_array().into_iter().flatten().map(block_id).collect();
    request.tier = object["tier"].as_str().and_then(|name| name.parse().ok()).unwrap_or_default();
    Ok((columns, time, request))
}

/// Hashes may be negative numbers, or text.
fn block_id(hash: &Value) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(hash)
}
