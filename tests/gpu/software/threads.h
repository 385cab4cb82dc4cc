// A GPU's threads on one CPU thread. Blocks run one after another, and a block's threads take turns as coroutines: each
// runs until it must wait for others, so a missing barrier shows as a wrong result.
#include <setjmp.h>
#include <ucontext.h>

#include <initializer_list>
#include <utility>

using std::size_t;

struct dim3 {
    unsigned x, y, z;
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace software {
// An H100's limits.
constexpr size_t MAX_THREADS = 1024, MAX_SHARED = 232448, MAX_GRID_Y_AND_Z = 65535;
constexpr size_t STACK = 64 << 10;

struct Barrier {
    unsigned members, arrived, round;
};

struct Thread {
    jmp_buf where;
    ucontext_t start;
    dim3 index;
    bool is_made, is_done;
    // It goes on once this barrier is past this round.
    Barrier *barrier;
    unsigned round, exchanges;
};

static Thread threads[MAX_THREADS];
static Barrier block_barrier, warp_barriers[MAX_THREADS / 32];
static jmp_buf scheduler;
static unsigned current;
static void (*kernel)(void **);
static void **arguments;
alignas(128) static unsigned char shared[MAX_SHARED];

template <class E> E *shared_memory() { return reinterpret_cast<E *>(shared); }

inline void yield() {
    if (!_setjmp(threads[current].where)) _longjmp(scheduler, 1);
}

inline void release_if_full(Barrier &barrier) {
    if (barrier.arrived >= barrier.members) barrier.arrived = 0, barrier.round++;
}

inline void wait(Barrier &barrier) {
    threads[current].barrier = &barrier, threads[current].round = barrier.round;
    barrier.arrived++, release_if_full(barrier), yield();
}

// Every lane of the warp gives a value, and gets to see them all.
template <class V> const V *exchange(const V &mine) {
    // With two sets in turn, a quick lane cannot overwrite what a slow one has yet to read.
    static V offers[MAX_THREADS / 32][2][32];
    V *all = offers[current / 32][threads[current].exchanges++ % 2];
    all[current % 32] = mine;
    wait(warp_barriers[current / 32]);
    return all;
}

static void serve() {
    for (;; yield()) {
        kernel(arguments);
        threads[current].is_done = true;
        for (Barrier *barrier : {&block_barrier, &warp_barriers[current / 32]}) barrier->members--, release_if_full(*barrier);
    }
}

__attribute__((noinline)) static void resume(Thread &thread) {
    threadIdx = thread.index, thread.barrier = nullptr;
    if (_setjmp(scheduler)) return;
    if (thread.is_made) _longjmp(thread.where, 1);
    thread.is_made = true;
    getcontext(&thread.start);
    thread.start.uc_stack = {__builtin_malloc(STACK), 0, STACK};
    makecontext(&thread.start, serve, 0), setcontext(&thread.start);
}

// Returns whether all threads came to their end. One warp gets as far as it can before the next one starts.
static bool run_block(unsigned count) {
    block_barrier = {count, 0, 0};
    for (unsigned i = 0; i < count; i++) {
        if (i % 32 == 0) warp_barriers[i / 32] = {count - i < 32 ? count - i : 32, 0, 0};
        threads[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
        threads[i].is_done = false, threads[i].barrier = nullptr, threads[i].exchanges = 0;
    }
    for (bool block_moved = true; std::exchange(block_moved, false);) {
        for (unsigned first = 0; first < count; first += 32) {
            for (bool moved = true; std::exchange(moved, false);) {
                for (current = first; current < count && current < first + 32; current++) {
                    Thread &thread = threads[current];
                    if (thread.is_done || (thread.barrier && thread.barrier->round == thread.round)) continue;
                    resume(thread), moved = block_moved = true;
                }
            }
        }
    }
    return block_barrier.members == 0;
}

static const char *run_grid(const size_t *geometry, size_t shared_bytes) {
    gridDim = {unsigned(geometry[0]), unsigned(geometry[1]), unsigned(geometry[2])};
    blockDim = {unsigned(geometry[3]), unsigned(geometry[4]), unsigned(geometry[5])};
    size_t count = geometry[3] * geometry[4] * geometry[5];
    if (count * geometry[0] * geometry[1] * geometry[2] == 0) return "the launch has no thread";
    if (count > MAX_THREADS || shared_bytes > MAX_SHARED) return "the block is too large";
    if (gridDim.y > MAX_GRID_Y_AND_Z || gridDim.z > MAX_GRID_Y_AND_Z) return "the grid is too large";
    __builtin_memset(shared, 0xff, MAX_SHARED);
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++) {
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++) {
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
                // All ones is a NaN in any type, which shows where a kernel reads what it has not written.
                __builtin_memset(shared, 0xff, shared_bytes);
                if (!run_block(count)) return "threads wait for one another for ever";
            }
        }
    }
    for (size_t i = shared_bytes; i < MAX_SHARED; i++) {
        if (shared[i] != 0xff) return "the kernel wrote past its shared memory";
    }
    return nullptr;
}

template <class V> V argument(void *bytes) {
    V value;
    return __builtin_memcpy(&value, bytes, sizeof value), value;
}

template <auto KERNEL, class = decltype(KERNEL)> struct Entry;

template <auto KERNEL, class... Parameters> struct Entry<KERNEL, void (*)(Parameters...)> {
    // Ends with a 0.
    static constexpr size_t SIZES[] = {sizeof(Parameters)..., 0};

    static const char *launch(void **values, const size_t *sizes, const size_t *geometry, size_t shared_bytes) {
        for (size_t i = 0; i <= sizeof...(Parameters); i++) {
            if (sizes[i] != SIZES[i]) return "the arguments do not fit the kernel's parameters";
        }
        arguments = values;
        kernel = [](void **values) {
            [&]<size_t... I>(std::index_sequence<I...>) {
                KERNEL(argument<Parameters>(values[I])...);
            }(std::index_sequence_for<Parameters...>{});
        };
        return run_grid(geometry, shared_bytes);
    }
};
} // namespace software

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define ENTRY(name) \
    EXPORTED const size_t *sizes_##name() { return software::Entry<name>::SIZES; } \
    EXPORTED const char *launch_##name(void **values, const size_t *sizes, const size_t *geometry, size_t shared) { \
        return software::Entry<name>::launch(values, sizes, geometry, shared); \
    }
