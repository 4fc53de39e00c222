//! Constrained output. Every kind is written as a Lark grammar, which llguidance turns into masks.
//!
//! llguidance cannot be interrupted while it compiles, and some of its steps take memory, time or stack that grow much
//! faster than the grammar. So `lark_cost`, `schema_cost` and `regex_cost` estimate those steps before they run.

mod budget;
mod calls;
mod compiler;
mod gbnf;
mod guide;
mod integers;
mod lark;
mod lark_cost;
mod matcher;
mod regex_cost;
mod schema_cost;
#[cfg(test)]
mod tests;

pub(crate) use budget::{Budget, COMPILE_STACK_BYTES};
pub(crate) use compiler::{Grammar, GrammarCompiler};
pub(crate) use lark::OutputFormat;
