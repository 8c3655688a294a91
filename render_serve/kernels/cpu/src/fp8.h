// Widens E4M3 weights, exactly, to operands that are 2^-8 of their value.
//
// A step is two inputs of a panel, in [PANEL][2] bytes. `widen_fp8` gives TILE_VECS vectors for one
// `part` of its STEP_WORDS. Shifting the bits into place would turn E4M3's subnormals into
// subnormal operands, which bfloat16 dot products read as zero and which can stall FMA. So bfloat16
// operands take them from a table, and float operands go by way of float16.
#pragma once

#include "tile.h"

enum {
    STEP_BYTES = 2 * PANEL,
    STEP_WORDS = sizeof(operand) / 2,  // The 32-bit words that two operands fill.
};

#ifdef DOT_BF16
// Unpacking takes each 128 bits to 4 outputs of one vector and 4 of the next. packing.py undoes it.
enum { FP8_INTERLEAVED = 1 };

INLINE __m512i look_up(__m512i others, __mmask64 where, __m512i index, const uint8_t table[16]) {
    __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return _mm512_mask_shuffle_epi8(others, where, entries, index);
}

INLINE void widen_fp8(vec *out, const uint8_t *from, int part) {
    // The low byte of a normal number, and both bytes of the 16 smallest.
    static const uint8_t normal_low[] = {0x00, 0x10, 0x20, 0x30, 0x40, 0x50, 0x60, 0x70,
                                         0x80, 0x90, 0xa0, 0xb0, 0xc0, 0xd0, 0xe0, 0xf0};
    static const uint8_t small_low[] = {0x00, 0x00, 0x80, 0xc0, 0x00, 0x20, 0x40, 0x60,
                                        0x80, 0x90, 0xa0, 0xb0, 0xc0, 0xd0, 0xe0, 0xf0};
    static const uint8_t small_high[] = {0x00, 0x37, 0x37, 0x37, 0x38, 0x38, 0x38, 0x38,
                                         0x38, 0x38, 0x38, 0x38, 0x38, 0x38, 0x38, 0x38};
    UNROLL for (int v = 0; v < TILE_VECS; v += 2) {
        __m512i bytes = _mm512_loadu_si512(from + v * 2 * LANES), sign = _mm512_set1_epi8(-128);
        __m512i size = _mm512_andnot_si512(sign, bytes);
        __mmask64 small = _mm512_testn_epi8_mask(bytes, _mm512_set1_epi8(0x70));
        __m512i low = look_up(look_up(size, -1, size, normal_low), small, size, small_low);
        __m512i high = (_mm512_srli_epi16(size, 4) & _mm512_set1_epi8(7)) | _mm512_set1_epi8(0x38);
        high = look_up(high, small, size, small_high) | (bytes & sign);
        out[v] = (vec)_mm512_unpacklo_epi8(low, high);
        out[v + 1] = (vec)_mm512_unpackhi_epi8(low, high);
    }
}
#else
enum { FP8_INTERLEAVED = 0 };

typedef int16_t halves __attribute__((vector_size(sizeof(vec))));

INLINE void from_halves(vec *out, halves x) {
#ifdef __AVX512F__
    out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)x));
    out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)x, 1));
#else
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)x));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)x, 1));
#endif
}

INLINE void widen_fp8(vec *out, const uint8_t *from, int part) {
    UNROLL for (int v = 0; v < TILE_VECS; v += 2) {
        halves pairs = (halves)load(from + v * 2 * LANES);
        // The shift copies the sign into the exponent's extra bit, and the mask clears it.
        from_halves(out + v, (part ? pairs : pairs << 8) >> 1 & (int16_t)0xbf80);
    }
}
#endif
