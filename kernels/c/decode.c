// Decode attention, for sequences of one query. It reads each K and V once, in place in the pool.
//
// A context is cut into pieces, which threads take in turn. The cuts depend on its length alone, so the result
// is the same in any batch and on any number of threads.
#include <math.h>
#include <stdlib.h>

#include "attention.h"

#define PIECE 512  // tokens of context in one unit of work
#define BLOCK 64   // tokens, between two rescalings of the running softmax

// For each query head, a piece leaves its weighted values, its greatest score and the sum of its weights.
INLINE int64_t partial_floats(const Attention *d) { return d->v.dim + 2; }

INLINE int64_t first_seen(const Attention *d, int64_t sequence) {
    return d->window && d->lengths[sequence] > d->window ? d->lengths[sequence] - d->window : 0;
}

// Prefetches a cache line, since the hardware prefetcher cannot follow the jump from one KV page to the next.
INLINE void fetch(const char *row, int64_t at, int type) {
    if (at * size_of(type) % 64 == 0) __builtin_prefetch(row + at * size_of(type), 0, 2);
}

INLINE void attend_piece(const Attention *d, int64_t sequence, int64_t head, int64_t first, float *partial,
                         int type, int64_t k_dim, int64_t v_dim) {
    int64_t group = d->heads / d->kv_heads, count = least(PIECE, d->lengths[sequence] - first);
    int64_t width = partial_floats(d), padded = (count + BLOCK - 1) / BLOCK * BLOCK + BLOCK;
    const char *keys[PIECE + BLOCK], *values[PIECE + BLOCK];
    locate(d, &d->k, sequence, head, first, count, padded, keys);
    locate(d, &d->v, sequence, head, first, count, padded, values);

    Floats queries[group][k_dim / LANES], scores[group][BLOCK / LANES], sums[group][v_dim / LANES];
    Floats totals[group], staged[k_dim / LANES][LANES];
    float tops[group];
    for (int64_t g = 0; g < group; g++) {
        int64_t at = d->query_starts[sequence] * d->q.strides[0] + (head * group + g) * d->q.strides[1];
        for (int64_t i = 0; i < k_dim; i += LANES)
            queries[g][i / LANES] = load(d->q.data, at + i, d->q.type) * (float)d->scale;
        tops[g] = -INFINITY;
    }
    memset(sums, 0, sizeof sums);
    memset(totals, 0, sizeof totals);

    for (int64_t start = 0; start < count; start += BLOCK) {
        int64_t tokens = least(BLOCK, count - start), vectors = (tokens + LANES - 1) / LANES;
        for (int64_t j = 0; j < vectors; j++) {
            const char **rows = keys + start + j * LANES;
            for (int t = 0; t < LANES; t++) {
                UNROLL for (int64_t i = 0; i < k_dim; i += LANES) {
                    fetch(rows[t + BLOCK], i, type);
                    staged[i / LANES][t] = load(rows[t], i, type);
                }
            }
            for (int64_t g = 0; g < group; g++) {
                Floats products[LANES];
                UNROLL for (int t = 0; t < LANES; t++) products[t] = queries[g][0] * staged[0][t];
                for (int64_t i = 1; i < k_dim / LANES; i++)
                    UNROLL for (int t = 0; t < LANES; t++) products[t] += queries[g][i] * staged[i][t];
                scores[g][j] = sums_of(products);
            }
        }
        for (int64_t g = 0; g < group; g++) {
            Floats most = all(tops[g]);
            float cap = d->soft_cap;
            for (int64_t j = 0; cap && j < vectors; j++)
                scores[g][j] = cap - 2 * cap / (exp_of(scores[g][j] * (2 / cap)) + 1);
            for (int64_t t = tokens; t < vectors * LANES; t++) scores[g][t / LANES][t % LANES] = -INFINITY;
            for (int64_t j = 0; j < vectors; j++) most = X86(max_ps)(most, scores[g][j]);
            float top = max_of(most);
            Floats fade = exp_of(all(tops[g] - top));
            tops[g] = top, totals[g] *= fade;
            for (int64_t i = 0; i < v_dim / LANES; i++) sums[g][i] *= fade;
            for (int64_t j = 0; j < vectors; j++) totals[g] += scores[g][j] = exp_of(scores[g][j] - top);
        }
        for (int64_t j = 0; j < vectors; j++) {
            const char **rows = values + start + j * LANES;
            for (int64_t i = 0; i < v_dim; i += LANES) {
                Floats column[LANES];
                UNROLL for (int t = 0; t < LANES; t++) column[t] = load(rows[t], i, type);
                UNROLL for (int t = 0; t < LANES; t++) fetch(rows[t + BLOCK], i, type);
                for (int64_t g = 0; g < group; g++) {
                    const float *weights = (const float *)&scores[g][j];
                    Floats halves[2] = {sums[g][i / LANES], all(0)};
                    UNROLL for (int t = 0; t < LANES; t++) halves[t % 2] += weights[t] * column[t];
                    sums[g][i / LANES] = halves[0] + halves[1];
                }
            }
        }
    }
    for (int64_t g = 0; g < group; g++, partial += width) {
        memcpy(partial, sums[g], sizeof sums[g]);
        partial[v_dim] = tops[g], partial[v_dim + 1] = sum_of(totals[g]);
    }
}

static void attend_any_piece(const Attention *d, int64_t sequence, int64_t head, int64_t first, float *partial) {
    switch (d->k.type) {  // so that each type gets loops of its own
        case FLOAT32: return attend_piece(d, sequence, head, first, partial, FLOAT32, d->k.dim, d->v.dim);
        case FLOAT16: return attend_piece(d, sequence, head, first, partial, FLOAT16, d->k.dim, d->v.dim);
        default: return attend_piece(d, sequence, head, first, partial, BFLOAT16, d->k.dim, d->v.dim);
    }
}

// Merges the pieces of one query head into the output. `partial` points at that head's result in the first piece.
static void join_pieces(const Attention *d, int64_t sequence, int64_t head, const float *partial, int64_t pieces) {
    int64_t dim = d->v.dim, step = d->heads * partial_floats(d);
    float sink = d->sinks ? d->sinks[head] : -INFINITY, top = sink;
    for (int64_t p = 0; p < pieces; p++) top = fmaxf(top, partial[p * step + dim]);
    Floats sums[dim / LANES], total = exp_of(all(sink - top));
    memset(sums, 0, sizeof sums);
    for (int64_t p = 0; p < pieces; p++, partial += step) {
        Floats share = exp_of(all(partial[dim] - top));
        total += share * partial[dim + 1];
        for (int64_t i = 0; i < dim; i += LANES) sums[i / LANES] += share * load(partial, i, FLOAT32);
    }
    int64_t at = d->query_starts[sequence] * d->out.strides[0] + head * d->out.strides[1];
    for (int64_t i = 0; i < dim; i += LANES) store(d->out.data, at + i, d->out.type, sums[i / LANES] / total);
}

// Returns 0 if memory ran out. It runs on the calling thread's team of torch's own OpenMP.
int decode(const Attention *d) {
    int64_t *starts = calloc(d->sequences + 1, sizeof *starts), width = partial_floats(d);
    if (!starts) return 0;
    for (int64_t s = 0; s < d->sequences; s++)
        starts[s + 1] = starts[s] + (d->lengths[s] - first_seen(d, s) + PIECE - 1) / PIECE;
    int64_t pieces = starts[d->sequences], group = d->heads / d->kv_heads;
    float *partials = malloc(pieces * d->heads * width * sizeof *partials);
    if (partials) {
#pragma omp parallel if (d->sequences > 1 || d->lengths[0] > BLOCK)
        {
            int64_t s = 0;
#pragma omp for schedule(monotonic : dynamic)
            for (int64_t item = 0; item < pieces * d->kv_heads; item++) {
                int64_t piece = item / d->kv_heads, first;
                while (starts[s + 1] <= piece) s++;
                first = first_seen(d, s) + (piece - starts[s]) * PIECE;
                attend_any_piece(d, s, item % d->kv_heads, first, partials + item * group * width);
            }
#pragma omp for nowait
            for (int64_t item = 0; item < d->sequences * d->heads; item++) {
                int64_t s = item / d->heads, head = item % d->heads;
                join_pieces(d, s, head, partials + (starts[s] * d->heads + head) * width, starts[s + 1] - starts[s]);
            }
        }
    }
    int succeeded = partials != NULL;
    free(partials);
    free(starts);
    return succeeded;
}
