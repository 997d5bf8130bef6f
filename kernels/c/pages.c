// Copies pages between two layouts, with stores that bypass the caches: an ordinary one first reads the line
// that it is about to overwrite.
#include "vectors.h"

// One strided array of each page, such as one layer's K. It is `outer` by `inner` runs of `run` bytes.
typedef struct {
    int64_t outer, inner, run;
    struct {
        char *data;
        int64_t page, outer, inner;  // strides, in bytes
    } from, to;
} Block;

#define LINE 64
#define LONG_RUN 1024  // the bytes of a run after which the hardware prefetcher has taken over
#define AHEAD 16384    // the bytes by which prefetching leads, which fit the L1 cache

INLINE void stream(char *to, const char *from, int64_t size) {
    if (((uintptr_t)to | size) % LINE) {  // a part of a line is slower to stream than to store
        int64_t head = least(size, -(uintptr_t)to % LINE), tail = (size - head) % LINE;
        if (size < 8 * LINE) return (void)memcpy(to, from, size);
        memcpy(to, from, head);
        memcpy(to + size - tail, from + size - tail, tail);
        to += head, from += head, size -= head + tail;
    }
    for (int64_t at = 0; at < size; at += sizeof(Floats))
        X86(stream_ps)((float *)(to + at), X86(loadu_ps)((const float *)(from + at)));
}

// The next run to prefetch. The hardware cannot foresee it, since a page's runs lie far apart.
typedef struct {
    const Block *block, *first, *end;
    const int64_t *page, *pages_end;
    int64_t i, j;
} Cursor;

// Prefetches a run and moves on. Returns the run's length, or AHEAD after the last.
INLINE int64_t prefetch(Cursor *c) {
    if (c->page == c->pages_end) return AHEAD;
    const Block *b = c->block;
    const char *run = b->from.data + *c->page * b->from.page + c->i * b->from.outer + c->j * b->from.inner;
    for (int64_t at = 0; at < least(b->run, LONG_RUN); at += LINE) __builtin_prefetch(run + at);
    if (++c->j == b->inner && (c->j = 0, ++c->i == b->outer) && (c->i = 0, ++c->block == c->end))
        c->block = c->first, c->page++;
    return b->run;
}

void copy_pages(const Block *blocks, int64_t block_count, const int64_t *sources, const int64_t *targets,
                int64_t pages) {
    Cursor coming = {blocks, blocks, blocks + block_count, sources, sources + pages, 0, 0};
    for (int64_t lead = 0; block_count && lead < AHEAD;) lead += prefetch(&coming);
    for (int64_t p = 0; p < pages; p++) {
        for (const Block *b = blocks; b < blocks + block_count; b++) {
            const char *from = b->from.data + sources[p] * b->from.page;
            char *to = b->to.data + targets[p] * b->to.page;
            for (int64_t i = 0; i < b->outer; i++, from += b->from.outer, to += b->to.outer)
                for (int64_t j = 0; j < b->inner; j++) {
                    prefetch(&coming);
                    stream(to + j * b->to.inner, from + j * b->from.inner, b->run);
                }
        }
    }
    _mm_sfence();  // until then, another core may see the old bytes
}
