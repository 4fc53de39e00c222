// A stand-in for libcuda: only the calls that stepwatch makes.
//
// A stream is a thread, so work really is asynchronous. Device memory starts as NaN and ends at a
// guard page. It refuses what the real driver does: the wrong current device, a copy beyond its
// allocation, a bad launch, and waiting or allocating during a capture. Any call that may wait for
// the whole device invalidates the captures that other threads have open on it.
//
// For a test's child process: STAND_IN_DEVICES is the number of devices, STAND_IN_DRIVER the
// driver's version, and STAND_IN_BREAK a kernel that does nothing on device 0.

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "driver.h"
#include "kernel.h"

enum Status {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    NOT_READY = 600,
    LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
};

using Clock = std::chrono::steady_clock;
using Graph = std::vector<std::function<void()>>;
using Lock = std::unique_lock<std::mutex>;

struct Device {
    std::atomic<size_t> used{0};
    std::atomic<Status> fault{OK};
    std::atomic<size_t> graph_launches{0}, last_graph_nodes{0};
    std::atomic<bool> holds_captures{false};
    // Under `registry`. The kernels are those that were loaded, each with whether it has been launched.
    std::map<std::string, bool> kernels;
    std::string broken_kernel;
};

struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> waiting;
    std::atomic<size_t> enqueued{0}, finished{0};
    bool closed = false;

    void drain() {
        Lock lock(mutex);
        changed.wait(lock, [&, target = enqueued.load()] { return finished >= target; });
    }

    void serve() {
        for (Lock lock(mutex);; finished++, changed.notify_all()) {
            changed.wait(lock, [&] { return closed || !waiting.empty(); });
            if (waiting.empty()) return;
            auto work = std::move(waiting.front());
            waiting.pop_front();
            lock.unlock();
            work();
            work = nullptr;
            lock.lock();
        }
    }
};

struct Stream {
    Device* device;
    std::shared_ptr<Queue> queue = std::make_shared<Queue>();
    std::atomic<Graph*> capture{nullptr};
    std::atomic<bool> is_invalidated{false};
};

struct Function {
    const Kernel* kernel;
    std::string name;
};

// The place in a stream's order at which it was recorded.
struct Event {
    std::shared_ptr<Queue> queue;
    size_t place;
    Clock::time_point time;
};

struct Allocation {
    size_t bytes;
    Device* device;  // Null for pinned host memory.
};

constexpr int DEVICES = 48, SHARED_DEVICES = 4, LARGE_DEVICE = 14, OLD_DEVICE = 15;
constexpr size_t PAGE = 4096, GRAPH_NODE_BYTES = 4096;

static thread_local Device* current;
static thread_local bool capturing;
static std::mutex registry;
// Never destroyed: engines may still be stopping when the process exits.
static Device* const devices = new Device[DEVICES];
static auto& allocations = *new std::map<const char*, Allocation>;
static auto& streams = *new std::set<Stream*>;

// Only the pages that are touched cost the host memory.
static size_t capacity(const Device* device) { return size_t(device == &devices[LARGE_DEVICE] ? 80 : 1) << 30; }

static bool lies_in(const void* start, size_t bytes, Device* device) {
    Lock lock(registry);
    auto after = allocations.upper_bound((const char*)start);
    if (after == allocations.begin()) return false;
    auto& [base, allocation] = *--after;
    return allocation.device == device && (const char*)start + bytes <= base + allocation.bytes;
}

bool is_allocated(const void* start, size_t bytes) { return lies_in(start, bytes, current); }

int device_of(Stream* stream) { return stream->device - devices; }

int current_device() { return current - devices; }

static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static size_t open_captures(Device* device, bool invalidates) {
    Lock lock(registry);
    size_t count = 0;
    for (Stream* stream : streams) {
        if (stream->device != device || !stream->capture) continue;
        count++;
        if (invalidates) stream->is_invalidated = true;
    }
    return count;
}

bool disturb_captures() { return open_captures(current, true) > 0; }

bool enqueue(Stream* stream, std::function<void()> work) {
    if (stream->device != current) return false;
    if (stream->capture) return stream->capture.load()->push_back(std::move(work)), true;
    Lock lock(stream->queue->mutex);
    stream->queue->waiting.push_back(std::move(work));
    if (stream->queue->enqueued++ == stream->queue->finished) stream->queue->changed.notify_all();
    return true;
}

static Status submit(Stream* stream, std::function<void()> work) {
    return enqueue(stream, std::move(work)) ? stream->device->fault.load() : INVALID_CONTEXT;
}

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static Status allocate(char** start, size_t bytes, Device* device) {
    if (!current) return INVALID_CONTEXT;
    if (capturing) return CAPTURE_UNSUPPORTED;
    if (bytes == 0) return INVALID_VALUE;
    size_t mapped = round_up(bytes, PAGE);
    {
        Lock lock(registry);
        if (device && bytes > capacity(device) - device->used) return OUT_OF_MEMORY;
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        char* base = (char*)mmap(nullptr, mapped + PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
        mprotect(base + mapped, PAGE, PROT_NONE);
        *start = base + mapped - round_up(bytes, 16);
        allocations[*start] = {bytes, device};
        if (device) device->used += bytes;
    }
    // Filling the rest of a large pool would only cost time.
    memset(*start, 0xff, std::min(bytes, size_t(8) << 20));
    return OK;
}

extern "C" {

// For the tests.
void stand_in_poison(int device, Status status) { devices[device].fault = status; }
size_t stand_in_graph_launches(int device) { return devices[device].graph_launches; }
size_t stand_in_last_graph_nodes(int device) { return devices[device].last_graph_nodes; }
size_t stand_in_used_bytes(int device) { return devices[device].used; }
size_t stand_in_open_captures(int device) { return open_captures(&devices[device], false); }
void stand_in_take_bytes(int device, int bytes) { devices[device].used += bytes; }
void stand_in_hold_captures(int device, int holds) { devices[device].holds_captures = holds; }

void stand_in_break_kernel(int device, const char* name) {
    Lock lock(registry);
    devices[device].broken_kernel = name;
}

// Those that were loaded and never launched, between spaces.
const char* stand_in_idle_kernels(int device) {
    static thread_local std::string names;
    names.clear();
    Lock lock(registry);
    for (auto& [name, was_launched] : devices[device].kernels) names += was_launched ? "" : name + " ";
    return names.c_str();
}

Status cuInit(unsigned) {
    if (const char* name = getenv("STAND_IN_BREAK")) stand_in_break_kernel(0, name);
    return OK;
}

Status cuDriverGetVersion(int* version) { return *version = setting("STAND_IN_DRIVER", 13000), OK; }
Status cuGetErrorString(Status, const char** words) { return *words = "reported by the stand-in driver", OK; }
Status cuDeviceGetCount(int* count) { return *count = setting("STAND_IN_DEVICES", DEVICES), OK; }
Status cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < DEVICES ? OK : INVALID_DEVICE; }
Status cuDeviceGetName(char* name, int size, int) { return strncpy(name, "host stand-in", size), OK; }
Status cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = capacity(&devices[device]), OK; }
Status cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, 0xa0 + device, 16), OK; }
Status cuDevicePrimaryCtxRetain(Device** context, int device) { return *context = &devices[device], (*context)->fault; }
Status cuDevicePrimaryCtxRelease_v2(int) { return OK; }
Status cuCtxGetCurrent(Device** context) { return *context = current, OK; }
Status cuCtxSetCurrent(Device* context) { return current = context, OK; }

// An H100's, so that the launch shapes are those of a real card. The devices that the tests share
// have few multiprocessors, which saves the host many blocks.
Status cuDeviceGetAttribute(int* value, int attribute, int device) {
    enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, MEMORY_POOLS = 115 };
    switch (attribute) {
        case MULTIPROCESSORS: return *value = device < SHARED_DEVICES ? 8 : 132, OK;
        case MAJOR: return *value = device == OLD_DEVICE ? 7 : 9, OK;
        case MINOR: return *value = device == OLD_DEVICE ? 5 : 0, OK;
        case MEMORY_POOLS: return *value = 1, OK;
        default: return INVALID_VALUE;
    }
}

Status cuCtxSynchronize() {
    if (disturb_captures() || capturing) return CAPTURE_UNSUPPORTED;
    std::vector<std::shared_ptr<Queue>> queues;
    Lock lock(registry);
    for (Stream* stream : streams) {
        if (stream->device == current) queues.push_back(stream->queue);
    }
    lock.unlock();
    for (auto& queue : queues) queue->drain();
    return current->fault;
}

Status cuMemAlloc_v2(char** start, size_t bytes) { return allocate(start, bytes, current); }
Status cuMemHostAlloc(char** start, size_t bytes, unsigned) { return allocate(start, bytes, nullptr); }

// Like the real one, it waits for every stream of the device.
Status cuMemFree_v2(char* start) {
    Status status = cuCtxSynchronize();
    Lock lock(registry);
    auto [bytes, device] = allocations.at(start);
    allocations.erase(start);
    if (device) device->used -= bytes;
    munmap(start + round_up(bytes, 16) - round_up(bytes, PAGE), round_up(bytes, PAGE) + PAGE);
    return status;
}

Status cuMemFreeHost(char* start) { return cuMemFree_v2(start); }

Status cuMemGetInfo_v2(size_t* free, size_t* total) {
    return *free = capacity(current) - current->used, *total = capacity(current), OK;
}

Status cuMemsetD8Async(char* to, unsigned char byte, size_t bytes, Stream* stream) {
    return is_allocated(to, bytes) ? submit(stream, [=] { memset(to, byte, bytes); }) : INVALID_VALUE;
}

// The host's side is touched as late as the real driver may touch it.
static Status copy(bool is_valid, char* to, const char* from, size_t bytes, Stream* stream) {
    return is_valid ? submit(stream, [=] { memcpy(to, from, bytes); }) : INVALID_VALUE;
}

Status cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    return copy(is_allocated(to, bytes), to, from, bytes, stream);
}

Status cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    return copy(is_allocated(from, bytes) && lies_in(to, bytes, nullptr), to, from, bytes, stream);
}

Status cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    return copy(is_allocated(to, bytes) && is_allocated(from, bytes), to, from, bytes, stream);
}

Status cuStreamCreate(Stream** stream, unsigned) {
    *stream = new Stream{current};
    std::thread([queue = (*stream)->queue] { queue->serve(); }).detach();
    Lock lock(registry);
    return streams.insert(*stream), OK;
}

Status cuStreamDestroy_v2(Stream* stream) {
    auto queue = stream->queue;
    std::scoped_lock lock(registry, queue->mutex);
    streams.erase(stream);
    queue->closed = true;
    queue->changed.notify_all();
    return delete stream, OK;
}

Status cuStreamSynchronize(Stream* stream) {
    if (stream->capture) return CAPTURE_UNSUPPORTED;
    return stream->queue->drain(), stream->device->fault;
}

Status cuEventCreate(Event** event, unsigned) { return *event = new Event, OK; }
Status cuEventSynchronize(Event* event) { return event->queue->drain(), OK; }

Status cuEventDestroy_v2(Event* event) {
    if (event->queue) event->queue->drain();
    return delete event, OK;
}

Status cuEventRecord(Event* event, Stream* stream) {
    if (stream->capture) return CAPTURE_UNSUPPORTED;
    Status status = submit(stream, [=] { event->time = Clock::now(); });
    return event->queue = stream->queue, event->place = stream->queue->enqueued, status;
}

// It sleeps briefly, so that a polling rank leaves the cores to the streams.
Status cuEventQuery(Event* event) {
    auto is_passed = [&] { return event->queue->finished >= event->place; };
    if (!is_passed()) usleep(500);
    return current->fault != OK ? current->fault.load() : is_passed() ? OK : NOT_READY;
}

Status cuEventElapsedTime_v2(float* ms, Event* start, Event* end) {
    return *ms = std::chrono::duration<float, std::milli>(end->time - start->time).count(), OK;
}

// The "cubin" is a shared object, which ends with its section headers.
Status cuModuleLoadData(void** module, const Elf64_Ehdr* image) {
    disturb_captures();
    ssize_t bytes = image->e_shoff + image->e_shnum * image->e_shentsize;
    static auto& loaded = *new std::map<std::string, void*>;
    Lock lock(registry);
    void*& known = loaded[std::string((const char*)image, bytes)];
    // The file stays open, since dlopen tells libraries apart by their paths.
    if (int file; !known && write(file = memfd_create("kernels", MFD_CLOEXEC), image, bytes) == bytes) {
        known = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    }
    return (*module = known) ? OK : INVALID_IMAGE;
}

Status cuModuleUnload(void*) { return disturb_captures(), OK; }

Status cuModuleGetFunction(const Function** function, void* module, const char* name) {
    static auto& functions = *new std::map<void*, Function>;
    void* kernel = dlsym(module, (std::string("kernel_") + name).c_str());
    if (!kernel) return NOT_FOUND;
    disturb_captures();
    Lock lock(registry);
    current->kernels.emplace(name, false);
    return *function = &functions.emplace(kernel, Function{(const Kernel*)kernel, name}).first->second, OK;
}

Status cuLaunchKernel(const Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                      unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Stream* stream, void** arguments,
                      void**) {
    const Kernel* kernel = function->kernel;
    bool is_valid = x && y && z && y < 65536 && z < 65536 && threads == kernel->threads && threads_y * threads_z == 1 &&
                    threads <= 1024 && shared_bytes <= 48 << 10;
    std::vector<std::array<unsigned long long, 16>> values(kernel->parameters);
    for (unsigned n = 0; is_valid && n < kernel->parameters; n++) {
        is_valid = arguments[n] && kernel->sizes[n] <= sizeof values[n];
        if (is_valid) memcpy(&values[n], arguments[n], kernel->sizes[n]);
    }
    if (!is_valid) return INVALID_VALUE;
    return submit(stream, [=, device = stream->device]() mutable {
        Lock lock(registry);
        device->kernels[function->name] = true;
        if (device->fault != OK || device->broken_kernel == function->name) return;
        lock.unlock();
        void* pointers[16];
        for (unsigned n = 0; n < kernel->parameters; n++) pointers[n] = &values[n];
        if (!kernel->run(kernel, {x, y, z}, shared_bytes, pointers)) device->fault = LAUNCH_FAILED;
    });
}

Status cuStreamIsCapturing(Stream* stream, int* status) { return *status = stream->capture != nullptr, OK; }

Status cuStreamBeginCapture_v2(Stream* stream, int) { return stream->capture = new Graph, capturing = true, OK; }

Status cuStreamEndCapture(Stream* stream, Graph** graph) {
    while (stream->device->holds_captures) usleep(1000);
    capturing = false;
    *graph = stream->capture.exchange(nullptr);
    if (!stream->is_invalidated.exchange(false)) return OK;
    return delete *graph, *graph = nullptr, CAPTURE_INVALIDATED;
}

struct Executable {
    // Shared, because a graph may be destroyed while it runs.
    std::shared_ptr<Graph> graph;
    Device* device;
};

Status cuGraphInstantiateWithFlags(Executable** executable, Graph* graph, unsigned long long) {
    size_t bytes = graph->size() * GRAPH_NODE_BYTES;
    if (bytes > capacity(current) - current->used) return OUT_OF_MEMORY;
    current->used += bytes;
    return *executable = new Executable{std::make_shared<Graph>(*graph), current}, OK;
}

Status cuGraphUpload(Executable*, Stream*) { return OK; }
Status cuGraphDestroy(Graph* graph) { return delete graph, OK; }

Status cuGraphExecDestroy(Executable* executable) {
    executable->device->used -= executable->graph->size() * GRAPH_NODE_BYTES;
    return delete executable, OK;
}

Status cuGraphLaunch(Executable* executable, Stream* stream) {
    stream->device->graph_launches++;
    stream->device->last_graph_nodes = executable->graph->size();
    return submit(stream, [graph = executable->graph] {
        for (auto& node : *graph) node();
    });
}
}
