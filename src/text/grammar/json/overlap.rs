//! Keeps a branch's numbers, arrays and objects clear of its rivals: the other options of a `oneOf`, and any `not`.
//!
//! It may give up some valid values for that, as when it requires a tag that has a default, but never allows a wrong one.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Writer;
use crate::text::schema::{Branch, Kinds, are_equal};

const OVERLAP: &str =
    "the options of a oneOf may overlap, or a not may apply, in a way that cannot be enforced; use anyOf";

/// The members that an object must have, and those that it must not.
pub(super) struct Presence<'a> {
    pub required: BTreeSet<&'a str>,
    pub forbidden: BTreeSet<&'a str>,
}

impl<'a> Writer<'a, '_> {
    /// Those that have values of the branch's `kinds`, or `None` if one of them has all those values.
    fn rivals(&self, branch: &Branch<'a>, kinds: Kinds) -> Result<Option<Vec<Branch<'a>>>, String> {
        let kinds = kinds & branch.kinds;
        let mut rivals = Vec::new();
        for &excluded in &branch.excluded {
            rivals.extend(self.reader.branches(&[excluded])?.into_iter().filter(|rival| rival.kinds.overlaps(kinds)));
        }
        Ok(Some(rivals).filter(|rivals| !rivals.iter().any(|rival| rival.has_every(kinds))))
    }

    pub(super) fn has_numbers_of_its_own(&self, branch: &Branch<'a>) -> Result<bool, String> {
        let Some(rivals) = self.rivals(branch, Kinds::NUMBER)? else { return Ok(false) };
        let (min, max) = branch.range();
        for rival in rivals {
            let (low, high) = rival.range();
            let is_apart = match self.reader.constants(&rival)? {
                Some(constants) => {
                    !constants.iter().filter_map(|value| value.as_f64()).any(|value| (min..=max).contains(&value))
                }
                None => high < min || max < low,
            };
            if !is_apart {
                return Err(OVERLAP.into());
            }
        }
        Ok(true)
    }

    /// An empty array is of any type of item, so one that differs from a rival only in its items must have one.
    pub(super) fn min_items_of_its_own(&self, branch: &Branch<'a>) -> Result<Option<usize>, String> {
        let Some(rivals) = self.rivals(branch, Kinds::ARRAY)? else { return Ok(None) };
        let (mut min, max) = branch.counts("minItems", "maxItems");
        for rival in rivals {
            let (fewest, most) = rival.counts("minItems", "maxItems");
            if max.is_some_and(|max| max < fewest) || most.is_some_and(|most| most < min) {
                continue;
            }
            if !self.are_disjoint(&branch.item(0), &rival.item(0))? {
                return Err(OVERLAP.into());
            }
            min = min.max(usize::from(fewest == 0));
        }
        Ok(Some(min))
    }

    pub(super) fn presence_of_its_own(&self, branch: &Branch<'a>) -> Result<Option<Presence<'a>>, String> {
        let Some(rivals) = self.rivals(branch, Kinds::OBJECT)? else { return Ok(None) };
        let mut presence = Presence { required: branch.required().collect(), forbidden: BTreeSet::new() };
        for rival in rivals {
            if !self.set_apart(branch, &rival, &mut presence)? {
                return Ok(None);
            }
        }
        Ok(Some(presence))
    }

    /// Says whether any object is left.
    fn set_apart(&self, branch: &Branch<'a>, rival: &Branch<'a>, presence: &mut Presence<'a>) -> Result<bool, String> {
        let mut tag = None;
        let mut differing = None;
        for name in branch.names().into_iter().chain(rival.required()) {
            let [own, rivals] = [self.reader.member(branch, name)?, self.reader.member(rival, name)?];
            let is_forbidden = presence.forbidden.contains(name);
            if !is_forbidden && !self.are_disjoint(&own, &rivals)? {
                continue;
            }
            if presence.required.contains(name) || rival.required().any(|required| required == name) {
                return Ok(true);
            }
            if !is_forbidden && !self.reader.branches(&own)?.is_empty() {
                let is_tag = self.listed_values(&own)?.is_some()
                    && self.listed_values(&rivals)?.is_some_and(|all| !all.is_empty());
                if is_tag { &mut tag } else { &mut differing }.get_or_insert(name);
            }
        }
        let only_the_rivals = rival.required().find(|name| !presence.required.contains(name));
        let has_only_requirements =
            rival.keywords.iter().all(|keywords| keywords.keys().all(|key| key == "required" || key == "type"));
        match (tag, only_the_rivals, differing) {
            (Some(name), ..) | (None, None, Some(name)) => presence.required.insert(name),
            (None, Some(name), _) => presence.forbidden.insert(name),
            (None, None, None) if has_only_requirements => return Ok(false),
            (None, None, None) => return Err(OVERLAP.into()),
        };
        Ok(true)
    }

    /// Whether their types or their constants show that no value fits both.
    fn are_disjoint(&self, first: &[&'a Value], second: &[&'a Value]) -> Result<bool, String> {
        if let (Some(first), Some(second)) = (self.listed_values(first)?, self.listed_values(second)?) {
            self.reader.spend(first.len() * second.len())?;
            return Ok(!first.iter().any(|value| second.iter().any(|other| are_equal(value, other))));
        }
        Ok(self.reader.branches(&[first, second].concat())?.is_empty())
    }

    /// All the values of `schemas`, if they are listed.
    pub(super) fn listed_values(&self, schemas: &[&'a Value]) -> Result<Option<Vec<&'a Value>>, String> {
        let branches = self.reader.branches(schemas)?;
        let lists: Option<Vec<_>> =
            branches.iter().map(|branch| self.reader.constants(branch)).collect::<Result<_, _>>()?;
        Ok(lists.map(|lists| lists.concat()))
    }
}
