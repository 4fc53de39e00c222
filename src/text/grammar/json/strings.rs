//! Strings, as intersections and complements of regular expressions.

use serde_json::Value;

use super::{Writer, Written};
use crate::text::grammar::lark::literal;
use crate::text::schema::{Branch, Kinds, Pattern, Spelling};

/// No answer is this long, so a greater `maxLength` limits nothing.
const MAX_LENGTH: usize = 1 << 30;

impl<'a> Writer<'a, '_> {
    pub(super) fn json_string(&mut self, branch: &Branch<'a>) -> Written {
        let Some(text) = self.string(branch, Spelling::Json)? else { return Ok(None) };
        self.rules.terminal(&format!(r#""\"" {text} "\"""#)).map(Some)
    }

    /// The terminal of the strings that fit all of `schemas`, without quotes.
    pub(super) fn strings(&mut self, schemas: &[&'a Value], spelling: Spelling) -> Written {
        let mut options = Vec::new();
        for branch in self.reader.branches(schemas)? {
            options.extend(self.string(&branch, spelling)?);
        }
        (!options.is_empty()).then(|| self.rules.terminal(&options.join(" | "))).transpose()
    }

    pub(super) fn string(&mut self, branch: &Branch<'a>, spelling: Spelling) -> Written {
        if !branch.kinds.overlaps(Kinds::STRING) {
            return Ok(None);
        }
        if let Some(constants) = self.reader.constants(branch)? {
            let texts = constants.iter().filter_map(|constant| constant.as_str());
            return self.one_of_texts(texts, spelling);
        }
        let (min, max) = branch.counts("minLength", "maxLength");
        if min > max.unwrap_or(usize::MAX).min(MAX_LENGTH) {
            return Ok(None);
        }
        let max = max.filter(|&max| max <= MAX_LENGTH).map(|max| max.to_string()).unwrap_or_default();
        let mut parts = vec![self.rules.regex(&format!("{}{{{min},{max}}}", spelling.any_character()))?];
        for pattern in branch.patterns() {
            parts.push(self.pattern(pattern, spelling)?);
        }
        for &excluded in &branch.excluded {
            let rivals = self.reader.branches(&[excluded])?;
            if rivals.iter().any(|rival| rival.has_every(Kinds::STRING)) {
                return Ok(None);
            }
            for rival in rivals {
                // Its own exclusions are left out, which excludes more and keeps this finite.
                let rival = Branch { excluded: Vec::new(), ..rival };
                parts.extend(self.string(&rival, spelling)?.map(|strings| format!("~{strings}")));
            }
        }
        if parts.len() == 1 { Ok(parts.pop()) } else { self.rules.terminal(&parts.join(" & ")).map(Some) }
    }

    pub(super) fn one_of_texts<'t>(&mut self, texts: impl Iterator<Item = &'t str>, spelling: Spelling) -> Written {
        let literals: Vec<String> = texts.map(|text| literal(&spelling.spell(text))).collect();
        (!literals.is_empty()).then(|| self.rules.terminal(&literals.join(" | "))).transpose()
    }

    pub(super) fn pattern(&mut self, pattern: &str, spelling: Spelling) -> Result<String, String> {
        if let Some(terminal) = self.patterns.get(&(pattern.to_owned(), spelling)) {
            return Ok(terminal.clone());
        }
        self.rules.work.add(Pattern::parse_work(pattern), "its patterns")?;
        let mut parts = Vec::new();
        for (is_wanted, regex) in Pattern::parse(pattern)?.regexes(pattern, spelling)? {
            parts.push(format!("{}{}", if is_wanted { "" } else { "~" }, self.rules.regex(&regex)?));
        }
        let terminal = self.rules.terminal(&parts.join(" & "))?;
        self.patterns.insert((pattern.to_owned(), spelling), terminal.clone());
        Ok(terminal)
    }
}
