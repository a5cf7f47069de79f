// Whole linear layers, in float32 or with INTEGERS in int8. products.py says when they are used.
//
// The weights lie in panels of a few vectors of outputs. A tile of some rows by one panel keeps its
// sums in registers. Each sum runs over the width in order, so no other row can change it.
//
// A step along the width takes 32 bits of a row: a float, or four levels. Without VNNI it takes two
// levels that are widened to 16 bits, because the instruction that multiplies bytes overflows.

#include <omp.h>

#include "kernels.h"

#ifndef __AVX2__
#error The compiler does not target AVX2.
#endif

#if !INTEGERS
typedef float level, stored, step;
typedef floats vector;
#define ADD_PRODUCT(sum, a, b) sum += (a) * (b)
#else
typedef int8_t stored;
typedef int32_t step __attribute__((may_alias));
typedef integers vector;
#if LANES == 16 && defined(__AVX512VNNI__)
typedef uint8_t level;
#define ADD_PRODUCT(sum, a, b) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif LANES == 8 && defined(__AVXVNNI__)
typedef uint8_t level;
#define ADD_PRODUCT(sum, a, b) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#else
typedef int16_t level;
#define ADD_PRODUCT(sum, a, b) { \
    vector pairs; \
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b)); \
}
#endif
#endif

enum { PANEL = COLUMNS * LANES, DEPTH = sizeof(step) / sizeof(level) };
enum { WIDENS = sizeof(level) > sizeof(stored) };
const int panel_outputs = PANEL, step_depth = DEPTH;

// The layer's numbers for each output, padded to whole panels, and each row's `terms`.
typedef struct {
    const float *bias, *scale, *sums;
    const float (*terms)[3];
} finish;

enum { NONE, RELU, GELU };

// x Φ(x), with the tail of Φ to 1e-7 by formula 7.1.26 of Abramowitz and Stegun, as in oneDNN.
INLINE float gelu(float x) {
    float t = 1 / (1 + 0.2316419f * fabsf(x));
    float rest = 0.71070687f + t * (-0.72657601f + t * 0.53070271f);
    float tail = t * (0.12741480f + t * (-0.14224837f + t * rest)) * exponential(-0.5f * x * x);
    return x * (x < 0 ? tail : 1 - tail);
}

static void activate(int activation, float *tile, count rows, count stride) {
    for (float *row = tile; row < tile + rows * stride; row += stride) {
        if (activation == RELU) VECTORS() EACH(i, PANEL) row[i] = row[i] < 0 ? 0 : row[i];
        else VECTORS() EACH(i, PANEL) row[i] = gelu(row[i]);
    }
}

// At each step it asks for `pace` more bytes from `ahead`, so the next panel is there in time.
INLINE void tile(count rows, const step *states, const vector *panel, count steps, const char *ahead,
                 count pace, finish f, float *product, count stride) {
    vector sum[ROWS][COLUMNS];
    UNROLLED(r, rows) UNROLLED(c, COLUMNS) {
        sum[r][c] = (vector){0};
        __builtin_prefetch(product + r * stride + c * LANES, 1);
    }
    EACH(d, steps) {
        UNROLLED(i, COLUMNS / 2) __builtin_prefetch(ahead + d * pace + i * pace / 2, 0, 2);
        vector weight[COLUMNS];
        UNROLLED(c, COLUMNS) weight[c] = panel[COLUMNS * d + c];
        UNROLLED(r, rows) {
            vector state = states[r * steps + d] - (vector){0};  // in every lane
            UNROLLED(c, COLUMNS) ADD_PRODUCT(sum[r][c], state, weight[c]);
        }
    }
    UNROLLED(r, rows) UNROLLED(c, COLUMNS) {
        floats result = __builtin_convertvector(sum[r][c], floats);
#if INTEGERS
        result = result * ((floats *)f.scale)[c] - f.terms[r][1] * ((floats *)f.sums)[c];
        result = result * f.terms[r][0] + f.terms[r][2];
#endif
        ((floats *)(product + r * stride))[c] = result + ((floats *)f.bias)[c];
    }
}

// `states` are [rows, steps] and `weights` [panels, steps, PANEL, DEPTH]. If it WIDENS them,
// `room` holds a panel for each thread.
static void multiply(int threads, const step *states, const stored *weights, level *room, finish all,
                     count rows, count steps, count outputs, int activation, float *product) {
    count size = PANEL * DEPTH * steps, tiles = (rows + ROWS - 1) / ROWS;
    count pace = (PANEL * DEPTH * sizeof(stored) + tiles - 1) / MOST(tiles, 1);
    IN_PARALLEL(p, (outputs + PANEL - 1) / PANEL) {
        const stored *source = weights + p * size;
        const char *ahead = (const char *)(source + size);
        level *widened = WIDENS ? room + omp_get_thread_num() * size : NULL;
        if (WIDENS) VECTORS() EACH(i, size) widened[i] = source[i];
        const vector *panel = WIDENS ? (const vector *)widened : (const vector *)source;
        count first = p * PANEL, left = outputs - first, stride = left < PANEL ? PANEL : outputs;
        for (count row = 0, n; row < rows; row += n, ahead += pace * steps) {
            float edge[ROWS][PANEL], *whole = product + row * outputs + first;
            float *out = left < PANEL ? edge[0] : whole;
            finish f = {all.bias + first, NULL, NULL, NULL};
            if (INTEGERS) f = (finish){f.bias, all.scale + first, all.sums + first, all.terms + row};
#define TILE(size) tile(n = size, states + row * steps, panel, steps, ahead, pace, f, out, stride)
            if (rows - row >= ROWS && rows - row != 8) TILE(ROWS);  // 4 + 4 is faster than 6 + 2
            else if (rows - row >= 4) TILE(4);
            else if (rows - row >= 2) TILE(2);
            else TILE(1);
            if (activation != NONE) activate(activation, out, n, stride);
            if (left < PANEL) EACH(r, n) memcpy(whole + r * outputs, edge[r], left * sizeof(float));
        }
    }
}

#if INTEGERS
#define LEVEL level
#include "levels.c"

// `by_output` holds `bias`, `scale` and `sums`. Returns 1 if memory ran out.
int linear(int threads, const float *states, const stored *weights, const float *by_output,
           const float *balance, const float *mean, count rows, count width, count outputs,
           int activation, float *product) {
    count steps = (width + DEPTH - 1) / DEPTH, padded = (outputs + PANEL - 1) / PANEL * PANEL;
    count panels = WIDENS * threads * PANEL * steps;
    step *room = allocate((panels + rows * (steps + 3)) * sizeof(step));
    if (!room) return 1;
    step *levels = room + panels;
    float (*terms)[3] = (float (*)[3])(levels + rows * steps);
    quantise(threads, states, balance, mean, rows, width, DEPTH * steps, (level *)levels, terms);
    finish f = {by_output, by_output + padded, by_output + 2 * padded, (const float (*)[3])terms};
    multiply(threads, levels, weights, (level *)room, f, rows, steps, outputs, activation, product);
    free(room);
    return 0;
}
#else
int linear(int threads, const float *states, const stored *weights, const float *bias, count rows,
           count width, count outputs, int activation, float *product) {
    finish f = {bias, NULL, NULL, NULL};
    multiply(threads, states, weights, NULL, f, rows, width, outputs, activation, product);
    return 0;
}
#endif
