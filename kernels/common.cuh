// Types and reductions for every kernel.
//
// Files of this folder are joined and compiled as one, after a list of constants that give the
// model's head sizes and the block sizes. Every other size is an argument, so that the start-up
// self-test runs the same machine code as the model. NVRTC has no standard headers.

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Declares a kernel with the one block size that it is launched with.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)

constexpr u32 NONE = 0xffffffff;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOWEST = -3.402823466e38f;

__device__ inline u32 lane_index() { return threadIdx.x % WARP; }

__device__ inline u32 warp_index() { return threadIdx.x / WARP; }

struct bf16 {
    u16 bits;
};

__device__ inline float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

// Rounds to nearest, ties to even.
__device__ inline bf16 narrow(float value) {
    u32 bits = __float_as_uint(value);
    return {u16(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

__device__ inline u32 narrow_pair(float first, float second) {
    return narrow(first).bits | u32(narrow(second).bits) << 16;
}

// Row-major, with rows padded with zeros to `stride`, which is a whole number of 16-byte loads.
struct Matrix {
    const bf16* entries;
    const float* bias;  // Or null.
    u32 rows, stride;
};

__device__ inline float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Adds the products of eight pairs of bf16.
__device__ inline float add_products(float sum, uint4 a, uint4 b) {
    u32 a_pairs[4] = {a.x, a.y, a.z, a.w};
    u32 b_pairs[4] = {b.x, b.y, b.z, b.w};
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        sum += __uint_as_float(a_pairs[i] << 16) * __uint_as_float(b_pairs[i] << 16);
        sum += __uint_as_float(a_pairs[i] & 0xffff0000) * __uint_as_float(b_pairs[i] & 0xffff0000);
    }
    return sum;
}

// `a x + b y`
__device__ inline float4 blend(float a, float4 x, float b, float4 y) {
    return {a * x.x + b * y.x, a * x.y + b * y.y, a * x.z + b * y.z, a * x.w + b * y.w};
}

__device__ constexpr u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }

__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

__device__ inline float silu(float x) { return x * sigmoid(x); }

struct Sum {
    template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};

struct Max {
    template <class T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

struct Min {
    template <class T> __device__ T operator()(T a, T b) const { return a < b ? a : b; }
};

// Combines `value` over each run of `LANES` lanes. The whole warp must call it.
template <u32 LANES, class T, class Op> __device__ T reduce_lanes(T value, Op op) {
#pragma unroll
    for (u32 distance = LANES / 2; distance > 0; distance /= 2) {
        value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Combines `value` over a block of `THREADS`, in a fixed order: ranks that sample from the same
// logits must reach the same token. It is also a barrier.
template <u32 THREADS, class T, class Op> __device__ T reduce_block(T value, Op op) {
    __shared__ T of_warp[THREADS / WARP];
    value = reduce_lanes<WARP>(value, op);
    __syncthreads();  // The previous call may still be reading.
    if (lane_index() == 0) of_warp[warp_index()] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll
    for (u32 warp = 1; warp < THREADS / WARP; warp++) value = op(value, of_warp[warp]);
    return value;
}

// True in the last of `blocks` blocks to call it, which then sees all that the others wrote before
// their call, unless it reads through the read-only cache: no `__ldg` or `const __restrict__`.
// No block waits for another, so they need not be on the card together. `arrivals` is zero before
// and after.
__device__ inline bool is_last_to_arrive(u32* arrivals, u32 blocks) {
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(arrivals, blocks - 1) == blocks - 1;
        __threadfence();
    }
    __syncthreads();
    return is_last;
}
