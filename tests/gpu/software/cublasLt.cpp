// The part of cuBLASLt that lockstep calls, on host memory. Matrices are stored column by column, as there.
#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

namespace {
constexpr int INVALID_VALUE = 7, R_32F = 0, R_16BF = 14, COMPUTE_32F = 68, COMPUTE_32F_FAST_TF32 = 77;

// To the nearest number whose last `dropped` bits are zero.
float rounded(float x, int dropped) {
    uint32_t bits = __builtin_bit_cast(uint32_t, x), half = 1u << (dropped - 1);
    return x != x ? x : __builtin_bit_cast(float, (bits + half - 1 + (bits >> dropped & 1)) >> dropped << dropped);
}

struct Layout {
    int type;
    uint64_t rows, columns, stride;

    float get(const void *values, size_t index) const {
        if (type == R_32F) return static_cast<const float *>(values)[index];
        return __builtin_bit_cast(float, uint32_t(static_cast<const uint16_t *>(values)[index]) << 16);
    }

    void set(void *values, size_t index, float x) const {
        if (type == R_32F) static_cast<float *>(values)[index] = x;
        else static_cast<uint16_t *>(values)[index] = __builtin_bit_cast(uint32_t, rounded(x, 16)) >> 16;
    }

    // Its columns, or its rows, one after another.
    std::vector<float> lines(const void *values, bool by_column, bool tf32) const {
        std::vector<float> all(rows * columns);
        for (size_t column = 0; column < columns; column++) {
            for (size_t row = 0; row < rows; row++) {
                float x = get(values, column * stride + row);
                all[by_column ? column * rows + row : row * columns + column] = tf32 ? rounded(x, 13) : x;
            }
        }
        return all;
    }
};

struct Description {
    int compute, transpose_a = 0, transpose_b = 0;
    uint32_t epilogue = 1;
    const void *bias = nullptr;

    bool fits(const Layout &a, const Layout &b, const Layout &d) const {
        return a.type == b.type && (d.type == a.type || d.type == R_32F) && (epilogue == 1 || (epilogue == 4 && bias)) &&
               (transpose_a ? a.columns : a.rows) == d.rows && (transpose_b ? b.rows : b.columns) == d.columns &&
               (transpose_a ? a.rows : a.columns) == (transpose_b ? b.columns : b.rows);
    }
};

template <class V> int take(V &to, const void *from, size_t size) {
    return size == sizeof to ? std::memcpy(&to, from, size), 0 : INVALID_VALUE;
}

// Through the stand-in driver if there is one, which may be recording a graph.
void on_stream(void *stream, const std::function<void()> &work) {
    void *driver = dlopen("libcuda.so", RTLD_NOW | RTLD_NOLOAD);
    void *enqueue = driver ? dlsym(driver, "software_enqueue") : nullptr;
    enqueue ? reinterpret_cast<decltype(&on_stream)>(enqueue)(stream, work) : work();
}
} // namespace

extern "C" {
int cublasLtCreate(void **out) { return *out = new char, 0; }
int cublasLtMatmulPreferenceCreate(void **out) { return *out = new char, 0; }

int cublasLtMatrixLayoutCreate(Layout **out, int type, uint64_t rows, uint64_t columns, uint64_t stride) {
    *out = new Layout{type, rows, columns, stride};
    return (type == R_32F || type == R_16BF) && stride >= rows ? 0 : INVALID_VALUE;
}

int cublasLtMatmulDescCreate(Description **out, int compute, int scale) {
    *out = new Description{compute};
    return (compute == COMPUTE_32F || compute == COMPUTE_32F_FAST_TF32) && scale == R_32F ? 0 : INVALID_VALUE;
}

int cublasLtMatmulDescSetAttribute(Description *description, int attribute, const void *value, size_t size) {
    switch (attribute) {
    case 3: return take(description->transpose_a, value, size);
    case 4: return take(description->transpose_b, value, size);
    case 7: return take(description->epilogue, value, size);
    case 8: return take(description->bias, value, size);
    default: return INVALID_VALUE;
    }
}

int cublasLtMatmulPreferenceSetAttribute(void *, int attribute, const void *, size_t size) {
    return (attribute == 1 && size == 8) || (attribute == 3 && size == 4) ? 0 : INVALID_VALUE;
}

int cublasLtMatmulAlgoGetHeuristic(void *, Description *how, Layout *a, Layout *b, Layout *, Layout *d, void *, int,
                                   void *result, int *found) {
    return std::memset(result, 0, 96), *found = how->fits(*a, *b, *d), 0;
}

int cublasLtMatmul(void *, Description *description, const float *alpha, const void *a, Layout *of_a, const void *b,
                   Layout *of_b, const float *beta, const void *, Layout *, void *d, Layout *of_d, void *, void *, size_t,
                   void *stream) {
    if (*alpha != 1 || *beta != 0 || !description->fits(*of_a, *of_b, *of_d)) return INVALID_VALUE;
    on_stream(stream, [=, how = *description] {
        bool tf32 = how.compute == COMPUTE_32F_FAST_TF32;
        std::vector<float> left = of_a->lines(a, how.transpose_a, tf32), right = of_b->lines(b, !how.transpose_b, tf32);
        size_t depth = left.size() / of_d->rows;
        for (size_t column = 0; column < of_d->columns; column++) {
            for (size_t row = 0; row < of_d->rows; row++) {
                float sum = how.epilogue == 4 ? of_d->get(how.bias, row) : 0;
                for (size_t k = 0; k < depth; k++) sum += left[row * depth + k] * right[column * depth + k];
                of_d->set(d, column * of_d->stride + row, sum);
            }
        }
    });
    return 0;
}
}
