// Operations that treat each row alike. V divides the width. A block's x is a lane, and its y a warp.

using Values = Pack<float, V>;

// The rows, and where their modulation is: see `Runs`.
struct Layout {
    int rows, width, head, length, levels, table_width, column;

    __device__ int head_tiles() const { return (head + length - 1) / length; }
    __device__ int first(int tile) const {
        return tile < head_tiles() ? tile * length : head + (tile - head_tiles()) * length;
    }
    __device__ int end(int tile) const { return min(first(tile) + length, tile < head_tiles() ? head : rows); }
    __device__ size_t at(int row, int column) const { return size_t(row) * width + column; }
    __device__ const float *part(const float *table, int row) const {
        int level = row < head ? 0 : 1 + (row - head) / length % (levels - 1);
        return table + size_t(level) * table_width + column;
    }
};

// A lane's share of a row.
#define COLUMNS _Pragma("unroll 4") for (int column = threadIdx.x * V; column < layout.width; column += 32 * V)

__device__ inline int row_of_warp() { return blockIdx.x * blockDim.y + threadIdx.y; }
__device__ inline int thread_in_block() { return threadIdx.y * 32 + threadIdx.x; }
// Where a block works on one tile, and the grid's y divides the columns.
__device__ inline int column_of_thread() { return (blockIdx.y * blockDim.y * 32 + thread_in_block()) * V; }

__device__ inline float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }

extern "C" __global__ void gelu(T *out, const T *y, Layout layout) {
    size_t index = (size_t(blockIdx.x) * blockDim.y * 32 + thread_in_block()) * V;
    if (index >= layout.at(layout.rows, 0)) return;
    Values x = load<V>(y + index);
    EACH x.at[i] *= normal_cdf(x.at[i]);
    store(out + index, x);
}

extern "C" __global__ void gelu_backward(T *out, const T *y, const T *gradient, Layout layout) {
    size_t index = (size_t(blockIdx.x) * blockDim.y * 32 + thread_in_block()) * V;
    if (index >= layout.at(layout.rows, 0)) return;
    Values x = load<V>(y + index), dy = load<V>(gradient + index);
    EACH dy.at[i] *= normal_cdf(x.at[i]) + x.at[i] * 0.39894228f * expf(-0.5f * x.at[i] * x.at[i]);
    store(out + index, dy);
}

// What to subtract from a row, and what to multiply it by, to normalise it.
struct Moments {
    float mean, scale;

    __device__ float unit(float x) const { return (x - mean) * scale; }
};

__device__ inline Moments moments(const float *row, const Layout &layout) {
    float sum = 0, squares = 0;
    COLUMNS {
        Values x = load<V>(row + column);
        EACH sum += x.at[i];
    }
    float mean = sum_of_lanes<32>(sum) / layout.width;
    COLUMNS {
        Values x = load<V>(row + column);
        EACH squares += (x.at[i] - mean) * (x.at[i] - mean);
    }
    return {mean, rsqrtf(sum_of_lanes<32>(squares) / layout.width + NORM_EPS)};
}

extern "C" __global__ void layer_norm(T *__restrict__ out, const float *x, const float *table, Layout layout) {
    int row = row_of_warp();
    if (row >= layout.rows) return;
    const float *part = layout.part(table, row);
    Moments of_row = moments(x + layout.at(row, 0), layout);
    COLUMNS {
        Values y = load<V>(x + layout.at(row, column));
        Values bias = load<V>(part + column), gain = load<V>(part + layout.width + column);
        EACH y.at[i] = of_row.unit(y.at[i]) * gain.at[i] + bias.at[i];
        store(out + layout.at(row, column), y);
    }
}

// A block takes one tile: first a warp for each row, then a thread for each pack of columns.
extern "C" __global__ void __launch_bounds__(512) layer_norm_backward(
    float *__restrict__ dx, float *__restrict__ sums, Moments *of_rows, const float *x, const float *table,
    const T *gradient, Layout layout) {
    int first = layout.first(blockIdx.x), end = layout.end(blockIdx.x);
    const float *gains = layout.part(table, first) + layout.width;
    for (int row = first + threadIdx.y; row < end; row += blockDim.y) {
        Moments of_row = moments(x + layout.at(row, 0), layout);
        if (threadIdx.x == 0) of_rows[row] = of_row;
        float offset = 0, along = 0;
        COLUMNS {
            Values y = load<V>(x + layout.at(row, column)), dy = load<V>(gradient + layout.at(row, column));
            Values gain = load<V>(gains + column);
            EACH offset += dy.at[i] * gain.at[i], along += dy.at[i] * gain.at[i] * of_row.unit(y.at[i]);
        }
        offset = sum_of_lanes<32>(offset) / layout.width, along = sum_of_lanes<32>(along) / layout.width;
        COLUMNS {
            Values y = load<V>(x + layout.at(row, column)), dy = load<V>(gradient + layout.at(row, column));
            Values gain = load<V>(gains + column);
            EACH dy.at[i] = (dy.at[i] * gain.at[i] - offset - of_row.unit(y.at[i]) * along) * of_row.scale;
            store(dx + layout.at(row, column), dy);
        }
    }
    __syncthreads();
    for (int column = thread_in_block() * V; column < layout.width; column += blockDim.y * 32 * V) {
        Values dbias = {}, dgain = {};
        for (int row = first; row < end; row++) {
            Values y = load<V>(x + layout.at(row, column)), dy = load<V>(gradient + layout.at(row, column));
            EACH dbias.at[i] += dy.at[i], dgain.at[i] += dy.at[i] * of_rows[row].unit(y.at[i]);
        }
        store(sums + layout.at(2 * blockIdx.x, column), dbias);
        store(sums + layout.at(2 * blockIdx.x + 1, column), dgain);
    }
}

extern "C" __global__ void gated_add(
    float *__restrict__ out, const float *x, const T *y, const float *table, Layout layout) {
    int row = row_of_warp();
    if (row >= layout.rows) return;
    const float *gates = layout.part(table, row);
    COLUMNS {
        Values sum = load<V>(x + layout.at(row, column)), term = load<V>(y + layout.at(row, column));
        Values gate = load<V>(gates + column);
        EACH sum.at[i] += gate.at[i] * term.at[i];
        store(out + layout.at(row, column), sum);
    }
}

extern "C" __global__ void gated_add_backward(
    T *__restrict__ dy, float *sums, const T *y, const float *table, const float *gradient, Layout layout) {
    int column = column_of_thread(), first = layout.first(blockIdx.x), end = layout.end(blockIdx.x);
    if (column >= layout.width) return;
    Values gate = load<V>(layout.part(table, first) + column), dgate = {};
#pragma unroll 4
    for (int row = first; row < end; row++) {
        Values dx = load<V>(gradient + layout.at(row, column)), term = load<V>(y + layout.at(row, column));
        EACH dgate.at[i] += dx.at[i] * term.at[i], dx.at[i] *= gate.at[i];
        store(dy + layout.at(row, column), dx);
    }
    store(sums + layout.at(blockIdx.x, column), dgate);
}

extern "C" __global__ void tile_sums(float *sums, const T *y, Layout layout) {
    int column = column_of_thread(), end = layout.end(blockIdx.x);
    if (column >= layout.width) return;
    Values sum = {};
#pragma unroll 4
    for (int row = layout.first(blockIdx.x); row < end; row++) {
        Values term = load<V>(y + layout.at(row, column));
        EACH sum.at[i] += term.at[i];
    }
    store(sums + layout.at(blockIdx.x, column), sum);
}

// A whole table from each tile's `span` sums, with zeros around them. The grid is levels by columns.
extern "C" __global__ void level_sums(float *table, const float *sums, int tiles, int span, Layout layout) {
    __shared__ float shares[32][32];
    int level = blockIdx.x, column = blockIdx.y * 32 + threadIdx.x, index = column - layout.column;
    int first = level == 0 ? 0 : layout.head_tiles() + level - 1, step = level == 0 ? 1 : layout.levels - 1;
    int end = index < 0 || index >= span ? 0 : level == 0 ? layout.head_tiles() : tiles;
    float sum = 0;
#pragma unroll 4
    for (int tile = first + threadIdx.y * step; tile < end; tile += blockDim.y * step) {
        sum += sums[size_t(tile) * span + index];
    }
    shares[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y > 0 || column >= layout.table_width) return;
    for (int warp = 1; warp < int(blockDim.y); warp++) sum += shares[warp][threadIdx.x];
    table[size_t(level) * layout.table_width + column] = sum;
}
