// A stand-in for cuBLAS: cublasGemmEx as its manual defines it, for Aᵀ B from bf16 to f32.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "driver.h"

struct Handle {
    Stream* stream;
    bool has_workspace;
};

enum Status { OK = 0, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum { AS_IT_IS = 0, TRANSPOSED = 1, F32 = 0, BF16 = 14, COMPUTE_F32 = 68 };

static float widen(uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); }

[[gnu::target_clones("avx2", "default")]] static float dot(const uint16_t* a, const float* b, int count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < count; i++) sum += widen(a[i]) * b[i];
    return sum;
}

extern "C" {

Status cublasGetProperty(int property, int* value) { return *value = property == 0 ? 13 : 0, OK; }
const char* cublasGetStatusName(Status) { return "reported by the stand-in cuBLAS"; }
Status cublasCreate_v2(Handle** handle) { return disturb_captures(), *handle = new Handle{}, OK; }
Status cublasDestroy_v2(Handle* handle) { return disturb_captures(), delete handle, OK; }
Status cublasSetStream_v2(Handle* handle, Stream* stream) { return *handle = {stream, false}, OK; }

Status cublasSetWorkspace_v2(Handle* handle, void* start, size_t bytes) {
    handle->has_workspace = is_allocated(start, bytes) && uintptr_t(start) % 256 == 0;
    return handle->has_workspace ? OK : INVALID_VALUE;
}

// Column-major: C is m × n, A is k × m and B is k × n.
Status cublasGemmEx(Handle* handle, int a_form, int b_form, int m, int n, int k, const float* alpha, const uint16_t* a,
                    int a_type, int lda, const uint16_t* b, int b_type, int ldb, const float* beta, float* c,
                    int c_type, int ldc, int compute_type, int) {
    bool is_known = a_form == TRANSPOSED && b_form == AS_IT_IS && a_type == BF16 && b_type == BF16 && c_type == F32 &&
                    compute_type == COMPUTE_F32 && *alpha == 1 && *beta == 0 && handle->has_workspace;
    if (!is_known) return NOT_SUPPORTED;
    bool fits = lda >= k && ldb >= k && ldc >= m && is_allocated(a, 2 * (size_t(m - 1) * lda + k)) &&
                is_allocated(b, 2 * (size_t(n - 1) * ldb + k)) && is_allocated(c, 4 * (size_t(n - 1) * ldc + m));
    if (!fits) return INVALID_VALUE;

    auto multiply = [=] {
        std::vector<float> column(k);
        for (size_t j = 0; j < size_t(n); j++) {
            std::transform(b + j * ldb, b + j * ldb + k, column.begin(), widen);
            // Start-up trials and padding are zeros, and would be most of the work.
            bool is_zero = std::count(column.begin(), column.end(), 0.0f) == k;
            for (size_t i = 0; i < size_t(m); i++) c[j * ldc + i] = is_zero ? 0 : dot(a + i * lda, column.data(), k);
        }
    };
    return enqueue(handle->stream, multiply) ? OK : EXECUTION_FAILED;
}
}
