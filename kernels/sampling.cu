// Choosing tokens, as src/backend/sampling.rs defines it. Every rank runs this on the same logits
// and feeds its own result to the next step, so nothing here may depend on timing: no atomics.

// Joins the ranks' parts, [rank][sample][PART_STRIDE], into whole rows, twice: `scores` is the
// copy that bias and penalties change. Blocks are (sample, piece of a part, rank).
KERNEL(BLOCK) join_logits(Stamp stamp, const Batch* batch, const float* __restrict__ parts,
                          float* __restrict__ logits, float* __restrict__ scores) {
    record(stamp);
    u64 sample = blockIdx.x, rank = blockIdx.z;
    u32 i = blockIdx.y * BLOCK + threadIdx.x, id = VOCAB * rank / RANKS + i;
    if (sample >= batch->samples.count || id >= VOCAB * (rank + 1) / RANKS) return;
    logits[sample * VOCAB + id] = scores[sample * VOCAB + id] = parts[(rank * gridDim.x + sample) * PART_STRIDE + i];
}

// A number that is greater for a likelier token, and for the lower id among equals.
__device__ inline u64 sort_key(float score, u32 id) {
    u32 bits = __float_as_uint(score + 0.0f);  // −0 equals 0.
    return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~id;
}

// The best token of those whose sort_key is under `limit`.
__device__ inline u32 best_token(const float* scores, u64 limit = ~0ull) {
    u64 best = 0;
    for (u32 id = threadIdx.x; id < VOCAB; id += SAMPLE_BLOCK) {
        u64 candidate = sort_key(scores[id], id);
        if (candidate < limit && candidate > best) best = candidate;
    }
    return ~u32(reduce_block(best, Max{}));
}

template <class Term> __device__ float sum_over(const float* scores, Term term) {
    float sum = 0.0f;
    for (u32 id = threadIdx.x; id < VOCAB; id += SAMPLE_BLOCK) sum += term(scores[id]);
    return reduce_block(sum, Sum{});
}

__device__ inline float saturated(float score) { return fminf(fmaxf(score, LOWEST), -LOWEST); }

// `carried` is a generated token that the host has not counted yet, or NONE.
__device__ inline void adjust(const Batch* batch, const Sample& sample, u32 carried, float* scores) {
    for (u32 n = threadIdx.x; n < sample.biases.count; n += SAMPLE_BLOCK) {
        Bias bias = batch->get(sample.biases, n);
        scores[bias.id] = saturated(scores[bias.id] + bias.amount);
    }
    __syncthreads();

    auto penalise = [&](u32 id, u32 generated) {
        float score = scores[id];
        score = score > 0.0f ? score / sample.repetition_penalty : score * sample.repetition_penalty;
        if (generated > 0) score -= sample.frequency_penalty * generated + sample.presence_penalty;
        scores[id] = saturated(score);
    };
    u32 carried_was_seen = 0;
    for (u32 n = threadIdx.x; n < sample.seen.count; n += SAMPLE_BLOCK) {
        Seen seen = batch->get(sample.seen, n);
        carried_was_seen += seen.id == carried;
        penalise(seen.id, seen.generated + (seen.id == carried));
    }
    if (reduce_block(carried_was_seen, Sum{}) == 0 && carried != NONE && threadIdx.x == 0) penalise(carried, 1);
    __syncthreads();
}

// The highest cut-off in `low..=best` such that the scores at or above it measure `target` or
// more; `low` if there is none. It bisects, and each thread drops the scores that are decided from
// its own column of `undecided`, so that only the first few rounds read the whole row.
template <class Measure>
__device__ float find_cut(const float* scores, float* undecided, float low, float best, float target, Measure measure) {
    float high = best, above = sum_over(scores, [&](float score) { return score == best ? measure(score) : 0.0f; });
    if (above >= target) return best;
    const float* from = scores;
    for (u32 end = VOCAB;;) {
        float middle = 0.5f * low + 0.5f * high, upper = 0.0f;
        if (middle <= low || middle >= high) return low;
        u32 kept = threadIdx.x;
        for (u32 i = threadIdx.x; i < end; i += SAMPLE_BLOCK) {
            float score = from[i];
            if (score < low || score >= high) continue;
            if (score >= middle) upper += measure(score);
            undecided[kept] = score;
            kept += SAMPLE_BLOCK;
        }
        from = undecided, end = kept;
        upper = above + reduce_block(upper, Sum{});
        if (upper >= target) low = middle;
        else high = middle, above = upper;
    }
}

// The first token, in id order, at which the weights add up to more than `share` of them all. Each
// round gives every warp a piece of the range, and goes on with the piece that holds the token.
template <class Weight> __device__ u32 draw_token(const float* scores, float share, Weight weight) {
    constexpr u32 WARPS = SAMPLE_BLOCK / WARP;
    __shared__ float of_piece[WARPS];
    float remaining = share * sum_over(scores, weight);
    u32 start = 0, end = VOCAB;
    while (end - start > 1) {
        u32 length = div_ceil(end - start, WARPS), warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
        float sum = 0.0f;
        for (u32 id = start + warp * length + lane; id < min(start + (warp + 1) * length, end); id += WARP) {
            sum += weight(scores[id]);
        }
        sum = reduce_lanes<WARP>(sum, Sum{});
        if (lane == 0) of_piece[warp] = sum;
        __syncthreads();
        // If rounding leaves some over at the end, the last piece with any weight takes it.
        u32 chosen = 0;
        float before = 0.0f, passed = 0.0f;
        for (u32 piece = 0; piece < WARPS && passed <= remaining; piece++) {
            if (of_piece[piece] > 0.0f) chosen = piece, before = passed;
            passed += of_piece[piece];
        }
        __syncthreads();
        remaining -= before;
        start += chosen * length;
        end = min(start + length, end);
    }
    return start;
}

__device__ inline u32 choose(const Sample& sample, const float* scores, float* undecided) {
    u32 likeliest = best_token(scores);
    if (sample.temperature == 0.0f) return likeliest;

    // exp(−104) is zero in f32, so nothing under this first cut could be drawn.
    float best = scores[likeliest], cut = fmaxf(best - 104.0f * sample.temperature, LOWEST);
    auto weight = [&](float score) {
        float relative = score >= cut ? expf((score - best) / sample.temperature) : 0.0f;
        return relative >= sample.min_p ? relative : 0.0f;
    };
    if (sample.top_k > 0) cut = find_cut(scores, undecided, cut, best, sample.top_k, [](float) { return 1.0f; });
    if (sample.top_p < 1.0f) {
        cut = find_cut(scores, undecided, cut, best, sample.top_p * sum_over(scores, weight), weight);
    }
    return draw_token(scores, sample.draw, weight);
}

__device__ inline void write_logprobs(const float* logits, u32 chosen, u32 alternatives, Choice* choice) {
    u32 id = best_token(logits);
    float best = logits[id], log_sum = logf(sum_over(logits, [&](float logit) { return expf(logit - best); }));
    if (threadIdx.x == 0) choice->logprob = logits[chosen] - best - log_sum;
    for (u32 n = 0; n < alternatives; n++) {
        if (n > 0) id = best_token(logits, sort_key(logits[id], id));
        if (threadIdx.x == 0) choice->top_ids[n] = id, choice->top_logprobs[n] = logits[id] - best - log_sum;
    }
}

// A block for each sample.
KERNEL(SAMPLE_BLOCK) sample_tokens(Stamp stamp, const Batch* batch, const u32* inputs, const float* logits,
                                   float* scores, float* undecided, Choice* choices) {
    record(stamp);
    if (blockIdx.x >= batch->samples.count) return;
    Sample sample = batch->get(batch->samples, blockIdx.x);
    u64 row = u64(blockIdx.x) * VOCAB;

    u32 chosen = NONE;
    // Times zero, only infinity and NaN leave something.
    if (sum_over(logits + row, [](float logit) { return logit * 0.0f; }) == 0.0f) {
        bool is_carried = batch->get(batch->tokens, sample.token).carried != NONE;
        adjust(batch, sample, is_carried ? inputs[sample.token] : NONE, scores + row);
        chosen = choose(sample, scores + row, undecided + row);
        if (sample.logprobs != NONE) write_logprobs(logits + row, chosen, sample.logprobs, choices + blockIdx.x);
    }
    if (threadIdx.x == 0) choices[blockIdx.x].id = chosen;
}
