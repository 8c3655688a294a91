// Vectors and number formats. Every difference between builds is here, in tile.h or in fp8.h.
//
//   stored   an element of a weight or of the KV cache: bfloat16 if STORE_BF16 is set, else float
//   word     32 bits of stored elements that are neighbours along the summed axis
//   operand  an element of a product's left side: bfloat16 only where the CPU multiplies those
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

#ifdef __AVX512F__
enum { LANES = 16 };
#define INTRINSIC(name) _mm512_##name
#else
enum { LANES = 8 };
#define INTRINSIC(name) _mm256_##name
#endif

#ifdef STORE_BF16
typedef uint16_t stored;
#else
typedef float stored;
#endif

#if defined(STORE_BF16) && defined(__AVX512BF16__)
#define DOT_BF16
typedef uint16_t operand;
#else
typedef float operand;
#endif

typedef uint32_t word __attribute__((may_alias));
enum { PER_WORD = sizeof(word) / sizeof(stored), CACHE_LINE = 64 };

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

INLINE void prefetch(const void *line) { __builtin_prefetch(line, 0, 2); }  // Into L2.

INLINE vec splat(float x) { return INTRINSIC(set1_ps)(x); }
INLINE vec load(const void *from) { return INTRINSIC(loadu_ps)(from); }
INLINE void store(void *to, vec x) { INTRINSIC(storeu_ps)(to, x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return INTRINSIC(fmadd_ps)(a, b, c); }
// These two return `b` if it is NaN.
INLINE vec lesser(vec a, vec b) { return INTRINSIC(min_ps)(a, b); }
INLINE vec greater(vec a, vec b) { return INTRINSIC(max_ps)(a, b); }

INLINE ivec lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)load(numbers);
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

// The `_first` functions touch only `count` elements, if that is fewer than a vector.
#ifdef __AVX512F__
INLINE vec load_first(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}
INLINE void store_first(float *to, vec x, int64_t count) {
    if (count >= LANES) store(to, x);
    else _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
}
INLINE float sum_of(vec x) { return _mm512_reduce_add_ps(x); }
INLINE float max_of(vec x) { return _mm512_reduce_max_ps(x); }
#else
INLINE vec load_first(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < (int32_t)count));
}
INLINE void store_first(float *to, vec x, int64_t count) {
    if (count >= LANES) store(to, x);
    else _mm256_maskstore_ps(to, (__m256i)(lane_numbers() < (int32_t)count), x);
}
INLINE float sum_of(vec x) {
    __m128 y = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    return (y[0] + y[2]) + (y[1] + y[3]);
}
INLINE float max_of(vec x) {
    __m128 y = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    y = _mm_max_ps(y, _mm_movehl_ps(y, y));
    return y[0] > y[1] ? y[0] : y[1];
}
#endif

INLINE void store_operands(operand *to, vec x) {
#ifdef DOT_BF16
    _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(x));
#else
    store(to, x);
#endif
}

// Fills `to` with zeros up to a whole number of vectors.
INLINE void to_operands(operand *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_operands(to + i, load_first(from + i, count - i));
}

INLINE stored to_stored(float x) {
#ifdef STORE_BF16
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties go to even.
#else
    return x;
#endif
}

INLINE operand to_operand(float x) { return sizeof(operand) == sizeof x ? x : to_stored(x); }

// As many stored elements as a vector has room for operands.
INLINE vec load_as_operands(const stored *from) {
#if !defined(STORE_BF16) || defined(DOT_BF16)
    return load(from);
#elif defined(__AVX512F__)
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
#else
    return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)) << 16);
#endif
}

// Each lane of `sums` gains the products of the operands in that lane.
INLINE vec dot(vec a, vec b, vec sums) {
#ifdef DOT_BF16
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
    return multiply_add(a, b, sums);
#endif
}

INLINE float from_stored(stored x) {
#ifdef STORE_BF16
    uint32_t bits = (uint32_t)x << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
#else
    return x;
#endif
}

// e^x as 2^n * e^r with |r| <= ln(2) / 2, to about 2e-7. Exactly 0 below -87.7, and 1 at 0.
INLINE vec exponential(vec x) {
    const float to_integer = 0x1.8p23f + 127;  // Adding it leaves n + 127 in the lowest bits.
    x = lesser(splat(88), greater(splat(-88), x));
    vec biased = multiply_add(x, splat(1.44269504f), splat(to_integer));
    vec n = biased - to_integer;
    vec r = multiply_add(n, splat(-1.42860677e-6f), multiply_add(n, splat(-0.693145752f), x));
    vec series = splat(1.f / 720);
    const float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    UNROLL for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(terms[i]));
    return series * (vec)((uvec)biased << 23);
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }

// The tanh form, since (1 + tanh(y)) / 2 is sigmoid(2y).
INLINE vec gelu(vec x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

// SwiGLU, or gpt-oss's variant if `limit` is set.
INLINE vec activate(vec gate, vec up, float limit) {
    if (limit == 0) return gate * sigmoid(gate) * up;
    gate = lesser(splat(limit), gate);
    up = lesser(splat(limit), greater(splat(-limit), up));
    return gate * sigmoid(1.702f * gate) * (up + 1);
}
