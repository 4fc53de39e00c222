// Causal attention over the paged cache, on the tensor cores.
//
// A block takes one `Split` for HEAD_TILE query heads that read the same KV head. Each of its
// (token, head) pairs is a row of the query tiles. The warps take the split's pages in turn and
// merge their results, and the last block to finish with a set of queries merges its splits.

static_assert(PAGE_TOKENS == TILE && HEAD_DIM % TILE == 0);
constexpr u32 HEAD_TILES = HEAD_DIM / TILE;
constexpr u32 ATTENTION_WARPS = BLOCK / WARP;
constexpr u32 QUERY_STRIDE = GATED ? 2 * HEAD_DIM : HEAD_DIM;

// One KV head's part of a page. Keys are token × entry, and values entry × token.
struct Page {
    Tile keys[HEAD_TILES], values[HEAD_TILES];
};

struct Attention {
    const Batch* batch;
    const float* projected;
    const float *query_norm, *key_norm;  // Null in a model without them.
    const float* frequencies;
    Page* cache;  // [page][KV head]
    u32 query_heads, kv_heads;

    __device__ const float* query(u64 token, u32 head) const {
        return projected + token * (query_heads * QUERY_STRIDE + 2 * kv_heads * HEAD_DIM) + head * QUERY_STRIDE;
    }

    __device__ const float* key(u32 token, u32 kv_head) const { return query(token, query_heads) + kv_head * HEAD_DIM; }

    __device__ const float* value(u32 token, u32 kv_head) const { return key(token, kv_heads + kv_head); }

    __device__ Page& page(const InputToken& token, u32 index, u32 kv_head) const {
        return cache[u64(batch->get(token.pages, index)) * kv_heads + kv_head];
    }
};

// Norms one head and applies RoPE, by one warp. `store` gets each entry's index and value.
template <class Store>
__device__ void norm_and_rotate(const float* raw, const float* norm, const float* frequencies, u32 position,
                                Store store) {
    float squares = 0.0f;
#pragma unroll
    for (u32 i = lane_index(); i < HEAD_DIM; i += WARP) squares += raw[i] * raw[i];
    float scale = rsqrtf(reduce_lanes<WARP>(squares, Sum{}) / HEAD_DIM + EPS);
    auto normed = [&](u32 i) { return norm ? raw[i] * scale * __ldg(norm + i) : raw[i]; };

    for (u32 i = lane_index(); i < ROPE_PAIRS; i += WARP) {
        float sine, cosine;
        sincosf(position * frequencies[i], &sine, &cosine);
        float first = ROPE_SCALE * normed(i);
        float second = ROPE_SCALE * normed(i + ROPE_PAIRS);
        store(i, first * cosine - second * sine);
        store(i + ROPE_PAIRS, second * cosine + first * sine);
    }
    for (u32 i = 2 * ROPE_PAIRS + lane_index(); i < HEAD_DIM; i += WARP) store(i, normed(i));
}

// Puts one token's key and value in the cache, by one warp.
__device__ inline void cache_token(const Attention& layer, u32 index, u32 kv_head) {
    InputToken token = layer.batch->get(layer.batch->tokens, index);
    Page& page = layer.page(token, token.position / PAGE_TOKENS, kv_head);
    u32 slot = token.position % PAGE_TOKENS;
    norm_and_rotate(layer.key(index, kv_head), layer.key_norm, layer.frequencies, token.position,
                    [&](u32 i, float value) { page.keys[i / TILE].set(slot, i % TILE, value); });
    const float* value = layer.value(index, kv_head);
    for (u32 i = lane_index(); i < HEAD_DIM; i += WARP) page.values[i / TILE].set(i % TILE, slot, __ldg(value + i));
}

// A warp for each (token, KV head). Precedes `attend` when tokens of a step attend to each other.
KERNEL(WARP) cache_tokens(Attention layer) {
    if (blockIdx.x < layer.batch->tokens.count) cache_token(layer, blockIdx.x, blockIdx.y);
}

// One query's result for part of its context: the values summed with weights `exp(score − highest)`,
// and the sum of those weights.
struct alignas(16) Partial {
    float values[HEAD_DIM];
    float highest, weight;
};
static_assert(sizeof(Partial) == 4 * PARTIAL_FLOATS);

// A warp's `Partial` for each row of the query tiles, built a page at a time.
struct OnlineSoftmax {
    Accumulator values[HEAD_TILES] = {};
    float highest[2] = {LOWEST, LOWEST};
    float weight[2] = {};  // Of this lane's columns.

    __device__ void raise(u32 half, float to) {
        float fade = expf(highest[half] - to);
        highest[half] = to;
        weight[half] *= fade;
#pragma unroll
        for (u32 tile = 0; tile < HEAD_TILES; tile++) {
#pragma unroll
            for (u32 n = 0; n < 8; n++) values[tile][n] *= half_of(n) == half ? fade : 1.0f;
        }
    }

    // Each of the lane's rows sees its first `visible[half]` tokens, and at least one. The page may
    // hold anything, NaN included, after its first `written`.
    __device__ void add(const Tile* queries, const Page& page, const u32 (&visible)[2], u32 written) {
        Accumulator scores = {};
#pragma unroll
        for (u32 tile = 0; tile < HEAD_TILES; tile++) scores.add_product(queries[tile].load(), page.keys[tile].load());

        float raised[2] = {highest[0], highest[1]};
#pragma unroll
        for (u32 n = 0; n < 8; n++) {
            scores[n] = tile_column(n) < visible[half_of(n)] ? scores[n] * SCORE_SCALE : LOWEST;
            raised[half_of(n)] = fmaxf(raised[half_of(n)], scores[n]);
        }
        raise(0, reduce_lanes<ROW_LANES>(raised[0], Max{}));
        raise(1, reduce_lanes<ROW_LANES>(raised[1], Max{}));
#pragma unroll
        for (u32 n = 0; n < 8; n++) {
            scores[n] = expf(scores[n] - highest[half_of(n)]);
            weight[half_of(n)] += scores[n];
        }

        uint4 weights = scores.narrowed();
#pragma unroll
        for (u32 tile = 0; tile < HEAD_TILES; tile++) {
            values[tile].add_product(weights, keep_columns(page.values[tile].load(), written));
        }
    }

    // Sums the block's warps, in order, into a `Partial` for each row.
    __device__ void merge_warps(Partial* merged) {
        __shared__ float highest_of[ATTENTION_WARPS][TILE];
        bool leads_row = lane_index() % ROW_LANES == 0;
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            if (leads_row) highest_of[warp_index()][tile_row(half)] = highest[half];
        }
        __syncthreads();
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            float overall = LOWEST;
            for (u32 warp = 0; warp < ATTENTION_WARPS; warp++) {
                overall = fmaxf(overall, highest_of[warp][tile_row(half)]);
            }
            raise(half, overall);
            weight[half] = reduce_lanes<ROW_LANES>(weight[half], Sum{});
        }
        for (u32 turn = 0; turn < ATTENTION_WARPS; turn++) {
            if (turn == warp_index()) add_to(merged, turn == 0, leads_row);
            __syncthreads();
        }
    }

    __device__ void add_to(Partial* merged, bool is_first, bool leads_row) {
        auto add = [&](float& sum, float more) { sum = is_first ? more : sum + more; };
#pragma unroll
        for (u32 n = 0; n < 8; n++) {
            Partial& row = merged[tile_row(half_of(n))];
#pragma unroll
            for (u32 tile = 0; tile < HEAD_TILES; tile++) {
                add(row.values[tile * TILE + tile_column(n)], values[tile][n]);
            }
        }
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            if (!leads_row) continue;
            merged[tile_row(half)].highest = highest[half];
            add(merged[tile_row(half)].weight, weight[half]);
        }
    }
};

// Four entries of a query's result, from its `count` partials, which are `stride` apart.
__device__ inline float4 merge_splits(const Partial* partials, u32 count, u32 stride, u32 quad) {
    float4 sum = {};
    float highest = LOWEST;
    float weight = 0.0f;
#pragma unroll 8
    for (u32 n = 0; n < count; n++) {
        const Partial& partial = partials[n * stride];
        float raised = fmaxf(highest, partial.highest);
        float fade = expf(highest - raised);
        float share = expf(partial.highest - raised);
        sum = blend(fade, sum, share, reinterpret_cast<const float4*>(partial.values)[quad]);
        weight = fade * weight + share * partial.weight;
        highest = raised;
    }
    return {sum.x / weight, sum.y / weight, sum.z / weight, sum.w / weight};
}

// Blocks are (split, HEAD_TILE heads). In a decode step no token needs another's key, so the block
// with a token's page caches the key itself. `partials` is [partial][heads][row], and `arrivals`
// [partial][heads].
KERNEL(BLOCK) attend(Attention layer, u32 is_decode, Partial* partials, u32* arrivals, bf16* mixed) {
    const Batch* batch = layer.batch;
    if (blockIdx.x >= batch->splits.count) return;
    Split split = batch->get(batch->splits, blockIdx.x);
    InputToken first = batch->get(batch->tokens, split.first_token);
    u32 first_head = blockIdx.y * HEAD_TILE;
    u32 kv_head = first_head / (layer.query_heads / layer.kv_heads);
    u32 rows = split.tokens * HEAD_TILE;

    __shared__ Tile queries[HEAD_TILES];
    for (u32 row = warp_index(); row < TILE; row += ATTENTION_WARPS) {
        auto store = [&](u32 i, float value) { queries[i / TILE].set(row, i % TILE, value); };
        if (row < rows) {
            const float* raw = layer.query(split.first_token + row / HEAD_TILE, first_head + row % HEAD_TILE);
            norm_and_rotate(raw, layer.query_norm, layer.frequencies, first.position + row / HEAD_TILE, store);
        } else {
            for (u32 i = lane_index(); i < HEAD_DIM; i += WARP) store(i, 0.0f);
        }
    }
    if (is_decode && split.index == split.count - 1 && warp_index() == ATTENTION_WARPS - 1) {
        cache_token(layer, split.first_token, kv_head);
    }
    __syncthreads();

    OnlineSoftmax softmax;
    for (u32 page = split.first_page + warp_index(); page < split.end_page; page += ATTENTION_WARPS) {
        u32 before = first.position - page * PAGE_TOKENS;
        u32 visible[2] = {before + tile_row(0) / HEAD_TILE + 1, before + tile_row(1) / HEAD_TILE + 1};
        softmax.add(queries, layer.page(first, page, kv_head), visible, before + split.tokens);
    }
    __shared__ Partial of_block[TILE];
    softmax.merge_warps(of_block);

    constexpr u32 QUADS = HEAD_DIM / 4;
    u32 place = split.first_partial * gridDim.y + blockIdx.y;
    u32 stride = gridDim.y * TILE;
    partials += u64(place) * TILE;
    if (split.count > 1) {
        float4* own = reinterpret_cast<float4*>(partials + split.index * stride);
        for (u32 n = threadIdx.x; n < rows * PARTIAL_FLOATS / 4; n += BLOCK) {
            own[n] = reinterpret_cast<float4*>(of_block)[n];
        }
        if (!is_last_to_arrive(arrivals + place, split.count)) return;
    }
    for (u32 n = threadIdx.x; n < rows * QUADS; n += BLOCK) {
        u32 row = n / QUADS;
        u32 quad = n % QUADS;
        u64 token = split.first_token + row / HEAD_TILE;
        u32 head = first_head + row % HEAD_TILE;
        float4 value = merge_splits((split.count > 1 ? partials : of_block) + row, split.count, stride, quad);
        const float* gates = layer.query(token, head) + HEAD_DIM + 4 * quad;
        auto gated = [&](float entry, u32 i) { return GATED ? entry * sigmoid(gates[i]) : entry; };
        reinterpret_cast<uint2*>(mixed)[(token * layer.query_heads + head) * QUADS + quad] = {
            narrow_pair(gated(value.x, 0), gated(value.y, 1)), narrow_pair(gated(value.z, 2), gated(value.w, 3))};
    }
}
