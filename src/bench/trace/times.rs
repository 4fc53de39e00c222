//! A column of times, in whichever one way they are all written.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, Datelike, TimeDelta, Utc};

/// A Unix time beyond the year 5000 must be in a smaller unit than seconds, such as milliseconds.
const YEAR_5000: f64 = 1e11;
const YEAR_2001: f64 = 1e9;
const SERIAL_DATES_OF_THIS_CENTURY: std::ops::Range<f64> = 36_526.0..73_051.0;

/// What the first number of a date such as 01/02/2024 is.
#[derive(Clone, Copy, PartialEq)]
enum DateOrder {
    MonthFirst,
    DayFirst,
}

/// Converts each of `moments`, a line number and a time, to seconds after the first. Plain numbers are in units of
/// `unit_seconds`, unless they are large enough to be Unix times.
pub fn seconds(moments: &[(u64, String)], unit_seconds: Option<f64>) -> Result<Vec<f64>> {
    let Some((first_line, first)) = moments.first() else { return Ok(Vec::new()) };
    if let Some(start) = number(first) {
        let unit = std::iter::successors(Some(1.0), |unit| Some(unit * 1e-3)).find(|unit| start * unit < YEAR_5000);
        let unit = unit.filter(|_| start >= YEAR_2001).or(unit_seconds).with_context(|| {
            format!("line {first_line}: the time {first} has no unit; name its key timestamp_seconds or timestamp_ms")
        })?;
        return read_all(moments, |text| Some((number(text)? - start) * unit));
    }

    let read_dates = |order: Option<DateOrder>| {
        let start = moment(first, order)?;
        Some(read_all(moments, |text| Some((moment(text, order)? - start).as_seconds_f64())))
    };
    let reading = match leading_day_or_month(first) {
        None => read_dates(None),
        Some((_, '.')) => read_dates(Some(DateOrder::DayFirst)),
        Some(_) => match (read_dates(Some(DateOrder::MonthFirst)), read_dates(Some(DateOrder::DayFirst))) {
            (Some(Ok(month_first)), Some(Ok(day_first))) => {
                ensure!(
                    month_first == day_first,
                    "dates such as {first:?} could have the day or the month first; write 2023-11-16"
                );
                Some(Ok(month_first))
            }
            (_, day_first @ Some(Ok(_))) => day_first,
            (month_first, day_first) => month_first.or(day_first),
        },
    };
    reading.with_context(|| {
        format!("line {first_line}: {first:?} is not a time with seconds, such as 2023-11-16 18:15:46.68")
    })?
}

fn read_all(moments: &[(u64, String)], read: impl Fn(&str) -> Option<f64>) -> Result<Vec<f64>> {
    let first = &moments[0].1;
    let read = |(line, text): &(u64, String)| {
        read(text).with_context(|| format!("line {line}: {text:?} is not a time written as the first is, {first:?}"))
    };
    moments.iter().map(read).collect()
}

/// Whether `moments` look like a spreadsheet's serial dates, which count days from 1900 with many decimals.
pub fn are_serial_dates(moments: &[(u64, String)]) -> bool {
    let is_this_century = |text: &str| number(text).is_some_and(|days| SERIAL_DATES_OF_THIS_CENTURY.contains(&days));
    let decimals = |text: &str| text.split_once(['.', ',']).map_or(0, |(_, decimals)| decimals.len());
    moments.iter().all(|(_, text)| is_this_century(text)) && moments.iter().any(|(_, text)| decimals(text) > 6)
}

fn number(text: &str) -> Option<f64> {
    text.replace(',', ".").parse().ok().filter(|number: &f64| number.is_finite())
}

/// The first number of a date such as 01/02/2024, and the separator after it.
fn leading_day_or_month(text: &str) -> Option<(u32, char)> {
    let (number, rest) = text.split_at(text.find(['/', '-', '.']).filter(|&length| length <= 2)?);
    let mut rest = rest.chars();
    let separator = rest.next()?;
    rest.next().filter(char::is_ascii_digit)?;
    Some((number.parse().ok()?, separator))
}

/// A time with no zone is taken as UTC, since only differences matter.
fn moment(text: &str, order: Option<DateOrder>) -> Option<DateTime<Utc>> {
    // A spreadsheet may drop the seconds, and a minute's requests would then all arrive at once.
    let minutes = text.split(':').nth(1)?;
    if minutes.len() != 2 || text.matches(':').count() < 2 {
        return None;
    }
    let leading = leading_day_or_month(text);
    let (text, fraction) = split_fraction(text)?;
    let text = respell(&text, leading.map_or('/', |(_, separator)| separator))?;
    let time = qsv_dateparser::parse_with_preference(&text, order == Some(DateOrder::DayFirst)).ok()?;
    // The library swaps the day and the month if they fit no other way, but all dates in a column must have one order.
    let expected = order.map(|order| if order == DateOrder::DayFirst { time.day() } else { time.month() });
    (leading.map(|(number, _)| number) == expected).then_some(time + TimeDelta::from_std(fraction).ok()?)
}

/// The library reads a fraction of a second in only some of its formats, so that is taken out first.
fn split_fraction(text: &str) -> Option<(String, Duration)> {
    let (clock_start, _) = text.match_indices(':').nth(1)?;
    let (date, rest) = text.split_at_checked(clock_start + ":00".len())?;
    let Some(rest) = rest.strip_prefix(['.', ',']) else { return Some((text.to_owned(), Duration::ZERO)) };
    let (digits, zone) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    Some((format!("{date}{zone}"), Duration::from_secs_f64(format!("0.{digits}").parse().ok()?)))
}

/// The library needs slashes after a day or a month, and a plain space before the clock. It refuses PostgreSQL's
/// offset +01.
fn respell(text: &str, date_separator: char) -> Option<String> {
    let text = text.replace(['\u{a0}', '\u{202f}'], " ");
    let (date_and_hour, rest) = text.split_once(':')?;
    let mut date_and_hour = date_and_hour.replacen(date_separator, "/", 2);
    if date_and_hour.get(10..11) == Some("T") {
        date_and_hour.replace_range(10..11, " ");
    }
    let has_short_offset = rest.rsplit_once(['+', '-']).is_some_and(|(_, offset)| offset.len() == 2);
    Some(format!("{date_and_hour}:{rest}{}", if has_short_offset { ":00" } else { "" }))
}
