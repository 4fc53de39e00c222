// A step as the kernels read it: one block of words, laid out by src/backend/cuda/pass/batch.rs.
//
// Grids are padded, so that one graph serves several batch sizes. The counts here are the true
// ones. Padding touches no cache, state or result, and its rows of the workspace may hold anything.

template <class T> struct Table {
    u32 offset;  // In words.
    u32 count;
};

struct InputToken {
    u32 id;
    u32 carried;  // The previous step's choice that replaces `id`, or NONE.
    u32 position;
    u32 row_start;  // The first token of its row.
    Table<u32> pages;
};

// Tokens `start..end` take the recurrent state from slot `from` (NONE for zero) to slot `to`. Each
// of a row's segments starts from the slot that the one before it ends in.
struct Segment {
    u32 start, end, from, to;
};

// A block's share of attention: the queries of `tokens` neighbouring tokens, which lie in one page,
// against some pages of their context. It is number `index` of the `count` splits for those queries.
struct Split {
    u32 first_token, tokens;
    u32 first_page, end_page;
    u32 index, count;
    u32 first_partial;  // Where those splits leave their results, if there are several.
};

struct Bias {
    u32 id;
    float amount;
};

struct Seen {
    u32 id, generated;
};

struct Sample {
    u32 token;     // The input whose logits are sampled.
    u32 logprobs;  // How many alternatives, or NONE.
    u32 top_k;
    float temperature;  // 0 for greedy.
    float top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty, draw;
    Table<Bias> biases;  // Among the adjustments, as `seen` is. Each has an id at most once.
    Table<Seen> seen;
    Table<u32> allowed;  // Likewise: a bit for each token that may be chosen. If it is empty, all may.
};

struct Batch {
    // The lists that can be as long as the vocabulary, in a buffer that moves when it grows.
    const u32* adjustments;
    u64 number;
    Table<InputToken> tokens;
    Table<Table<Segment>> rows;
    Table<Split> splits;
    Table<Sample> samples;

    template <class T> __device__ T get(Table<T> table, u32 index) const {
        return reinterpret_cast<const T*>(reinterpret_cast<const u32*>(this) + table.offset)[index];
    }

    template <class T> __device__ T get_adjustment(Table<T> table, u32 index) const {
        return reinterpret_cast<const T*>(adjustments + table.offset)[index];
    }
};

// The result for one sample.
struct SampledToken {
    u32 id;  // NONE if the logits were not finite.
    float logprob;
    u32 top_ids[MAX_LOGPROBS];
    float top_logprobs[MAX_LOGPROBS];
};
