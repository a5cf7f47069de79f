// From states to the levels that an int8 product multiplies.

#include "kernels.h"

#ifndef LEVEL  // products.c includes this file, and may want them wider
#define LEVEL uint8_t
#endif

enum { MIXED = 16 };  // the size of the Hadamard matrix

// As `quantise` in int8.py. A row, times `balance` and then mixed, becomes scale * (levels - zero).
// `terms` gets its scale, its zero and its product with `mean`.
static void quantise_row(const float *restrict row, const float *balance, const float *mean,
                         count width, LEVEL *restrict levels, float terms[3]) {
    float mixed[width] __attribute__((aligned(LINE))), low = 0, high = 0, common = 0;
    count part = width / MIXED;
    VECTORS(reduction(+ : common)) EACH(d, width)
        mixed[d] = row[d] * balance[d], common += row[d] * mean[d];
#define BUTTERFLIES(type, d) { \
    type x[MIXED]; \
    UNROLLED(i, MIXED) memcpy(x + i, mixed + i * part + d, sizeof(type)); \
    UNROLLED(round, 4) UNROLLED(i, MIXED) if (!(i & 8 >> round)) { \
        type a = x[i], b = x[i | 8 >> round]; \
        x[i] = a + b, x[i | 8 >> round] = a - b; \
    } \
    UNROLLED(i, MIXED) memcpy(mixed + i * part + d, x + i, sizeof(type)); \
}
    if (width % MIXED == 0) {
        typedef float eight __attribute__((vector_size(32)));
        count d = 0;
        for (; d + LANES <= part; d += LANES) BUTTERFLIES(floats, d)
        for (; d + 8 <= part; d += 8) BUTTERFLIES(eight, d)
        for (; d < part; d++) BUTTERFLIES(float, d)
    }
    VECTORS(reduction(min : low) reduction(max : high)) EACH(d, width)
        low = LEAST(mixed[d], low), high = MOST(mixed[d], high);
    float scale = MOST((high - low) / 254, 0x1p-126f), zero = ceilf(-low / scale);
    terms[0] = scale, terms[1] = zero, terms[2] = common;
    VECTORS() EACH(d, width) levels[d] = (int32_t)(mixed[d] * (1 / scale) + (zero + 0.5f));
}

// A row of `levels` has `stride` places, and those past the width get zeros.
void quantise(int threads, const float *states, const float *balance, const float *mean, count rows,
              count width, count stride, LEVEL *levels, float terms[][3]) {
    IN_PARALLEL(row, rows) {
        quantise_row(states + row * width, balance, mean, width, levels + row * stride, terms[row]);
        for (count d = width; d < stride; d++) levels[row * stride + d] = 0;
    }
}
