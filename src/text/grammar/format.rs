//! The kinds of constraint on a whole answer.

use serde_json::Value;

use super::json::{self, Layout};
use super::lark::literal;
use super::rules::Rules;
use super::{check_size, gbnf, lark_cost};

/// What a whole answer must be.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum OutputFormat {
    /// A JSON schema.
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    /// In Lark or in GBNF.
    Grammar(String),
}

impl OutputFormat {
    /// The Lark expression that matches this format.
    pub(super) fn to_lark(&self, rules: &mut Rules) -> Result<String, String> {
        let given = match self {
            Self::Json(schema) => return json::value(rules, schema, Layout::Answer),
            Self::Regex(pattern) => format!("/{}/", llguidance::regex_to_lark(pattern, "")),
            Self::Choice(choices) => {
                // As one terminal they are one item for the parser, however many they are.
                let literals: Vec<String> = choices.iter().map(|choice| literal(choice)).collect();
                format!("%lark {{\nstart: CHOICE\nCHOICE: {}\n}}", literals.join("|"))
            }
            Self::Grammar(text) if gbnf::is_gbnf(text) => format!("%lark {{\n{}\n}}", gbnf::to_lark(text)),
            Self::Grammar(text) => format!("%lark {{\n{text}\n}}"),
        };
        check_size(given.len())?;
        lark_cost::checked(&given, &mut rules.work)
    }
}
