// Matrix products for a CPU with AVX2. products.py compiles them and says when they are used.
//
// The weights lie in panels of 16 outputs. A tile of up to six rows by one panel keeps its sums in
// twelve registers. Each sum runs over the width in order, so no other row can change it.
//
// A step along the width takes one float, or with INTEGERS a pair of levels. Those are widened to
// 16 bits, because without VNNI the instruction that multiplies bytes overflows.

#include <stdint.h>

#ifndef __AVX2__
#error The compiler does not target AVX2.
#endif

typedef int64_t count;
#define EACH(i, n) for (count i = 0; i < (n); i++)

#if INTEGERS
typedef int32_t step;
typedef int8_t stored[2];
typedef int16_t pairs __attribute__((vector_size(32)));
#define TIMES(a, b) __builtin_ia32_pmaddwd256((pairs)(a), (pairs)(b))
#define FINISHED(sum, scale) ((sum) * (scale))
#else
typedef float step, stored;
#define TIMES(a, b) ((a) * (b))
#define FINISHED(sum, bias) ((sum) + (bias))
#endif

typedef step eight __attribute__((vector_size(32), aligned(4), may_alias));
enum { PANEL = 16, ROWS = 6 };

// At each step it asks for `pace` more bytes from `ahead`, so the next panel is there in time.
static inline __attribute__((always_inline)) void
tile(count rows, const step *states, const eight *panel, count steps, const char *ahead, count pace,
     step sums[][PANEL]) {
    eight sum[ROWS][2] = {0};
    EACH(d, steps) {
        __builtin_prefetch(ahead + d * pace, 0, 2);
        EACH(r, rows) {
            eight state = states[r * steps + d] - (eight){0};  // in all eight places
            EACH(h, 2) sum[r][h] += TIMES(state, panel[2 * d + h]);
        }
    }
    EACH(r, rows) EACH(h, 2) ((eight *)sums[r])[h] = sum[r][h];
}

// `states` are [rows, steps] and `weights` [panels, steps, PANEL]. `last` is each output's bias, or
// with INTEGERS its scale.
void multiply(int threads, const step *states, const stored *weights, const float *last, count rows,
              count steps, count outputs, float *product) {
    count tiles = rows / ROWS + 1, pace = (PANEL * sizeof(stored) + tiles - 1) / tiles;
#pragma omp parallel for num_threads(threads)
    for (count first = 0; first < outputs; first += PANEL) {
        const stored *own = weights + first * steps;
        const char *ahead = (const char *)(own + PANEL * steps);
#if INTEGERS
        eight panel[2 * steps];
        EACH(i, 2 * PANEL * steps) ((int16_t *)panel)[i] = ((const int8_t *)own)[i];
#else
        const eight *panel = (const eight *)own;
#endif
        for (count row = 0, n; row < rows; row += n, ahead += pace * steps) {
            step sums[ROWS][PANEL];
#define TILE(size) tile(n = size, states + row * steps, panel, steps, ahead, pace, sums)
            if (rows - row >= ROWS && rows - row != 8) TILE(ROWS);  // 4 + 4 is faster than 6 + 2
            else if (rows - row >= 4) TILE(4);
            else if (rows - row >= 2) TILE(2);
            else TILE(1);
            float *restrict out = product + row * outputs + first;
#define WRITE(size) EACH(r, n) _Pragma("omp simd") EACH(o, size) \
    out[r * outputs + o] = FINISHED(sums[r][o], last[first + o])
            if (outputs - first >= PANEL) WRITE(PANEL);
            else WRITE(outputs - first);
        }
    }
}
