// A few rows times a matrix, all in bfloat16 but summed in float32. It is bound by memory alone, whereas the
// libraries' kernels, which are made for many rows, take twice as long.
#include <stdlib.h>

#include "vectors.h"

#define MOST_ROWS 3

// Computes LANES outputs of each row, from `first` on. The weights are read strictly in order, which the CPU
// prefetches best. A word of two bfloat16 falls into an even and an odd place, so `inputs` is in that order too.
INLINE void outputs(const Floats *inputs, int rows, int64_t width, const uint16_t *weights, int64_t count,
                    int64_t first, const void *bias, void *out) {
    Floats sums[MOST_ROWS][LANES];
    for (int j = 0; j < LANES; j++) {
        Floats even[MOST_ROWS] = {0}, odd[MOST_ROWS] = {0};
        for (int64_t at = 0; at < width; at += 2 * LANES) {
            Words pairs;
            memcpy(&pairs, weights + (first + j) * width + at, sizeof pairs);
            UNROLL for (int r = 0; r < rows; r++) {
                const Floats *x = inputs + (uint64_t)(r * width + at) / LANES;
                even[r] += x[0] * (Floats)(pairs << 16);
                odd[r] += x[1] * (Floats)(pairs & 0xffff0000);
            }
        }
        UNROLL for (int r = 0; r < rows; r++) sums[r][j] = even[r] + odd[r];
    }
    for (int r = 0; r < rows; r++)
        store(out, r * count + first, BFLOAT16, sums_of(sums[r]) + (bias ? load(bias, first, BFLOAT16) : all(0)));
}

// `x` is [rows, width] and `weights` [count, width]. Returns 0 if memory ran out.
int product(const void *x, int64_t rows, int64_t width, const uint16_t *weights, int64_t count, const void *bias,
            void *out) {
    Floats *inputs = aligned_alloc(sizeof(Floats), rows * width * sizeof(float));
    if (!inputs) return 0;
    for (int64_t at = 0; at < rows * width; at += 2 * LANES) {
        Floats low = load(x, at, BFLOAT16), high = load(x, at + LANES, BFLOAT16);
        inputs[at / LANES] = __builtin_shuffle(low, high, evens());
        inputs[at / LANES + 1] = __builtin_shuffle(low, high, evens() + 1);
    }
#pragma omp parallel for schedule(static) if (count * width > 65536)
    for (int64_t first = 0; first < count; first += LANES) {
        switch (rows) {  // so that the sums stay in registers
            case 1: outputs(inputs, 1, width, weights, count, first, bias, out); break;
            case 2: outputs(inputs, 2, width, weights, count, first, bias, out); break;
            default: outputs(inputs, 3, width, weights, count, first, bias, out);
        }
    }
    free(inputs);
    return 1;
}
