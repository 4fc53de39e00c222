// A mixture of experts, routed on the device so that a graph can hold it.
//
// A token has a *slot* for each expert that it is routed to. `route` fills the slots, and builds each expert's list of
// slots. The block of every TILE-th slot in a list then multiplies that expert's weights by the next TILE slots, so the
// grid sizes depend only on the number of tokens.

// Eight-entry loads of each row that a lane issues before it uses the first.
constexpr u32 LOADS_IN_FLIGHT = 4;

struct Slot {
    u32 expert;
    u32 place;  // In the expert's list.
    float weight;
};

struct Expert {
    Matrix gate_and_up, down;
};

struct Mixture {
    const Batch* batch;
    const Expert* experts;
    Slot* slots;  // [token][per_token]
    u32* lists;   // [expert][list_room]
    u32* counts;  // Each list's length. They are zero between layers.
    u32 list_room, routed, active, per_token;

    __device__ bool is_padding(u32 token) const { return token >= batch->tokens.count; }
};

// Orders scores, and equal ones by expert. No two experts' keys are equal, even for NaN.
__device__ inline u64 ranking_key(float score, u32 expert) {
    u32 bits = __float_as_uint(score);
    return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~expert;
}

// Fills a token's slots from the router's `scores`, by one warp.
__device__ inline void choose_experts(const Mixture& mixture, u32 token, const float* scores, bool renormalizes) {
    Slot* slots = mixture.slots + u64(token) * mixture.per_token;
    u64 last = ~0ull;
    float highest = 0.0f, total = 0.0f;
    for (u32 rank = 0; rank < mixture.active; rank++) {
        u64 best = 0;
        for (u32 expert = lane_index(); expert < mixture.routed; expert += WARP) {
            u64 key = ranking_key(scores[expert], expert);
            if ((rank == 0 || key < last) && key > best) best = key;
        }
        last = reduce_lanes<WARP>(best, Max{});
        u32 expert = ~u32(last);
        if (rank == 0) highest = scores[expert];
        total += expf(scores[expert] - highest);
        if (rank % WARP == lane_index()) slots[rank].expert = expert;
    }
    if (!renormalizes) {
        total = 0.0f;
        for (u32 expert = lane_index(); expert < mixture.routed; expert += WARP) total += expf(scores[expert] - highest);
        total = reduce_lanes<WARP>(total, Sum{});
    }
    // A lane reads only the slots that it wrote.
    for (u32 rank = lane_index(); rank < mixture.per_token; rank += WARP) {
        bool is_shared = rank == mixture.active;
        u32 expert = is_shared ? mixture.routed : slots[rank].expert;
        u32 place = atomicAdd(mixture.counts + expert, 1u);
        slots[rank] = {expert, place, is_shared ? sigmoid(scores[expert]) : expf(scores[expert] - highest) / total};
        mixture.lists[u64(expert) * mixture.list_room + place] = token * mixture.per_token + rank;
    }
}

// Blocks are (token, a row of the router for each warp). A token's last block chooses its experts.
KERNEL(BLOCK) route(Mixture mixture, Matrix router, const bf16* normed, float* scores, u32* arrivals, u32 renormalizes) {
    u32 token = blockIdx.x;
    if (mixture.is_padding(token)) return;
    scores += u64(token) * router.rows;
    u32 row = min(blockIdx.y * (BLOCK / WARP) + warp_index(), router.rows - 1);
    const uint4* weights = reinterpret_cast<const uint4*>(router.entries + u64(row) * router.stride);
    const uint4* input = reinterpret_cast<const uint4*>(normed + u64(token) * router.stride);
    float sum = 0.0f;
    for (u32 at = lane_index(); at < router.stride / 8; at += WARP) sum = add_products(sum, __ldg(weights + at), input[at]);
    sum = reduce_lanes<WARP>(sum, Sum{});
    if (lane_index() == 0) scores[row] = sum;
    if (is_last_to_arrive(arrivals + token, gridDim.y) && warp_index() == 0) {
        choose_experts(mixture, token, scores, renormalizes);
    }
}

// The slots that a block multiplies: none, or up to TILE of one expert.
struct Group {
    u32 expert, len;
    const u32* slots;

    // An index past the end gives the last slot.
    __device__ u32 slot(u32 index) const { return slots[min(index, len - 1)]; }
};

__device__ inline Group group_led_by(const Mixture& mixture, u32 index) {
    if (mixture.is_padding(index / mixture.per_token)) return {};
    Slot slot = mixture.slots[index];
    if (slot.place % TILE != 0) return {};
    const u32* slots = mixture.lists + u64(slot.expert) * mixture.list_room + slot.place;
    return {slot.expert, min(mixture.counts[slot.expert] - slot.place, TILE), slots};
}

// The products of 16 rows of weights with 16 inputs, by one warp. A lane gives its two rows of each. A
// sum may take its terms in any order, so the lane's entries of a tile are neighbours in memory.
__device__ inline Accumulator multiply_tile(const bf16* const (&weights)[2], const bf16* const (&inputs)[2], u32 len) {
    Accumulator sums = {};
    for (u32 first = 0; first < len / 8; first += LOADS_IN_FLIGHT * ROW_LANES) {
        uint4 a[LOADS_IN_FLIGHT][2], b[LOADS_IN_FLIGHT][2];
#pragma unroll
        for (u32 n = 0; n < LOADS_IN_FLIGHT; n++) {
            u32 at = first + n * ROW_LANES + lane_index() % ROW_LANES;
#pragma unroll
            for (u32 half = 0; half < 2; half++) {
                a[n][half] = at < len / 8 ? __ldg(reinterpret_cast<const uint4*>(weights[half]) + at) : uint4{};
                b[n][half] = at < len / 8 ? reinterpret_cast<const uint4*>(inputs[half])[at] : uint4{};
            }
        }
#pragma unroll
        for (u32 n = 0; n < LOADS_IN_FLIGHT; n++) {
            if (first + n * ROW_LANES >= len / 8) break;
            sums.add_product({a[n][0].x, a[n][1].x, a[n][0].y, a[n][1].y}, {b[n][0].x, b[n][1].x, b[n][0].y, b[n][1].y});
            sums.add_product({a[n][0].z, a[n][1].z, a[n][0].w, a[n][1].w}, {b[n][0].z, b[n][1].z, b[n][0].w, b[n][1].w});
        }
    }
    return sums;
}

__device__ inline u32 warp_in_slot() { return blockIdx.y * (BLOCK / WARP) + warp_index(); }

// `mixed[slot] = silu(gate · n) ⊙ (up · n)`, padded with zeros, where `n` is the slot's token. Blocks are
// (slot, eight channels for each warp). A tile's upper rows are gates, and its lower ones their ups.
KERNEL(BLOCK) expand_experts(Mixture mixture, const bf16* normed, bf16* mixed, u32 mixed_stride) {
    Group group = group_led_by(mixture, blockIdx.x);
    if (group.len == 0) return;
    Matrix matrix = mixture.experts[group.expert].gate_and_up;
    u32 width = matrix.rows / 2;
    if (warp_in_slot() * 8 >= width) return;
    u32 channel = warp_in_slot() * 8 + tile_row(0);
    const bf16* gate = matrix.entries + u64(min(channel, width - 1)) * matrix.stride;
    const bf16* weights[2] = {gate, gate + u64(width) * matrix.stride};
    auto input = [&](u32 half) { return normed + u64(group.slot(tile_row(half)) / mixture.per_token) * matrix.stride; };
    const bf16* inputs[2] = {input(0), input(1)};
    Accumulator sums = multiply_tile(weights, inputs, matrix.stride);
#pragma unroll
    for (u32 n = 0; n < 8; n++) {
        if (half_of(n) == 1 || tile_column(n) >= group.len) continue;
        float value = channel < width ? silu(sums[n]) * sums[n + 2] : 0.0f;
        mixed[u64(group.slots[tile_column(n)]) * mixed_stride + channel] = narrow(value);
    }
}

// `outputs[slot] = down · mixed[slot]`. Blocks are (slot, a tile of rows for each warp).
KERNEL(BLOCK) contract_experts(Mixture mixture, const bf16* mixed, u32 mixed_stride, float* outputs) {
    Group group = group_led_by(mixture, blockIdx.x);
    if (group.len == 0) return;
    Matrix matrix = mixture.experts[group.expert].down;
    u32 first_row = warp_in_slot() * TILE;
    if (first_row >= matrix.rows) return;
    auto row = [&](u32 half) { return matrix.entries + u64(first_row + tile_row(half)) * matrix.stride; };
    auto input = [&](u32 half) { return mixed + u64(group.slot(tile_row(half))) * mixed_stride; };
    const bf16* weights[2] = {row(0), row(1)};
    const bf16* inputs[2] = {input(0), input(1)};
    Accumulator sums = multiply_tile(weights, inputs, matrix.stride);
#pragma unroll
    for (u32 n = 0; n < 8; n++) {
        if (tile_column(n) >= group.len) continue;
        outputs[u64(group.slots[tile_column(n)]) * matrix.rows + first_row + tile_row(half_of(n))] = sums[n];
    }
}

// `branch[token]` is the weighted sum of its slots' outputs. Blocks are (token, part of its row).
KERNEL(BLOCK) sum_experts(Mixture mixture, const float* outputs, u32 hidden, float* branch) {
    u32 token = blockIdx.x;
    u32 i = blockIdx.y * BLOCK + threadIdx.x;
    if (token == 0 && blockIdx.y == 0) {
        u32 lists = mixture.routed + mixture.per_token - mixture.active;
        for (u32 expert = threadIdx.x; expert < lists; expert += BLOCK) mixture.counts[expert] = 0;
    }
    if (i >= hidden || mixture.is_padding(token)) return;
    float sum = 0.0f;
    for (u32 slot = token * mixture.per_token; slot < (token + 1) * mixture.per_token; slot++) {
        sum += mixture.slots[slot].weight * outputs[u64(slot) * hidden + i];
    }
    branch[u64(token) * hidden + i] = sum;
}
