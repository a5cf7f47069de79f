// softmax(scaling * query @ key.mT + mask + bias) @ value, one head at a time.
//
// A decoding step has a few queries for each head, and waits for memory. A whole text has many, and
// waits for arithmetic. So each has its own loops. In both, masked keys change no bit of a sum.

#include "kernels.h"

enum { QUERY, MASK, BIAS, OUTPUT, KEY, VALUE, TENSORS };

// The type of the keys and the values, which may be narrower than the other numbers.
#if CACHE_BFLOAT16
typedef uint16_t cached;
#else
typedef float cached;
#endif

// The bias has one number for each `slots` keys in a row. `width` is a multiple of 16.
typedef struct {
    void *at[TENSORS];
    count step[TENSORS];  // from one row to the next
    count queries, keys, slots, width;
    float scaling;
} head;

INLINE number *row_of(const head *h, int tensor, count row) {
    return (number *)h->at[tensor] + row * h->step[tensor];
}

INLINE const cached *cached_row(const head *h, int tensor, count row) {
    return (cached *)h->at[tensor] + row * h->step[tensor];
}

INLINE floats load_cached(const cached *numbers) {
#if CACHE_BFLOAT16 && defined(__AVX2__)  // gcc would widen each half of the vector apart
    integers wide;
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*(const cached (*)[LANES])numbers));
    return (floats)(wide << 16);
#elif CACHE_BFLOAT16
    floats wide;
    EACH(i, LANES) wide[i] = float_of((uint32_t)numbers[i] << 16);
    return wide;
#else
    return *(const floats *)numbers;
#endif
}

// The first `n` numbers, and then zeros.
INLINE floats load_lanes(const number *numbers, count n) {
    float lanes[LANES] = {0};
    if (n >= LANES) VECTORS() EACH(i, LANES) lanes[i] = load(numbers[i]);
    else EACH(i, n) lanes[i] = load(numbers[i]);
    return *(floats *)lanes;
}

INLINE void store_lanes(number *numbers, floats x) {
    VECTORS() EACH(i, LANES) numbers[i] = rounded(((float *)&x)[i]);
}

// The lower or the upper halves of two vectors, interleaved.
#define ZIP2(i) i, LANES + i, i + 1, LANES + i + 1
#if LANES == 16
#define ZIP(i) ZIP2(i), ZIP2(i + 2), ZIP2(i + 4), ZIP2(i + 6)
#elif LANES == 8
#define ZIP(i) ZIP2(i), ZIP2(i + 2)
#else
#define ZIP ZIP2
#endif
#ifdef __clang__
#define PICK __builtin_shufflevector
#else  // gcc has that only from release 12
#define PICK(a, b, ...) __builtin_shuffle(a, b, (integers){__VA_ARGS__})
#endif
INLINE floats lower(floats a, floats b) { return PICK(a, b, ZIP(0)); }
INLINE floats upper(floats a, floats b) { return PICK(a, b, ZIP(LANES / 2)); }

// A step: four queries at a time, with the lanes along the width

typedef float four __attribute__((vector_size(16), may_alias));  // a number for each query

// Padding, and the keys of beams that died out, are never read. Heads share this list.
typedef struct { four mask; int32_t key, place; } visible_key;

static count list_visible(const head *h, const count rows[4], visible_key *visible) {
    count n = 0;
    for (int32_t key = 0, place = 0; key < h->keys; place++) EACH(slot, h->slots) {
        int is_visible = 0;
        UNROLLED(q, 4) {
            float mask = load(row_of(h, MASK, rows[q])[key]);
            visible[n].mask[q] = mask, is_visible |= mask != -INFINITY;
        }
        visible[n].key = key++, visible[n].place = place;
        n += is_visible;
    }
    return n;
}

INLINE four sum_of_each(const floats x[4]) {
    floats even = lower(x[0], x[2]) + upper(x[0], x[2]), odd = lower(x[1], x[3]) + upper(x[1], x[3]);
    union { floats all; four parts[LANES / 4]; } sums = {lower(even, odd) + upper(even, odd)};
    UNROLLED(part, LANES / 4 - 1) sums.parts[0] += sums.parts[part + 1];
    return sums.parts[0];
}

INLINE void fetch(const cached *row, count width) {
    for (count d = 0; d < width; d += LINE / sizeof(cached)) __builtin_prefetch(row + d, 0, 2);
}

// Meanwhile it asks for the keys and values of the `next` head.
static void attend_four(const head *h, const head *next, const count rows[4],
                        const visible_key *visible, count n, four *weight) {
    count width = h->width;
    floats query[width / LANES][4];
    EACH(d, width / LANES) EACH(q, 4)
        query[d][q] = load_lanes(row_of(h, QUERY, rows[q]) + LANES * d, LANES) * h->scaling;
    four most = (four){0} - INFINITY, total = {0};
    EACH(k, n) {
        const cached *key = cached_row(h, KEY, visible[k].key);
        fetch(cached_row(next, KEY, visible[k].key), width);
        floats dot[4] = {0};
        EACH(d, width / LANES) {
            floats part = load_cached(key + LANES * d);
            UNROLLED(q, 4) dot[q] += query[d][q] * part;
        }
#define BIAS_OF(q) load(row_of(h, BIAS, rows[q])[visible[k].place])
        four bias = {BIAS_OF(0), BIAS_OF(1), BIAS_OF(2), BIAS_OF(3)};
        weight[k] = visible[k].mask + bias + sum_of_each(dot);
        VECTORS() EACH(q, 4) most[q] = MOST(weight[k][q], most[q]);
    }
    EACH(k, n) weight[k] -= most;
    VECTORS() EACH(i, 4 * n) ((float *)weight)[i] = exponential(((float *)weight)[i]);
    EACH(k, n) total += weight[k];
    for (count d = 0; d < width; d += 2 * LANES) {
        count second = d + LANES < width ? LANES : 0;
        floats mixed[4][2] = {0};
        EACH(k, n) {
            const cached *value = cached_row(h, VALUE, visible[k].key) + d;
            fetch(cached_row(next, VALUE, visible[k].key) + d, 2 * LANES);
            UNROLLED(c, 2) {
                floats part = load_cached(value + c * second);
                UNROLLED(q, 4) mixed[q][c] += ((float *)weight)[4 * k + q] * part;
            }
        }
        UNROLLED(q, 4) UNROLLED(c, 2)
            store_lanes(row_of(h, OUTPUT, rows[q]) + d + c * second, mixed[q][c] * (1 / total[q]));
    }
}

// A text: each lane is a query, so that every sum runs over the keys in order

typedef floats lanes_row[COLUMNS];

INLINE void transpose(floats x[LANES]) {
    UNROLLED(round, __builtin_ctz(LANES)) {
        floats zipped[LANES];
        UNROLLED(i, LANES / 2) {
            zipped[2 * i] = lower(x[i], x[i + LANES / 2]);
            zipped[2 * i + 1] = upper(x[i], x[i + LANES / 2]);
        }
        UNROLLED(i, LANES) x[i] = zipped[i];
    }
}

// Adds `factor` times a tensor's first `n` columns to `sums`, for the queries from `first` on.
static void add_transposed(const head *h, int tensor, count first, count columns, count n,
                           float factor, lanes_row *sums) {
    if (!h->at[tensor]) return;
    if (h->step[tensor] == 0) {
        EACH(i, n) EACH(c, columns) sums[i][c] += load(row_of(h, tensor, 0)[i]) * factor;
        return;
    }
    EACH(c, columns) for (count start = 0; start < n; start += LANES) {
        floats block[LANES];
        EACH(lane, LANES) {
            count query = LEAST(first + c * LANES + lane, h->queries - 1);
            block[lane] = load_lanes(row_of(h, tensor, query) + start, n - start);
        }
        transpose(block);
        EACH(i, LEAST(LANES, n - start)) sums[start + i][c] += block[i] * factor;
    }
}

// sums[r] += Σ_i left[r * row_step + i * step] * right[i], for four rows.
INLINE void add_tile(count columns, const float *left, count row_step, count step,
                     lanes_row *right, count n, lanes_row *sums) {
    floats sum[4][COLUMNS];
    UNROLLED(r, 4) UNROLLED(c, columns) sum[r][c] = sums[r][c];
    EACH(i, n) UNROLLED(r, 4) UNROLLED(c, columns)
        sum[r][c] += left[r * row_step + i * step] * right[i][c];
    UNROLLED(r, 4) UNROLLED(c, columns) sums[r][c] = sum[r][c];
}

static void add_product(count columns, const float *left, count rows, count row_step, count step,
                        lanes_row *right, count n, lanes_row *sums) {
    for (count r = 0; r < rows; r += 4) {
#define TILE(size) add_tile(size, left + r * row_step, row_step, step, right, n, sums + r)
        if (columns == COLUMNS) TILE(COLUMNS);
        else if (columns == 1) TILE(1);
        else if (columns == 2) TILE(2);
        else TILE(COLUMNS - 1);
    }
}

static int is_hidden(lanes_row mask, count columns) {
    int is_visible = 0;
    VECTORS(reduction(| : is_visible)) EACH(i, columns * LANES)
        is_visible |= ((float *)mask)[i] != -INFINITY;
    return !is_visible;
}

INLINE count room_for_text(count keys, count width) {
    return (keys + 4 + 2 * width) * (sizeof(lanes_row) + 2 * width * sizeof(float));
}

// `room` holds the weights of a block of queries, and a dense copy of the keys and the values.
static void attend_text(const head *h, void *room) {
    enum { KEYS_AT_ONCE = 64 };  // whose weights and values stay in the nearest cache
    count width = h->width, padded = h->keys + 4;
    lanes_row *weight = room, *query = weight + padded, *mixed = query + width;
    float *key = (float *)(mixed + width), *value = key + padded * width;
    EACH(k, h->keys) for (count d = 0; d < width; d += LANES) {
        *(floats *)(key + k * width + d) = load_cached(cached_row(h, KEY, k) + d);
        *(floats *)(value + k * width + d) = load_cached(cached_row(h, VALUE, k) + d);
    }
    memset(key + h->keys * width, 0, 4 * width * sizeof(float));
    for (count first = 0; first < h->queries; first += COLUMNS * LANES) {
        count columns = LEAST(COLUMNS, (h->queries - first + LANES - 1) / LANES), n = h->keys;
        memset(weight, 0, (padded + 2 * width) * sizeof(lanes_row));
        add_transposed(h, MASK, first, columns, n, 1, weight);
        while (n > 1 && is_hidden(weight[n - 1], columns)) n--;
        add_transposed(h, BIAS, first, columns, n, 1, weight);
        add_transposed(h, QUERY, first, columns, width, h->scaling, query);
        add_product(columns, key, n, width, 1, query, width, weight);

        floats total[COLUMNS];
        EACH(c, columns) {
            float most[LANES], sum[LANES] = {0};
            EACH(i, LANES) most[i] = -INFINITY;
            EACH(k, n) VECTORS() EACH(i, LANES) most[i] = MOST(((float *)&weight[k][c])[i], most[i]);
            EACH(k, n) {
                float *lanes = (float *)&weight[k][c];
                VECTORS() EACH(i, LANES) sum[i] += lanes[i] = exponential(lanes[i] - most[i]);
            }
            total[c] = *(floats *)sum;
        }
        for (count k = 0; k < n; k += KEYS_AT_ONCE) {
            count some = LEAST(KEYS_AT_ONCE, n - k);
            add_product(columns, value + k * width, width, 1, width, weight + k, some, mixed);
        }
        EACH(c, columns) for (count d = 0; d < width; d += LANES) {
            floats block[LANES], share = 1 / total[c];
            UNROLLED(i, LANES) block[i] = mixed[d + i][c] * share;
            transpose(block);
            EACH(lane, LEAST(LANES, h->queries - first - c * LANES))
                store_lanes(row_of(h, OUTPUT, first + c * LANES + lane) + d, block[lane]);
        }
    }
}

// Each tensor has the strides of its inputs, its heads and its rows. Returns 1 if memory ran out.
int attend(int threads, number *tensor[], cached *cache[], const count stride[][3], count inputs,
           count heads, count queries, count keys, count slots, count width, float scaling,
           int is_step) {
    count a_key = sizeof(four) + sizeof(visible_key);
    count bytes = is_step ? keys * a_key : room_for_text(keys, width);
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        void *room = allocate(bytes);
        const number *listed = NULL;  // the mask whose visible keys are in `room`
        count n = 0;
        failed = !room;
#pragma omp for schedule(static)
        EACH(task, inputs * heads) {
            head h[2];  // and the next
            EACH(i, 2) {
                count place = LEAST(task + i, inputs * heads - 1), input = place / heads;
                h[i].queries = queries, h[i].keys = keys, h[i].slots = slots;
                h[i].width = width, h[i].scaling = scaling;
                EACH(t, TENSORS) {
                    count start = input * stride[t][0] + place % heads * stride[t][1];
                    h[i].at[t] = t < KEY ? (void *)(tensor[t] + start) : cache[t - KEY] + start;
                    h[i].step[t] = stride[t][2];
                }
            }
            if (room && !is_step) attend_text(h, room);
            for (count first = 0; room && is_step && first < queries; first += 4) {
                visible_key *visible = (visible_key *)((four *)room + keys);
                count rows[4];
                EACH(q, 4) rows[q] = LEAST(first + q, queries - 1);
                if (listed != row_of(h, MASK, first)) n = list_visible(h, rows, visible);
                listed = row_of(h, MASK, first);
                attend_four(h, h + 1, rows, visible, n, room);
            }
        }
        free(room);
    }
    return failed;
}

// Texts that follow one another, with no mask. Each tensor is [tokens, heads, width], and `starts`
// has each text's first token, and then the end. Returns 1 if memory ran out.
int attend_unpadded(int threads, number *query, cached *key, cached *value, const count *starts,
                    count texts, count heads, count width, float scaling, number *output) {
    count longest = 0;
    EACH(text, texts) longest = MOST(starts[text + 1] - starts[text], longest);
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        void *room = allocate(room_for_text(longest, width));
        failed = !room;
#pragma omp for schedule(static)
        EACH(task, texts * heads) {
            count text = task / heads, length = starts[text + 1] - starts[text];
            count first = (starts[text] * heads + task % heads) * width;
            head h = {.queries = length, .keys = length, .width = width, .scaling = scaling};
            h.at[QUERY] = query + first, h.at[KEY] = key + first;
            h.at[VALUE] = value + first, h.at[OUTPUT] = output + first;
            EACH(t, TENSORS) h.step[t] = heads * width;
            if (room) attend_text(&h, room);
        }
        free(room);
    }
    return failed;
}
