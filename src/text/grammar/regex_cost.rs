//! Bounds on the regex work that derivre's own fuel does not cover: parsing a regex, and any one derivative.

use llguidance::derivre::raw::ExprSet;
use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};

use super::Work;

const CAUSE: &str = "its regular expressions";
/// A class such as `\w` or `\p{L}` is parsed into hundreds of ranges.
const UNICODE_CLASS_WORK: usize = 2 << 10;
/// Folding the case of a class can visit every code point.
const FOLDED_CLASS_WORK: usize = 32 << 10;
/// Masks recurse this deep, on threads with an ordinary stack.
const MAX_DEPTH: usize = 512;
const MAX_DERIVATIVE_TERMS: usize = 1 << 20;
/// Room for five ordinary patterns on one string.
const MAX_INTERSECTION_TERMS: usize = 4 << 20;

/// Adds the work of parsing `pattern`. Each group copies its contents once more.
pub fn add_parse(pattern: &str, has_case_flag: bool, work: &mut Work) -> Result<(), String> {
    let sets_case_flag = |group: &str| group.chars().take_while(char::is_ascii_alphabetic).any(|flag| flag == 'i');
    let folds_case = has_case_flag || pattern.split("(?").skip(1).any(sets_case_flag);
    let fold_work = if folds_case { FOLDED_CLASS_WORK } else { 0 };
    let mut groups = 0_usize;
    let mut classes = 0_usize;
    let mut bytes = pattern.bytes();
    while let Some(byte) = bytes.next() {
        let mut units = 8 * (1 + groups);
        match byte {
            b'\\' => match bytes.next() {
                Some(b'p' | b'P') => units += UNICODE_CLASS_WORK + fold_work,
                Some(b'w' | b'W') => units += UNICODE_CLASS_WORK,
                _ => {}
            },
            b'[' => {
                classes += 1;
                units += fold_work;
            }
            b']' => classes = classes.saturating_sub(1),
            b'(' if classes == 0 => groups += 1,
            b')' if classes == 0 => groups = groups.saturating_sub(1),
            _ => {}
        }
        work.add(units, CAUSE)?;
    }
    Ok(())
}

/// Adds the work of parsing a regex that was written from a parsed one, and so has only plain classes.
pub fn add_text(regex: &str, work: &mut Work) -> Result<(), String> {
    work.add(8 * regex.len(), CAUSE)
}

/// Checks the patterns of one string in a schema, whose derivatives llguidance takes while it still reads the schema.
pub fn check_patterns(patterns: &[&str], work: &mut Work) -> Result<(), String> {
    let mut all = Vec::new();
    for pattern in patterns {
        let pattern = llguidance::regex_to_lark(pattern, "dw");
        add_parse(&pattern, false, work)?;
        all.push(RegexAst::SearchRegex(pattern));
    }
    let mut builder = RegexBuilder::new();
    // llguidance reports a pattern that does not parse.
    if builder.mk(&RegexAst::And(all)).is_ok() {
        work.add(4 * derivative_terms(builder.exprset())?, CAUSE)?;
    }
    Ok(())
}

#[derive(Clone, Copy, Default)]
struct Cost {
    /// The terms of an expression's derivative by one byte.
    terms: usize,
    /// The most terms that any part of it has, which an intersection multiplies.
    peak_terms: usize,
    depth: usize,
}

/// How many terms the derivatives of all `expressions` by one byte can have, or an error if that is too many.
///
/// The derivative of a sequence has the terms of each part up to the first that cannot be empty. So `a?` written
/// n times has n²/2 terms over all its suffixes, and derivre builds them all before it looks at its fuel.
pub fn derivative_terms(expressions: &ExprSet) -> Result<usize, String> {
    // derivre does not export its kinds of expression, so they are told apart by comparing with samples.
    let mut samples = ExprSet::new(256);
    let mut words = vec![samples.mk_literal("ab"), samples.mk_literal("cd")];
    let negation = samples.mk_not(words[0]);
    let intersection = samples.mk_and(&mut words);

    let mut costs = vec![Cost::default(); expressions.len() + 1];
    let mut total = 0;
    // An expression's id is greater than those of its parts.
    let all = (1..=expressions.len() as u32).map(ExprRef::new).filter(|&each| expressions.is_valid(each));
    for expression in all {
        let cost_of = |part: &ExprRef| costs[part.as_u32() as usize];
        let node = expressions.get(expression);
        let parts = || node.args().iter().map(cost_of);
        let is_sequence = expressions.iter_concat(expression).nth(1).is_some();
        let (terms, depth) = match node.args() {
            [head, tail] if is_sequence => {
                let tail_terms = if expressions.is_nullable(*head) { cost_of(tail).terms } else { 0 };
                (cost_of(head).terms + tail_terms, cost_of(tail).depth.max(cost_of(head).depth + 1))
            }
            [tail] if is_sequence => (1, cost_of(tail).depth),
            _ => (
                parts().map(|part| part.terms).sum::<usize>().max(1),
                parts().map(|part| part.depth + 1).max().unwrap_or(0),
            ),
        };
        let peak_terms = match expressions.get_tag(expression) {
            kind if kind == samples.get_tag(intersection) => {
                parts().map(|part| part.peak_terms).fold(1, usize::saturating_mul)
            }
            // No two terms of a negation start with the same byte.
            kind if kind == samples.get_tag(negation) => 1,
            _ => parts().map(|part| part.peak_terms).fold(terms, usize::max),
        };
        costs[expression.as_u32() as usize] = Cost { terms, peak_terms, depth };
        total += terms - 1;
        if total > MAX_DERIVATIVE_TERMS {
            return Err(
                "it is too complex: a regular expression is too long, or has too many optional parts in a row".into()
            );
        }
        if peak_terms > MAX_INTERSECTION_TERMS {
            return Err("it is too complex: too many patterns apply to one string".into());
        }
        if depth > MAX_DEPTH {
            return Err(format!("it is too deep: a regular expression or terminal nests over {MAX_DEPTH} levels"));
        }
    }
    Ok(total)
}
