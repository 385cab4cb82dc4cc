// Attention with RMSNorm on queries and keys. Scores never reach global memory, and hidden ones are never computed.
//
// A block takes one head and one tile of a span of tokens: the grid is tiles, heads, samples. The backward pass goes
// once by queries and once by keys, so that every sum has one owner and one order.

constexpr float HIDDEN = -1e30f;

struct Shape {
    int length, heads, memory_rows, padded_rows, tiles_in_span;
    float scale;
};

// Places in a sample's sequence, and where the table lists the places that they meet.
struct Span {
    int first, count, list, listed;
};

#define INPUTS \
    const T *own, const T *memory, const float *q_gain, const float *k_gain, const float *real, const int *rows, \
        const int *table, Shape shape
#define THIS_BLOCK Block(own, memory, q_gain, k_gain, real, rows, table, shape, gain)

enum Part { QUERY, KEY, VALUE };

// A row of -1 is none.
struct Block {
    const T *own, *memory;
    const float *real;
    const int *rows, *others;
    Shape shape;
    int first, count, other_count;

    // Also fills `gain`.
    __device__ Block(INPUTS, float *gain) : own(own), memory(memory), real(real), shape(shape) {
        Span span = reinterpret_cast<const Span *>(table)[blockIdx.x / shape.tiles_in_span];
        int skipped = blockIdx.x % shape.tiles_in_span * OWN;
        this->rows = rows + size_t(blockIdx.z) * shape.length, others = table + span.list;
        first = span.first + skipped, count = span.count - skipped, other_count = count > 0 ? span.listed : 0;
        for (int i = threadIdx.x; i < PADDED; i += THREADS) gain[i] = i < HEAD ? q_gain[i] * k_gain[i] * shape.scale : 0;
        __syncthreads();
    }

    __device__ bool warp_is_idle() const { return 16 * warp() >= count; }
    __device__ int own_row(int index) const { return index < count ? rows[first + index] : -1; }
    __device__ int my_row(int half) const { return own_row(16 * warp() + row_of(half)); }
    __device__ int other_row(int index) const { return index < other_count ? rows[others[index]] : -1; }
    __device__ float hiding(int row) const { return row < 0 || (row < shape.padded_rows && real[row] == 0) ? HIDDEN : 0; }

    // Among one number for each head of each row that asks.
    __device__ size_t index(int row) const { return size_t(row - shape.memory_rows) * shape.heads + blockIdx.y; }

    template <class E> __device__ E *output(E *values, int row) const {
        return row < 0 ? nullptr : values + index(row) * HEAD;
    }

    template <class E> __device__ E *part(E *own, E *memory, int row, Part part) const {
        if (row < 0) return nullptr;
        if (row < shape.memory_rows) return memory + ((size_t(row) * 2 + part - 1) * shape.heads + blockIdx.y) * HEAD;
        return own + ((size_t(row - shape.memory_rows) * 3 + part) * shape.heads + blockIdx.y) * HEAD;
    }

    __device__ const T *token(int row, Part which) const { return part(own, memory, row, which); }

    // The next keys and values, and what is added to their scores.
    __device__ void load_keys(int first, T *keys, T *values, int *key_rows, float *hidings) const {
        __syncthreads();
        if (threadIdx.x < OTHERS) {
            key_rows[threadIdx.x] = other_row(first + threadIdx.x);
            hidings[threadIdx.x] = hiding(key_rows[threadIdx.x]);
        }
        __syncthreads();
        load_tile<OTHERS, true>(keys, [&](int index) { return token(key_rows[index], KEY); });
        load_tile<OTHERS, false>(values, [&](int index) { return token(key_rows[index], VALUE); });
        __syncthreads();
    }
};

// Two tiles of each size, and room for the weights.
struct Tiles {
    T own[OWN * PITCH], others[2][OTHERS * PITCH], weights[OWN * SCORE_PITCH];
    // Only the backward pass has this one.
    T second_own[OWN * PITCH];
};

__device__ inline Tiles &shared_tiles() {
    extern __shared__ __align__(16) unsigned char shared_bytes[];
    return *reinterpret_cast<Tiles *>(shared_bytes);
}

__device__ inline void read_row(Vectors &values, int half, const T *from) {
    ALONG(values) values[n][2 * half + c] = from && column_of(n, c) < HEAD ? widen(from[column_of(n, c)]) : 0;
}

__device__ inline void write_row(T *to, const Vectors &values, int half, float factor) {
    ALONG(values) if (to && column_of(n, c) < HEAD) assign(to[column_of(n, c)], values[n][2 * half + c] * factor);
}

__device__ inline float dot(const Vectors &a, const Vectors &b, int half) {
    float sum = 0;
    ALONG(a) sum += a[n][2 * half + c] * b[n][2 * half + c];
    return sum_of_lanes<4>(sum);
}

// Reads a row through an RMSNorm, and returns the factor of that.
__device__ inline float read_unit_row(Vectors &unit, int half, const T *from) {
    read_row(unit, half, from);
    float scale = rsqrtf(dot(unit, unit, half) / HEAD + NORM_EPS);
    ALONG(unit) unit[n][2 * half + c] *= scale;
    return scale;
}

// From the gradient of an RMSNorm's output to that of its input.
__device__ inline void write_norm_gradient(T *to, Vectors &gradient, const Vectors &unit, int half, float scale) {
    float along = dot(gradient, unit, half) / HEAD;
    ALONG(unit) gradient[n][2 * half + c] -= unit[n][2 * half + c] * along;
    write_row(to, gradient, half, scale);
}

extern "C" __global__ void __launch_bounds__(THREADS) attend(T *mixed, float *log_sums, INPUTS) {
    __shared__ float gain[PADDED], hidings[OTHERS];
    __shared__ int key_rows[OTHERS];
    const Block block = THIS_BLOCK;
    Tiles &tiles = shared_tiles();
    load_tile<OWN, true>(tiles.own, [&](int index) { return block.token(block.own_row(index), QUERY); }, gain);

    Vectors out = {};
    float largest[2] = {HIDDEN, HIDDEN}, sums[2] = {};
    for (int first = 0; first < block.other_count; first += OTHERS) {
        block.load_keys(first, tiles.others[0], tiles.others[1], key_rows, hidings);
        if (block.warp_is_idle()) continue;
        Scores scores = {};
        add_scores(scores, tiles.own, tiles.others[0]);
        HALVES {
            float top = largest[half];
            ALONG(scores) top = fmaxf(top, scores[n][2 * half + c] += hidings[column_of(n, c)]);
            for (int bit = 1; bit < 4; bit *= 2) top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, bit));
            float shrink = __expf(largest[half] - top);
            largest[half] = top, sums[half] *= shrink;
            ALONG(out) out[n][2 * half + c] *= shrink;
            ALONG(scores) sums[half] += scores[n][2 * half + c] = __expf(scores[n][2 * half + c] - top);
        }
        add_weighted(out, scores, tiles.others[1], tiles.weights);
    }
    HALVES {
        int row = block.my_row(half);
        float sum = sum_of_lanes<4>(sums[half]);
        write_row(block.output(mixed, row), out, half, 1 / sum);
        if (row >= 0 && threadIdx.x % 4 == 0) log_sums[block.index(row)] = largest[half] + logf(sum);
    }
}

// Also gives `alongs`, each output's product with its gradient, and each warp's share of the gain's gradient.
extern "C" __global__ void __launch_bounds__(THREADS) attend_backward_by_query(
    T *d_own, float *alongs, float *d_gains, const T *mixed, const float *log_sums, const T *gradient, INPUTS) {
    __shared__ float gain[PADDED], hidings[OTHERS];
    __shared__ int key_rows[OTHERS];
    const Block block = THIS_BLOCK;
    Tiles &tiles = shared_tiles();
    load_tile<OWN, true>(tiles.own, [&](int index) { return block.token(block.own_row(index), QUERY); }, gain);
    load_tile<OWN, false>(tiles.second_own, [&](int index) { return block.output(gradient, block.own_row(index)); });

    float along[2], log_sum[2];
    HALVES {
        int row = block.my_row(half);
        Vectors out, d_out;
        read_row(out, half, block.output(mixed, row)), read_row(d_out, half, block.output(gradient, row));
        along[half] = dot(out, d_out, half), log_sum[half] = row < 0 ? 0 : log_sums[block.index(row)];
        if (row >= 0 && threadIdx.x % 4 == 0) alongs[block.index(row)] = along[half];
    }
    Vectors dq = {}, unit;
    for (int first = 0; first < block.other_count; first += OTHERS) {
        block.load_keys(first, tiles.others[0], tiles.others[1], key_rows, hidings);
        if (block.warp_is_idle()) continue;
        Scores scores = {}, d_scores = {};
        add_scores(scores, tiles.own, tiles.others[0]);
        add_scores(d_scores, tiles.second_own, tiles.others[1]);
        HALVES ALONG(scores) {
            float weight = __expf(scores[n][2 * half + c] + hidings[column_of(n, c)] - log_sum[half]);
            d_scores[n][2 * half + c] = (d_scores[n][2 * half + c] - along[half]) * weight;
        }
        add_weighted(dq, d_scores, tiles.others[0], tiles.weights);
    }

    float scales[2];
    HALVES scales[half] = read_unit_row(unit, half, block.token(block.my_row(half), QUERY));
    size_t share = ((size_t(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * WARPS + warp();
    ALONG(dq) {
        float d_gain = sum_of_lanes<32, 4>(dq[n][c] * unit[n][c] + dq[n][2 + c] * unit[n][2 + c]);
        if (row_of(0) == 0 && column_of(n, c) < HEAD) d_gains[share * HEAD + column_of(n, c)] = d_gain;
        HALVES dq[n][2 * half + c] *= gain[column_of(n, c)];
    }
    HALVES write_norm_gradient(block.part<T>(d_own, nullptr, block.my_row(half), QUERY), dq, unit, half, scales[half]);
}

extern "C" __global__ void __launch_bounds__(THREADS) attend_backward_by_key(
    T *d_own, T *d_memory, const float *alongs, const float *log_sums, const T *gradient, INPUTS) {
    __shared__ float gain[PADDED], along[OTHERS], log_sum[OTHERS];
    __shared__ int query_rows[OTHERS];
    const Block block = THIS_BLOCK;
    Tiles &tiles = shared_tiles();
    load_tile<OWN, true>(tiles.own, [&](int index) { return block.token(block.own_row(index), KEY); });
    load_tile<OWN, false>(tiles.second_own, [&](int index) { return block.token(block.own_row(index), VALUE); });

    const float hiding[2] = {block.hiding(block.my_row(0)), block.hiding(block.my_row(1))};
    Vectors dk = {}, dv = {}, unit;
    for (int first = 0; first < block.other_count; first += OTHERS) {
        __syncthreads();
        if (threadIdx.x < OTHERS) {
            int row = query_rows[threadIdx.x] = block.other_row(first + threadIdx.x);
            along[threadIdx.x] = row < 0 ? 0 : alongs[block.index(row)];
            log_sum[threadIdx.x] = row < 0 ? -HIDDEN : log_sums[block.index(row)];
        }
        __syncthreads();
        load_tile<OTHERS, true>(tiles.others[0], [&](int index) { return block.token(query_rows[index], QUERY); }, gain);
        load_tile<OTHERS, false>(tiles.others[1], [&](int index) { return block.output(gradient, query_rows[index]); });
        __syncthreads();
        if (block.warp_is_idle()) continue;
        Scores weights = {}, d_scores = {};
        add_scores(weights, tiles.own, tiles.others[0]);
        add_scores(d_scores, tiles.second_own, tiles.others[1]);
        HALVES ALONG(weights) {
            float &weight = weights[n][2 * half + c];
            weight = __expf(weight + hiding[half] - log_sum[column_of(n, c)]);
            d_scores[n][2 * half + c] = (d_scores[n][2 * half + c] - along[column_of(n, c)]) * weight;
        }
        add_weighted(dv, weights, tiles.others[1], tiles.weights);
        add_weighted(dk, d_scores, tiles.others[0], tiles.weights);
    }
    HALVES {
        int row = block.my_row(half);
        float scale = read_unit_row(unit, half, block.token(row, KEY));
        write_norm_gradient(block.part(d_own, d_memory, row, KEY), dk, unit, half, scale);
        write_row(block.part(d_own, d_memory, row, VALUE), dv, half, 1);
    }
}
