// What CUDA C++ has built in, for compiling the kernels as host C++. x86-64 only.
//
// Each thread of a block is a fiber. A warp runs by itself until it reaches a barrier, and every
// other block runs its warps and lanes backwards, so that a missing barrier gives wrong numbers. A
// shuffle, tensor-core product or barrier that only some threads reach fails the launch. Blocks run
// one at a time, forwards or backwards, so atomics are plain operations.

#include <math.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <utility>

#include "kernel.h"

#define __global__
#define __device__
#define __shared__ static thread_local
#define __launch_bounds__(...)

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

namespace fibers {

constexpr unsigned LANES = 32, MAX_THREADS = 1024, MAX_SHARED_BYTES = 48 << 10, PAGE = 4096;
// Not a power of two, or all the stacks' tops would compete for one cache set.
constexpr unsigned STACK_BYTES = 16 * 1024 + 192;

enum Stop { AT_SHUFFLE, AT_PRODUCT, AT_BARRIER, AT_END, DIVERGED };

struct Registers {
    void *stack, *frame, *next;
};

// A lane's share of a tensor-core product.
struct Fragments {
    unsigned short a[8], b[4];
    float* sums;
};

// mma.m16n8k16, by the formulas of the PTX manual.
[[gnu::optimize("O3")]] static void multiply(const Fragments (&lanes)[LANES]) {
    auto widen = [](unsigned bits) { return __builtin_bit_cast(float, bits << 16); };
    float a[16][16], b[16][8], product[16][8] = {};
    for (unsigned lane = 0; lane < LANES; lane++) {
        unsigned group = lane >> 2, in_group = lane % 4;
        for (unsigned i = 0; i < 8; i++) {
            unsigned row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = widen(lanes[lane].a[i]);
        }
        for (unsigned i = 0; i < 4; i++) b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = widen(lanes[lane].b[i]);
    }
    for (unsigned row = 0; row < 16; row++) {
        for (unsigned k = 0; k < 16; k++) {
            for (unsigned column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
        }
    }
    for (unsigned lane = 0; lane < LANES; lane++) {
        unsigned group = lane >> 2, in_group = lane % 4;
        for (unsigned i = 0; i < 4; i++) lanes[lane].sums[i] += product[group + i / 2 * 8][in_group * 2 + (i & 1)];
    }
}

struct Block {
    Dim thread, index, size, grid;
    Stop stop;
    void (*call)(void**);
    void** arguments;
    unsigned long long offered[LANES], shuffled[LANES];
    Fragments fragments[LANES];
    char* dynamic_shared;
    Registers scheduler, threads[MAX_THREADS];
    alignas(16) char stacks[MAX_THREADS][STACK_BYTES];
};

static thread_local Block* block;

// Everything else is declared clobbered, so the compiler saves only what is live.
[[gnu::always_inline]] inline void jump(Registers* from, Registers* to) {
    asm volatile(
        "lea 1f(%%rip), %%rax; mov %%rsp, (%0); mov %%rbp, 8(%0); mov %%rax, 16(%0);"
        "mov (%1), %%rsp; mov 8(%1), %%rbp; jmp *16(%1); 1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
          "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
          "memory", "cc");
}

[[gnu::always_inline]] inline void pause(Block* b, Stop stop) {
    b->stop = stop;
    jump(&b->threads[b->thread.x], &b->scheduler);
}

static void run_thread() {
    block->call(block->arguments);
    pause(block, AT_END);
}

static Stop run_warp(Block* b, unsigned warp, bool backwards) {
    unsigned lanes = b->size.x < LANES ? b->size.x : LANES;
    for (;;) {
        Stop first = AT_END;
        for (unsigned n = 0; n < lanes; n++) {
            b->thread.x = warp * LANES + (backwards ? lanes - 1 - n : n);
            jump(&b->scheduler, &b->threads[b->thread.x]);
            if (n == 0) first = b->stop;
            if (b->stop != first) return DIVERGED;
        }
        if (first == AT_SHUFFLE) __builtin_memcpy(b->shuffled, b->offered, sizeof b->offered);
        else if (first == AT_PRODUCT) multiply(b->fragments);
        else return first;
    }
}

static bool run_block(Block* b, bool backwards) {
    for (unsigned thread = 0; thread < b->size.x; thread++) {
        b->threads[thread] = {b->stacks[thread] + STACK_BYTES - 8, nullptr, (void*)run_thread};
    }
    for (unsigned warps = (b->size.x + LANES - 1) / LANES;;) {
        Stop first = run_warp(b, backwards ? warps - 1 : 0, backwards);
        for (unsigned n = 1; n < warps; n++) {
            if (run_warp(b, backwards ? warps - 1 - n : n, backwards) != first) return false;
        }
        if (first != AT_BARRIER) return first == AT_END;
    }
}

static bool run_grid(const Kernel* kernel, Dim grid, unsigned shared_bytes, void** arguments) {
    static thread_local unsigned launches;
    static thread_local struct Owner {
        Block* block = new Block;
        // Dynamic shared memory ends at a guard page.
        char* shared = (char*)mmap(nullptr, MAX_SHARED_BYTES + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        Owner() { mprotect(shared, MAX_SHARED_BYTES, PROT_READ | PROT_WRITE); }
        ~Owner() { delete block, munmap(shared, MAX_SHARED_BYTES + PAGE); }
    } owner;
    Block* b = block = owner.block;
    b->size = {kernel->threads, 1, 1}, b->grid = grid, b->call = kernel->call, b->arguments = arguments;
    b->dynamic_shared = owner.shared + MAX_SHARED_BYTES - shared_bytes;
    bool converged = true;
    unsigned blocks = grid.x * grid.y * grid.z, turn = launches++;
    for (unsigned n = 0; n < blocks && converged; n++) {
        unsigned at = turn / 2 % 2 ? blocks - 1 - n : n;
        b->index = {at % grid.x, at / grid.x % grid.y, at / grid.x / grid.y};
        __builtin_memset(b->dynamic_shared, 0xff, shared_bytes);
        converged = run_block(b, (turn + n) % 2);
    }
    return converged;
}

template <auto function, class... Parameters, unsigned long... N>
constexpr Kernel describe(unsigned threads, std::index_sequence<N...>) {
    auto call = [](void** arguments) { function(*static_cast<Parameters*>(arguments[N])...); };
    return {threads, sizeof...(N), {sizeof(Parameters)...}, call, run_grid};
}

template <auto function, class... Parameters> constexpr Kernel describe(unsigned threads, void (*)(Parameters...)) {
    return describe<function, Parameters...>(threads, std::index_sequence_for<Parameters...>{});
}

}  // namespace fibers

#define EXPORT_KERNEL(threads, name) \
    extern "C" [[gnu::visibility("default")]] const Kernel kernel_##name = fibers::describe<name>(threads, name);

#define threadIdx (fibers::block->thread)
#define blockIdx (fibers::block->index)
#define blockDim (fibers::block->size)
#define gridDim (fibers::block->grid)

inline void __syncthreads() { fibers::pause(fibers::block, fibers::AT_BARRIER); }

template <class T> [[gnu::always_inline]] inline T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
    fibers::Block* b = fibers::block;
    unsigned lane = b->thread.x % fibers::LANES;
    __builtin_memcpy(&b->offered[lane], &value, sizeof value);
    fibers::pause(b, mask == ~0u ? fibers::AT_SHUFFLE : fibers::DIVERGED);
    __builtin_memcpy(&value, &b->shuffled[lane ^ distance], sizeof value);
    return value;
}

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) { usleep(100); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }

template <class T> T __ldg(const T* from) { return *from; }
template <class T, class U> T atomicAdd(T* to, U value) { return std::exchange(*to, *to + value); }
template <class T> T atomicMax(T* to, T value) { return std::exchange(*to, *to > value ? *to : value); }
inline unsigned atomicInc(unsigned* to, unsigned last) { return std::exchange(*to, *to >= last ? 0 : *to + 1); }

// In place of kernels/hardware.cuh.

inline uint4* dynamic_shared() { return reinterpret_cast<uint4*>(fibers::block->dynamic_shared); }

[[gnu::noinline]] inline void mma_m16n8k16(float (&sums)[4], uint4 a, unsigned b_upper, unsigned b_lower) {
    fibers::Block* block = fibers::block;
    fibers::Fragments& own = block->fragments[block->thread.x % fibers::LANES];
    unsigned b[2] = {b_upper, b_lower};
    __builtin_memcpy(own.a, &a, sizeof a);
    __builtin_memcpy(own.b, b, sizeof b);
    own.sums = sums;
    fibers::pause(block, fibers::AT_PRODUCT);
}

inline unsigned long long clock_ns() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}
