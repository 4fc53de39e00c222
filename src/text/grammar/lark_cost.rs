//! Checks the cost of a client's Lark grammar, with the regexes and schemas in it. llguidance finds its mistakes.

use std::collections::HashMap;

use super::lark::{Lexeme, lexemes};
use super::{Work, regex_cost, schema, schema_cost};

/// Rules, groups, and the alternatives and operators in rules. The first two bound llguidance's recursion, and the
/// others the parser's first row, which takes quadratic time.
const MAX_PARTS: usize = 20_000;
/// A counted repetition becomes many rules.
const REPETITION_PARTS: usize = 10;
/// A terminal is copied into every terminal that names it, so a few lines can grow exponentially.
const MAX_EXPANDED_BYTES: usize = 1 << 20;

/// A rule, a terminal or a directive.
#[derive(Default)]
struct Statement<'a> {
    /// The name of the terminal that it defines.
    terminal: Option<&'a str>,
    bytes: usize,
    references: Vec<&'a str>,
}

/// The grammar for llguidance, in which the schemas are normalized.
pub fn checked(lark: &str, work: &mut Work) -> Result<String, String> {
    let mut checked = String::new();
    let mut statements = Vec::new();
    let mut current = Statement::default();
    let mut parts = 0;
    let mut previous = "";
    for (lexeme, text) in lexemes(lark) {
        match (lexeme, text) {
            (Lexeme::Schema(mut schema), _) => {
                schema::normalize(&mut schema);
                schema_cost::check(&schema, work)?;
                checked += &format!("%json {schema}");
                continue;
            }
            (Lexeme::Blank, _) => {
                checked += text;
                continue;
            }
            (Lexeme::Regex { pattern, flags }, _) => regex_cost::add_parse(pattern, flags.contains('i'), work)?,
            (_, "::") => return Err("parametric rules (::) are not supported".into()),
            (_, ":") => {
                let terminal = is_terminal(previous).then(|| current.references.pop()).flatten();
                statements.push(std::mem::replace(&mut current, Statement { terminal, ..Statement::default() }));
                parts += 1;
            }
            (_, "%ignore" | "%import") => statements.push(std::mem::take(&mut current)),
            (_, "(" | "[") => parts += 1,
            (_, "|" | "?" | "*" | "+") if current.terminal.is_none() => parts += 1,
            (_, "{" | "~") => parts += REPETITION_PARTS,
            _ if is_terminal(text) => current.references.push(text),
            _ => {}
        }
        if parts > MAX_PARTS {
            return Err(format!("it is too complex: it has over {MAX_PARTS} rules, groups and operators"));
        }
        current.bytes += text.len();
        checked += text;
        previous = text;
    }
    statements.push(current);
    check_expansion(&statements)?;
    Ok(checked)
}

fn is_terminal(text: &str) -> bool {
    text.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase())
}

fn check_expansion(statements: &[Statement]) -> Result<(), String> {
    let mut terminals = Terminals::default();
    for statement in statements {
        if let Some(name) = statement.terminal {
            terminals.definitions.entry(name).or_default().push(statement);
        }
    }
    statements.iter().try_for_each(|statement| terminals.expand(statement).map(drop))
}

#[derive(Default)]
struct Terminals<'a> {
    /// Nested grammars may each define the same name.
    definitions: HashMap<&'a str, Vec<&'a Statement<'a>>>,
    /// `None` while a terminal is being expanded.
    expanded_bytes: HashMap<&'a str, Option<usize>>,
}

impl<'a> Terminals<'a> {
    fn expand(&mut self, statement: &Statement<'a>) -> Result<usize, String> {
        let mut bytes = statement.bytes;
        for name in &statement.references {
            bytes += self.expand_terminal(name)?;
            if bytes > MAX_EXPANDED_BYTES {
                return Err(format!("it is too large: its terminals expand to over {} MiB", MAX_EXPANDED_BYTES >> 20));
            }
        }
        Ok(bytes)
    }

    fn expand_terminal(&mut self, name: &'a str) -> Result<usize, String> {
        if let Some(known) = self.expanded_bytes.get(name) {
            return known.ok_or_else(|| format!("the terminal {name} refers to itself"));
        }
        self.expanded_bytes.insert(name, None);
        let mut bytes = 0;
        for definition in self.definitions.get(name).cloned().unwrap_or_default() {
            bytes = bytes.max(self.expand(definition)?);
        }
        self.expanded_bytes.insert(name, Some(bytes));
        Ok(bytes)
    }
}
