//! A request as the scheduler sees it: all that is needed to compute it again from nothing.

use std::ops::Range;
use std::sync::Arc;

use stepwatch_timing::Nanos;

use super::acceptance::Acceptance;
use super::constraint::Constrained;
use super::slo_state::SloState;
use crate::backend::{MAX_DRAFTERS, PAGE_TOKENS, PenaltyHistory, Sample, Sampling, ScoredToken};
use crate::random;

/// A sequence's id. Ids rise in order of arrival.
pub(crate) type RequestId = u64;

/// Why a request produced no more tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// It met a stop token, or its `stop_when` said so.
    Stop,
    /// It reached `max_tokens` or the context limit.
    Length,
}

/// A place in line: the lowest is served first and preempted last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Order {
    /// The `ttft` target. It is the same for all requests, unless SLOs are held.
    ttft_ns: u64,
    priority: i64,
    pub id: RequestId,
}

/// A constraint that has left its sequence, so that another thread can compute its next mask.
#[derive(Debug)]
pub(crate) struct MaskJob {
    pub id: RequestId,
    /// The same for all the choices of one request.
    pub group: RequestId,
    pub constrained: Constrained,
}

/// The logprobs of a prompt, collected as its chunks are prefilled. They outlive a preemption or a restart.
#[derive(Debug)]
pub(super) struct PromptScores {
    options: Arc<Sampling>,
    /// Entry `p` comes from the logits at position `p`, and scores the token at `p + 1`.
    pub tokens: Vec<ScoredToken>,
}

#[derive(Debug, Default)]
pub(crate) struct Sequence {
    pub id: RequestId,
    /// Lower goes first.
    pub priority: i64,
    /// It has no targets unless SLOs are held.
    pub slo: SloState,
    pub seed: u64,
    pub stop_tokens: Vec<u32>,
    pub constrained: Option<Constrained>,
    /// Whether `constrained` is away in a [`MaskJob`]. The sequence gets no row until it is back.
    pub(super) awaits_mask: bool,
    /// Whether the backend takes a mask as it is, rather than as biases.
    pub takes_masks: bool,
    /// Whether the backend adds a carried token to the penalties itself.
    pub penalises_carried: bool,
    /// Set if prompt logprobs were asked for, until the whole prompt has been prefilled.
    pub(super) prompt_scores: Option<PromptScores>,
    /// Only sequences with the same one share cached pages.
    pub cache_salt: Option<u128>,
    /// Set if others were submitted with it that have the same prompt: the id of the first of them.
    pub(super) group: Option<RequestId>,
    pub(super) was_admitted: bool,
    /// It was passed over so often that it now goes ahead of all later arrivals, and none of them preempts it.
    pub(super) is_promoted: bool,
    /// How much of its prompt was cached when it arrived. This is only counted if it has a deadline.
    pub(super) cached_on_arrival: usize,
    /// How much of its prompt counts as cached whatever the cache holds. Only a simulation sets it.
    pub(super) assumed_cached: usize,
    /// How often each drafter has been right about it lately.
    pub(super) acceptance: [Acceptance; MAX_DRAFTERS],
    /// How many of its outputs came from drafts, and so took no step.
    pub(super) accepted_tokens: usize,
    /// The prompt, then the output so far.
    tokens: Vec<u32>,
    pub prompt_len: usize,
    pub(super) max_len: usize,
    sampling: Arc<Sampling>,
    /// The sampling that bans stop tokens, and for how many first outputs it is used.
    before_min_tokens: Option<(Arc<Sampling>, usize)>,
    /// Kept only if there are penalties.
    history: Option<PenaltyHistory>,
}

impl Sequence {
    /// A sequence that ends at `max_len` tokens. If that is the prompt's length, it is only prefilled.
    pub fn new(id: RequestId, prompt: Vec<u32>, max_len: usize, sampling: Sampling) -> Self {
        let history = sampling.has_penalties().then(|| PenaltyHistory::new(&prompt));
        let sampling = Arc::new(sampling);
        Self { id, prompt_len: prompt.len(), tokens: prompt, max_len, sampling, history, ..Self::default() }
    }

    /// Keeps its stop tokens out of its first `count` outputs.
    pub fn set_min_tokens(&mut self, count: usize) {
        self.before_min_tokens =
            (count > 0).then(|| (Arc::new(self.sampling.banning(self.stop_tokens.iter().copied())), count));
    }

    /// Asks for the logprobs of its prompt, with this many alternatives at each position.
    pub fn score_prompt(&mut self, alternatives: usize) {
        let options = Arc::new(Sampling { logprobs: Some(alternatives), ..Sampling::default() });
        self.prompt_scores = Some(PromptScores { options, tokens: Vec::new() });
    }

    /// How many of its first tokens may come from the prefix cache. The cache holds no logits, so this
    /// stops at the first position whose logits are still needed.
    pub(super) fn max_cached_tokens(&self) -> usize {
        self.prompt_scores.as_ref().map_or(self.tokens.len() - 1, |scores| scores.tokens.len())
    }

    /// The samples that score its prompt in a row over `positions`. They are for consecutive positions, up
    /// to the end of the row or the prompt's last token but one.
    pub(super) fn scoring_samples(&self, positions: &Range<usize>) -> Vec<Sample> {
        let Some(scores) = &self.prompt_scores else { return Vec::new() };
        let unscored = positions.start.max(scores.tokens.len())..positions.end.min(self.prompt_len - 1);
        let sample = |position: usize| {
            let mut sample = Sample::new(Arc::clone(&scores.options), 0.0);
            sample.target = Some(self.tokens[position + 1]);
            sample
        };
        unscored.map(sample).collect()
    }

    /// Whether its next sample cannot be written until the token before it is known.
    pub(super) fn needs_previous_token(&self) -> bool {
        self.constrained.is_some() || (self.history.is_some() && !self.penalises_carried)
    }

    pub(super) fn order(&self) -> Order {
        if self.is_promoted {
            return Order { ttft_ns: 0, priority: i64::MIN, id: self.id };
        }
        Order { ttft_ns: self.slo.targets.ttft.whole(), priority: self.priority, id: self.id }
    }

    /// When its first token is due, if it has a `ttft` and no token yet.
    pub(super) fn pending_deadline(&self) -> Option<Nanos> {
        Some(self.slo.deadline()).filter(|deadline| deadline.is_finite() && self.tokens.len() == self.prompt_len)
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// How many pages its group can share. The prompt's last token is left out: each sequence
    /// samples from its own row.
    pub(super) fn group_pages(&self) -> usize {
        if self.group.is_some() { (self.prompt_len - 1) / PAGE_TOKENS } else { 0 }
    }

    /// Whether the token at `position` is the newest output, known or still being chosen, and has
    /// to be followed by another.
    pub(super) fn decodes_at(&self, position: usize) -> bool {
        position >= self.prompt_len && position + 1 >= self.tokens.len() && position + 1 < self.max_len
    }

    /// The part of [`sample`](Self::sample) that does not depend on the tokens before `position`.
    pub(super) fn bare_sample(&self, position: usize) -> Sample {
        let draw = random::uniform(self.seed, position as u64);
        let early = self.before_min_tokens.as_ref().filter(|(_, count)| position - self.prompt_len < *count);
        Sample::new(Arc::clone(early.map_or(&self.sampling, |(sampling, _)| sampling)), draw)
    }

    /// How to choose the token at `position`.
    pub(super) fn sample(&self, position: usize) -> Sample {
        let mut sample = self.bare_sample(position);
        match &self.constrained {
            Some(constrained) if self.takes_masks => sample.allowed.clone_from(&constrained.allowed),
            Some(constrained) => sample.options = Arc::new(sample.options.banning(constrained.banned())),
            None => {}
        }
        if let Some(history) = &self.history {
            sample.seen = history.seen().to_vec();
        }
        sample
    }

    /// Gives up its constraint, if it has one, for the next mask to be computed.
    pub(super) fn take_mask_job(&mut self) -> Option<MaskJob> {
        let constrained = self.constrained.take()?;
        self.awaits_mask = true;
        Some(MaskJob { id: self.id, group: self.group.unwrap_or(self.id), constrained })
    }

    /// Appends an output token, and says whether it is the last.
    pub(super) fn push(&mut self, token: u32) -> Option<Finish> {
        self.tokens.push(token);
        if let Some(constrained) = &mut self.constrained {
            constrained.new_token = Some(token);
        }
        if let Some(history) = &mut self.history {
            history.push(token);
        }
        if self.stop_tokens.contains(&token) {
            Some(Finish::Stop)
        } else {
            (self.tokens.len() == self.max_len).then_some(Finish::Length)
        }
    }
}

/// Makes a group of each set of new `sequences` with equal prompts, so that the prompt is prefilled once.
pub(crate) fn group_equal_prompts(sequences: &mut [Sequence]) {
    let mut by_prompt: Vec<&mut Sequence> = sequences.iter_mut().collect();
    by_prompt.sort_by(|a, b| (&a.tokens, a.cache_salt).cmp(&(&b.tokens, b.cache_salt)));
    for equals in by_prompt
        .chunk_by_mut(|a, b| a.tokens == b.tokens && a.cache_salt == b.cache_salt)
        .filter(|equals| equals.len() > 1)
    {
        let first = equals[0].id;
        equals.iter_mut().for_each(|sequence| sequence.group = Some(first));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_prompts_form_a_group_that_shares_every_page_but_that_of_the_last_token() {
        let lengths = [33, 32, 40, 33, 32].into_iter().zip(0..);
        let mut sequences: Vec<_> =
            lengths.map(|(len, id)| Sequence::new(id, vec![1; len], 99, Sampling::default())).collect();
        group_equal_prompts(&mut sequences);
        let groups: Vec<_> = sequences.iter().map(|sequence| sequence.group).collect();
        assert_eq!(groups, [Some(0), Some(1), None, Some(0), Some(1)]);
        assert_eq!(sequences.iter().map(Sequence::group_pages).collect::<Vec<_>>(), [2, 1, 0, 2, 1]);
    }

    #[test]
    fn penalties_see_each_token_once_with_how_often_it_was_generated() {
        let penalised = Sampling { presence_penalty: 1.0, ..Sampling::default() };
        for (sampling, expected) in [(penalised, vec![(3, 0), (4, 2), (5, 1)]), (Sampling::default(), vec![])] {
            let mut sequence = Sequence::new(0, vec![5, 3, 5], 10, sampling);
            assert_eq!([4, 5, 4].map(|token| sequence.push(token)), [None; 3]);
            let seen: Vec<_> = sequence.sample(6).seen.iter().map(|seen| (seen.token, seen.generated)).collect();
            assert_eq!(seen, expected);
        }
    }
}
