//! Arrays and tuples.

use super::{Writer, Written};
use crate::text::schema::{Branch, Kinds};

/// No answer has this many items or members, so a greater maximum limits nothing.
const MAX_COUNT: usize = 1 << 24;

/// From `min` to `max` of `item`, each after the `separator`. It is `None` if no answer can have that many.
pub(super) fn repeated(separator: &str, item: &str, min: usize, max: Option<usize>) -> Option<String> {
    match max.filter(|&max| max <= MAX_COUNT) {
        _ if min > MAX_COUNT => None,
        Some(0) => Some(String::new()),
        Some(max) => Some(format!("({separator} {item}){{{min},{max}}}")),
        None => Some(format!("({separator} {item}){{{min},}}")),
    }
}

impl<'a> Writer<'a, '_> {
    pub(super) fn array(&mut self, branch: &Branch<'a>) -> Written {
        if !branch.kinds.overlaps(Kinds::ARRAY) {
            return Ok(None);
        }
        let Some(min) = self.min_items_of_its_own(branch)? else { return Ok(None) };
        let (_, mut max) = branch.counts("minItems", "maxItems");
        // The last of these stands for all that follow it. The first is apart in any case, since no comma precedes it.
        let positions = branch.prefix_len().max(1) + 1;
        let mut items = Vec::new();
        for position in 0..positions.min(max.unwrap_or(usize::MAX)) {
            let Some(item) = self.nested(position, |writer| writer.value(&branch.item(position)))? else {
                max = Some(position);
                break;
            };
            items.push(item);
        }
        if max.is_some_and(|max| max < min) {
            return Ok(None);
        }

        let comma = self.layout.punctuation(',');
        let mut rest = String::new();
        if let Some(item) = items.get(positions - 1) {
            let before = positions - 1;
            let Some(all) = repeated(&comma, item, min.saturating_sub(before), max.map(|max| max - before)) else {
                return Ok(None);
            };
            rest = all;
            items.pop();
        }
        for (position, item) in items.iter().enumerate().rev() {
            let separator = if position > 0 { comma.as_str() } else { "" };
            rest = self.rules.rule(&format!("{separator} {item} {rest}"))? + if position < min { "" } else { "?" };
        }
        Ok(Some(format!(r#""[" {rest} "]""#)))
    }
}
