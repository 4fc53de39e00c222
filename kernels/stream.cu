// The residual stream: embedding and norms. The stream and `branch` are f32; what a matrix
// multiplies is bf16.

// A block for each token. Opens the step, and leaves each token's id in `inputs`.
KERNEL(WIDE_BLOCK) embed(Stamp stamp, const Batch* batch, volatile u32* step_number, const SampledToken* previous,
                         Matrix table, float scale, u32 first_id, u32* inputs, float* stream, float* branch) {
    record(stamp);
    u64 token = blockIdx.x;
    u32 id = NONE;
    if (token < batch->tokens.count) {
        InputToken input = batch->get(batch->tokens, token);
        id = input.carried == NONE ? input.id : previous[input.carried].id;
    }
    if (threadIdx.x == 0) inputs[token] = id;
    if (is_first_thread()) *step_number = batch->number;

    u32 hidden = table.stride;
    bool is_held = id >= first_id && id - first_id < table.rows;
    for (u32 i = threadIdx.x; i < hidden; i += WIDE_BLOCK) {
        stream[token * hidden + i] = 0.0f;
        branch[token * hidden + i] = is_held ? scale * widen(table.entries[u64(id - first_id) * hidden + i]) : 0.0f;
    }
}

// `next_stream = stream + branch`, and the RMS norm of that. The sum goes to a second buffer,
// because other blocks may still be reading the first.
struct Norm {
    const float4 *stream, *branch, *weight;
    float4* next_stream;      // Null before the head.
    const Batch* samples_of;  // Before the head, where a row is a sample's token. Else null.
    u32 hidden;

    __device__ u32 token_of(u32 row) const {
        if (!samples_of) return row;
        return row < samples_of->samples.count ? samples_of->get(samples_of->samples, row).token : 0;
    }
};

// Norms `ROWS` rows from `first_row` into `normed`. One block for each row has `writes_stream`.
template <u32 ROWS> __device__ void add_and_norm(const Norm& norm, u32 first_row, bool writes_stream, bf16* normed) {
    u32 quads = norm.hidden / 4;
    u64 starts[ROWS];
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) starts[row] = u64(norm.token_of(first_row + row)) * quads;
    auto sum = [&](u64 at) { return blend(1.0f, __ldg(norm.stream + at), 1.0f, __ldg(norm.branch + at)); };

    float squares[ROWS] = {};
    for (u32 quad = threadIdx.x; quad < quads; quad += WIDE_BLOCK) {
#pragma unroll
        for (u32 row = 0; row < ROWS; row++) {
            float4 value = sum(starts[row] + quad);
            squares[row] += dot(value, value);
        }
    }
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) {
        float scale = rsqrtf(reduce_block<WIDE_BLOCK>(squares[row], Sum{}) / norm.hidden + EPS);
        for (u32 quad = threadIdx.x; quad < quads; quad += WIDE_BLOCK) {
            float4 value = sum(starts[row] + quad);
            float4 weight = __ldg(norm.weight + quad);
            if (writes_stream && norm.next_stream) norm.next_stream[starts[row] + quad] = value;
            reinterpret_cast<uint2*>(normed)[row * quads + quad] = {
                narrow_pair(value.x * scale * weight.x, value.y * scale * weight.y),
                narrow_pair(value.z * scale * weight.z, value.w * scale * weight.w)};
        }
    }
}

// A block for each row.
KERNEL(WIDE_BLOCK) rms_norm(Stamp stamp, Norm norm, bf16* normed) {
    record(stamp);
    add_and_norm<1>(norm, blockIdx.x, true, normed + u64(blockIdx.x) * norm.hidden);
}
