// Choosing tokens, as src/backend/sampling.rs defines it.
//
// Blocks are (sample, piece of the vocabulary), and in each kernel the last of a sample's blocks combines their
// results. `score_logits` applies bias, penalties and the mask, and finishes greedy sampling. For top-k and top-p,
// `bin_scores` finds the histogram bin that holds the cut-off, and `find_cutoff` searches the few scores that are left.
// `draw_tokens` then draws the token.
//
// Every rank runs this on the same logits and feeds its own result to the next step, so nothing may
// depend on which block comes first. Weights are therefore integers, whose sums have no order.

// The likeliest token's weight. A whole vocabulary of them fits in 62 bits.
constexpr float FULL_WEIGHT = float(u64(1) << 40);
// A score that is this many temperatures below the best has a weight of 0.
constexpr float SCORE_RANGE = 29.0f;

// A sort key, which is greater for a likelier token and, among equals, for the lower id.
__device__ inline u64 sort_key(float score, u32 id) { return u64(ordered(score)) << 32 | ~id; }
__device__ inline float score_of(u64 key) { return from_ordered(key >> 32); }
__device__ inline u32 id_of(u64 key) { return ~u32(key); }

struct PieceSummary {
    u64 best_score;                // A sort key.
    u64 top_logits[MAX_LOGPROBS];  // Sort keys, best first.
    u64 weight;
    float exp_sum;  // Of the logits less the best of them.
    float lowest_score;
    float nan_unless_finite;
};
static_assert(sizeof(PieceSummary) == 8 * PIECE_SUMMARY_WORDS);

// The state of one sample that passes from one kernel to the next.
struct Selection {
    u64 bins[BINS];  // From the best score down: tokens under top-k, else their weights.
    Crossing border;
    float best, floor, cutoff;
    float best_logit, log_sum;
    u32 needs_draw, candidates, arrivals;

    __device__ u32 bin_of(float score) const {
        // Halved, because the difference of two finite scores need not be finite.
        float range = 0.5f * best - 0.5f * floor;
        return range > 0.0f ? min(u32((0.5f * best - 0.5f * score) / range * BINS), BINS - 1) : 0;
    }
};
static_assert(sizeof(Selection) == 8 * SELECTION_WORDS);

struct Sampler {
    const Batch* batch;
    float *logits, *scores, *candidates;  // [sample][id]
    PieceSummary* summaries;              // [sample][piece]
    Selection* selections;
    SampledToken* sampled_tokens;
    u32 vocab;

    // The methods below refer to this block's sample.
    __device__ bool is_padding() const { return blockIdx.x >= batch->samples.count; }
    __device__ Sample sample() const { return batch->get(batch->samples, blockIdx.x); }
    __device__ Selection& selection() const { return selections[blockIdx.x]; }
    __device__ PieceSummary& summary(u32 piece) const { return summaries[blockIdx.x * gridDim.y + piece]; }
    __device__ float* piece_of(float* rows, u32 piece) const { return rows + u64(blockIdx.x) * vocab + piece * PIECE; }
    __device__ u32 length(u32 piece) const { return min(PIECE, vocab - piece * PIECE); }
    __device__ bool is_last_block() const { return is_last_to_arrive(&selection().arrivals, gridDim.y); }

    __device__ void choose(u32 id) const {
        if (threadIdx.x != 0) return;
        sampled_tokens[blockIdx.x].id = id;
        if (id == NONE || sample().logprobs == NONE) return;
        sampled_tokens[blockIdx.x].logprob = piece_of(logits, 0)[id] - selection().best_logit - selection().log_sum;
    }
};

__device__ inline bool has_cutoff(const Sample& sample) { return sample.top_k > 0 || sample.top_p < 1.0f; }

__device__ inline u64 weight_of(const Sample& sample, float best, float score) {
    float relative = expf((score - best) / sample.temperature);
    return relative >= sample.min_p ? u64(relative * FULL_WEIGHT) : 0;
}

__device__ inline u64 top_p_goal(const Sample& sample, u64 total) {
    return Min{}(Max{}(u64(ceil(double(sample.top_p) * total)), u64(1)), total);
}

// Joins the ranks' parts, [rank][sample][part_stride], into whole rows. Blocks are (sample, piece of a part, rank).
KERNEL(WIDE_BLOCK) join_logits(Stamp stamp, Sampler sampler, const float* __restrict__ parts, u32 part_stride) {
    record(stamp);
    if (sampler.is_padding()) return;
    u64 rank = blockIdx.z;
    u32 first_id = sampler.vocab * rank / gridDim.z;
    u32 end = min((blockIdx.y + 1) * PIECE, u32(sampler.vocab * (rank + 1) / gridDim.z) - first_id);
    const float* part = parts + (rank * gridDim.x + blockIdx.x) * part_stride;
    float* logits = sampler.piece_of(sampler.logits, 0) + first_id;
#pragma unroll 8
    for (u32 i = blockIdx.y * PIECE + threadIdx.x; i < end; i += WIDE_BLOCK) logits[i] = __ldg(part + i);
}

__device__ inline float saturated(float score) { return fminf(fmaxf(score, LOWEST), -LOWEST); }

// Applies the bias and the penalties to the `length` scores from `first_id`. `carried` is a generated
// token that the host has not counted yet, or NONE.
__device__ inline void adjust(const Batch* batch, const Sample& sample, u32 carried, u32 first_id, u32 length,
                              float* scores) {
    for (u32 n = threadIdx.x; n < sample.biases.count; n += WIDE_BLOCK) {
        Bias bias = batch->get_adjustment(sample.biases, n);
        u32 i = bias.id - first_id;
        if (i < length) scores[i] = saturated(scores[i] + bias.amount);
    }
    __syncthreads();

    auto penalise = [&](u32 id, u32 generated) {
        u32 i = id - first_id;
        if (i >= length) return;
        float score = scores[i] > 0.0f ? scores[i] / sample.repetition_penalty : scores[i] * sample.repetition_penalty;
        if (generated > 0) score -= sample.frequency_penalty * generated + sample.presence_penalty;
        scores[i] = saturated(score);
    };
    u32 carried_was_seen = reduce_list(sample.seen.count, 0u, Sum{}, [&](u32 n) {
        Seen seen = batch->get_adjustment(sample.seen, n);
        penalise(seen.id, seen.generated + (seen.id == carried));
        return seen.id == carried;
    });
    if (!carried_was_seen && threadIdx.x == 0) penalise(carried, 1);
    __syncthreads();
}

__device__ inline void apply_mask(const Batch* batch, Table<u32> allowed, u32 first_id, u32 length, float* scores) {
    if (allowed.count == 0) return;
    for (u32 i = threadIdx.x; i < length; i += WIDE_BLOCK) {
        u32 id = first_id + i;
        bool is_allowed = id / 32 < allowed.count && (batch->get_adjustment(allowed, id / 32) >> id % 32 & 1);
        // An allowed token must score above every masked one, even with the largest bias against it.
        scores[i] = is_allowed ? fmaxf(scores[i], 0.5f * LOWEST) : LOWEST;
    }
    __syncthreads();
}

__device__ inline void summarise_logits(const float* logits, u32 first_id, u32 length, u32 alternatives,
                                        PieceSummary& summary) {
    u64 key = ~0ull;
    for (u32 n = 0; n < max(alternatives, 1u); n++) {
        key = greatest_under(key, length, [&](u32 i) { return sort_key(logits[i], first_id + i); });
        if (threadIdx.x == 0) summary.top_logits[n] = key;
        if (n > 0) continue;
        float exp_sum = reduce_list(length, 0.0f, Sum{}, [&](u32 i) { return expf(logits[i] - score_of(key)); });
        if (threadIdx.x == 0) summary.exp_sum = exp_sum;
    }
}

// From the pieces' summaries, finds the softmax's denominator and the likeliest tokens.
__device__ inline void write_logprobs(const Sampler& sampler, u32 alternatives) {
    auto best_of = [&](u32 piece) { return score_of(sampler.summary(piece).top_logits[0]); };
    float best = reduce_list(gridDim.y, LOWEST, Max{}, best_of);
    float log_sum = logf(reduce_list(gridDim.y, 0.0f, Sum{}, [&](u32 piece) {
        return sampler.summary(piece).exp_sum * expf(best_of(piece) - best);
    }));
    if (threadIdx.x == 0) {
        sampler.selection().best_logit = best;
        sampler.selection().log_sum = log_sum;
    }
    u64 key = ~0ull;
    for (u32 n = 0; n < alternatives; n++) {
        key = greatest_under(key, gridDim.y * alternatives,
                             [&](u32 i) { return sampler.summary(i / alternatives).top_logits[i % alternatives]; });
        if (threadIdx.x != 0) continue;
        sampler.sampled_tokens[blockIdx.x].top_ids[n] = id_of(key);
        sampler.sampled_tokens[blockIdx.x].top_logprobs[n] = score_of(key) - best - log_sum;
    }
}

// Picks the token if sampling is greedy, and otherwise prepares the `Selection`.
__device__ inline void open_selection(const Sampler& sampler, const Sample& sample) {
    u32 pieces = gridDim.y;
    bool is_finite =
        reduce_list(pieces, 0.0f, Sum{}, [&](u32 n) { return sampler.summary(n).nan_unless_finite; }) == 0.0f;
    bool needs_draw = is_finite && sample.temperature > 0.0f;
    Selection& selection = sampler.selection();
    if (threadIdx.x == 0) selection.needs_draw = needs_draw;
    if (!is_finite) return sampler.choose(NONE);

    if (sample.logprobs != NONE) write_logprobs(sampler, sample.logprobs);
    u64 best = reduce_list(pieces, u64(0), Max{}, [&](u32 n) { return sampler.summary(n).best_score; });
    if (!needs_draw) return sampler.choose(id_of(best));

    float lowest = reduce_list(pieces, -LOWEST, Min{}, [&](u32 n) { return sampler.summary(n).lowest_score; });
    for (u32 bin = threadIdx.x; bin < BINS; bin += WIDE_BLOCK) selection.bins[bin] = 0;
    if (threadIdx.x != 0) return;
    selection.best = score_of(best);
    selection.floor = fmaxf(lowest, score_of(best) - SCORE_RANGE * sample.temperature);
    selection.cutoff = selection.floor;
    selection.candidates = 0;
}

// `inputs` holds the step's token ids, carried ones filled in.
KERNEL(WIDE_BLOCK) score_logits(Stamp stamp, Sampler sampler, const u32* inputs) {
    record(stamp);
    if (sampler.is_padding()) return;
    const Batch* batch = sampler.batch;
    Sample sample = sampler.sample();
    PieceSummary& summary = sampler.summary(blockIdx.y);
    u32 first_id = blockIdx.y * PIECE;
    u32 length = sampler.length(blockIdx.y);

    __shared__ float scores[PIECE];
    const float* logits = sampler.piece_of(sampler.logits, blockIdx.y);
    // Multiplying by zero gives NaN for an infinite or NaN logit, and zero otherwise.
    float nan_unless_finite =
        reduce_list(length, 0.0f, Sum{}, [&](u32 i) { return (scores[i] = __ldg(logits + i)) * 0.0f; });
    if (sample.logprobs != NONE) summarise_logits(scores, first_id, length, sample.logprobs, summary);

    bool is_carried = batch->get(batch->tokens, sample.token).carried != NONE;
    adjust(batch, sample, is_carried ? inputs[sample.token] : NONE, first_id, length, scores);
    apply_mask(batch, sample.allowed, first_id, length, scores);
    float* kept = sampler.piece_of(sampler.scores, blockIdx.y);
    for (u32 i = threadIdx.x; i < length; i += WIDE_BLOCK) kept[i] = scores[i];
    u64 best = reduce_list(length, u64(0), Max{}, [&](u32 i) { return sort_key(scores[i], first_id + i); });
    float lowest = reduce_list(length, -LOWEST, Min{}, [&](u32 i) { return scores[i]; });
    if (threadIdx.x == 0) {
        summary.best_score = best;
        summary.lowest_score = lowest;
        summary.nan_unless_finite = nan_unless_finite;
    }
    if (sampler.is_last_block()) open_selection(sampler, sample);
}

KERNEL(WIDE_BLOCK) bin_scores(Sampler sampler) {
    if (sampler.is_padding()) return;
    Sample sample = sampler.sample();
    Selection& selection = sampler.selection();
    if (!selection.needs_draw || !has_cutoff(sample)) return;

    __shared__ u64 bins[BINS];
    for (u32 bin = threadIdx.x; bin < BINS; bin += WIDE_BLOCK) bins[bin] = 0;
    __syncthreads();
    const float* scores = sampler.piece_of(sampler.scores, blockIdx.y);
    for (u32 i = threadIdx.x; i < sampler.length(blockIdx.y); i += WIDE_BLOCK) {
        float score = __ldg(scores + i);
        if (score < selection.floor) continue;
        atomicAdd(bins + selection.bin_of(score), sample.top_k > 0 ? 1 : weight_of(sample, selection.best, score));
    }
    __syncthreads();
    for (u32 bin = threadIdx.x; bin < BINS; bin += WIDE_BLOCK) {
        if (bins[bin] > 0) atomicAdd(selection.bins + bin, bins[bin]);
    }
    if (!sampler.is_last_block()) return;

    auto goal_for = [&](u64 total) {
        return sample.top_k > 0 ? Min{}(u64(sample.top_k), total) : top_p_goal(sample, total);
    };
    Crossing border = find_crossing(BINS, [&](u32 bin) { return selection.bins[bin]; }, goal_for);
    if (threadIdx.x == 0) selection.border = border;
}

// The candidates are the scores in the border's bin, and under top-k those above it too, because a
// top-p cut-off may follow anywhere among them.
KERNEL(WIDE_BLOCK) find_cutoff(Sampler sampler) {
    if (sampler.is_padding()) return;
    Sample sample = sampler.sample();
    Selection& selection = sampler.selection();
    if (!selection.needs_draw || !has_cutoff(sample)) return;

    Crossing border = selection.border;
    float* candidates = sampler.piece_of(sampler.candidates, 0);
    const float* scores = sampler.piece_of(sampler.scores, blockIdx.y);
    for (u32 i = threadIdx.x; i < sampler.length(blockIdx.y); i += WIDE_BLOCK) {
        float score = __ldg(scores + i);
        if (score < selection.floor) continue;
        u32 bin = selection.bin_of(score);
        if (sample.top_k > 0 ? bin <= border.index : bin == border.index) {
            candidates[atomicAdd(&selection.candidates, 1u)] = score;
        }
    }
    if (!sampler.is_last_block()) return;

    u32 count = selection.candidates;
    auto weight = [&, best = selection.best](float score) { return weight_of(sample, best, score); };
    float cutoff = LOWEST;
    u64 goal = border.remaining;
    if (sample.top_k > 0) {
        cutoff = bisect(candidates, count, sample.top_k, [](float) { return u64(1); });
        auto kept_weight = [&](u32 i) { return candidates[i] >= cutoff ? weight(candidates[i]) : 0; };
        goal = top_p_goal(sample, reduce_list(count, u64(0), Sum{}, kept_weight));
    }
    if (sample.top_p < 1.0f) cutoff = bisect(candidates, count, goal, weight);
    if (threadIdx.x == 0) selection.cutoff = cutoff;
}

// Takes the first token, in id order, at which the kept weights add up to more than `draw` of them all.
KERNEL(WIDE_BLOCK) draw_tokens(Sampler sampler) {
    if (sampler.is_padding() || !sampler.selection().needs_draw) return;
    Sample sample = sampler.sample();
    auto weights_in = [&](u32 piece) {
        const float* scores = sampler.piece_of(sampler.scores, piece);
        return [=, best = sampler.selection().best, cutoff = sampler.selection().cutoff](u32 i) {
            float score = __ldg(scores + i);
            return score >= cutoff ? weight_of(sample, best, score) : 0;
        };
    };
    u64 weight = reduce_list(sampler.length(blockIdx.y), u64(0), Sum{}, weights_in(blockIdx.y));
    if (threadIdx.x == 0) sampler.summary(blockIdx.y).weight = weight;
    if (!sampler.is_last_block()) return;

    auto drawn = [&](u64 total) { return u64(double(sample.draw) * total) + 1; };
    Crossing piece = find_crossing(gridDim.y, [&](u32 n) { return sampler.summary(n).weight; }, drawn);
    Crossing token =
        find_crossing(sampler.length(piece.index), weights_in(piece.index), [&](u64) { return piece.remaining; });
    sampler.choose(piece.index * PIECE + token.index);
}
