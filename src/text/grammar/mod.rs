//! Constrained output. Every kind is written as a Lark grammar, which llguidance turns into masks.
//!
//! llguidance cannot be interrupted while it compiles, and some of its steps take memory, time or stack that grow much
//! faster than the grammar. So `lark_cost`, `schema_cost` and `regex_cost` estimate those steps before they run.
//! `json` writes the rules of a request's schemas, and leaves llguidance only their multiples and ranges of integers.

mod calls;
mod compiler;
mod format;
mod gbnf;
mod guide;
mod json;
mod lark;
mod lark_cost;
mod matcher;
mod regex_cost;
mod rules;
mod schema;
mod schema_cost;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub(crate) use compiler::{Grammar, GrammarCompiler};
pub(crate) use format::OutputFormat;

/// The stack that a compile needs. llguidance recurses once for each rule, group and subschema on a path, and
/// `json`, `lark_cost` and `schema_cost` bound those paths. Only the pages that a compile touches take memory.
pub(crate) const COMPILE_STACK_BYTES: usize = 256 << 20;

const MAX_GRAMMAR_BYTES: usize = 256 << 10;
/// A unit of work is about one byte that llguidance will copy.
const MAX_WORK: usize = 16 << 20;
const COMPILE_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct CompileBudget<'a> {
    deadline: Instant,
    is_abandoned: &'a dyn Fn() -> bool,
}

impl<'a> CompileBudget<'a> {
    /// The time starts now. `is_abandoned` says whether the client has left.
    pub fn new(is_abandoned: &'a dyn Fn() -> bool) -> Self {
        Self { deadline: Instant::now() + COMPILE_TIMEOUT, is_abandoned }
    }

    /// An error if the compile must stop.
    fn check(&self) -> Result<(), String> {
        if (self.is_abandoned)() {
            return Err("the client left".into());
        }
        if Instant::now() > self.deadline {
            return Err(format!("it is too complex: it did not compile within {COMPILE_TIMEOUT:?}"));
        }
        Ok(())
    }
}

/// The estimated work of compiling one grammar.
#[derive(Default)]
struct Work(usize);

impl Work {
    /// `cause` goes in the error, if this is the work that passes the limit.
    fn add(&mut self, units: usize, cause: &str) -> Result<(), String> {
        self.0 = self.0.saturating_add(units);
        if self.0 > MAX_WORK {
            return Err(format!("it is too complex: {cause} would take too much memory or time to compile"));
        }
        Ok(())
    }
}

fn check_size(bytes: usize) -> Result<(), String> {
    if bytes > MAX_GRAMMAR_BYTES {
        return Err(format!("it is too large: it is over {} KiB", MAX_GRAMMAR_BYTES >> 10));
    }
    Ok(())
}
