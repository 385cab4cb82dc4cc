// The part of libcuda that CubeCL and lockstep call, for an H100 that is not there. Device memory is host memory, every
// stream is synchronous, and a module is CUDA C++ that $SOFTWARE_COMPILE builds for the CPU into $SOFTWARE_KERNELS.
#include <dlfcn.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {
constexpr int INVALID_VALUE = 1, INVALID_SOURCE = 300, NOT_WHILE_CAPTURING = 900;
constexpr size_t ALIGNMENT = 512, MAX_SHARED = 232448, DEFAULT_SHARED = 48 << 10;

using Work = std::function<void()>;
using Graph = std::vector<Work>;
using Event = std::chrono::steady_clock::time_point;

struct Stream {
    Graph *recording;
};

struct Function {
    std::string name;
    const char *(*launch)(void **values, const size_t *sizes, const size_t *geometry, size_t shared);
    const size_t *sizes;
    size_t max_shared = DEFAULT_SHARED;
};

bool is_capturing;
size_t launches, replayed;

struct Summary {
    ~Summary() {
        if (launches) std::fprintf(stderr, "software device: %zu single launches, %zu in graphs\n", launches, replayed);
    }
} summary;

int enqueue(Stream *stream, const Work &work) {
    static std::mutex device;
    std::lock_guard lock(device);
    stream && stream->recording ? stream->recording->push_back(work) : (launches++, work());
    return 0;
}

int copy(void *to, const void *from, size_t bytes, Stream *stream) {
    return enqueue(stream, [=] { std::memmove(to, from, bytes); });
}

int allocate(void **out, size_t bytes) {
    if (is_capturing) return NOT_WHILE_CAPTURING;
    size_t *base = static_cast<size_t *>(std::calloc(bytes + ALIGNMENT, 1));
    *out = reinterpret_cast<void *>((reinterpret_cast<size_t>(base) + ALIGNMENT) / ALIGNMENT * ALIGNMENT);
    static_cast<void **>(*out)[-1] = base;
    return 0;
}

int release(void *memory) { return std::free(static_cast<void **>(memory)[-1]), 0; }

template <class T> int give(T *out, T value) { return *out = value, 0; }

int handle(void **out) { return give<void *>(out, new char); }

struct Copy2D {
    struct Side {
        size_t x, y;
        int type;
        char *host, *device;
        void *array;
        size_t pitch;
        char *row(size_t index) const { return (type == 1 ? host : device) + (y + index) * pitch + x; }
    } from, to;
    size_t width, height;
};
} // namespace

#define SUCCEEDS(name) int name() { return 0; }
#define WAITS(name) int name() { return is_capturing ? NOT_WHILE_CAPTURING : 0; }

extern "C" {
SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuStreamWaitEvent) SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuGraphDestroy) SUCCEEDS(cuGraphExecDestroy) SUCCEEDS(cuGraphUpload)
WAITS(cuStreamSynchronize) WAITS(cuEventQuery) WAITS(cuEventSynchronize)

void software_enqueue(Stream *stream, const Work &work) { enqueue(stream, work); }

int cuCtxGetDevice(int *out) { return give(out, 0); }
int cuDriverGetVersion(int *out) { return give(out, 13000); }
int cuDeviceGetCount(int *out) { return give(out, 1); }
int cuDeviceGet(int *out, int ordinal) { return ordinal == 0 ? give(out, 0) : INVALID_VALUE; }
int cuDeviceGetName(char *out, int size, int) { return std::snprintf(out, size, "NVIDIA H100 (stand-in)"), 0; }
int cuDeviceGetPCIBusId(char *out, int size, int) { return std::snprintf(out, size, "0000:00:00.0"), 0; }
int cuDeviceGetLuid() { return INVALID_VALUE; }
int cuDeviceTotalMem_v2(size_t *out, int) { return give(out, size_t{80} << 30); }
int cuGetErrorName(int, const char **out) { return give(out, "an error of the stand-in driver"); }
int cuGetErrorString(int code, const char **out) { return cuGetErrorName(code, out); }

// The numbers are those of CUdevice_attribute.
int cuDeviceGetAttribute(int *out, int attribute, int) {
    static const std::map<int, int> values = {{1, 1024},  {2, 1024}, {3, 1024}, {4, 64}, {5, 2147483647}, {6, 65535},
                                              {7, 65535}, {10, 32},  {16, 132}, {75, 9}, {97, MAX_SHARED}};
    return give(out, values.count(attribute) ? values.at(attribute) : 0);
}

int cuDevicePrimaryCtxRetain(void **out, int) { return handle(out); }
int cuStreamCreate(Stream **out, unsigned) { return give(out, new Stream{}); }
int cuEventCreate(Event **out, unsigned) { return give(out, new Event); }
int cuEventDestroy_v2(Event *event) { return delete event, 0; }
int cuEventRecord(Event *event) { return give(event, Event::clock::now()); }
int cuEventElapsedTime_v2(float *out, Event *start, Event *end) {
    return give(out, std::chrono::duration<float, std::milli>(*end - *start).count());
}
int cuEventElapsedTime(float *out, Event *start, Event *end) { return cuEventElapsedTime_v2(out, start, end); }

int cuStreamBeginCapture_v2(Stream *stream) { return is_capturing = true, stream->recording = new Graph, 0; }
int cuStreamEndCapture(Stream *stream, Graph **out) {
    return is_capturing = false, *out = stream->recording, stream->recording = nullptr, 0;
}
int cuGraphGetNodes(Graph *, void *, size_t *count) { return give<size_t>(count, 0); }
int cuGraphInstantiateWithFlags(Graph **out, Graph *graph) { return give(out, graph); }
int cuGraphLaunch(Graph *graph, Stream *stream) {
    return enqueue(stream, [=] {
        for (Work &work : *graph) replayed++, work();
    });
}

int cuMemAlloc_v2(void **out, size_t bytes) { return allocate(out, bytes); }
int cuMemAllocAsync(void **out, size_t bytes) { return allocate(out, bytes); }
int cuMemAllocHost_v2(void **out, size_t bytes) { return allocate(out, bytes); }
int cuMemFree_v2(void *memory) { return release(memory); }
int cuMemFreeAsync(void *memory) { return release(memory); }
int cuMemFreeHost(void *memory) { return release(memory); }

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *on) { return copy(to, from, bytes, on); }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, Stream *on) { return copy(to, from, bytes, on); }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *on) { return copy(to, from, bytes, on); }
int cuMemcpy2DAsync_v2(const Copy2D *rows, Stream *stream) {
    return enqueue(stream, [copy = *rows] {
        for (size_t row = 0; row < copy.height; row++) std::memmove(copy.to.row(row), copy.from.row(row), copy.width);
    });
}

int cuModuleLoadData(void **out, const char *source) {
    std::filesystem::path folder = std::getenv("SOFTWARE_KERNELS");
    std::string name = folder / std::to_string(std::hash<std::string>{}(source)), library = name + ".so";
    if (!std::filesystem::exists(library)) {
        // Other ranks may be building the same.
        name += "-" + std::to_string(getpid());
        std::ofstream(name + ".cu") << source;
        if (std::system(("\"$SOFTWARE_COMPILE\" '" + name + ".cu' '" + name + "'").c_str())) return INVALID_SOURCE;
        std::filesystem::rename(name, library);
    }
    return (*out = dlopen(library.c_str(), RTLD_NOW)) ? 0 : INVALID_SOURCE;
}

int cuModuleGetFunction(Function **out, void *module, const char *name) {
    auto find = [&](const char *prefix) { return dlsym(module, (std::string(prefix) + name).c_str()); };
    if (!find("launch_")) return INVALID_VALUE;
    auto sizes = reinterpret_cast<const size_t *(*)()>(find("sizes_"));
    return give(out, new Function{name, reinterpret_cast<decltype(Function::launch)>(find("launch_")), sizes()});
}

int cuFuncSetAttribute(Function *function, int, int bytes) { return give<size_t>(&function->max_shared, bytes); }

int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c,
                   unsigned shared, Stream *stream, char **values) {
    if (shared > function->max_shared) return INVALID_VALUE;
    std::vector<std::string> kept;
    for (size_t i = 0; function->sizes[i]; i++) kept.emplace_back(values[i], function->sizes[i]);
    return enqueue(stream, [=]() mutable {
        std::vector<void *> values;
        for (std::string &value : kept) values.push_back(value.data());
        size_t geometry[] = {x, y, z, a, b, c};
        if (const char *fault = function->launch(values.data(), function->sizes, geometry, shared)) {
            std::fprintf(stderr, "%s: %s\n", function->name.c_str(), fault), std::abort();
        }
    });
}
}
