// The inner loop of every matrix product: up to TILE_ROWS x PANEL sums, held in registers.
#pragma once

#include "simd.h"

enum { TILE_ROWS = 6, TILE_VECS = LANES / 4, PANEL = TILE_VECS * LANES };

typedef vec Tile[TILE_ROWS][TILE_VECS];

// Calls `function` with a constant row count, so that its loops unroll and its tile stays in
// registers.
#define WITH_CONSTANT_ROWS(function, rows, ...)     \
    switch (rows) {                                 \
        case 1: function(1, __VA_ARGS__); break;    \
        case 2: function(2, __VA_ARGS__); break;    \
        case 3: function(3, __VA_ARGS__); break;    \
        case 4: function(4, __VA_ARGS__); break;    \
        case 5: function(5, __VA_ARGS__); break;    \
        default: function(6, __VA_ARGS__); break;   \
    }

#define FOR_TILE(r, v, rows) \
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < TILE_VECS; v++)

// The first or second element of each word, as floats. Given plain shifts, compilers use a mask,
// which needs a register that AVX2 cannot spare.
INLINE vec widen(const word *words, int half) {
    static const uint32_t shifts[2][LANES] = {{0}, {[0 ... LANES - 1] = 16}};
    uvec bits = (uvec)load(words);
    return (vec)(PER_WORD == 1 ? bits : bits >> (uvec)load(shifts[half]) << 16);
}

// Adds word `k` of each row of `left`, times the vectors of words at `right[v] + offset`.
INLINE void tile_step(int rows, Tile sums, const operand *const *left, int64_t k,
                      const word *const *right, int64_t offset) {
    vec columns[TILE_VECS];
#ifdef DOT_BF16
    UNROLL for (int v = 0; v < TILE_VECS; v++) columns[v] = load(right[v] + offset);
    FOR_TILE(r, v, rows) {
        __m512i pair = _mm512_set1_epi32(((const word *)left[r])[k]);
        sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)columns[v], (__m512bh)pair);
    }
#else
    UNROLL for (int half = 0; half < PER_WORD; half++) {
        UNROLL for (int v = 0; v < TILE_VECS; v++) columns[v] = widen(right[v] + offset, half);
        FOR_TILE(r, v, rows)
            sums[r][v] = multiply_add(columns[v], splat(left[r][k * PER_WORD + half]), sums[r][v]);
    }
#endif
}
