// What the C files share. Sums are in float32 or better, and a row's are taken in an order that no
// other row can change.

#ifndef KERNELS_H
#define KERNELS_H

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t count;
#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define EACH(i, n) for (count i = 0; i < (n); i++)
#define UNROLLED(i, n) PRAGMA(GCC unroll 16) EACH(i, n)
#define IN_PARALLEL(i, n) PRAGMA(omp parallel for num_threads(threads)) EACH(i, n)
#define VECTORS(...) PRAGMA(omp simd __VA_ARGS__)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))

// A tile of sums is ROWS by COLUMNS vectors of LANES numbers, which nearly fills the registers.
#if defined(__AVX512BW__)
#define LANES 16
#define COLUMNS 4
#elif defined(__AVX__)
#define LANES 8
#define COLUMNS 2
#else
#define LANES 4
#define COLUMNS 4
#endif
enum { ROWS = 6, LINE = 64 };  // a cache line, in bytes

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE uint32_t bits_of(float x) { uint32_t b; memcpy(&b, &x, 4); return b; }
INLINE float float_of(uint32_t b) { float x; memcpy(&x, &b, 4); return x; }
INLINE void *allocate(count bytes) { return aligned_alloc(LINE, (bytes / LINE + 1) * LINE); }

// The type of a model's numbers.
#if BFLOAT16
typedef uint16_t number;
INLINE float load(number x) { return float_of((uint32_t)x << 16); }
INLINE number rounded(float x) {
    return x == x ? (bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16 : 0x7FC0;
}
#else
typedef float number;
INLINE float load(number x) { return x; }
INLINE number rounded(float x) { return x; }
#endif

// For x <= 0. With x = n ln 2 + r, it is 2^n times the Taylor series of e^r. The compiler can make
// vector instructions of this, and not of libm's expf.
INLINE float exponential(float x) {
    float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float rest = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f))));
    float series = 1 + r * (1 + r * (0.5f + r * rest));
    return x < -87 ? 0 : series * float_of((bits_of(shifted) + 127) << 23);
}

#endif
