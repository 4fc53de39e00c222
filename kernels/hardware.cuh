// GPU intrinsics that have no equivalent in plain C++. The tests' stand-in compiler replaces only this file.

__device__ inline u64 clock_ns() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// `sums += a b` on the tensor cores, for bf16 matrices of 16 × 16 and 16 × 8 that are spread over
// the warp as the PTX manual lays out the fragments of mma.m16n8k16.
__device__ inline void mma_m16n8k16(float (&sums)[4], uint4 a, u32 b_upper, u32 b_lower) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_upper), "r"(b_lower));
}

// The shared memory whose size the launch gave.
__device__ inline uint4* dynamic_shared() {
    extern __shared__ uint4 memory[];
    return memory;
}
