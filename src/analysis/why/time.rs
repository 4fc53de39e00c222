//! Times as people type and read them.

use std::time::SystemTime;

use chrono::{DateTime, Days, Local, MappedLocalTime, NaiveDate, NaiveDateTime, NaiveTime, TimeZone};
use stepwatch_timing::{Period, Timestamp};

const CLOCKS: [&str; 2] = ["%H:%M:%S%.f", "%H:%M"];
const HOW: &str = "write 10m for ten minutes ago, 07:30, 'yesterday 14:00' or '2026-12-27 07:30' in local time, or 2026-12-27T07:30:00Z";

pub fn parse(text: &str) -> Result<Timestamp, &'static str> {
    parse_at(text.trim(), &Local::now()).map(Timestamp::from)
}

fn parse_at(text: &str, now: &DateTime<impl TimeZone>) -> Result<SystemTime, &'static str> {
    let ago = if text == "now" { "0s" } else { text.trim_start_matches('-').trim_end_matches("ago").trim() };
    if let Ok(ago) = humantime::parse_duration(ago) {
        return SystemTime::from(now.clone()).checked_sub(ago).ok_or("that is too long ago");
    }

    let text = with_date(text, now.date_naive()).to_uppercase().replace("UTC", "Z").replace('T', " ");
    let with_offset = |clock| DateTime::parse_from_str(&text, &format!("%F {clock} %#z")).ok();
    if let Some(time) = CLOCKS.into_iter().find_map(with_offset) {
        return Ok(time.into());
    }

    let on_a_day = |clock| NaiveDateTime::parse_from_str(&text, &format!("%F {clock}")).ok();
    let today = |clock| NaiveTime::parse_from_str(&text, clock).ok().map(|time| now.date_naive().and_time(time));
    let midnight = || NaiveDate::parse_from_str(&text, "%F").ok().map(NaiveDateTime::from);
    let local = CLOCKS.into_iter().find_map(|clock| on_a_day(clock).or_else(|| today(clock))).or_else(midnight);
    // chrono would read 27-12-26 as a day of the year 27.
    let local = local.filter(|time| time.and_utc().timestamp() >= 0).ok_or(HOW)?;
    match now.timezone().from_local_datetime(&local) {
        MappedLocalTime::Single(time) => Ok(time.into()),
        _ => Err("the clocks changed then, so that local time came twice or never; add an offset, such as +01:00"),
    }
}

/// Replaces a leading `today` or `yesterday` with its date.
fn with_date(text: &str, today: NaiveDate) -> String {
    let (word, clock) = text.split_once(' ').unwrap_or((text, ""));
    let date = match word.to_lowercase().as_str() {
        "today" => today,
        "yesterday" => today - Days::new(1),
        _ => return text.to_owned(),
    };
    format!("{date} {clock}").trim_end().to_owned()
}

/// Formats `time` in the local zone, in a form that [`parse`] reads.
pub fn local(time: Timestamp) -> String {
    DateTime::<Local>::from(SystemTime::from(time)).format("%F %T %:z").to_string()
}

/// Returns " since … until …", or nothing if the period has no bounds.
pub fn describe(period: Period) -> String {
    let bounds = [("since", period.since), ("until", period.until)];
    bounds.into_iter().filter_map(|(word, time)| Some(format!(" {word} {}", local(time?)))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_utc(text: &str) -> Result<String, &'static str> {
        let now = DateTime::parse_from_rfc3339("2026-12-27T01:00:00+02:00").unwrap();
        parse_at(text, &now).map(|time| Timestamp::from(time).to_string().replace(".000000", ""))
    }

    #[test]
    fn a_time_is_read_with_its_offset_in_the_local_zone_or_back_from_now() {
        for (texts, expected) in [
            (&["2026-12-27T07:30:00Z", "2026-12-27t07:30z", "2026-12-27 07:30:00 UTC"][..], "2026-12-27T07:30:00Z"),
            (&["2026-12-27T13:00:00+05:30", "2026-12-26 23:30 -0800", "2026-12-27 08:30+01"], "2026-12-27T07:30:00Z"),
            (&["2026-12-27 09:30", "2026-12-27T09:30:00", "9:30", "09:30:00"], "2026-12-27T07:30:00Z"),
            (&["2026-12-27T07:30:00.25Z", "2026-12-27 09:30:00.250"], "2026-12-27T07:30:00.250000Z"),
            (&["2026-12-27", "1h", "60m ago", "-1h", "1 hour ago", "30min 1800s"], "2026-12-26T22:00:00Z"),
            (&["today", "Today 00:00"], "2026-12-26T22:00:00Z"),
            (&["yesterday"], "2026-12-25T22:00:00Z"),
            (&["yesterday 14:00", "Yesterday 12:00 UTC"], "2026-12-26T12:00:00Z"),
            (&["now"], "2026-12-26T23:00:00Z"),
            (&["2d"], "2026-12-24T23:00:00Z"),
        ] {
            texts.iter().for_each(|text| assert_eq!(in_utc(text).as_deref(), Ok(expected), "{text}"));
        }
    }

    #[test]
    fn what_could_mean_two_things_or_nothing_is_refused() {
        for text in [
            "",
            "10",
            "yesterday noon",
            "01/02/2026",
            "27-12-26",
            "2026-13-01",
            "25:00",
            "2026-12-27 07:30 CET",
            "--json",
        ] {
            assert_eq!(in_utc(text), Err(HOW), "{text}");
        }
    }
}
