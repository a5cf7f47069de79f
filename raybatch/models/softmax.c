// Distributions over the vocabulary. kernels.py says what each function is for.

#include "kernels.h"

// For x > 0. With x = 2^n m and m near 1, it is n ln 2 + 2 artanh((m - 1) / (m + 1)).
INLINE float logarithm(float x) {
    int32_t n = (int32_t)(bits_of(x) - bits_of(0.70710678f)) >> 23;
    float m = float_of(bits_of(x) - ((uint32_t)n << 23)), z = (m - 1) / (m + 1), y = z * z;
    return n * 0.69314718f + z * (2 + y * (2 / 3.f + y * (2 / 5.f + y * (2 / 7.f + y * (2 / 9.f)))));
}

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
