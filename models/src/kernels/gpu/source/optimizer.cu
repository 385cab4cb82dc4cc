// The gradient's norm, and clipping and AdamW in one pass. A warp takes one chunk, whose length V divides.

using Values = Pack<float, V>;

// See `AdamStep`.
struct Step {
    float clip, betas[2], news[2], stride, unbias, eps, decay;
};

#define PACKS _Pragma("unroll 4") for (size_t at = chunk * length + threadIdx.x * V; at < (chunk + 1) * length; at += 32 * V)

extern "C" __global__ void chunk_squares(float *sums, const float *gradient, int chunks, int length) {
    size_t chunk = blockIdx.x * blockDim.y + threadIdx.y;
    if (chunk >= size_t(chunks)) return;
    float sum = 0;
    PACKS {
        Values x = load<V>(gradient + at);
        EACH sum += x.at[i] * x.at[i];
    }
    sum = sum_of_lanes<32>(sum);
    if (threadIdx.x == 0) sums[chunk] = sum;
}

extern "C" __global__ void adamw(
    float *__restrict__ new_weights, float *__restrict__ new_first, float *__restrict__ new_second, const float *weights,
    const float *first, const float *second, const float *gradient, const float *rates, int chunks, int length,
    Step step) {
    size_t chunk = blockIdx.x * blockDim.y + threadIdx.y;
    if (chunk >= size_t(chunks)) return;
    float stride = rates[2 * chunk] * step.stride, kept = 1 - rates[2 * chunk + 1] * step.decay;
    PACKS {
        Values w = load<V>(weights + at), m = load<V>(first + at), v = load<V>(second + at), g = load<V>(gradient + at);
        EACH {
            float clipped = g.at[i] * step.clip;
            m.at[i] = m.at[i] * step.betas[0] + clipped * step.news[0];
            v.at[i] = v.at[i] * step.betas[1] + clipped * clipped * step.news[1];
            w.at[i] = w.at[i] * kept - m.at[i] / (sqrtf(v.at[i]) * step.unbias + step.eps) * stride;
        }
        store(new_weights + at, w), store(new_first + at, m), store(new_second + at, v);
    }
}
