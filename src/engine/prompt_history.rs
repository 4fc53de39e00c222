//! Remembers what recent prompts looked like, to say why the prefix cache did not serve one.
//!
//! A prompt's fingerprint has one byte for each token: a keyed hash of that token and the seven before it. Equal runs of
//! tokens give equal runs of bytes wherever they stand, and no token is kept. Each cache salt has its own key, so the
//! prompts of different credentials never match.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use memchr::memmem;
use stepwatch_timing::{CacheMiss, CacheMissReason};

use crate::backend::PAGE_TOKENS;
use crate::sync::lock;

const HASHED_TOKENS: usize = 8;
/// Fingerprints are indexed and compared in blocks of this many tokens.
const BLOCK_TOKENS: usize = 32;
/// The index keeps this many of the latest prompts for each block.
const PROMPTS_PER_BLOCK: usize = 4;
/// A prompt is looked up at this many places, and compared with a candidate at this many.
const PROBES: usize = 8;
const SAMPLES: usize = 64;
/// A miss loses at least this many tokens, and at least half of those that were computed.
const MIN_LOST_TOKENS: usize = 64;

const MAX_AGE: Duration = Duration::from_secs(30 * 60);
/// The history must outlast the cache to see an eviction. It holds this many times its tokens, within these bounds.
const CACHE_MULTIPLE: usize = 16;
const MIN_TOKENS: usize = 1 << 18;
const MAX_TOKENS: usize = 1 << 22;

type Block = [u8; BLOCK_TOKENS];
type Fingerprint = Arc<[u8]>;

#[derive(Default)]
struct Prompts {
    /// Oldest first, each with when it was added.
    recent: VecDeque<(Instant, Fingerprint)>,
    tokens: usize,
    by_block: HashMap<Block, Vec<Fingerprint>>,
}

impl Prompts {
    fn add(&mut self, fingerprint: Fingerprint, now: Instant) {
        for block in fingerprint.as_chunks().0 {
            let holders = self.by_block.entry(*block).or_default();
            holders.retain(|holder| !Arc::ptr_eq(holder, &fingerprint));
            holders.truncate(PROMPTS_PER_BLOCK - 1);
            holders.insert(0, Arc::clone(&fingerprint));
        }
        self.tokens += fingerprint.len();
        self.recent.push_back((now, fingerprint));
    }

    fn trim(&mut self, max_tokens: usize, now: Instant) {
        while let Some((_, oldest)) =
            self.recent.pop_front_if(|(added, _)| self.tokens > max_tokens || now - *added > MAX_AGE)
        {
            self.tokens -= oldest.len();
            for block in oldest.as_chunks().0 {
                let Some(holders) = self.by_block.get_mut(block) else { continue };
                holders.retain(|holder| !Arc::ptr_eq(holder, &oldest));
                if holders.is_empty() {
                    self.by_block.remove(block);
                }
            }
        }
    }

    /// The prompts that share a block with `fingerprint`, each with how many were found. An earlier prompt is indexed only
    /// at whole blocks and may be shifted against this one, so each probe tries every offset.
    fn candidates(&self, fingerprint: &[u8]) -> Vec<(Fingerprint, usize)> {
        let mut candidates: Vec<(Fingerprint, usize)> = Vec::new();
        for probe in 0..PROBES {
            let blocks = fingerprint[probe * fingerprint.len() / PROBES..].array_windows().take(BLOCK_TOKENS);
            for holder in blocks.filter_map(|block| self.by_block.get(block)).flatten() {
                match candidates.iter_mut().find(|(known, _)| Arc::ptr_eq(known, holder)) {
                    Some((_, hits)) => *hits += 1,
                    None => candidates.push((Arc::clone(holder), 1)),
                }
            }
        }
        candidates
    }
}

pub(super) struct PromptHistory {
    keys: RandomState,
    max_tokens: usize,
    prompts: Mutex<Prompts>,
}

impl PromptHistory {
    pub fn new(cache_tokens: usize) -> Arc<Self> {
        let max_tokens = cache_tokens.saturating_mul(CACHE_MULTIPLE).clamp(MIN_TOKENS, MAX_TOKENS);
        Arc::new(Self { keys: RandomState::new(), max_tokens, prompts: Mutex::default() })
    }

    /// What earlier prompts had of this one, or `None` if it is too short to miss. It runs on the submitter's thread, and
    /// holds the lock only to pick the candidates.
    pub fn look_up(self: &Arc<Self>, prompt: &[u32], cache_salt: Option<u128>) -> Option<SeenPrompt> {
        if prompt.len() < MIN_LOST_TOKENS {
            return None;
        }
        let fingerprint = self.fingerprint(prompt, cache_salt);
        let mut prompts = lock(&self.prompts);
        prompts.trim(self.max_tokens, Instant::now());
        let candidates = prompts.candidates(&fingerprint);
        drop(prompts);

        let common_prefix = |other: &[u8]| fingerprint.iter().zip(other).take_while(|(a, b)| a == b).count();
        let prefix = candidates.iter().map(|(other, _)| common_prefix(other)).max().unwrap_or(0);
        let sample_tokens = ((fingerprint.len() - prefix) / SAMPLES).max(BLOCK_TOKENS);
        let moved_in = |other: &[u8]| {
            let rest = &other[common_prefix(other)..];
            let starts = (prefix..=fingerprint.len() - BLOCK_TOKENS).step_by(sample_tokens);
            starts.filter(|&start| memmem::find(rest, &fingerprint[start..][..BLOCK_TOKENS]).is_some()).collect()
        };
        let closest = candidates.iter().max_by_key(|&(_, hits)| hits);
        let moved = closest.map_or_else(Vec::new, |(other, _)| moved_in(other));
        Some(SeenPrompt { history: Arc::clone(self), fingerprint, prefix, moved, sample_tokens })
    }

    fn fingerprint(&self, prompt: &[u32], cache_salt: Option<u128>) -> Fingerprint {
        let keys: [u64; HASHED_TOKENS] = std::array::from_fn(|index| self.keys.hash_one((cache_salt, index)) | 1);
        let hash = |end: usize| {
            let products =
                prompt[..end].iter().rev().zip(keys).map(|(&token, key)| (u64::from(token) + 1).wrapping_mul(key));
            products.fold(0, u64::wrapping_add).to_be_bytes()[0]
        };
        (1..=prompt.len()).map(hash).collect()
    }
}

/// A prompt, and what had been seen of it when it arrived.
pub(super) struct SeenPrompt {
    history: Arc<PromptHistory>,
    fingerprint: Fingerprint,
    /// How many of its first tokens an earlier prompt had too.
    prefix: usize,
    /// Where the samples start, after that, which an earlier prompt had in some other context.
    moved: Vec<usize>,
    /// How many tokens each sample stands for.
    sample_tokens: usize,
}

impl SeenPrompt {
    /// `matched_tokens` had their pages in the cache, and `cached_tokens` of those could be resumed from.
    pub fn cache_miss(&self, cached_tokens: usize, matched_tokens: usize) -> Option<CacheMiss> {
        let length = self.fingerprint.len();
        // The last token is always computed, and the cache holds only whole pages.
        let servable = self.prefix.min(length - 1) / PAGE_TOKENS * PAGE_TOKENS;
        let of_prefix = servable.saturating_sub(cached_tokens);
        let moved = self.moved.iter().filter(|&&start| start >= cached_tokens);
        let moved: usize = moved.map(|start| self.sample_tokens.min(length - start)).sum();
        let lost_tokens = of_prefix + moved;
        if lost_tokens < MIN_LOST_TOKENS.max((length - cached_tokens) / 2) {
            return None;
        }
        let (reason, at_token) = match matched_tokens - cached_tokens {
            _ if moved > of_prefix => (CacheMissReason::Changed, self.prefix.max(cached_tokens)),
            without_state if 2 * without_state >= of_prefix => (CacheMissReason::NoState, cached_tokens),
            _ => (CacheMissReason::Evicted, matched_tokens),
        };
        Some(CacheMiss { reason, at_token: at_token as u32, lost_tokens: lost_tokens as u32 })
    }

    /// Call it once the prompt has been prefilled. Before that, a later prompt could not have been served from it.
    pub fn remember(self) {
        let now = Instant::now();
        let mut prompts = lock(&self.history.prompts);
        prompts.add(self.fingerprint, now);
        prompts.trim(self.history.max_tokens, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(seed: u64, length: u64) -> Vec<u32> {
        (0..length).map(|position| (crate::random::uniform(seed, position) * 50_000.0) as u32).collect()
    }

    fn history_of(prompts: &[&[u32]]) -> Arc<PromptHistory> {
        let history = PromptHistory::new(0);
        prompts.iter().for_each(|prompt| history.look_up(prompt, None).unwrap().remember());
        history
    }

    #[test]
    fn a_header_that_changed_is_found_at_its_token_even_if_it_shifts_the_rest() {
        let (system, document) = (text(1, 100), text(2, 2_000));
        let [before, after] = [text(3, 5), text(4, 12)].map(|stamp| [&system[..], &stamp, &document].concat());
        let miss = history_of(&[&before, &text(5, 900)]).look_up(&after, None).unwrap().cache_miss(96, 96).unwrap();
        assert_eq!(miss.reason, CacheMissReason::Changed);
        // One byte a token can agree by chance.
        assert!((100..103).contains(&miss.at_token) && (1_900..=2_000).contains(&miss.lost_tokens), "{miss:?}");
    }

    #[test]
    fn the_same_prefix_was_evicted_or_has_no_state_and_a_served_or_new_one_is_no_miss() {
        let prompt = text(1, 1_000);
        let variant = [&[7], &prompt[1..]].concat();
        let history = history_of(&[&prompt, &variant]);
        let longer = [prompt.clone(), text(2, 100)].concat();
        let miss = |prompt: &[u32], cached, matched| history.look_up(prompt, None).unwrap().cache_miss(cached, matched);
        let expected = |reason, at_token, lost_tokens| Some(CacheMiss { reason, at_token, lost_tokens });
        assert_eq!(miss(&longer, 32, 32), expected(CacheMissReason::Evicted, 32, 960));
        assert_eq!(miss(&longer, 512, 992), expected(CacheMissReason::NoState, 512, 480));
        assert_eq!(miss(&longer, 992, 992), None);
        assert_eq!(miss(&[prompt.clone(), text(3, 1_100)].concat(), 0, 0), None);
        assert_eq!(miss(&prompt.repeat(2), 992, 992), None, "it only repeats itself");
        assert_eq!(history.look_up(&prompt, Some(1)).unwrap().cache_miss(0, 0), None, "another credential's");
    }

    #[test]
    fn the_oldest_prompts_are_forgotten_at_the_limit() {
        let prompts: Vec<Vec<u32>> = (0..40).map(|seed| text(seed, 8_192)).collect();
        let history = history_of(&prompts.iter().map(Vec::as_slice).collect::<Vec<_>>());
        assert_eq!([7, 8].map(|index| history.look_up(&prompts[index], None).unwrap().prefix), [0, 8_192]);
        assert_eq!(lock(&history.prompts).by_block.len(), MIN_TOKENS / BLOCK_TOKENS);
    }
}
