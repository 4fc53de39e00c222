//! A Lark grammar that is being written, within limits on its size and on the work of compiling it.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::Value;

use super::{Work, regex_cost, schema, schema_cost};

const MAX_BYTES: usize = 4 << 20;
/// A unit of fuel is about one keyword of a schema that is read or copied.
const SCHEMA_FUEL: usize = 4 << 20;

pub(super) struct Rules {
    text: String,
    /// The name of each definition's body, so that equal ones are compiled once.
    names: HashMap<String, String>,
    count: usize,
    pub work: Work,
    /// What is left for reading schemas.
    pub fuel: usize,
}

impl Rules {
    pub fn new() -> Self {
        Self { text: String::new(), names: HashMap::new(), count: 0, work: Work::default(), fuel: SCHEMA_FUEL }
    }

    /// The name of a rule that is defined later.
    pub fn reserve(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) -> Result<(), String> {
        let _ = writeln!(self.text, "{name}: {body}");
        if self.text.len() > MAX_BYTES {
            return Err(format!("it is too large: its grammar is over {} MiB", MAX_BYTES >> 20));
        }
        Ok(())
    }

    pub fn rule(&mut self, body: &str) -> Result<String, String> {
        self.intern("r", "", body)
    }

    pub fn terminal(&mut self, body: &str) -> Result<String, String> {
        self.intern("T", "", body)
    }

    /// A terminal that ends as soon as it can.
    pub fn lazy(&mut self, body: &str) -> Result<String, String> {
        self.intern("l", "[lazy]", body)
    }

    /// `None` without any options.
    pub fn one_of(&mut self, options: Vec<String>) -> Result<Option<String>, String> {
        (!options.is_empty()).then(|| self.rule(&options.join(" | "))).transpose()
    }

    /// The terminal of a regular expression that has no bare slash.
    pub fn regex(&mut self, regex: &str) -> Result<String, String> {
        let body = format!("/{regex}/");
        if !self.names.contains_key(&format!("T{body}")) {
            regex_cost::add_text(regex, &mut self.work)?;
        }
        self.terminal(&body)
    }

    /// The rule of a schema that llguidance compiles itself.
    pub fn compiled_schema(&mut self, mut schema: Value) -> Result<String, String> {
        schema::normalize(&mut schema);
        schema["x-guidance"] = serde_json::json!({"whitespace_flexible": false});
        let body = format!("%json {schema}");
        if !self.names.contains_key(&format!("r{body}")) {
            schema_cost::check(&schema, &mut self.work)?;
        }
        self.rule(&body)
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.text)
    }

    fn intern(&mut self, prefix: &str, options: &str, body: &str) -> Result<String, String> {
        let key = format!("{prefix}{body}");
        if let Some(name) = self.names.get(&key) {
            return Ok(name.clone());
        }
        self.count += 1;
        let name = format!("{prefix}{}", self.count);
        self.define(&format!("{name}{options}"), body)?;
        self.names.insert(key, name.clone());
        Ok(name)
    }
}
