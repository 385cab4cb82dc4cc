// The part of libcuda that CubeCL and lockstep call, for an H100 that is not there. Device memory is host memory and
// every stream is synchronous. A launch is checked against the hardware's limits, and computes nothing.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

namespace {
constexpr int INVALID_VALUE = 1;
constexpr size_t ALIGNMENT = 512, MAX_SHARED = 232448;

int allocate(void **out, size_t bytes) {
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

extern "C" {
SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuStreamWaitEvent) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventQuery) SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventDestroy_v2)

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
int cuStreamCreate(void **out, unsigned) { return handle(out); }
int cuEventCreate(void **out, unsigned) { return handle(out); }

int cuMemAlloc_v2(void **out, size_t bytes) { return allocate(out, bytes); }
int cuMemAllocAsync(void **out, size_t bytes) { return allocate(out, bytes); }
int cuMemAllocHost_v2(void **out, size_t bytes) { return allocate(out, bytes); }
int cuMemFree_v2(void *memory) { return release(memory); }
int cuMemFreeAsync(void *memory) { return release(memory); }
int cuMemFreeHost(void *memory) { return release(memory); }

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes) { return std::memmove(to, from, bytes), 0; }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes) { return std::memmove(to, from, bytes), 0; }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes) { return std::memmove(to, from, bytes), 0; }
int cuMemcpy2DAsync_v2(const Copy2D *copy) {
    for (size_t row = 0; row < copy->height; row++) std::memmove(copy->to.row(row), copy->from.row(row), copy->width);
    return 0;
}

int cuModuleLoadData(void **out) { return handle(out); }
int cuModuleGetFunction(void **out) { return handle(out); }

int cuLaunchKernel(void *, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c, unsigned shared) {
    bool fits = x && y && z && y <= 65535 && z <= 65535 && a && b && c && a * b * c <= 1024 && shared <= MAX_SHARED;
    return fits ? 0 : INVALID_VALUE;
}
}
