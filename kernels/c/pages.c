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
#define LONG_RUN 2048  // the bytes of a run after which the hardware prefetcher has taken over
#define AHEAD 32768    // the most bytes to prefetch, which fit the L1 cache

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

// Returns how many bytes of a block to prefetch while the one before it is copied. They end at its first gap.
INLINE int64_t ahead(const Block *b) {
    if (b->run >= LONG_RUN) return LONG_RUN;
    int64_t size = b->run * (b->from.inner == b->run ? b->inner : 1);
    return least(AHEAD, size * (b->from.outer == size ? b->outer : 1));
}

void copy_pages(const Block *blocks, int64_t block_count, const int64_t *sources, const int64_t *targets,
                int64_t pages) {
    for (int64_t p = 0; p < pages; p++) {
        for (const Block *b = blocks; b < blocks + block_count; b++) {
            int is_last = b + 1 == blocks + block_count;
            const Block *next = is_last ? blocks : b + 1;
            const char *coming = next->from.data + sources[least(p + is_last, pages - 1)] * next->from.page;
            const char *end = coming + ahead(next);
            const char *from = b->from.data + sources[p] * b->from.page;
            char *to = b->to.data + targets[p] * b->to.page;
            for (int64_t i = 0; i < b->outer; i++, from += b->from.outer, to += b->to.outer)
                for (int64_t j = 0; j < b->inner; j++) {
                    for (int64_t at = 0; at < b->run && coming < end; at += LINE, coming += LINE)
                        __builtin_prefetch(coming);
                    stream(to + j * b->to.inner, from + j * b->from.inner, b->run);
                }
        }
    }
    _mm_sfence();  // until then, another core may see the old bytes
}
