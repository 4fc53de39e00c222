//! Where minijinja and its Python methods differ from Jinja.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::json::float;

pub fn imitate(environment: &mut Environment) {
    environment.set_unknown_method_callback(method);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&text_of(value))?));
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    environment.add_test("callable", |value: &Value| value.kind() == ValueKind::Plain);
    environment.add_filter("string", text_of);
    environment.add_filter("trim", |value: &Value, characters: Option<&str>| {
        text_of(value).trim_matches(|character| is_stripped(character, characters)).to_owned()
    });
    environment.add_filter("wordcount", |text: &str| {
        text.split(|character: char| !character.is_alphanumeric() && character != '_')
            .filter(|word| !word.is_empty())
            .count()
    });
    for name in ["default", "d"] {
        environment.add_filter(name, default);
    }
}

fn text_of(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(number) if value.is_number() && !value.is_integer() => float(number),
        _ => value.to_string(),
    }
}

/// Python's whitespace has the four ASCII separators too.
fn is_stripped(character: char, characters: Option<&str>) -> bool {
    characters
        .map_or(character.is_whitespace() || ('\x1c'..='\x1f').contains(&character), |set| set.contains(character))
}

fn default(value: Value, fallback: Option<Value>, if_false: Option<bool>, named: Kwargs) -> Result<Value, Error> {
    let fallback = fallback.or(named.get("default_value")?).unwrap_or("".into());
    let if_false = if_false.or(named.get("boolean")?).unwrap_or(false);
    Ok(if value.is_undefined() || (if_false && !value.is_true()) { fallback } else { value })
}

fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let found = match (value.as_str(), name) {
        (Some(text), _) => string_method(text, name, arguments)?,
        (None, "copy") => Some(value.clone()),
        (None, "index") => {
            let (wanted,): (Value,) = from_args(arguments)?;
            Some(value.try_iter()?.position(|item| item == wanted).ok_or_else(not_found)?.into())
        }
        _ => None,
    };
    found.map_or_else(|| pycompat::unknown_method_callback(state, value, name, arguments), Ok)
}

fn string_method(text: &str, name: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let argument = || from_args::<(&str,)>(arguments).map(|(argument,)| argument);
    let stripped = || {
        let (characters,): (Option<&str>,) = from_args(arguments)?;
        Ok::<_, Error>(move |character| is_stripped(character, characters))
    };
    Ok(Some(match name {
        "strip" => text.trim_matches(stripped()?).into(),
        "lstrip" => text.trim_start_matches(stripped()?).into(),
        "rstrip" => text.trim_end_matches(stripped()?).into(),
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "partition" => {
            let separator = argument()?;
            text.split_once(separator)
                .map_or([text, "", ""], |(before, after)| [before, separator, after])
                .into_iter()
                .collect()
        }
        "rpartition" => {
            let separator = argument()?;
            text.rsplit_once(separator)
                .map_or(["", "", text], |(before, after)| [before, separator, after])
                .into_iter()
                .collect()
        }
        "find" | "rfind" => find(text, name == "rfind", arguments)?.map_or(Value::from(-1), Value::from),
        "index" | "rindex" => find(text, name == "rindex", arguments)?.ok_or_else(not_found)?.into(),
        "split" | "rsplit" => split(text, name == "rsplit", arguments)?.into_iter().collect(),
        _ => return Ok(None),
    }))
}

/// Python's `str.find`, whose indices count characters and not bytes.
fn find(text: &str, from_end: bool, arguments: &[Value]) -> Result<Option<usize>, Error> {
    let (wanted, start, end): (&str, Option<isize>, Option<isize>) = from_args(arguments)?;
    let offset = |place: isize| {
        let place = if place < 0 { text.chars().count().saturating_add_signed(place) } else { place as usize };
        text.char_indices().nth(place).map_or(text.len(), |(offset, _)| offset)
    };
    let start = start.map_or(0, offset);
    let part = text.get(start..end.map_or(text.len(), offset)).unwrap_or_default();
    let found = if from_end { part.rfind(wanted) } else { part.find(wanted) };
    Ok(found.map(|offset| text[..start + offset].chars().count()))
}

fn split<'a>(text: &'a str, from_end: bool, arguments: &[Value]) -> Result<Vec<&'a str>, Error> {
    let (separator, max_splits, named): (Option<&str>, Option<isize>, Kwargs) = from_args(arguments)?;
    let separator = separator.or(named.get("sep")?);
    let max_splits = max_splits
        .or(named.get("maxsplit")?)
        .and_then(|max_splits| usize::try_from(max_splits).ok())
        .unwrap_or(text.len());
    let is_space = |character| is_stripped(character, None);
    let mut parts: Vec<&str> = match separator {
        Some(separator) if from_end => text.rsplitn(max_splits + 1, separator).collect(),
        Some(separator) => text.splitn(max_splits + 1, separator).collect(),
        None => {
            let mut parts = Vec::new();
            let mut rest = text;
            loop {
                rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
                let halves =
                    if from_end { rest.rsplit_once(is_space).map(|(a, b)| (b, a)) } else { rest.split_once(is_space) };
                let Some((word, others)) = halves.filter(|_| parts.len() < max_splits) else { break };
                parts.push(word);
                rest = others;
            }
            parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
            parts
        }
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

fn not_found() -> Error {
    Error::new(ErrorKind::InvalidOperation, "index did not find its argument")
}
