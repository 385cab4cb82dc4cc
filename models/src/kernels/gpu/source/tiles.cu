// Tiles of tokens in shared memory, and a warp's products of them. HEAD is a head's width, which V divides.
//
// A block has WARPS warps with 16 tokens of its own each, and meets OTHERS tokens at a time. A warp holds 16 rows of
// results as tensor cores do: `sums[n][2 * half + c]` is row `lane / 4 + 8 * half`, column `8 * n + 2 * (lane % 4) + c`.

constexpr int OWN = 16 * WARPS, THREADS = 32 * WARPS, PADDED = (HEAD + 15) / 16 * 16;
// 16 bytes more than a row put the rows that a warp reads together into different banks.
constexpr int PITCH = PADDED + 16 / sizeof(T), SCORE_PITCH = OTHERS + 16 / sizeof(T);

using Scores = float[OTHERS / 8][4];
using Vectors = float[PADDED / 8][4];

__device__ inline int warp() { return threadIdx.x / 32; }
__device__ inline int row_of(int half) { return threadIdx.x % 32 / 4 + 8 * half; }
__device__ inline int column_of(int n, int c) { return 8 * n + 2 * (threadIdx.x % 4) + c; }

#define HALVES _Pragma("unroll") for (int half = 0; half < 2; half++)
// The statement that follows runs for this lane's share of one row of `sums`.
#define ALONG(sums) \
    _Pragma("unroll") for (int n = 0; n < int(sizeof(sums) / sizeof(sums[0])); n++) \
    _Pragma("unroll") for (int c = 0; c < 2; c++)

// Copies the rows that `source(index)` points to, with zeros for a null pointer. Eight lanes share a row.
// With NORMALISE each row goes through an RMSNorm, and is multiplied by `gain` if there is one.
template <int ROWS, bool NORMALISE, class Source>
__device__ inline void load_tile(T *tile, Source source, const float *gain = nullptr) {
    constexpr int ROUNDS = (ROWS * 8 + THREADS - 1) / THREADS, PACKS = (PADDED + 8 * V - 1) / (8 * V);
    // All loads are under way before the first is needed.
    Pack<T, V> loaded[ROUNDS][PACKS] = {};
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        int index = (round * THREADS + threadIdx.x) / 8;
        const T *from = index < ROWS ? source(index) : nullptr;
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++) {
            int column = (pack * 8 + threadIdx.x % 8) * V;
            if (from && column < HEAD) loaded[round][pack] = *reinterpret_cast<const Pack<T, V> *>(from + column);
        }
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        int index = (round * THREADS + threadIdx.x) / 8;
        float squares = 0;
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++) {
            EACH squares += widen(loaded[round][pack].at[i]) * widen(loaded[round][pack].at[i]);
        }
        float scale = NORMALISE ? rsqrtf(sum_of_lanes<8>(squares) / HEAD + NORM_EPS) : 1;
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++) {
            int column = (pack * 8 + threadIdx.x % 8) * V;
            if (index >= ROWS || column >= PADDED) continue;
            Pack<T, V> values = loaded[round][pack];
            if (NORMALISE) EACH assign(values.at[i], widen(values.at[i]) * scale * (gain ? gain[column + i] : 1));
            *reinterpret_cast<Pack<T, V> *>(tile + index * PITCH + column) = values;
        }
    }
}

// sums += a · b, or a · bᵀ if TRANSPOSED, over DEPTH inner indices. The rows of `b` lie PITCH apart.
template <int DEPTH, int A_PITCH, bool TRANSPOSED, int N>
__device__ inline void product(float (&sums)[N][4], const bf16 *a, const bf16 *b) {
    auto pair = [](const bf16 *at) { return *reinterpret_cast<const unsigned *>(at); };
#pragma unroll
    for (int first = 0; first < DEPTH; first += 16) {
        unsigned left[4], right[2];
#pragma unroll
        for (int i = 0; i < 4; i++) left[i] = pair(a + row_of(i % 2) * A_PITCH + first + column_of(i / 2, 0));
#pragma unroll
        for (int n = 0; n < N; n++) {
            HALVES {
                int inner = first + column_of(half, 0), column = 8 * n + row_of(0);
                const bf16 *below = b + inner * PITCH + column;
                right[half] = TRANSPOSED ? pair(b + column * PITCH + inner) : below->bits | unsigned(below[PITCH].bits) << 16;
            }
            multiply_add(sums[n], left, right);
        }
    }
}

// The same in true f32, without tensor cores.
template <int DEPTH, int A_PITCH, bool TRANSPOSED, int N>
__device__ inline void product(float (&sums)[N][4], const float *a, const float *b) {
#pragma unroll 2
    for (int first = 0; first < DEPTH; first += 4) {
        Pack<float, 4> left[2] = {load<4>(a + row_of(0) * A_PITCH + first), load<4>(a + row_of(1) * A_PITCH + first)};
#pragma unroll
        for (int n = 0; n < N; n++) {
            Pack<float, 4> right[2];
            if (TRANSPOSED) {
                HALVES right[half] = load<4>(b + column_of(n, half) * PITCH + first);
            } else {
#pragma unroll
                for (int k = 0; k < 4; k++) {
                    Pack<float, 2> both = load<2>(b + (first + k) * PITCH + column_of(n, 0));
                    right[0].at[k] = both.at[0], right[1].at[k] = both.at[1];
                }
            }
#pragma unroll
            for (int k = 0; k < 4; k++) {
#pragma unroll
                for (int i = 0; i < 4; i++) sums[n][i] += left[i / 2].at[k] * right[i % 2].at[k];
            }
        }
    }
}

// Of each of this warp's tokens in `own` with each of `others`.
__device__ inline void add_scores(Scores &scores, const T *own, const T *others) {
    product<PADDED, PITCH, true>(scores, own + 16 * warp() * PITCH, others);
}

// The `others` under `weights`, which pass through `room` to become a left operand.
__device__ inline void add_weighted(Vectors &sums, const Scores &weights, const T *others, T *room) {
    T *mine = room + 16 * warp() * SCORE_PITCH;
    __syncwarp();
#pragma unroll
    for (int n = 0; n < OTHERS / 8; n++) {
        HALVES store(mine + row_of(half) * SCORE_PITCH + column_of(n, 0),
                     Pack<float, 2>{{weights[n][2 * half], weights[n][2 * half + 1]}});
    }
    __syncwarp();
    product<OTHERS, SCORE_PITCH, false>(sums, mine, others);
}
