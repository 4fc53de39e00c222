// Searches over a list by a block of WIDE_BLOCK threads. All of its threads must call them, and all
// get the answer. The list is given as a function of the index.

template <class T, class Op, class Entry> __device__ T reduce_list(u32 count, T none, Op op, Entry entry) {
    T result = none;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count; i += WIDE_BLOCK) result = op(result, T(entry(i)));
    return reduce_block<WIDE_BLOCK>(result, op);
}

// A number that sorts as `value` does.
__device__ inline u32 ordered(float value) {
    u32 bits = __float_as_uint(value + 0.0f);  // −0 equals 0.
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ inline float from_ordered(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// The greatest key under `limit`, or 0.
template <class Key> __device__ u64 greatest_under(u64 limit, u32 count, Key key) {
    return reduce_list(count, u64(0), Max{}, [&](u32 i) { return key(i) < limit ? key(i) : 0; });
}

struct Crossing {
    u32 index;
    u64 remaining;  // Of the goal, after the entries before `index`.
};

// The first entry with which the running sum reaches `goal_for(total)`, which is from 1 to the total.
template <class Entry, class Goal> __device__ Crossing find_crossing(u32 count, Entry entry, Goal goal_for) {
    __shared__ u64 of_warp[WIDE_BLOCK / WARP];
    __shared__ Crossing found;
    u32 run = div_ceil(count, WIDE_BLOCK);
    u32 start = threadIdx.x * run;
    u32 end = min(start + run, count);
    u64 own = 0;
    for (u32 i = start; i < end; i++) own += entry(i);

    u64 before = 0;
    u64 joined = own;
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        u64 other = __shfl_xor_sync(ALL_LANES, joined, distance);
        if (lane_index() & distance) before += other;
        joined += other;
    }
    __syncthreads();  // The previous call may still be reading.
    if (lane_index() == 0) of_warp[warp_index()] = joined;
    if (threadIdx.x == 0) found = {};
    __syncthreads();
    u64 total = 0;
    for (u32 warp = 0; warp < WIDE_BLOCK / WARP; warp++) {
        if (warp < warp_index()) before += of_warp[warp];
        total += of_warp[warp];
    }

    u64 goal = goal_for(total);
    if (before < goal && goal <= before + own) {
        u32 i = start;
        for (; i + 1 < end && before + entry(i) < goal; i++) before += entry(i);
        found = {i, goal - before};
    }
    __syncthreads();
    return found;
}

// The highest of `values` such that those at or above it measure `goal` or more, or else the lowest.
template <class Measure> __device__ float bisect(const float* values, u32 count, u64 goal, Measure measure) {
    auto key = [&](u32 i) { return ordered(values[i]); };
    u32 low = reduce_list(count, ~0u, Min{}, key);
    u32 high = reduce_list(count, 0u, Max{}, key);
    while (low < high) {
        u32 middle = high - (high - low) / 2;
        u64 above = reduce_list(count, u64(0), Sum{}, [&](u32 i) { return key(i) >= middle ? measure(values[i]) : 0; });
        if (above >= goal) low = middle;
        else high = middle - 1;
    }
    return from_ordered(low);
}
