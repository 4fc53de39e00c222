//! Objects, whose members come in the schema's order or in any.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::arrays::repeated;
use super::overlap::Presence;
use super::{Layout, Writer, Written};
use crate::text::grammar::lark::literal;
use crate::text::schema::{Branch, Kinds, Spelling};

/// Any optional property may come next, so each mask's work grows with the square of their number.
const MAX_OPTIONAL_PROPERTIES: usize = 2_000;
/// A rule's parameter has 64 bits, of which the last says that a member with an undeclared name has come.
const MAX_TRACKED: usize = 63;

/// How an object is written.
pub(super) struct Syntax<'a, 'r> {
    pub spelling: Spelling,
    pub open: String,
    pub separator: String,
    pub close: String,
    /// What stands on either side of a name.
    pub around_name: [String; 2],
    /// The terminal of the undeclared names that can be written, if not all can.
    pub other_names: Option<String>,
    pub value: fn(&mut Writer<'a, 'r>, &[&'a Value]) -> Written,
}

#[derive(Default)]
struct Members {
    /// Each declared member's rule, in the schema's order, and whether it is required.
    declared: Vec<(String, bool)>,
    /// The rule of any member that is not declared.
    other: Option<String>,
}

impl<'a, 'r> Writer<'a, 'r> {
    pub(super) fn json_object(&mut self, branch: &Branch<'a>) -> Written {
        let syntax = Syntax {
            spelling: Spelling::Json,
            open: literal("{"),
            separator: self.layout.punctuation(','),
            close: literal("}"),
            around_name: [literal("\""), format!("{} {}", literal("\""), self.layout.punctuation(':'))],
            other_names: None,
            value: Self::value,
        };
        self.object(branch, &syntax)
    }

    pub(super) fn object(&mut self, branch: &Branch<'a>, syntax: &Syntax<'a, 'r>) -> Written {
        if !branch.kinds.overlaps(Kinds::OBJECT) {
            return Ok(None);
        }
        let Some(presence) = self.presence_of_its_own(branch)? else { return Ok(None) };
        let Some(members) = self.members(branch, &presence, syntax)? else { return Ok(None) };
        let required = members.declared.iter().filter(|(_, is_required)| *is_required).count();
        let (min, max) = branch.counts("minProperties", "maxProperties");
        let most = if members.other.is_some() { usize::MAX } else { members.declared.len() };
        if min.max(required) > max.unwrap_or(usize::MAX).min(most) {
            return Ok(None);
        }
        if members.declared.len() - required > MAX_OPTIONAL_PROPERTIES {
            return Err(format!("it is too complex: an object has over {MAX_OPTIONAL_PROPERTIES} optional properties"));
        }

        let Syntax { open, separator, close, .. } = syntax;
        let is_counted = min > required.max(1) || max.is_some_and(|max| max < most);
        let filled = match (&members.declared[..], &members.other) {
            _ if max == Some(0) => None,
            ([], None) => None,
            ([], Some(other)) => {
                let rest = repeated(separator, other, min.saturating_sub(1), max.map(|max| max - 1));
                rest.map(|rest| format!("{other} {rest} {close}"))
            }
            (declared, _) if is_counted && (declared.len() > MAX_TRACKED || min > declared.len() + 1) => {
                return Err(
                    "minProperties and maxProperties cannot be enforced beside this number of properties".into()
                );
            }
            _ if is_counted || (self.layout == Layout::Arguments && required <= MAX_TRACKED) => {
                Some(self.in_any_order(&members, min, max, syntax)?)
            }
            _ => Some(format!("{} {close}", self.in_order(&members, separator)?)),
        };
        let empty = (min.max(required) == 0).then(|| close.clone());
        self.rules.one_of(filled.into_iter().chain(empty).map(|rest| format!("{open} {rest}")).collect())
    }

    fn members(
        &mut self,
        branch: &Branch<'a>,
        presence: &Presence<'a>,
        syntax: &Syntax<'a, 'r>,
    ) -> Result<Option<Members>, String> {
        let [before, after] = &syntax.around_name;
        let mut names = branch.names();
        let listed = self.listed_values(&Vec::from_iter(branch.all("propertyNames")))?;
        let mut known: HashSet<&str> = names.iter().copied().collect();
        let listed_names = listed.iter().flatten().filter_map(|name| name.as_str());
        names.extend(presence.required.iter().copied().chain(listed_names).filter(|name| known.insert(name)));
        let mut members = Members::default();
        for (position, &name) in names.iter().enumerate().filter(|(_, name)| !presence.forbidden.contains(*name)) {
            let schemas = self.reader.member(branch, name)?;
            // In the schema's order, each member's rule leads to the next one's.
            let levels = if self.layout == Layout::Answer { position } else { 0 };
            let is_required = presence.required.contains(name);
            match self.nested(levels, |writer| (syntax.value)(writer, &schemas))? {
                Some(value) => {
                    let key =
                        self.rules.terminal(&format!("{before} {} {after}", literal(&syntax.spelling.spell(name))))?;
                    members.declared.push((format!("{key} {value}"), is_required));
                }
                None if is_required => return Ok(None),
                None => {}
            }
        }
        names.extend(&presence.forbidden);
        if listed.is_none() {
            members.other = self.other_members(branch, &names, syntax)?;
        }
        Ok(Some(members))
    }

    /// An undeclared name may match one of the `patternProperties`, or none.
    fn other_members(&mut self, branch: &Branch<'a>, taken: &[&str], syntax: &Syntax<'a, 'r>) -> Written {
        let patterns: Vec<&'a String> =
            branch.all("patternProperties").filter_map(Value::as_object).flat_map(Map::keys).collect();
        self.reader.spend(patterns.len().pow(2))?;
        let mut options = Vec::new();
        for matched in patterns.iter().copied().map(Some).chain([None]) {
            let schema = |keywords: &&'a Map<String, Value>| {
                let by_pattern = matched.and_then(|pattern| keywords.get("patternProperties")?.get(pattern));
                by_pattern.or(keywords.get("additionalProperties"))
            };
            let schemas: Vec<&Value> = branch.keywords.iter().filter_map(schema).collect();
            let Some(value) = (syntax.value)(self, &schemas)? else { continue };
            let Some(names) = self.strings(&Vec::from_iter(branch.all("propertyNames")), syntax.spelling)? else {
                break;
            };
            let mut parts = Vec::from_iter([names].into_iter().chain(syntax.other_names.clone()));
            parts.extend(self.one_of_texts(taken.iter().copied(), syntax.spelling)?.map(|taken| format!("~{taken}")));
            for &pattern in &patterns {
                let negation = if Some(pattern) == matched { "" } else { "~" };
                parts.push(format!("{negation}{}", self.pattern(pattern, syntax.spelling)?));
            }
            let [before, after] = &syntax.around_name;
            let key = self.rules.terminal(&format!("{before} ({}) {after}", parts.join(" & ")))?;
            options.push(format!("{key} {value}"));
        }
        self.rules.one_of(options)
    }

    /// The rule for at least one member.
    fn in_order(&mut self, members: &Members, separator: &str) -> Result<String, String> {
        // These are the members from some point on: after another member, and as the first.
        let mut later = members.other.as_ref().map(|other| format!("({separator} {other})*")).unwrap_or_default();
        let mut first = members.other.as_ref().map(|other| format!("{other} {later}"));
        for (member, is_required) in members.declared.iter().rev() {
            let options = [format!("{member} {later}")].into_iter().chain(first.filter(|_| !is_required));
            first = self.rules.one_of(options.collect())?;
            later =
                self.rules.rule(&format!("({separator} {member}){} {later}", if *is_required { "" } else { "?" }))?;
        }
        Ok(first.expect("there are declared members"))
    }

    /// The rule for at least one member and the object's end. Its parameter has a bit for each member that has come, the
    /// required ones first. Optional members that have no bit may come again.
    fn in_any_order(
        &mut self,
        members: &Members,
        min: usize,
        max: Option<usize>,
        syntax: &Syntax,
    ) -> Result<String, String> {
        let mut declared = members.declared.clone();
        declared.sort_by_key(|(_, is_required)| !is_required);
        let required = declared.partition_point(|(_, is_required)| *is_required);
        let room = max
            .filter(|&max| max <= MAX_TRACKED)
            .map(|max| format!("bit_count_lt([{required}:64], {})", max - required));
        let and =
            |condition: String, more: &Option<String>| more.iter().fold(condition, |a, b| format!("and({a}, {b})"));
        let all_come = |count: usize| if count == 0 { "true".to_owned() } else { format!("is_ones([0:{count}])") };

        let [member_rule, next_rule] = [self.rules.reserve(), self.rules.reserve()];
        let mut options = Vec::new();
        for (bit, (member, is_required)) in declared.iter().enumerate() {
            let condition = and(format!("bit_clear({bit})"), if *is_required { &None } else { &room });
            options.push(match bit {
                ..MAX_TRACKED => format!("{member} {next_rule}::set_bit({bit}) %if {condition}"),
                _ => format!("{member} {next_rule}::_"),
            });
        }
        let mut has_more = format!("not({})", all_come(declared.len().min(MAX_TRACKED)));
        if let Some(other) = &members.other {
            // Undeclared members share a bit, so under a maximum there may be only one.
            let condition =
                if max.is_some() { and(format!("bit_clear({MAX_TRACKED})"), &room) } else { "true".to_owned() };
            options.push(format!("{other} {next_rule}::set_bit({MAX_TRACKED}) %if {condition}"));
            has_more = format!("or({has_more}, {condition})");
        }
        let has_more = if declared.len() > MAX_TRACKED { "true".to_owned() } else { and(has_more, &room) };
        let goes_on = format!("or(not({}), {has_more})", all_come(required));
        let may_end =
            and(all_come(required), &(min > required.max(1)).then(|| format!("bit_count_gt(_, {})", min - 1)));
        let Syntax { separator, close, .. } = syntax;
        self.rules.define(&format!("{member_rule}::_"), &options.join(" | "))?;
        let next = format!("{separator} {member_rule}::_ %if {goes_on} | {close} %if {may_end}");
        self.rules.define(&format!("{next_rule}::_"), &next)?;
        Ok(format!("{member_rule}::0"))
    }
}
