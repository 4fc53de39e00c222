//! A column of times, in whichever one way they are all written.

use anyhow::{Result, bail, ensure};
use chrono::format::{Parsed, StrftimeItems, parse};
use chrono::{NaiveDate, NaiveDateTime};

const DATES: [&str; 14] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%m/%d/%Y",
    "%d/%m/%Y",
    "%d.%m.%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d %B %Y",
    "%d-%B-%Y",
    "%B %d %Y",
    "%B %d, %Y",
    "%Y%m%d",
    "",
];
const CLOCKS: [&str; 3] = [" %H:%M:%S%.f", "T%H:%M:%S%.f", " %I:%M:%S%.f %p"];
const ZONES: [&str; 3] = ["", " %#z", " UTC"];
/// A count since 1970 that is larger than this is of a unit a thousand times smaller.
const YEAR_5000: f64 = 1e11;
const YEAR_2001: f64 = 1e9;

/// The seconds of each of `moments`, which have their lines' numbers, after the first. Plain numbers count
/// `unit_seconds`, unless they are large enough to count from 1970.
pub fn seconds(moments: &[(u64, String)], unit_seconds: f64) -> Result<Vec<f64>> {
    let Some((first_line, first)) = moments.first() else { return Ok(Vec::new()) };
    if let Some(start) = number(first) {
        let unit = std::iter::successors(Some(1.0), |unit| Some(unit * 1e-3)).find(|unit| start * unit < YEAR_5000);
        let unit = unit.filter(|_| start >= YEAR_2001).unwrap_or(unit_seconds);
        return read_all(moments, |text| Some((number(text)? - start) * unit));
    }

    let mut readings: Vec<Result<Vec<f64>>> = Vec::new();
    for format in formats() {
        if let Some(start) = moment(first, &format) {
            readings.push(read_all(moments, |text| Some((moment(text, &format)? - start).as_seconds_f64())));
        }
    }
    ensure!(
        !readings.is_empty(),
        "line {first_line}: {first:?} is not a time with seconds, such as 2023-11-16 18:15:46.68"
    );
    let whole: Vec<&Vec<f64>> = readings.iter().flatten().collect();
    ensure!(
        whole.is_sorted_by(|a, b| a == b),
        "dates such as {first:?} could have the day or the month first; write 2023-11-16"
    );
    let chosen = readings.iter().position(Result::is_ok).unwrap_or(0);
    readings.swap_remove(chosen)
}

fn read_all(moments: &[(u64, String)], read: impl Fn(&str) -> Option<f64>) -> Result<Vec<f64>> {
    let read = |(line, text): &(u64, String)| match read(text) {
        Some(seconds) => Ok(seconds),
        None => bail!("line {line}: {text:?} is not a time written as the first is, {:?}", moments[0].1),
    };
    moments.iter().map(read).collect()
}

fn formats() -> impl Iterator<Item = String> {
    DATES.iter().flat_map(|date| {
        CLOCKS.iter().flat_map(move |clock| ZONES.iter().map(move |zone| format!("{date}{clock}{zone}")))
    })
}

fn number(text: &str) -> Option<f64> {
    text.replace(',', ".").parse().ok().filter(|number: &f64| number.is_finite())
}

/// In UTC. Only differences matter, so a time with no date or zone is given any.
fn moment(text: &str, format: &str) -> Option<NaiveDateTime> {
    let text = match text.rsplit_once(',') {
        Some((whole, fraction)) if whole.contains(':') && fraction.starts_with(|c: char| c.is_ascii_digit()) => {
            format!("{whole}.{fraction}")
        }
        _ => text.replace(['\u{a0}', '\u{202f}'], " "),
    };
    let mut parsed = Parsed::new();
    parse(&mut parsed, &text, StrftimeItems::new(format)).ok()?;
    let date = if parsed.year().is_some() { parsed.to_naive_date().ok()? } else { NaiveDate::default() };
    let offset = chrono::TimeDelta::seconds(parsed.offset().unwrap_or(0).into());
    date.and_time(parsed.to_naive_time().ok()?).checked_sub_signed(offset)
}
