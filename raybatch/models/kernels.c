// The loops between a CPU's matrix products. kernels.py compiles them and says what each is for.
//
// BFLOAT16 chooses the type of a model's numbers, and WIDTH is that of an attention head. Sums are
// in float32 or better, and a row's are taken in an order that no other row can change.

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef int64_t count;
#define PRAGMA(text) _Pragma(#text)
#define EACH(i, n) for (count i = 0; i < (n); i++)
#define IN_PARALLEL(i, n) PRAGMA(omp parallel for num_threads(threads)) EACH(i, n)
#define VECTORS(...) PRAGMA(omp simd __VA_ARGS__)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))

static inline uint32_t bits_of(float x) { uint32_t b; memcpy(&b, &x, 4); return b; }
static inline float float_of(uint32_t b) { float x; memcpy(&x, &b, 4); return x; }

#if BFLOAT16
typedef uint16_t number;
static inline float load(number x) { return float_of((uint32_t)x << 16); }
static inline number rounded(float x) {
    return x == x ? (bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16 : 0x7FC0;
}
#else
typedef float number;
static inline float load(number x) { return x; }
static inline number rounded(float x) { return x; }
#endif

// The compiler cannot make vector instructions of libm's expf and logf, but it can of these two.

// For x <= 0. With x = n ln 2 + r, it is 2^n times the Taylor series of e^r.
static inline float exponential(float x) {
    float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float rest = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f))));
    float series = 1 + r * (1 + r * (0.5f + r * rest));
    return x < -87 ? 0 : series * float_of((bits_of(shifted) + 127) << 23);
}

// For x > 0. With x = 2^n m and m near 1, it is n ln 2 + 2 artanh((m - 1) / (m + 1)).
static inline float logarithm(float x) {
    int32_t n = (int32_t)(bits_of(x) - bits_of(0.70710678f)) >> 23;
    float m = float_of(bits_of(x) - ((uint32_t)n << 23)), z = (m - 1) / (m + 1), y = z * z;
    return n * 0.69314718f + z * (2 + y * (2 / 3.f + y * (2 / 5.f + y * (2 / 7.f + y * (2 / 9.f)))));
}

// Attention

enum { QUERY, KEY, VALUE, MASK, OUTPUT };
typedef float four __attribute__((vector_size(16)));  // one number for each of four queries
typedef float eight __attribute__((vector_size(32)));
typedef uint32_t eight_words __attribute__((vector_size(32)));

// Sixteen numbers. Those of bfloat16 are quickest to take apart into the even and the odd ones.
#if BFLOAT16
#define PLACE(half, i) (2 * (i) + (half))
static inline eight half_of(const number *numbers, int half) {
    eight_words words;
    memcpy(&words, numbers, sizeof words);
    return (eight)(half ? words & 0xFFFF0000 : words << 16);
}
#else
#define PLACE(half, i) (8 * (half) + (i))
static inline eight half_of(const number *numbers, int half) {
    eight own;
    return memcpy(&own, numbers + 8 * half, sizeof own), own;
}
#endif

#ifdef __clang__
#define PICK __builtin_shufflevector
#else  // gcc has that only from release 12
#define PICK(a, b, ...) __builtin_shuffle(a, b, (eight_words){__VA_ARGS__})
#endif

static inline four sum_of_each(const eight x[4]) {
#define PAIRS(a, b) (PICK(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + PICK(a, b, 1, 3, 9, 11, 5, 7, 13, 15))
    eight first = PAIRS(x[0], x[1]), second = PAIRS(x[2], x[3]), all = PAIRS(first, second);
    return (four){all[0], all[1], all[2], all[3]} + (four){all[4], all[5], all[6], all[7]};
}

static inline void fetch(const number *row) {
    EACH(line, (WIDTH * sizeof(number) + 63) / 64) __builtin_prefetch((char *)row + 64 * line);
}

// Up to four queries of one head. `step` leads from one row of each tensor to the next.
static void attend_head(number *const at[], const count step[], count queries, count keys,
                        float scaling) {
    eight query[4][WIDTH / 16][2];
    const number *mask[4];
    EACH(q, 4) {
        count row = LEAST(q, queries - 1);
        mask[q] = at[MASK] + row * step[MASK];
        EACH(d, WIDTH / 16) EACH(h, 2)
            query[q][d][h] = half_of(at[QUERY] + row * step[QUERY] + 16 * d, h) * scaling;
    }
    // Padding, and the keys of beams that died out, are never read.
    four weight[keys], most = (four){0} - INFINITY, total = {0};
    count seen[keys], n = 0;
    EACH(k, keys) {
        four own = {load(mask[0][k]), load(mask[1][k]), load(mask[2][k]), load(mask[3][k])};
        weight[n] = own, seen[n] = k;
        n += MOST(MOST(own[0], own[1]), MOST(own[2], own[3])) != -INFINITY;
    }
    EACH(k, n) {
        const number *key = at[KEY] + seen[k] * step[KEY];
        fetch(at[VALUE] + seen[k] * step[VALUE]);
        eight dot[4] = {0};
        EACH(d, WIDTH / 16) EACH(h, 2) EACH(q, 4)
            dot[q] += query[q][d][h] * half_of(key + 16 * d, h);
        weight[k] += sum_of_each(dot);
        VECTORS() EACH(q, 4) most[q] = MOST(weight[k][q], most[q]);
    }
    EACH(k, n) weight[k] -= most;
    VECTORS() EACH(i, 4 * n) ((float *)weight)[i] = exponential(((float *)weight)[i]);
    EACH(k, n) total += weight[k];
    for (count start = 0; start < WIDTH; start += 16) {
        eight mixed[4][2] = {0};
        EACH(k, n) {
            const number *value = at[VALUE] + seen[k] * step[VALUE] + start;
            EACH(h, 2) EACH(q, 4) mixed[q][h] += weight[k][q] * half_of(value, h);
        }
        EACH(q, 4) if (q < queries) {
            number *output = at[OUTPUT] + q * step[OUTPUT] + start;
            eight own[2] = {mixed[q][0] * (1 / total[q]), mixed[q][1] * (1 / total[q])};
            VECTORS() EACH(i, 8) EACH(h, 2) output[PLACE(h, i)] = rounded(own[h][i]);
        }
    }
}

// Each tensor has the strides of its inputs, its heads and its rows.
void attend(int threads, number *tensor[], const count stride[][3], count inputs, count heads,
            count queries, count keys, float scaling) {
    IN_PARALLEL(task, inputs * heads) for (count q = 0; q < queries; q += 4) {
        number *at[5];
        count step[5];
        EACH(t, 5) {
            step[t] = stride[t][2];
            at[t] = tensor[t] + task / heads * stride[t][0] + task % heads * stride[t][1];
            at[t] += t == KEY || t == VALUE ? 0 : q * step[t];
        }
        attend_head(at, step, queries - q, keys, scaling);
    }
}

// Distributions over the vocabulary

enum { BLOCK = 512 };  // summed in float32, and the blocks in float64
#define BLOCKS(start, n, size) \
    for (count start = 0, n; (n = LEAST(BLOCK, size - start)) > 0; start += BLOCK)

// Insertion sort, of only those blocks that have a value to insert.
static void find_best(const number *values, count size, count wanted, float *best, count *index) {
    EACH(place, wanted) best[place] = -INFINITY, index[place] = place;
    for (count start = 0; start < size; start += 128) {
        count n = LEAST(128, size - start);
        float least = best[wanted - 1];
        int any = 0;
        VECTORS(reduction(| : any)) EACH(v, n) any |= load(values[start + v]) > least;
        EACH(v, any ? n : 0) {
            float value = load(values[start + v]);
            count place = wanted - 1;
            if (!(value > best[place])) continue;
            for (; place > 0 && value > best[place - 1]; place--)
                best[place] = best[place - 1], index[place] = index[place - 1];
            best[place] = value, index[place] = start + v;
        }
    }
}

// log Σ exp(logits - most), and the entropy of their softmax.
static float log_sum(const number *logits, count size, float most, float *entropy) {
    double total = 0, weighted = 0;
    BLOCKS(start, n, size) {
        float sum = 0, dot = 0;
        VECTORS(reduction(+ : sum, dot)) EACH(v, n) {
            float shifted = load(logits[start + v]) - most, e = exponential(shifted);
            sum += e, dot += e * shifted;
        }
        total += sum, weighted += dot;
    }
    *entropy = log(total) - weighted / total;
    return log(total);
}

void top_k(int threads, const number *scores, count rows, count stride, count size, count wanted,
           float *best, count *token) {
    IN_PARALLEL(row, rows)
        find_best(scores + row * stride, size, wanted, best + row * wanted, token + row * wanted);
}

void likeliest(int threads, const number *logits, count rows, count stride, count size,
               count wanted, float *log_p, count *token, float *entropy) {
    IN_PARALLEL(row, rows) {
        float *best = log_p + row * wanted;
        find_best(logits + row * stride, size, wanted, best, token + row * wanted);
        float most = best[0], rest = log_sum(logits + row * stride, size, most, entropy + row);
        EACH(place, wanted) best[place] = best[place] - most - rest;
    }
}

// `weights` are [rows, 2, members]. For each of the two, `entropies` gets that of the mean
// distribution, the mean of the members' own, and -(Σ w p) · (Σ w log p).
void mix(int threads, const number *logits[], const count stride[], count rows, count members,
         count size, const float *weights, float *normalisers, float *log_mean,
         float entropies[][3][2]) {
    IN_PARALLEL(row, rows) {
        const float *weight = weights + row * 2 * members;
        float most[members], rest[members], entropy;
        double sums[3][2] = {0};
        count token;
        EACH(m, members) {
            find_best(logits[m] + row * stride[m], size, 1, most + m, &token);
            rest[m] = log_sum(logits[m] + row * stride[m], size, most[m], &entropy);
            normalisers[row * members + m] = most[m] + rest[m];
            EACH(w, 2) sums[1][w] += weight[w * members + m] * entropy;
        }
        BLOCKS(start, n, size) {
            float mean[2][BLOCK] = {0}, mean_log[2][BLOCK] = {0};
            EACH(m, members) {
                const number *own = logits[m] + row * stride[m] + start;
                float first = weight[m], second = weight[members + m];
                VECTORS() EACH(v, n) {
                    float log_p = load(own[v]) - most[m] - rest[m], p = exponential(log_p);
                    mean[0][v] += first * p, mean_log[0][v] += first * log_p;
                    mean[1][v] += second * p, mean_log[1][v] += second * log_p;
                }
            }
            EACH(w, 2) {
                float own = 0, cross = 0, *logs = mean_log[w];
                VECTORS(reduction(+ : own, cross)) EACH(v, n) {
                    cross += mean[w][v] * logs[v];
                    own += mean[w][v] * (logs[v] = logarithm(MOST(mean[w][v], 0x1p-126f)));
                }
                sums[0][w] -= own, sums[2][w] -= cross;
            }
            memcpy(log_mean + row * size + start, mean_log[0], n * sizeof(float));
        }
        EACH(kind, 3) EACH(w, 2) entropies[row][kind][w] = sums[kind][w];
    }
}

// The two sides of an int8 product

enum { MIXED = 16 };  // the size of the Hadamard matrix

// A row of `states`, times `balance` and then mixed, becomes scale * (levels - zero). `terms` gets
// its scale, its zero and its product with `mean`.
void quantise(int threads, const float *states, const float *balance, const float *mean, count rows,
              count width, uint8_t *levels, float terms[][3]) {
    IN_PARALLEL(row, rows) {
        float own[width], low = 0, high = 0, common = 0;
        VECTORS(reduction(+ : common)) EACH(d, width) {
            float x = states[row * width + d];
            own[d] = x * balance[d], common += x * mean[d];
        }
        if (width % MIXED == 0) for (count half = width / 2; half >= width / MIXED; half /= 2)
            for (float *first = own; first < own + width; first += 2 * half) VECTORS() EACH(d, half) {
                float a = first[d], b = first[half + d];
                first[d] = a + b, first[half + d] = a - b;
            }
        VECTORS(reduction(min : low) reduction(max : high)) EACH(d, width)
            low = LEAST(own[d], low), high = MOST(own[d], high);
        float scale = MOST((high - low) / 254, 0x1p-126f), zero = ceilf(-low / scale);
        terms[row][0] = scale, terms[row][1] = zero, terms[row][2] = common;
        uint8_t *restrict level = levels + row * width;
        VECTORS() EACH(d, width) level[d] = (int32_t)(own[d] * (1 / scale) + (zero + 0.5f));
    }
}

void rescale(int threads, float *product, const float terms[][3], const float *sums,
             const float *bias, count rows, count width) {
    IN_PARALLEL(row, rows) {
        float *own = product + row * width;
        float scale = terms[row][0], zero = terms[row][1], common = terms[row][2];
        VECTORS() EACH(d, width) own[d] = (own[d] - zero * sums[d]) * scale + common + bias[d];
    }
}
