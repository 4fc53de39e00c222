//! A trace as a table, such as Azure's.

use anyhow::{Context, Result, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

use super::request::TraceRequest;
use super::{columns, times};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// Titles and notes may come before the header.
const HEADER_WITHIN_ROWS: usize = 50;

pub fn parse(text: &str) -> Result<Vec<TraceRequest>> {
    let (separator, header, columns) = SEPARATORS
        .into_iter()
        .find_map(|separator| {
            let mut first = rows(text, separator).take(HEADER_WITHIN_ROWS).enumerate();
            first.find_map(|(index, row)| Some((separator, index, columns::find(row.ok()?.iter())?)))
        })
        .context(
            "it has no header with TIMESTAMP, ContextTokens and GeneratedTokens, and is not JSON lines or a record",
        )?;

    let mut moments = Vec::new();
    let mut requests = Vec::new();
    for row in rows(text, separator).skip(header + 1) {
        let row = row?;
        let line = row.position().map_or(0, |position| line_of(text, position));
        let [time, prompt, output] = columns.places.map(|place| row.get(place).unwrap_or_default());
        // Files that were joined repeat their header.
        if row.iter().all(str::is_empty) || is_comment(&row[0]) || columns::find(row.iter()).as_ref() == Some(&columns)
        {
            continue;
        }
        let count = |cell: &str| {
            columns::count(cell).with_context(|| format!("line {line}: {cell:?} is not a number of tokens"))
        };
        requests.push(TraceRequest::new(0.0, count(prompt)?, count(output)?));
        moments.push((line, time.to_owned()));
    }
    ensure!(
        columns.unit_seconds.is_some() || !times::are_serial_dates(&moments),
        "its times look like a spreadsheet's serial dates; format them as dates with seconds, \
         or name the column timestamp_seconds if they are seconds"
    );
    let unit_seconds = columns.unit_seconds.or(Some(1.0));
    for (request, seconds) in requests.iter_mut().zip(times::seconds(&moments, unit_seconds)?) {
        request.seconds = seconds;
    }
    Ok(requests)
}

/// A spreadsheet's errors, such as `#DIV/0!` and `#N/A`, start as comments do, but stand for a value.
fn is_comment(first_cell: &str) -> bool {
    let errors = ["#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"];
    first_cell.starts_with('#') && !errors.contains(&first_cell)
}

/// The line on which a row starts. The CSV reader's position is before any blank lines that precede the row.
fn line_of(text: &str, position: &csv::Position) -> u64 {
    let ends = text.bytes().skip(position.byte() as usize).take_while(|byte| b"\r\n".contains(byte));
    position.line() + ends.filter(|&byte| byte == b'\n').count() as u64
}

fn rows(text: &str, separator: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
    builder.from_reader(text.as_bytes()).into_records()
}
