//! Chat templates, rendered as transformers renders them.

mod json;
mod python;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, Value};

/// The template's name has no file extension, which leaves HTML escaping off.
const NAME: &str = "chat_template";

/// A request's variables can drive a template's loops. A unit of minijinja's fuel is one instruction, or 64
/// bytes that the template allocates. A message takes some tens of instructions.
const MAX_FUEL: u64 = 10_000_000;
/// Four times the largest request body.
const MAX_OUTPUT_BYTES: usize = 16 << 20;

pub(super) struct ChatTemplate {
    environment: Environment<'static>,
    pub source: String,
}

impl ChatTemplate {
    /// `tokens` are the tokenizer's named ones, such as `bos_token`.
    pub fn new(source: &str, tokens: &BTreeMap<String, String>) -> Result<Self, Error> {
        if source.trim().is_empty() {
            return Err(Error::new(ErrorKind::SyntaxError, "the chat template is empty"));
        }
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(MAX_FUEL));
        python::imitate(&mut environment);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", json::tojson);
        environment.add_global("add_generation_prompt", true);
        // Templates ask whether these are none, which an undefined value is not.
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        for (name, token) in tokens {
            environment.add_global(name.clone(), token.clone());
        }
        // Jinja reads every line ending as a newline, so a file saved on Windows gives the same prompt.
        add_template(
            &mut environment,
            source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"),
        )?;
        Ok(Self { environment, source: source.into() })
    }

    /// `variables` is an object with at least `messages`.
    pub fn render(&self, variables: &serde_json::Value) -> Result<String, Error> {
        let mut output = LimitedText(Vec::new());
        let over_limit = |problem| Err(Error::new(ErrorKind::InvalidOperation, problem));
        match self.environment.get_template(NAME)?.render_captured_to(Serde(variables), &mut output) {
            Ok(_) => Ok(String::from_utf8(output.0).expect("a template writes whole strings")),
            Err(error) if error.kind() == ErrorKind::OutOfFuel => {
                over_limit(format!("they take it over {MAX_FUEL} steps"))
            }
            Err(error) if error.kind() == ErrorKind::WriteFailure => {
                over_limit(format!("they make it write over {} MiB", MAX_OUTPUT_BYTES >> 20))
            }
            Err(error) => Err(error),
        }
    }
}

/// A rendered prompt, which refuses to grow past its limit.
struct LimitedText(Vec<u8>);

impl io::Write for LimitedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// transformers' `generation` tag marks the assistant's words for training, and otherwise only opens a
/// scope. The parser's own errors locate it, so that the same words in a string or a comment stay.
fn add_template(environment: &mut Environment, mut source: String) -> Result<(), Error> {
    loop {
        let Err(error) = environment.add_template_owned(NAME, source.clone()) else { return Ok(()) };
        let range = error.range().unwrap_or_default();
        let is_unknown_tag = error.detail().is_some_and(|detail| detail.starts_with("unknown statement"));
        match source.get(range.clone()).filter(|_| is_unknown_tag) {
            Some("generation") => source.replace_range(range, "with"),
            Some("endgeneration") => source.replace_range(range, "endwith"),
            _ => return Err(error),
        }
    }
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("{format:?} is not a time format")))?;
    Ok(text)
}
