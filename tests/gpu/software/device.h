// The part of CUDA C++ that our kernels and CubeCL's use, for a CPU.
#include "threads.h"

#define SOFTWARE_DEVICE
#define __global__
#define __device__
#define __shared__ static
#define __align__(bytes) alignas(bytes)
#define __launch_bounds__(...)
#define __grid_constant__
#define __forceinline__ inline

// Without <cmath>, which would double the time to compile.
#define UNARY(name) \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline float name##f(float x) { return __builtin_##name##f(x); }
UNARY(cos) UNARY(erf) UNARY(exp) UNARY(fabs) UNARY(log) UNARY(sin) UNARY(sqrt)
#define __expf expf
#define fmaxf __builtin_fmaxf
#define fma __builtin_fmaf
#define powf __builtin_powf
#define isnan __builtin_isnan

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline void __syncthreads() { software::wait(software::block_barrier); }
inline void __syncwarp(unsigned = 0) { software::wait(software::warp_barriers[software::current / 32]); }
template <class V> V __shfl_xor_sync(unsigned, V mine, int bits) {
    return software::exchange(mine)[software::current % 32 ^ bits];
}
template <class V> V __shfl_sync(unsigned, V mine, int lane) { return software::exchange(mine)[lane % 32]; }
inline unsigned __activemask() { return ~0u; }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long>(a) * b >> 32; }

// cvt.rn.bf16.f32
inline unsigned short round_to_bf16(float x) {
    unsigned bits = __builtin_bit_cast(unsigned, x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

struct __nv_bfloat16 {
    unsigned short bits;

    __nv_bfloat16() = default;
    __nv_bfloat16(float x) : bits(round_to_bf16(x)) {}
    operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// mma.m16n8k16 on bf16, with the fragments that the PTX manual gives for it.
inline void multiply_add(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    struct Fragments {
        unsigned a[4], b[2];
    };
    const Fragments *lanes = software::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
    unsigned lane = software::current % 32;
    for (unsigned i = 0; i < 4; i++) {
        unsigned row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
        for (unsigned k = 0; k < 16; k++) {
            unsigned left = lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2];
            unsigned right = lanes[column * 4 + k % 8 / 2].b[k / 8];
            c[i] += __uint_as_float(left >> k % 2 * 16 << 16) * __uint_as_float(right >> k % 2 * 16 << 16);
        }
    }
}
