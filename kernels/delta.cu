// Gated DeltaNet. A decode step runs one fused kernel from the projection to the normed output, and a prefill step runs
// one kernel for each phase. Both use the device functions at the top of this file.
//
// Every value head convolves its own copy of the query and key that it shares, and keeps its own
// history of them. So no block reads what another writes.

constexpr u32 HEAD_CHANNELS = 2 * KEY_DIM + VALUE_DIM;

// What one token gives one value head.
struct alignas(16) HeadInput {
    float channels[HEAD_CHANNELS];  // The query, the key and the value.
    float strength, decay;
};
static_assert(sizeof(HeadInput) == 4 * HEAD_INPUT_FLOATS);

struct DeltaNet {
    const Batch* batch;
    const float* projected;
    const float *conv_weights, *decay_rate, *dt_bias, *norm_weight;
    float* histories;  // [slot][head][age, oldest first][channel of the head]
    float4* states;    // [slot][head][quad][column][lane of the column]
    u32 key_heads, value_heads;

    __device__ u32 channels() const { return 2 * key_heads * KEY_DIM + value_heads * VALUE_DIM; }

    // Where a head's channel `i` is among them all.
    __device__ u32 channel(u32 head, u32 i) const {
        if (i >= 2 * KEY_DIM) return 2 * key_heads * KEY_DIM + head * VALUE_DIM + i - 2 * KEY_DIM;
        return (i / KEY_DIM * key_heads + head / (value_heads / key_heads)) * KEY_DIM + i % KEY_DIM;
    }

    // A token's projection: the channels, then `z`, `b` and `a`.
    __device__ const float* inputs(u64 token) const {
        return projected + token * (channels() + value_heads * (VALUE_DIM + 2));
    }
    __device__ const float* z(u32 token, u32 head) const { return inputs(token) + channels() + head * VALUE_DIM; }
    __device__ float b(u32 token, u32 head) const { return z(token, value_heads)[head]; }
    __device__ float a(u32 token, u32 head) const { return b(token, value_heads + head); }
};

// The causal convolution of one channel. `input(tap)` is the last tap's for the current token.
template <class Input> __device__ float convolve(const DeltaNet& layer, u32 channel, Input input) {
    float sum = 0.0f;
#pragma unroll
    for (u32 tap = 0; tap < TAPS; tap++) {
        sum += __ldg(layer.conv_weights + tap * layer.channels() + channel) * input(tap);
    }
    return silu(sum);
}

// Convolves the tokens of one row that need the history of a head's channel `i`. It passes the outputs of the first
// TAPS − 1 tokens to `store`, and saves the history at the end of each segment.
template <class Store>
__device__ void convolve_with_history(const DeltaNet& layer, Table<Segment> segments, u32 head, u32 i, Store store) {
    constexpr u32 PAST = TAPS - 1;
    auto history = [&](u64 slot, u32 age) -> float& {
        return layer.histories[((slot * layer.value_heads + head) * PAST + age) * HEAD_CHANNELS + i];
    };
    u32 channel = layer.channel(head, i);
    Segment first = layer.batch->get(segments, 0);
    float window[TAPS];
#pragma unroll
    for (u32 age = 0; age < PAST; age++) window[age] = first.from == NONE ? 0.0f : history(first.from, age);

    for (u32 n = 0; n < segments.count; n++) {
        Segment segment = layer.batch->get(segments, n);
        for (u32 token = segment.start; token < segment.end; token++) {
            bool needs_history = token < first.start + PAST;
            if (!needs_history) token = max(token, segment.end - PAST);
            window[PAST] = layer.inputs(token)[channel];
            if (needs_history) store(token, convolve(layer, channel, [&](u32 tap) { return window[tap]; }));
#pragma unroll
            for (u32 age = 0; age < PAST; age++) window[age] = window[age + 1];
        }
#pragma unroll
        for (u32 age = 0; age < PAST; age++) history(segment.to, age) = window[age];
    }
}

__device__ inline void scale_to_length(float* vector, float length) {
    float squares = 0.0f;
    for (u32 i = lane_index(); i < KEY_DIM; i += WARP) squares += vector[i] * vector[i];
    float scale = length * rsqrtf(reduce_lanes<WARP>(squares, Sum{}) + 1e-6f);
    for (u32 i = lane_index(); i < KEY_DIM; i += WARP) vector[i] *= scale;
}

// Scales the query and the key, and finds the write strength and the decay. By one warp.
__device__ inline void apply_gates(const DeltaNet& layer, u32 token, u32 head, HeadInput& input) {
    float a = layer.a(token, head) + layer.dt_bias[head];
    float decay = expf(-layer.decay_rate[head] * (a > 20.0f ? a : log1pf(expf(a))));
    float strength = sigmoid(layer.b(token, head));
    scale_to_length(input.channels, rsqrtf(float(KEY_DIM)));
    scale_to_length(input.channels + KEY_DIM, 1.0f);
    if (lane_index() != 0) return;
    input.strength = strength;
    input.decay = decay;
}

// A head's state has a column of KEY_DIM entries for each entry of its value, and the columns evolve
// independently. COLUMN_LANES lanes share one, and take its float4s in turn. This is a lane's part.
struct StateColumn {
    static constexpr u32 QUADS = KEY_DIM / (4 * COLUMN_LANES);
    u32 head, column, lane;
    float4 state[QUADS];

    __device__ float4& stored(const DeltaNet& layer, u64 slot, u32 quad) const {
        float4* of_head = layer.states + (slot * layer.value_heads + head) * QUADS * VALUE_DIM * COLUMN_LANES;
        return of_head[(quad * VALUE_DIM + column) * COLUMN_LANES + lane];
    }

    __device__ void load(const DeltaNet& layer, u32 slot) {
#pragma unroll
        for (u32 quad = 0; quad < QUADS; quad++) state[quad] = slot == NONE ? float4{} : stored(layer, slot, quad);
    }

    __device__ void save(const DeltaNet& layer, u32 slot) const {
#pragma unroll
        for (u32 quad = 0; quad < QUADS; quad++) stored(layer, slot, quad) = state[quad];
    }

    // Takes in one token, and returns its output. The whole warp must call it.
    __device__ float advance(const HeadInput& input) {
        const float4* query = reinterpret_cast<const float4*>(input.channels) + lane;
        const float4* key = query + KEY_DIM / 4;
        float recalled = 0.0f;
#pragma unroll
        for (u32 quad = 0; quad < QUADS; quad++) recalled += dot(state[quad], key[quad * COLUMN_LANES]);
        recalled = input.decay * reduce_lanes<COLUMN_LANES>(recalled, Sum{});
        float correction = input.strength * (input.channels[2 * KEY_DIM + column] - recalled);
        float output = 0.0f;
#pragma unroll
        for (u32 quad = 0; quad < QUADS; quad++) {
            state[quad] = blend(input.decay, state[quad], correction, key[quad * COLUMN_LANES]);
            output += dot(state[quad], query[quad * COLUMN_LANES]);
        }
        return reduce_lanes<COLUMN_LANES>(output, Sum{});
    }
};

// A head's part of `mixed = rms_norm(outputs) ⊙ silu(z)`, by one warp.
__device__ inline void norm_outputs(const DeltaNet& layer, u64 token, u32 head, const float* outputs, bf16* mixed) {
    float squares = 0.0f;
    for (u32 i = lane_index(); i < VALUE_DIM; i += WARP) squares += outputs[i] * outputs[i];
    float scale = rsqrtf(reduce_lanes<WARP>(squares, Sum{}) / VALUE_DIM + EPS);
    const float* z = layer.z(token, head);
    mixed += (token * layer.value_heads + head) * VALUE_DIM;
#pragma unroll
    for (u32 i = lane_index(); i < VALUE_DIM; i += WARP) {
        mixed[i] = narrow(outputs[i] * scale * __ldg(layer.norm_weight + i) * silu(__ldg(z + i)));
    }
}

// Blocks are (row of one token, head). The first block reads the clock between the phases, but for
// the end of the recurrence, which is the last block's: in a large batch blocks run in many waves.
KERNEL(HEAD_BLOCK) delta_decode(Stamp conv, Stamp gate, Stamp recurrent, Stamp out, DeltaNet layer, bf16* mixed) {
    record(conv);
    const Batch* batch = layer.batch;
    u32 token = blockIdx.x;
    u32 head = blockIdx.y;
    if (token >= batch->rows.count) return;
    Table<Segment> segments = batch->get(batch->rows, token);
    __shared__ HeadInput input;
    __shared__ float outputs[VALUE_DIM];

    // The state is loaded first, so that the load overlaps with the next two phases.
    StateColumn own = {head, threadIdx.x / COLUMN_LANES, threadIdx.x % COLUMN_LANES};
    own.load(layer, batch->get(segments, 0).from);
    for (u32 i = threadIdx.x; i < HEAD_CHANNELS; i += HEAD_BLOCK) {
        convolve_with_history(layer, segments, head, i, [&](u32, float value) { input.channels[i] = value; });
    }
    __syncthreads();

    record(gate);
    if (warp_index() == 0) apply_gates(layer, token, head, input);
    __syncthreads();

    record(recurrent);
    float output = own.advance(input);
    if (own.lane == 0) outputs[own.column] = output;
    for (u32 n = 0; n < segments.count; n++) own.save(layer, batch->get(segments, n).to);
    __syncthreads();

    record_last(out);
    if (warp_index() == 0) norm_outputs(layer, token, head, outputs, mixed);
}

// Blocks are (piece of work, part of the heads' channels). There is a piece for each row, for what
// needs its history, and then one for each run of CONV_RUN tokens. `inputs` is [token][head].
KERNEL(BLOCK) delta_conv(Stamp stamp, DeltaNet layer, HeadInput* inputs) {
    record(stamp);
    const Batch* batch = layer.batch;
    u32 head = (blockIdx.y * BLOCK + threadIdx.x) / HEAD_CHANNELS;
    u32 i = (blockIdx.y * BLOCK + threadIdx.x) % HEAD_CHANNELS;
    if (head >= layer.value_heads) return;
    auto store = [&](u64 token, float value) { inputs[token * layer.value_heads + head].channels[i] = value; };
    if (blockIdx.x < batch->rows.count) {
        convolve_with_history(layer, batch->get(batch->rows, blockIdx.x), head, i, store);
        return;
    }

    u32 channel = layer.channel(head, i);
    u32 start = (blockIdx.x - batch->rows.count) * CONV_RUN;
    for (u32 token = start; token < min(start + CONV_RUN, batch->tokens.count); token++) {
        if (token < batch->get(batch->tokens, token).row_start + TAPS - 1) continue;
        auto input = [&](u32 tap) { return layer.inputs(token + tap - (TAPS - 1))[channel]; };
        store(token, convolve(layer, channel, input));
    }
}

// A warp for each (token, head).
KERNEL(WARP) delta_gate(Stamp stamp, DeltaNet layer, HeadInput* inputs) {
    record(stamp);
    if (blockIdx.x >= layer.batch->tokens.count) return;
    apply_gates(layer, blockIdx.x, blockIdx.y, inputs[u64(blockIdx.x) * layer.value_heads + blockIdx.y]);
}

// Blocks are (row, STATE_BLOCK / COLUMN_LANES columns of a head). A block copies the inputs of
// several tokens to shared memory at a time, so that no token waits for device memory by itself.
KERNEL(STATE_BLOCK) delta_recur(Stamp stamp, DeltaNet layer, const HeadInput* __restrict__ inputs, float* outputs) {
    constexpr u32 STAGED_TOKENS = 12;
    constexpr u32 INPUT_QUADS = HEAD_INPUT_FLOATS / 4;
    __shared__ HeadInput staged[STAGED_TOKENS];
    record(stamp);
    const Batch* batch = layer.batch;
    if (blockIdx.x >= batch->rows.count) return;
    Table<Segment> segments = batch->get(batch->rows, blockIdx.x);
    u32 column = (blockIdx.y * STATE_BLOCK + threadIdx.x) / COLUMN_LANES;
    StateColumn own = {column / VALUE_DIM, column % VALUE_DIM, threadIdx.x % COLUMN_LANES};
    own.load(layer, batch->get(segments, 0).from);

    for (u32 n = 0; n < segments.count; n++) {
        Segment segment = batch->get(segments, n);
        for (u32 start = segment.start; start < segment.end; start += STAGED_TOKENS) {
            u32 count = min(STAGED_TOKENS, segment.end - start);
            __syncthreads();  // The previous tokens may still be in use.
#pragma unroll 8
            for (u32 at = threadIdx.x; at < count * INPUT_QUADS; at += STATE_BLOCK) {
                const HeadInput* input = inputs + u64(start + at / INPUT_QUADS) * layer.value_heads + own.head;
                reinterpret_cast<float4*>(staged)[at] = reinterpret_cast<const float4*>(input)[at % INPUT_QUADS];
            }
            __syncthreads();
            for (u32 token = 0; token < count; token++) {
                float output = own.advance(staged[token]);
                if (own.lane == 0) outputs[u64(start + token) * layer.value_heads * VALUE_DIM + column] = output;
            }
        }
        own.save(layer, segment.to);
    }
}

// A warp for each (token, head).
KERNEL(WARP) delta_norm(Stamp stamp, DeltaNet layer, const float* outputs, bf16* mixed) {
    record(stamp);
    u64 token = blockIdx.x;
    if (token >= layer.batch->tokens.count) return;
    norm_outputs(layer, token, blockIdx.y, outputs + (token * layer.value_heads + blockIdx.y) * VALUE_DIM, mixed);
}
