// Stands in for the CUDA driver where there is no GPU. Kernels do nothing and device memory is host
// memory, so results are meaningless. What it does keep is an account of who owns what.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

namespace {

using Handle = void*;
constexpr int Success = 0, InvalidValue = 1;

char primary;
thread_local std::vector<Handle> stack;
std::mutex& mutex = *new std::mutex;
/** Every live array, module, stream, event and context, with the context that it was made in. */
std::map<Handle, Handle>& owners = *new std::map<Handle, Handle>;
int contextsMade = 0;
/** The streams that CUDA would not order with the default one. */
std::set<Handle>& nonBlocking = *new std::set<Handle>;
/** Where this thread has launched kernels. */
thread_local std::set<Handle> launchedOn;
/** How many copies this thread has made on the default stream. */
thread_local int defaultCopies = 0;
/** Downloads reach the host as late as they may: when this thread waits for them. */
struct Download {
    Handle stream, target;
    std::vector<char> data;
};
thread_local std::vector<Download> downloads;

void require(bool condition, const char* message) {
    if (!condition) {
        std::fprintf(stderr, "stand-in driver: %s\n", message);
        std::abort();
    }
}

int acquire(Handle* handle, size_t bytes = 1) {
    require(!stack.empty(), "no context is current");
    std::lock_guard lock(mutex);
    *handle = std::calloc(bytes, 1);
    owners[*handle] = stack.back();
    return Success;
}

int release(Handle handle) {
    std::lock_guard lock(mutex);
    require(owners.erase(handle) == 1, "released twice");
    nonBlocking.erase(handle);
    std::free(handle);
    return Success;
}

int copy(void* target, const void* source, size_t bytes) {
    std::memmove(target, source, bytes);
    return Success;
}

int deliver(Handle stream) {
    for (Download& each : std::exchange(downloads, {}))
        if (each.stream == stream)
            copy(each.target, each.data.data(), each.data.size());
        else
            downloads.push_back(each);
    return Success;
}

template <class Value>
int answer(Value* target, Value value) {
    *target = value;
    return Success;
}

} // namespace

extern "C" {

int countHandles() {
    return owners.size();
}
int countContextsMade() {
    return contextsMade;
}
int countCurrentContexts() {
    return stack.size();
}
/** Give the one blocking stream that this thread has used since it last asked, or else -1. */
long takeStream() {
    std::set<Handle> used = std::exchange(launchedOn, {});
    std::lock_guard lock(mutex);
    bool isOne = used.size() == 1 && nonBlocking.count(*used.begin()) == 0;
    return isOne ? reinterpret_cast<long>(*used.begin()) : -1;
}
int takeDefaultCopies() {
    return std::exchange(defaultCopies, 0);
}

int cuDevicePrimaryCtxRetain(Handle* context) {
    return answer<Handle>(context, &primary);
}
int cuCtxPushCurrent_v2(Handle context) {
    return stack.push_back(context), Success;
}
int cuCtxPopCurrent_v2(Handle* context) {
    require(!stack.empty(), "popped an empty stack");
    *context = stack.back();
    return stack.pop_back(), Success;
}
int cuCtxCreate_v4(Handle* context) {
    *context = std::malloc(1);
    owners[*context] = *context;
    contextsMade++;
    return cuCtxPushCurrent_v2(*context);
}
int cuCtxCreate_v2(Handle* context) {
    return cuCtxCreate_v4(context);
}
int cuCtxDestroy_v2(Handle context) {
    require(context != &primary, "destroyed the primary context");
    for (auto [handle, owner] : std::map(owners))
        if (owner == context)
            release(handle);
    return Success;
}

int cuMemAlloc_v2(Handle* memory, size_t bytes) {
    return acquire(memory, bytes);
}
int cuMemHostAlloc(Handle* memory, size_t bytes) {
    return acquire(memory, bytes);
}
int cuModuleLoad(Handle* module) {
    return acquire(module);
}
int cuStreamCreate(Handle* stream, unsigned flags) {
    acquire(stream);
    std::lock_guard lock(mutex);
    if (flags != 0)
        nonBlocking.insert(*stream);
    return Success;
}
int cuEventCreate(Handle* event) {
    return acquire(event);
}
int cuMemFree_v2(Handle memory) {
    return release(memory);
}
int cuMemFreeHost(Handle memory) {
    return release(memory);
}
int cuModuleUnload(Handle module) {
    return release(module);
}
int cuStreamDestroy_v2(Handle stream) {
    return release(stream);
}
int cuEventDestroy_v2(Handle event) {
    return release(event);
}

int cuMemcpyHtoD_v2(void* to, void* from, size_t bytes) {
    defaultCopies++;
    return copy(to, from, bytes);
}
int cuMemcpyDtoH_v2(void* to, void* from, size_t bytes) {
    defaultCopies++;
    return copy(to, from, bytes);
}
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes, Handle stream) {
    defaultCopies += stream == nullptr;
    return copy(to, from, bytes);
}
int cuMemcpyDtoHAsync_v2(void* to, char* from, size_t bytes, Handle stream) {
    defaultCopies += stream == nullptr;
    downloads.push_back({stream, to, {from, from + bytes}});
    return Success;
}
int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t bytes) {
    return copy(to, from, bytes);
}
int cuMemHostGetDevicePointer_v2(Handle* device, Handle host) {
    return answer(device, host);
}

int cuDriverGetVersion(int* version) {
    return answer(version, 13000);
}
int cuDeviceGetCount(int* count) {
    return answer(count, 1);
}
int cuDeviceGet(int* device, int index) {
    return index == 0 ? answer(device, 0) : InvalidValue;
}
int cuDeviceGetName(char* name) {
    return std::strcpy(name, "stand-in"), Success;
}
int cuDeviceGetAttribute(int* value, int attribute) {
    constexpr int Multiprocessors = 16, Major = 75, Minor = 76;
    bool isSmall = attribute == Multiprocessors || attribute == Major || attribute == Minor;
    return answer(value, isSmall ? 8 : 1024);
}
int cuFuncGetAttribute(int* value) {
    return answer(value, 1024);
}
int cuModuleGetFunction(Handle* function, Handle module) {
    return answer(function, module);
}
int nvrtcGetNumSupportedArchs(int* count) {
    return answer(count, 1);
}
int nvrtcGetSupportedArchs(int* architectures) {
    return answer(architectures, 80);
}

int cuInit() {
    return Success;
}
int cuCtxSetCacheConfig() {
    return Success;
}
int cuCtxSynchronize() {
    return Success;
}
int cuLaunchKernel(Handle, int, int, int, int, int, int, int, Handle stream) {
    std::lock_guard lock(mutex);
    require(stream == nullptr || owners.count(stream) == 1, "launched on a destroyed stream");
    launchedOn.insert(stream);
    return Success;
}
int cuEventRecord() {
    return Success;
}
int cuEventSynchronize() {
    return downloads.empty() ? Success : deliver(downloads.back().stream);
}
int cuStreamSynchronize(Handle stream) {
    return deliver(stream);
}
int cuStreamWaitEvent() {
    return Success;
}
int cuProfilerStop() {
    return Success;
}
}
