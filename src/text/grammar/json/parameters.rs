//! Arguments as Qwen3.5 writes them: a `<parameter=…>` element for each, with a string bare and any other value as JSON.

use serde_json::Value;

use super::objects::Syntax;
use super::{Writer, Written, refuse_unread};
use crate::text::grammar::lark::literal;
use crate::text::schema::{Branch, Kinds, Spelling};
use crate::text::tools::VALUE_END;

const ANY_TEXT: &str = "/(?s:.*)/";
/// llguidance sees at once that the complement of this is empty, whereas for any text it would have to search.
const ANY_BYTES: &str = r"(~/[^\s\S]/)";

impl<'a> Writer<'a, '_> {
    pub(super) fn parameters(&mut self, schema: &'a Value) -> Written {
        let syntax = Syntax {
            spelling: Spelling::Bare,
            open: String::new(),
            separator: String::new(),
            close: literal("/function>"),
            around_name: [literal("parameter="), literal(">\n")],
            other_names: Some(r"/[^\n]{1,256}/".into()),
            value: Self::bare_value,
        };
        let mut options = Vec::new();
        for branch in self.reader.branches(&[schema])? {
            refuse_unread(&branch)?;
            if branch.has_any(&["const", "enum"]) {
                return Err("a const or an enum of all the arguments cannot be enforced".into());
            }
            options.extend(self.object(&branch, &syntax)?);
        }
        self.rules.one_of(options)
    }

    /// A value and its [`VALUE_END`]. The lexer never goes back, so the values that a string could be taken for are one
    /// terminal with the strings. The parser then takes whichever reading is valid.
    fn bare_value(&mut self, schemas: &[&'a Value]) -> Written {
        let branches = self.reader.branches(schemas)?;
        let end = literal(VALUE_END);
        if branches.iter().any(|branch| branch.has_every(Kinds::STRING)) {
            return self.rules.lazy(&format!("{ANY_TEXT} {end}")).map(Some);
        }
        let has_compounds = branches.iter().any(|branch| branch.kinds.overlaps(Kinds::ARRAY | Kinds::OBJECT));
        let mut texts = Vec::new();
        let mut options = Vec::new();
        for branch in &branches {
            refuse_unread(branch)?;
            let constants = self.reader.constants(branch)?;
            let words = if let Some(constants) = &constants { constants.clone() } else { self.words(branch)? };
            texts.extend(self.bare_constants(&words)?);
            if constants.is_some() {
                continue;
            }
            match self.string(branch, Spelling::Bare)? {
                Some(string) if has_compounds => texts.push(format!(r"({string} & ~/[\[{{](?s:.*)/)")),
                Some(string) if branch.patterns().next().is_none() && branch.excluded.is_empty() => {
                    options.push(self.of_bounded_length(&string, branch)?);
                }
                string => texts.extend(string),
            }
            let mut as_json = branch.kinds & (Kinds::NUMBER | Kinds::ARRAY | Kinds::OBJECT);
            if let Some(numbers) = self.number_terminal(branch)? {
                texts.push(numbers);
                as_json = as_json.without(Kinds::NUMBER);
            }
            if as_json != Kinds::NONE {
                options.extend(
                    self.branch(&Branch { kinds: as_json, ..branch.clone() })?.map(|json| format!("{json} {end}")),
                );
            }
        }
        if !texts.is_empty() {
            let (start, last) = VALUE_END.split_at(VALUE_END.len() - 1);
            let before_last = format!("({}) {} & ~({ANY_TEXT} {end} {ANY_BYTES})", texts.join(" | "), literal(start));
            options.push(self.rules.terminal(&format!("({before_last}) {}", literal(last)))?);
        }
        self.rules.one_of(options)
    }

    /// A lazy terminal stops at the first end by itself. That spares it an intersection along the whole string, which llguidance
    /// would search for a way out after every token.
    fn of_bounded_length(&mut self, string: &str, branch: &Branch<'a>) -> Result<String, String> {
        let end = literal(VALUE_END);
        let (min, _) = branch.counts("minLength", "maxLength");
        let not_early = min.checked_sub(1).map(|max| format!("& ~(/(?s:.{{0,{max}}})/ {end} {ANY_BYTES})"));
        self.rules.lazy(&format!("{string} {end} {}", not_early.unwrap_or_default()))
    }

    fn bare_constants(&mut self, constants: &[&Value]) -> Written {
        // Some versions of the template print these as Python does.
        let spell = |constant: &&Value| match constant {
            Value::String(text) => Ok(literal(text)),
            Value::Null => Ok(r#""null" | "None""#.to_owned()),
            Value::Bool(true) => Ok(r#""true" | "True""#.to_owned()),
            Value::Bool(false) => Ok(r#""false" | "False""#.to_owned()),
            other => self.constant(other),
        };
        let spellings: Vec<String> = constants.iter().map(spell).collect::<Result<_, _>>()?;
        (!spellings.is_empty()).then(|| self.rules.terminal(&spellings.join(" | "))).transpose()
    }
}
