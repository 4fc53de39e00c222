// A stand-in for NCCL's non-blocking communicators. Like the real one, it finishes each call some
// time after it has returned, and refuses another until then. An abort releases only its own rank's
// operations, and returns only when no graph holds one of them.

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "driver.h"

enum Status { OK = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, IN_PROGRESS = 7 };
enum { FLOAT32 = 7, SUM = 0 };

using Parts = std::vector<std::vector<float>>;

struct Clique {
    std::mutex mutex;
    std::condition_variable changed;
    std::set<int> devices;
    size_t posted = 0;
    Parts sides[2];
};

struct Rank {
    std::shared_ptr<Clique> clique;
    size_t rank, ranks;
    int device;
    size_t rounds = 0;
    bool aborted = false;

    // Every rank's part, or null once aborted.
    const Parts* exchange(const float* part, size_t count) {
        std::unique_lock lock(clique->mutex);
        if (aborted) return nullptr;
        Parts& side = clique->sides[++rounds % 2];
        side[rank].assign(part, part + count);
        clique->posted++;
        clique->changed.notify_all();
        clique->changed.wait(lock, [&] { return aborted || clique->posted >= rounds * ranks; });
        return aborted ? nullptr : &side;
    }
};

struct Communicator {
    std::shared_ptr<Rank> rank;
    // Finishes the last call, and returns its status.
    std::function<Status()> unfinished;
};

struct UniqueId {
    size_t number;
    char rest[120];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

struct Link {
    std::atomic<Status> error;
    std::atomic<bool> is_stalled;
    std::atomic<size_t> aborts_under_way, starts_during_aborts;
};

static Link links[64];

template <class Finish>
static Status collective(Communicator* self, const float* part, size_t count, Stream* stream, Finish finish) {
    auto rank = self->rank;
    bool is_valid = !self->unfinished && device_of(stream) == rank->device && is_allocated(part, 4 * count);
    if (!is_valid) return INVALID_ARGUMENT;
    auto work = [=] {
        if (const Parts* parts = rank->exchange(part, count)) finish(*parts);
    };
    self->unfinished = [=, polls = 0]() mutable {
        if (links[rank->device].is_stalled || polls++ == 0) return IN_PROGRESS;
        return enqueue(stream, work) ? OK : INVALID_USAGE;
    };
    return IN_PROGRESS;
}

extern "C" {

// For the tests. An error is reported once, and a stalled link finishes no call.
void stand_in_break_link(int device, Status status) { links[device].error = status; }
void stand_in_stall_link(int device, int is_stalled) { links[device].is_stalled = is_stalled; }
size_t stand_in_starts_during_aborts(int device) { return links[device].starts_during_aborts; }

Status ncclGetVersion(int* version) { return *version = 22800, OK; }
const char* ncclGetErrorString(Status) { return "reported by the stand-in"; }

Status ncclGetUniqueId(UniqueId* id) {
    static std::atomic<size_t> issued;
    return id->number = ++issued, OK;
}

Status ncclCommGetAsyncError(Communicator* self, Status* status) {
    *status = links[self->rank->device].error.exchange(OK);
    if (*status == OK && self->unfinished && (*status = self->unfinished()) != IN_PROGRESS) self->unfinished = nullptr;
    return OK;
}

Status ncclCommInitRankConfig(Communicator** self, int count, UniqueId id, int rank, const Config* config) {
    bool is_valid = config->magic == 0xcafebeef && config->size >= sizeof(Config) && config->version >= 21400;
    if (!is_valid || config->blocking) return INVALID_ARGUMENT;
    static std::mutex mutex;
    static auto& cliques = *new std::map<size_t, std::shared_ptr<Clique>>;
    std::unique_lock lock(mutex);
    auto clique = cliques.try_emplace(id.number, std::make_shared<Clique>()).first->second;
    std::unique_lock clique_lock(clique->mutex);
    size_t ranks = count;
    int device = current_device();
    if (!clique->devices.insert(device).second) return INVALID_USAGE;
    if (clique->devices.size() == ranks) cliques.erase(id.number);
    for (Parts& side : clique->sides) side.resize(ranks);
    links[device].starts_during_aborts += links[device].aborts_under_way;

    auto wait_for_all = [=] {
        std::unique_lock lock(clique->mutex);
        return clique->devices.size() == ranks ? OK : IN_PROGRESS;
    };
    *self = new Communicator{std::shared_ptr<Rank>(new Rank{clique, size_t(rank), ranks, device}), wait_for_all};
    return IN_PROGRESS;
}

Status ncclCommAbort(Communicator* self) {
    if (!self) return OK;
    Link& link = links[self->rank->device];
    link.aborts_under_way++;
    self->unfinished = nullptr;
    std::unique_lock lock(self->rank->clique->mutex);
    self->rank->aborted = true;
    self->rank->clique->changed.notify_all();
    lock.unlock();
    while (self->rank.use_count() > 1) usleep(1000);
    // The real one takes far longer to free its memory.
    usleep(200'000);
    link.aborts_under_way--;
    return delete self, OK;
}

Status ncclAllReduce(const float* from, float* to, size_t count, int type, int op, Communicator* self, Stream* stream) {
    if (type != FLOAT32 || op != SUM || !is_allocated(to, 4 * count)) return INVALID_ARGUMENT;
    return collective(self, from, count, stream, [=](const Parts& parts) {
        for (size_t i = 0; i < count; i++) {
            to[i] = 0;
            for (auto& part : parts) to[i] += part.at(i);
        }
    });
}

Status ncclAllGather(const float* from, float* to, size_t count, int type, Communicator* self, Stream* stream) {
    bool is_in_place = from == to + self->rank->rank * count;
    if (type != FLOAT32 || !is_in_place || !is_allocated(to, 4 * count * self->rank->ranks)) return INVALID_ARGUMENT;
    return collective(self, from, count, stream, [=](const Parts& parts) {
        for (size_t i = 0; i < count * parts.size(); i++) to[i] = parts[i / count].at(i % count);
    });
}
}
