// Causal attention for sequences of many queries, in bfloat16, on a CPU that multiplies it. It reads K and V
// where they lie, and no score leaves the first-level cache.
//
// A tile holds query heads that share a KV head, one in each SIMD lane. So the softmax needs no shuffle, and K
// needs no packing: its pairs are broadcast. Without a window, a query's result is the same in any tile.
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "attention.h"

#ifdef __AVX512F__
#pragma GCC target("avx512bf16")

#define WIDE 3                 // vectors in a tile
#define ROWS (WIDE * LANES)    // its lanes
#define DEEP 8                 // keys, or dimensions of V, whose sums stay in registers
#define BLOCK 64               // keys, between two rescalings of the running softmax
#define LOG2_E 1.44269504f

// Adds to each lane of sums[i] a dot product over `count` bfloat16 pairs: its own in `lanes`, times each[i].
INLINE void multiply(Floats sums[DEEP][WIDE], const Words (*lanes)[WIDE], const uint32_t *const each[DEEP],
                     int64_t step, int64_t count) {
    for (int64_t at = 0; at < count; at++) {
        UNROLL for (int i = 0; i < DEEP; i++) {
            __m512bh pair = (__m512bh)_mm512_set1_epi32(each[i][at * step]);
            UNROLL for (int w = 0; w < WIDE; w++)
                sums[i][w] = _mm512_dpbf16_ps(sums[i][w], (__m512bh)lanes[at][w], pair);
        }
    }
}

// Returns 2 to the power of x, with an error under 1e-4, which bfloat16 rounds away.
INLINE Floats power_of_two(Floats x) {
    Floats rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(((0.0770672f * rest + 0.227645f) * rest + 0.695117f) * rest + 1, x);
}

// Packs each lane of a and the same lane of b into a pair of bfloat16.
INLINE Words pairs_of(Floats a, Floats b) {
    return (Words)_mm512_permutexvar_epi16((__m512i)(((Words)evens() >> 1) * 0x10001 + (LANES << 16)),
                                           (__m512i)_mm512_cvtne2ps_pbh(b, a));
}

INLINE Words widened(const char *vector, int64_t at) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(vector + 2 * at)));
}

// Computes one tile, from `first_row` on. A sequence has a row for each query token and each head of the group.
static void attend_tile(const Attention *a, int64_t sequence, int64_t kv_head, int64_t first_row) {
    int64_t group = a->heads / a->kv_heads, k_pairs = a->k.dim / 2, v_dim = a->v.dim;
    int64_t first_query = a->query_starts[sequence], queries = a->query_starts[sequence + 1] - first_query;
    int64_t rows = least(ROWS, queries * group - first_row), window = a->window ? a->window : INT32_MAX;
    Words q[k_pairs][WIDE], weights[BLOCK / 2][WIDE], values[BLOCK / 2][v_dim / LANES];
    Floats out[v_dim][WIDE], scores[BLOCK][WIDE], top[WIDE], total[WIDE];
    Ints positions[WIDE];
    for (int64_t lane = 0; lane < ROWS; lane++) {  // spare lanes repeat the last row
        int64_t row = first_row + least(lane, rows - 1), head = kv_head * group + row % group;
        int64_t at = (first_query + row / group) * a->q.strides[0] + head * a->q.strides[1];
        int w = lane / LANES, l = lane % LANES;
        for (int64_t i = 0; i < k_pairs; i++) memcpy((uint32_t *)q[i] + lane, a->q.data + 2 * at + 4 * i, 4);
        positions[w][l] = a->lengths[sequence] - queries + row / group;
        top[w][l] = a->sinks ? a->sinks[head] * LOG2_E : -FLT_MAX;
        total[w][l] = a->sinks != NULL;
    }
    memset(out, 0, sizeof out);
    int64_t low = positions[0][0], high = positions[WIDE - 1][LANES - 1];
    float scale = a->scale * LOG2_E;

    for (int64_t first = low - least(low, window - 1); first <= high; first += BLOCK) {
        int64_t count = least(BLOCK, high + 1 - first), padded = (count + DEEP - 1) / DEEP * DEEP;
        const char *keys[BLOCK], *vectors[BLOCK];
        locate(a, &a->k, sequence, kv_head, first, count, padded, keys);
        locate(a, &a->v, sequence, kv_head, first, count, padded, vectors);

        for (int64_t j = 0; j < padded; j += DEEP) {
            Floats sums[DEEP][WIDE] = {0};
            for (int i = 0; i < DEEP; i++) {
                for (int64_t at = 0; at < 2 * v_dim; at += 64) __builtin_prefetch(vectors[j + i] + at);
                for (int64_t at = 0; at < 4 * k_pairs; at += 64)
                    __builtin_prefetch(keys[least(j + DEEP + i, padded - 1)] + at);
            }
            multiply(sums, q, (const uint32_t *const *)keys + j, 1, k_pairs);
            UNROLL for (int i = 0; i < DEEP; i++) UNROLL for (int w = 0; w < WIDE; w++)
                scores[j + i][w] = sums[i][w] * scale;
        }
        if (first + padded - 1 > low || high - first >= window)
            for (int64_t j = 0; j < padded; j++) UNROLL for (int w = 0; w < WIDE; w++) {
                Ints is_seen = (Words)(positions[w] - (int32_t)(first + j)) < (uint32_t)window;
                scores[j][w] = (Floats)(((Ints)scores[j][w] & is_seen) | ((Ints)all(-INFINITY) & ~is_seen));
            }

        Floats kept[WIDE], most[WIDE];
        memcpy(most, top, sizeof top);
        for (int64_t j = 0; j < padded; j += 2) UNROLL for (int w = 0; w < WIDE; w++)
            most[w] = _mm512_max_ps(most[w], _mm512_max_ps(scores[j][w], scores[j + 1][w]));
        UNROLL for (int w = 0; w < WIDE; w++) {
            kept[w] = power_of_two(top[w] - most[w]);
            total[w] *= kept[w], top[w] = most[w];
        }
        for (int64_t j = 0; j < padded; j += 2) {
            UNROLL for (int w = 0; w < WIDE; w++) {
                Floats even = power_of_two(scores[j][w] - most[w]), odd = power_of_two(scores[j + 1][w] - most[w]);
                total[w] += even + odd;
                weights[j / 2][w] = pairs_of(even, odd);
            }
            for (int64_t at = 0; at < v_dim; at += LANES)
                values[j / 2][at / LANES] = widened(vectors[j], at) | widened(vectors[j + 1], at) << 16;
        }

        for (int64_t at = 0; at < v_dim; at += DEEP) {
            Floats sums[DEEP][WIDE];
            const uint32_t *columns[DEEP];
            UNROLL for (int i = 0; i < DEEP; i++) {
                columns[i] = (const uint32_t *)values + at + i;
                UNROLL for (int w = 0; w < WIDE; w++) sums[i][w] = out[at + i][w] * kept[w];
            }
            multiply(sums, weights, columns, v_dim, padded / 2);
            UNROLL for (int i = 0; i < DEEP; i++) UNROLL for (int w = 0; w < WIDE; w++) out[at + i][w] = sums[i][w];
        }
    }

    for (int64_t lane = 0, row = first_row; lane < rows; lane++, row++) {
        int64_t start = (first_query + row / group) * a->out.strides[0];
        start += (kv_head * group + row % group) * a->out.strides[1];
        for (int64_t at = 0; at < v_dim; at += LANES) {
            Floats sums = _mm512_i32gather_ps((__m512i)(evens() * (ROWS / 2)), (const float *)out[at] + lane, 4);
            store(a->out.data, start + at, a->out.type, sums / ((const float *)total)[lane]);
        }
    }
}

// Returns 0 if memory ran out. It runs on the calling thread's team of torch's own OpenMP.
int prefill(const Attention *a) {
    int64_t *starts = calloc(a->sequences + 1, sizeof *starts), group = a->heads / a->kv_heads;
    if (!starts) return 0;
    for (int64_t s = 0; s < a->sequences; s++)
        starts[s + 1] = starts[s] + ((a->query_starts[s + 1] - a->query_starts[s]) * group + ROWS - 1) / ROWS;
#pragma omp parallel
    {
        int64_t s = 0;
#pragma omp for schedule(monotonic : dynamic) nowait
        for (int64_t item = 0; item < starts[a->sequences] * a->kv_heads; item++) {
            while (starts[s + 1] * a->kv_heads <= item) s++;
            int64_t tiles = starts[s + 1] - starts[s], own = item - starts[s] * a->kv_heads;
            attend_tile(a, s, own / tiles, (tiles - 1 - own % tiles) * ROWS);  // the longest first
        }
    }
    free(starts);
    return 1;
}
#endif
