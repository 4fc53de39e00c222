// Collectives between ranks that share a device, which NCCL refuses. For each piece of a message,
// every rank posts its part, waits for the others, and reads all the parts. Only `barrier` waits, on one
// thread, so a waiting rank never keeps the others off the card.

struct Mailbox {
    // The number of barriers that each rank has reached. Its parity picks the buffer: a rank can write the next round
    // while others still read the last, but it cannot get further ahead than that.
    u32 rounds[RANKS];
    float sides[2][RANKS][EXCHANGE_PIECE];
};

// In host memory.
struct Signals {
    u32 aborted;  // Set by the host.
    u32 gave_up;  // Set by the first wait that ends without the others. Results are void from then.
};

KERNEL(BLOCK) post_part(Mailbox* mailbox, u32 rank, const float* part, u32 count) {
    u32 i = blockIdx.x * BLOCK + threadIdx.x;
    if (i < count) mailbox->sides[(mailbox->rounds[rank] + 1) % 2][rank][i] = part[i];
}

KERNEL(1) barrier(volatile Mailbox* mailbox, u32 rank, volatile Signals* signals, u64 timeout_ns) {
    u32 round = mailbox->rounds[rank] + 1;
    __threadfence();
    mailbox->rounds[rank] = round;
    u64 started = clock_ns();
    for (u32 other = 0; other < RANKS; other++) {
        while (int(mailbox->rounds[other] - round) < 0) {
            if (signals->aborted || signals->gave_up || clock_ns() - started > timeout_ns) {
                signals->gave_up = 1;
                __threadfence_system();
                return;
            }
            __nanosleep(100);
        }
    }
    __threadfence();
}

// Sums the parts in rank order, so that every rank gets the same bits.
KERNEL(BLOCK) sum_parts(const Mailbox* mailbox, u32 rank, float* sums, u32 count) {
    u32 i = blockIdx.x * BLOCK + threadIdx.x;
    if (i >= count) return;
    float sum = 0.0f;
    for (u32 other = 0; other < RANKS; other++) sum += mailbox->sides[mailbox->rounds[rank] % 2][other][i];
    sums[i] = sum;
}

KERNEL(BLOCK) copy_parts(const Mailbox* mailbox, u32 rank, float* parts, u32 count, u64 stride) {
    u32 i = blockIdx.x * BLOCK + threadIdx.x;
    if (i >= count) return;
    u32 side = mailbox->rounds[rank] % 2;
    for (u32 other = 0; other < RANKS; other++) parts[other * stride + i] = mailbox->sides[side][other][i];
}
