// The arguments of attention over a paged pool.
#pragma once
#include "vectors.h"

typedef struct {
    char *data;
    int64_t type, dim, strides[3];  // in elements: of a page, a head and a token, or of a row and a head
} Tensor;

typedef struct {
    Tensor q, k, v, out;
    const int32_t *query_starts, *lengths, *page_starts, *pages;
    int64_t sequences, heads, kv_heads, page_size, window;
    const float *sinks;
    double scale, soft_cap;
} Attention;

// Fills `rows` with the addresses of `count` tokens, padded with the last one, as what lies beyond may be NaN.
static inline void locate(const Attention *d, const Tensor *pool, int64_t sequence, int64_t head, int64_t first,
                          int64_t count, int64_t padded, const char **rows) {
    const int32_t *page = d->pages + d->page_starts[sequence] + first / d->page_size;
    int64_t size = size_of(pool->type), at = 0;
    for (int64_t offset = first % d->page_size; at < count; offset = 0, page++) {
        const char *base = pool->data + (*page * pool->strides[0] + head * pool->strides[1]) * size;
        for (; offset < d->page_size && at < count; offset++) rows[at++] = base + offset * pool->strides[2] * size;
    }
    for (; at < padded; at++) rows[at] = rows[at - 1];
}
