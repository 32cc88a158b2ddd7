// A stand-in for libcuda.so.1 that the real bindings load. It aborts when a documented rule is broken.
// Queued work is put off for as long as the rules allow, so that a missing wait gives a wrong result.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#define REQUIRE(rule) ((rule) ? (void)0 : (fprintf(stderr, "%s breaks the rule: %s\n", __func__, #rule), abort()))
#define INITIALISED REQUIRE(process == getpid()); std::lock_guard<std::mutex> guard(lock)
#define IN_CONTEXT INITIALISED; REQUIRE(!contexts.empty() && contexts.back() == &primary)

namespace {
enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NO_BINARY = 209, NOT_FOUND = 500, LAUNCH_FAILED = 719 };
constexpr size_t PAGE = 4096;

struct Function { void (*run)(unsigned tasks, unsigned threads, char** arguments); unsigned threads, arguments; };
struct Parameters { Function* function; unsigned grid[3], block[3], shared; void **values, **extra, *kernel, *context; };
struct Event { bool timed; long position = -1; double time = 0; };
struct Step { Function* function; unsigned tasks; std::vector<char*> arguments; Event* event; };
struct Graph { std::deque<Step> steps; };
struct Executable { Graph* graph; std::deque<Step> steps; };
struct Module { std::string image; Function* function; };
using Blocks = std::map<char*, size_t>;

std::mutex lock;
pid_t process;
int primary, stream, streams;
thread_local std::vector<void*> contexts;
Blocks device_memory, locked_memory;
std::deque<std::function<void()>> queue;
long finished;
double kernels_run;
template <class T> std::set<T*> alive;

long setting(const char* name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }
std::vector<int> capabilities() {
    std::vector<int> found;
    for (char* text = getenv("FAKE_CARDS"); text && *text;) found.push_back(strtol(text, &text, 10));
    return found;
}
template <class T> int create(T** handle, T value) { alive<T>.insert(*handle = new T(value)); return SUCCESS; }
// Never deleted, so that no later handle is mistaken for it.
template <class T> int destroy(T* handle) { REQUIRE(alive<T>.erase(handle)); return SUCCESS; }
// With FAKE_PEER, the memory of another library, which is really the host's, counts as the card's.
bool holds(const Blocks& blocks, char* start, size_t bytes) {
    if (&blocks == &device_memory && setting("FAKE_PEER", 0)) return true;
    auto block = blocks.upper_bound(start);
    return block != blocks.begin() && (--block, start + bytes <= block->first + block->second);
}
void run_until(long position) { for (; finished < position; ++finished, queue.pop_front()) queue.front()(); }
long end_of_queue() { return finished + queue.size(); }
// That library works on the default stream, and does each operation at once.
int enqueue(void* given, std::function<void()> work) {
    REQUIRE(given == &stream || (!given && setting("FAKE_PEER", 0) && queue.empty()));
    queue.push_back(work);
    if (!given) run_until(end_of_queue());
    return SUCCESS;
}
void record(Event* event, void* given) {
    REQUIRE(alive<Event>.count(event));
    enqueue(given, [=] { event->time = kernels_run; });
    event->position = end_of_queue();
}
Step step_of(const Parameters* p) {
    REQUIRE(alive<Function>.count(p->function) && !p->extra && !p->shared && !p->kernel && !p->context);
    REQUIRE(p->grid[0] >= 1 && p->grid[0] < 1u << 31 && p->grid[1] == 1 && p->grid[2] == 1);
    REQUIRE(p->block[0] == p->function->threads && p->block[1] == 1 && p->block[2] == 1);
    REQUIRE(p->block[0] <= setting("FAKE_KERNEL_THREADS", 1024));
    Step step{p->function, p->grid[0]};
    for (unsigned n = 0; n < p->function->arguments; ++n) step.arguments.push_back(*(char**)p->values[n]);
    return step;
}
int add(Step** node, Graph* graph, Step** before, size_t count, Step step) {
    REQUIRE(alive<Graph>.count(graph));
    REQUIRE(graph->steps.empty() ? count == 0 : count == 1 && before[0] == &graph->steps.back());
    *node = &graph->steps.emplace_back(step);
    return SUCCESS;
}
}  // namespace

extern "C" {
int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* status) {
    Dl_info self;
    dladdr((void*)setting, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), strcmp(name, "cuGetProcAddress") ? name : __func__);
    if (status) *status = !*function;
    return SUCCESS;
}
int cuInit(unsigned flags) { REQUIRE(!flags); process = getpid(); streams = 0; return capabilities().empty() ? NO_DEVICE : SUCCESS; }
int cuDriverGetVersion(int* version) { *version = setting("FAKE_VERSION", 99000); return SUCCESS; }
int cuDeviceGetCount(int* count) { INITIALISED; *count = capabilities().size(); return SUCCESS; }
int cuDeviceGet(int* device, int number) { INITIALISED; *device = number; return SUCCESS; }
int cuDeviceGetName(char* name, int length, int device) { snprintf(name, length, "Stand-in %d", device); return SUCCESS; }
int cuDeviceTotalMem(size_t* bytes, int) { INITIALISED; *bytes = 256 << 20; return SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    INITIALISED;
    int capability = capabilities().at(device);
    *value = std::map<int, int>{{1, 1024}, {8, 48 << 10}, {16, 4}, {18, 0}, {75, capability / 10}, {76, capability % 10}}
                 .at(attribute);
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(void** context, int) { INITIALISED; *context = &primary; return SUCCESS; }
int cuCtxPushCurrent(void* context) { INITIALISED; contexts.push_back(context); return SUCCESS; }
int cuCtxPopCurrent(void** context) { IN_CONTEXT; *context = contexts.back(); contexts.pop_back(); return SUCCESS; }
int cuCtxGetCurrent(void** context) { *context = contexts.empty() ? nullptr : contexts.back(); return SUCCESS; }
int cuStreamCreate(void** handle, unsigned non_blocking) {
    IN_CONTEXT;
    REQUIRE(non_blocking == 1 && ++streams == 1);
    *handle = &stream;
    return SUCCESS;
}
int cuStreamSynchronize(void* given) {
    IN_CONTEXT;
    REQUIRE(given == &stream || setting("FAKE_PEER", 0));
    run_until(end_of_queue());
    return setting("FAKE_FAULT", 0) ? LAUNCH_FAILED : SUCCESS;
}

int cuEventCreate(Event** event, unsigned flags) { IN_CONTEXT; return create(event, Event{!(flags & 2)}); }
int cuEventDestroy(Event* event) { IN_CONTEXT; return destroy(event); }
int cuEventRecord(Event* event, void* given) { IN_CONTEXT; record(event, given); return SUCCESS; }
int cuStreamWaitEvent(void*, Event* event, unsigned flags) { IN_CONTEXT; REQUIRE(!flags); run_until(event->position); return SUCCESS; }
int cuEventSynchronize(Event* event) { IN_CONTEXT; REQUIRE(alive<Event>.count(event)); run_until(event->position); return SUCCESS; }
// Each kernel takes a millisecond.
int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    IN_CONTEXT;
    for (Event* event : {start, end})
        REQUIRE(alive<Event>.count(event) && event->timed && 0 <= event->position && event->position <= finished);
    *milliseconds = end->time - start->time;
    return SUCCESS;
}

// Half of the memory is another process's. A block is full of NaN, and a page that faults comes right after it.
int cuMemAlloc(char** start, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(bytes > 0);
    size_t used = bytes, rounded = (bytes + 255) / 256 * 256, pages = (rounded + PAGE - 1) / PAGE * PAGE;
    for (auto& block : device_memory) used += block.second;
    if (used > 128 << 20) return OUT_OF_MEMORY;
    char* mapping = (char*)mmap(nullptr, pages + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(mapping, pages, PROT_READ | PROT_WRITE);
    memset(mapping, 0xFF, pages);
    device_memory[*start = mapping + pages - rounded] = bytes;
    return SUCCESS;
}
// It does not wait for the queue, and the addresses are not used again.
int cuMemFree(char* start) {
    IN_CONTEXT;
    REQUIRE(device_memory.count(start));
    size_t skipped = (uintptr_t)start % PAGE;
    mmap(start - skipped, skipped + device_memory[start], PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    device_memory.erase(start);
    return SUCCESS;
}
int cuMemHostAlloc(char** start, size_t bytes, unsigned) { IN_CONTEXT; locked_memory[*start = new char[bytes]] = bytes; return SUCCESS; }
int cuMemcpyHtoDAsync(char* target, char* source, size_t bytes, void* given) {
    IN_CONTEXT;
    REQUIRE(holds(device_memory, target, bytes) && holds(locked_memory, source, bytes));
    return enqueue(given, [=] { memcpy(target, source, bytes); });
}
int cuMemcpyDtoHAsync(char* target, char* source, size_t bytes, void* given) {
    IN_CONTEXT;
    REQUIRE(holds(device_memory, source, bytes) && (setting("FAKE_PEER", 0) || !holds(device_memory, target, 1)));
    return enqueue(given, [=] { memcpy(target, source, bytes); });
}
int cuMemcpyDtoDAsync(char* target, char* source, size_t bytes, void* given) {
    IN_CONTEXT;
    REQUIRE(holds(device_memory, target, bytes) && holds(device_memory, source, bytes));
    REQUIRE(target + bytes <= source || source + bytes <= target);
    return enqueue(given, [=] { memcpy(target, source, bytes); });
}
int cuMemsetD8Async(char* target, unsigned char byte, size_t bytes, void* given) {
    IN_CONTEXT;
    REQUIRE(holds(device_memory, target, bytes));
    return enqueue(given, [=] { memset(target, byte, bytes); });
}

// A cubin is an ELF file, which here ends with its tables of segments and sections.
int cuModuleLoadData(Module** module, const char* image) {
    IN_CONTEXT;
    if (memcmp(image, "\177ELF", 4)) return strstr(image, ".target sm_") ? create(module, Module{image}) : NO_BINARY;
    return create(module, Module{std::string(image, *(const uint64_t*)(image + 40))});
}
// The kernel's twin for the host has been loaded under the same name.
int cuModuleGetFunction(Function** function, Module* module, const char* name) {
    IN_CONTEXT;
    REQUIRE(alive<Module>.count(module));
    auto twin = (Function*)dlsym(RTLD_DEFAULT, (std::string(name) + "_twin").c_str());
    if (!twin || module->image.find(name) == std::string::npos) return NOT_FOUND;
    create(function, *twin);
    module->function = *function;
    return SUCCESS;
}
// Registers can limit a kernel to fewer threads than the card's 1024.
int cuFuncGetAttribute(int* value, int attribute, Function* function) {
    IN_CONTEXT;
    REQUIRE(alive<Function>.count(function));
    *value = std::map<int, int>{{0, setting("FAKE_KERNEL_THREADS", 1024)}, {1, 0}}.at(attribute);
    return SUCCESS;
}
int cuModuleUnload(Module* module) {
    IN_CONTEXT;
    alive<Function>.erase(module->function);
    return destroy(module);
}

int cuGraphCreate(Graph** graph, unsigned flags) { IN_CONTEXT; REQUIRE(!flags); return create(graph, {}); }
int cuGraphDestroy(Graph* graph) { IN_CONTEXT; return destroy(graph); }
int cuGraphAddKernelNode(Step** node, Graph* graph, Step** before, size_t count, const Parameters* parameters) {
    IN_CONTEXT;
    return add(node, graph, before, count, step_of(parameters));
}
int cuGraphAddEventRecordNode(Step** node, Graph* graph, Step** before, size_t count, Event* event) {
    IN_CONTEXT;
    return add(node, graph, before, count, Step{nullptr, 0, {}, event});
}
int cuGraphInstantiateWithFlags(Executable** executable, Graph* graph, unsigned long long flags) {
    IN_CONTEXT;
    REQUIRE(alive<Graph>.count(graph) && !flags);
    return create(executable, Executable{graph, graph->steps});
}
int cuGraphExecDestroy(Executable* executable) { IN_CONTEXT; return destroy(executable); }
int cuGraphExecKernelNodeSetParams(Executable* executable, Step* node, const Parameters* parameters) {
    IN_CONTEXT;
    REQUIRE(alive<Executable>.count(executable) && alive<Graph>.count(executable->graph));
    size_t number = 0;
    while (&executable->graph->steps.at(number) != node) ++number;
    executable->steps[number] = step_of(parameters);
    return SUCCESS;
}
int cuGraphLaunch(Executable* executable, void* given) {
    IN_CONTEXT;
    REQUIRE(alive<Executable>.count(executable));
    for (Step step : executable->steps) {
        if (step.event) record(step.event, given);
        else enqueue(given, [step]() mutable {
            REQUIRE(alive<Function>.count(step.function));
            for (char* argument : step.arguments) REQUIRE(holds(device_memory, argument, 0));
            step.function->run(step.tasks, step.function->threads, step.arguments.data());
            ++kernels_run;
        });
    }
    return SUCCESS;
}

int graph_handles_alive() { return alive<Graph>.size() + alive<Executable>.size(); }
int modules_alive() { return alive<Module>.size(); }
}
