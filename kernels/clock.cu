// The device's clock. A kernel that can be the first of a phase takes a `Stamp`, so that timing
// adds no launch. Kernels of a stream run in order: one phase ends where the next one starts.

struct Stamp {
    u64* time;      // Where the reading goes, or null.
    u32* progress;  // Where the host looks for `mark` in mid-step, or null.
    u32 mark;
};

__device__ inline u64 clock_ns() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__device__ inline void record(Stamp stamp) {
    if (threadIdx.x != 0 || blockIdx.x != 0 || blockIdx.y != 0 || blockIdx.z != 0) return;
    if (stamp.time) *stamp.time = clock_ns();
    if (stamp.progress) *stamp.progress = stamp.mark;
}

// A boundary that none of our other kernels starts at.
KERNEL(1) timestamp(Stamp stamp) { record(stamp); }

// An injected delay.
KERNEL(1) spin(Stamp stamp, u64 ns) {
    record(stamp);
    for (u64 started = clock_ns(); clock_ns() - started < ns;) __nanosleep(100);
}
