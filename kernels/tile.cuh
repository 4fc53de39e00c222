// 16 × 16 matrices that a warp holds and the tensor cores multiply.
//
// A lane has eight entries, in rows `lane / 4` and 8 below it, and in columns `2 (lane % 4)`, the
// next, and the two 8 to their right. In order: left before right, upper before lower, by column.

constexpr u32 TILE = 16;
// The lanes that share a row.
constexpr u32 ROW_LANES = 4;

// Which of the lane's two rows has its entry `n`.
__device__ constexpr u32 half_of(u32 n) { return n / 2 % 2; }

__device__ inline u32 tile_row(u32 half) { return lane_index() / ROW_LANES + 8 * half; }

__device__ inline u32 tile_column(u32 n) { return lane_index() % ROW_LANES * 2 + n % 2 + n / 4 * 8; }

// In memory, in bf16, so that a lane's entries are one 16-byte load.
struct Tile {
    uint4 of_lane[WARP];

    __device__ void set(u32 row, u32 column, float value) {
        u32 lane = row % 8 * ROW_LANES + column % 8 / 2;
        u32 n = column / 8 * 4 + row / 8 * 2 + column % 2;
        reinterpret_cast<bf16*>(of_lane + lane)[n] = narrow(value);
    }

    __device__ uint4 load() const { return of_lane[lane_index()]; }
};

// Zeroes the columns from `count` on.
__device__ inline uint4 keep_columns(uint4 tile, u32 count) {
    auto mask = [&](u32 n) {
        return (tile_column(n) < count ? 0xffff : 0) | (tile_column(n + 1) < count ? 0xffff0000 : 0);
    };
    return {tile.x & mask(0), tile.y & mask(2), tile.z & mask(4), tile.w & mask(6)};
}

// A lane's entries of a tile in f32.
struct Accumulator {
    float left[4], right[4];

    __device__ float& operator[](u32 n) { return n < 4 ? left[n] : right[n - 4]; }

    // Adds `a bᵀ`. The whole warp must call it.
    __device__ void add_product(uint4 a, uint4 b) {
        mma_m16n8k16(left, a, b.x, b.z);
        mma_m16n8k16(right, a, b.y, b.w);
    }

    __device__ uint4 narrowed() const {
        return {narrow_pair(left[0], left[1]), narrow_pair(left[2], left[3]), narrow_pair(right[0], right[1]),
                narrow_pair(right[2], right[3])};
    }
};
