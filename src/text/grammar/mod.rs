//! Constrained output. Every kind is written as a Lark grammar, which llguidance turns into masks.

mod calls;
mod compiler;
mod gbnf;
mod guide;
mod lark;

pub(crate) use compiler::{Grammar, GrammarCompiler};
pub(crate) use lark::OutputFormat;
