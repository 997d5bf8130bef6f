// Vectors of floats, as wide as the instruction set that this is compiled for: AVX-512 or AVX2.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#ifdef __AVX512F__
#define LANES 16
#define X86(name) _mm512_##name
typedef __m512 Floats;
typedef __m256i Halves;
#else
#define LANES 8
#define X86(name) _mm256_##name
typedef __m256 Floats;
typedef __m128i Halves;
#endif
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));

enum { FLOAT32, BFLOAT16, FLOAT16 };  // as in native.py

INLINE int64_t size_of(int type) { return type == FLOAT32 ? 4 : 2; }
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE Floats all(float x) { return X86(set1_ps)(x); }

INLINE Floats load(const void *array, int64_t at, int type) {
    if (type == FLOAT32) return X86(loadu_ps)((const float *)array + at);
    Halves halves;
    memcpy(&halves, (const uint16_t *)array + at, sizeof halves);
    if (type == FLOAT16) return X86(cvtph_ps)(halves);
    return (Floats)X86(slli_epi32)(X86(cvtepu16_epi32)(halves), 16);
}

// Stores x as `type`. It rounds to the nearest, and ties to even, as torch does.
INLINE void store(void *array, int64_t at, int type, Floats x) {
    if (type == FLOAT32) return X86(storeu_ps)((float *)array + at, x);
    Words rounded = ((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16 | (Words)(x != x);
    Shorts shorts = type == FLOAT16 ? (Shorts)X86(cvtps_ph)(x, 0) : __builtin_convertvector(rounded, Shorts);
    memcpy((uint16_t *)array + at, &shorts, sizeof shorts);
}

INLINE float sum_of(Floats x) {
    float sum = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

INLINE float max_of(Floats x) {
    float most = x[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}

INLINE Ints evens(void) {
    Ints even;
    UNROLL for (int lane = 0; lane < LANES; lane++) even[lane] = 2 * lane;
    return even;
}

// Returns a vector whose lane i is the sum of x[i]. It overwrites x.
INLINE Floats sums_of(Floats x[LANES]) {
    UNROLL for (int count = LANES / 2; count; count /= 2) {
        UNROLL for (int i = 0; i < count; i++) {
            Floats a = x[2 * i], b = x[2 * i + 1];
            x[i] = __builtin_shuffle(a, b, evens()) + __builtin_shuffle(a, b, evens() + 1);
        }
    }
    return x[0];
}

// Returns e to the power of x, within a few ulps from -87 to 87, and 0 below. NaN stays NaN.
INLINE Floats exp_of(Floats x) {
    Ints is_tiny = x < -87.0f;
    x = X86(min_ps)(all(87), x);
    Floats shifted = x * 1.44269504f + 0x1.8p23f;  // its low bits hold the nearest power of 2
    Floats power = shifted - 0x1.8p23f, rest = x - power * 0.693359375f + power * 2.12194440e-4f;
    Floats series = all(1.0f / 720);
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL for (int i = 0; i < 6; i++) series = series * rest + terms[i];
    return (Floats)((Ints)(series * (Floats)(((Words)shifted + 127) << 23)) & ~is_tiny);
}
