// Matrix products for up to four tokens, where reading the matrix is all the cost, each fused with
// the norm before it and the bias and activation after it. cuBLAS takes the products for more
// tokens, and the last two kernels here follow it.

// 16-byte loads of weights that a thread issues before it uses the first.
constexpr u32 LOADS_IN_FLIGHT = 8;

// `sums[r][token] = matrix[rows[r]] · inputs[token] + bias`, by one warp and in all its lanes.
template <u32 ROWS, u32 TOKENS>
__device__ void multiply_rows(const Matrix& matrix, const u32 (&rows)[ROWS], const uint4* inputs,
                              float (&sums)[ROWS][TOKENS]) {
    constexpr u32 RUN = LOADS_IN_FLIGHT / ROWS;
    const uint4* entries = reinterpret_cast<const uint4*>(matrix.entries);
    u32 loads = matrix.stride / 8;
    for (u32 first = lane_index(); first < loads; first += RUN * WARP) {
        uint4 weights[RUN][ROWS];
#pragma unroll
        for (u32 n = 0; n < RUN; n++) {
            u32 at = first + n * WARP;
#pragma unroll
            for (u32 r = 0; r < ROWS; r++) {
                weights[n][r] = at < loads ? __ldg(entries + u64(rows[r]) * loads + at) : uint4{};
            }
        }
#pragma unroll
        for (u32 n = 0; n < RUN; n++) {
            // Past the row's end the weights are zero. A branch here would hold their loads back.
            u32 at = min(first + n * WARP, loads - 1);
#pragma unroll
            for (u32 token = 0; token < TOKENS; token++) {
                uint4 input = inputs[token * loads + at];
#pragma unroll
                for (u32 r = 0; r < ROWS; r++) sums[r][token] = add_products(sums[r][token], weights[n][r], input);
            }
        }
    }
#pragma unroll
    for (u32 r = 0; r < ROWS; r++) {
        float bias = matrix.bias ? matrix.bias[rows[r]] : 0.0f;
#pragma unroll
        for (u32 token = 0; token < TOKENS; token++) sums[r][token] = reduce_lanes<WARP>(sums[r][token], Sum{}) + bias;
    }
}

// Every block norms the tokens for itself, which is far less to read than its share of the matrix.
template <u32 TOKENS> __device__ const uint4* norm_into_shared(const Norm& norm) {
    add_and_norm<TOKENS>(norm, 0, blockIdx.x == 0, reinterpret_cast<bf16*>(dynamic_shared()));
    __syncthreads();
    return dynamic_shared();
}

__device__ inline u32 warp_in_grid() { return blockIdx.x * (blockDim.x / WARP) + warp_index(); }

__device__ inline u32 warps_in_grid() { return gridDim.x * (blockDim.x / WARP); }

// `out[token] = matrix · rms_norm(stream[token])`. Warps take pairs of rows in turn.
template <u32 TOKENS> __device__ void project(Stamp stamp, Norm norm, Matrix matrix, float* out, u32 out_stride) {
    record(stamp);
    const uint4* inputs = norm_into_shared<TOKENS>(norm);
    for (u32 row = 2 * warp_in_grid(); row < matrix.rows; row += 2 * warps_in_grid()) {
        u32 rows[2] = {row, min(row + 1, matrix.rows - 1)};
        float sums[2][TOKENS] = {};
        multiply_rows(matrix, rows, inputs, sums);
        if (lane_index() != 0) continue;
#pragma unroll
        for (u32 token = 0; token < TOKENS; token++) {
            out[token * out_stride + rows[0]] = sums[0][token];
            out[token * out_stride + rows[1]] = sums[1][token];
        }
    }
}

// `mixed[token] = silu(gate · n) ⊙ (up · n)`, where `n = rms_norm(stream[token])`, padded with zeros
// to `width`. The matrix holds the gate's rows, then the up's. Warps take a row of each in turn.
template <u32 TOKENS> __device__ void project_gated(Stamp stamp, Norm norm, Matrix matrix, bf16* mixed, u32 width) {
    record(stamp);
    const uint4* inputs = norm_into_shared<TOKENS>(norm);
    u32 intermediate = matrix.rows / 2;
    for (u32 i = warp_in_grid(); i < width; i += warps_in_grid()) {
        u32 rows[2] = {i, intermediate + i};
        float sums[2][TOKENS] = {};
        if (i < intermediate) multiply_rows(matrix, rows, inputs, sums);
        if (lane_index() != 0) continue;
#pragma unroll
        for (u32 token = 0; token < TOKENS; token++) {
            mixed[token * width + i] = narrow(silu(sums[0][token]) * sums[1][token]);
        }
    }
}

// `branch[token] = matrix · mixed[token]`. These matrices have few rows, so each has its own warp.
template <u32 TOKENS> __device__ void project_back(Matrix matrix, const uint4* mixed, float* branch) {
    u32 rows[1] = {warp_in_grid()};
    if (rows[0] >= matrix.rows) return;
    float sums[1][TOKENS] = {};
    multiply_rows(matrix, rows, mixed, sums);
    if (lane_index() != 0) return;
#pragma unroll
    for (u32 token = 0; token < TOKENS; token++) branch[token * matrix.rows + rows[0]] = sums[0][token];
}

KERNEL(WIDE_BLOCK) project_1(Stamp s, Norm n, Matrix m, float* out, u32 stride) { project<1>(s, n, m, out, stride); }
KERNEL(WIDE_BLOCK) project_2(Stamp s, Norm n, Matrix m, float* out, u32 stride) { project<2>(s, n, m, out, stride); }
KERNEL(WIDE_BLOCK) project_4(Stamp s, Norm n, Matrix m, float* out, u32 stride) { project<4>(s, n, m, out, stride); }

KERNEL(WIDE_BLOCK) project_gated_1(Stamp s, Norm n, Matrix m, bf16* out, u32 w) { project_gated<1>(s, n, m, out, w); }
KERNEL(WIDE_BLOCK) project_gated_2(Stamp s, Norm n, Matrix m, bf16* out, u32 w) { project_gated<2>(s, n, m, out, w); }
KERNEL(WIDE_BLOCK) project_gated_4(Stamp s, Norm n, Matrix m, bf16* out, u32 w) { project_gated<4>(s, n, m, out, w); }

KERNEL(BLOCK) project_back_1(Matrix m, const uint4* mixed, float* branch) { project_back<1>(m, mixed, branch); }
KERNEL(BLOCK) project_back_2(Matrix m, const uint4* mixed, float* branch) { project_back<2>(m, mixed, branch); }
KERNEL(BLOCK) project_back_4(Matrix m, const uint4* mixed, float* branch) { project_back<4>(m, mixed, branch); }

// Blocks are (token, part of its row), here and below.
KERNEL(WIDE_BLOCK) add_bias(Matrix matrix, float* out) {
    u32 i = blockIdx.y * WIDE_BLOCK + threadIdx.x;
    if (i < matrix.rows) out[u64(blockIdx.x) * matrix.rows + i] += matrix.bias[i];
}

// A token's `projected` holds its gates, then its ups. Its `mixed` is padded with zeros to `width`.
KERNEL(WIDE_BLOCK) swiglu(const float* projected, u32 intermediate, bf16* mixed, u32 width) {
    u32 i = blockIdx.y * WIDE_BLOCK + threadIdx.x;
    if (i >= width) return;
    projected += u64(blockIdx.x) * 2 * intermediate;
    float value = i < intermediate ? silu(projected[i]) * projected[intermediate + i] : 0.0f;
    mixed[u64(blockIdx.x) * width + i] = narrow(value);
}
