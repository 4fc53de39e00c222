// Readings of the device's clock. A kernel that can be the first of a phase takes a `Stamp`, so that
// timing adds no launch. Kernels of a stream run in order: one phase ends where the next one starts.

struct Stamp {
    // Where the reading goes, or null.
    u64* time;
    // Where the host looks for `mark` in mid-step, or null. A plain store need not reach the host
    // before its kernel ends, so this one is volatile.
    volatile u32* progress;
    u32 mark;
};

__device__ inline bool is_first_thread() {
    return threadIdx.x == 0 && blockIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0;
}

// Records when the first block gets here.
__device__ inline void record(Stamp stamp) {
    if (!is_first_thread()) return;
    if (stamp.time) *stamp.time = clock_ns();
    if (stamp.progress) *stamp.progress = stamp.mark;
}

// Records when the last block gets here. `atomicMax` is safe because an earlier step's time is always lower.
__device__ inline void record_last(Stamp stamp) {
    if (threadIdx.x == 0 && stamp.time) atomicMax(stamp.time, clock_ns());
    if (is_first_thread() && stamp.progress) *stamp.progress = stamp.mark;
}
