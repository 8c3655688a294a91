#include "segment.h"

#include <math.h>

typedef struct {
    const Pages *pages;
    int64_t head_dim;
    int first, end;  // The positions that any row sees.
    int cold;
} Span;

INLINE void score(int count, float (*scores)[SEGMENT], const Row *rows, Span span) {
    const operand *left[TILE_ROWS];
    UNROLL for (int r = 0; r < count; r++) left[r] = rows[r].query;
    for (int at = span.first / PANEL * PANEL; at < span.end; at += PANEL) {
        Tile sums;
        const word *right[TILE_VECS], *values[TILE_VECS];
        FOR_TILE(r, v, count) {
            unsigned position = at + v * LANES;
            right[v] = (const word *)span.pages->keys[position / PAGE] + position % PAGE;
            values[v] = (const word *)span.pages->values[position / PAGE];
            sums[r][v] = splat(0);
        }
        for (int64_t k = 0; k < span.head_dim / PER_WORD; k++) {
            if (span.cold)
                UNROLL for (int v = 0; v < TILE_VECS; v += PAGE / LANES)
                    prefetch(values[v] + k * PAGE);
            tile_step(count, sums, left, k, right, k * PAGE);
        }
        FOR_TILE(r, v, count) store(scores[r] + at + v * LANES, sums[r][v]);
    }
}

// Writes e^(score - peak) over the span's pages, and 0 where the row sees nothing.
static void weigh(operand *weights, Partial *out, float *scores, Row row, Span span, float scale) {
    int first = span.first / PAGE * PAGE, end = round_up(span.end, PAGE);
    vec peaks = splat(-INFINITY), totals = splat(0);
    for (int at = first; at < end; at += LANES) {
        vec x = load(scores + at) * scale;
        if (at < row.first || at + LANES > row.end) {
            ivec position = lane_numbers() + at;
            x = choose((position >= row.first) & (position < row.end), x, splat(-INFINITY));
        }
        store(scores + at, x);
        peaks = greater(peaks, x);
    }
    out->peak = max_of(peaks);
    float shift = row.first < row.end ? out->peak : 0;
    for (int at = first; at < end; at += LANES) {
        vec x = exponential(load(scores + at) - shift);
        totals += x;
        store_operands(weights + at, x);
    }
    out->total = sum_of(totals);
}

INLINE void mix(int count, Partial *out, operand (*weights)[SEGMENT], Span span) {
    const operand *left[TILE_ROWS];
    UNROLL for (int r = 0; r < count; r++) left[r] = weights[r];
    for (int64_t channel = 0; channel < span.head_dim; channel += PANEL) {
        Tile sums;
        FOR_TILE(r, v, count) sums[r][v] = splat(0);
        for (int page = span.first / PAGE; page * PAGE < span.end; page++) {
            const word *right[TILE_VECS];
            UNROLL for (int v = 0; v < TILE_VECS; v++)
                right[v] = (const word *)span.pages->values[page] + channel + v * LANES;
            int words = ceil_div(min(PAGE, span.end - page * PAGE), PER_WORD);
            int first = page * (PAGE / PER_WORD);
            for (int64_t k = 0; k < words; k++)
                tile_step(count, sums, left, first + k, right, k * span.head_dim);
        }
        FOR_TILE(r, v, count) store(out[r].values + channel + v * LANES, sums[r][v]);
    }
}

void attend_segment(Partial *out, const Row *rows, int count, const Pages *pages, int64_t head_dim,
                    float scale, int cold) {
    _Alignas(CACHE_LINE) float scores[TILE_ROWS][SEGMENT];
    _Alignas(CACHE_LINE) operand weights[TILE_ROWS][SEGMENT];
    Span span = {pages, head_dim, rows[0].first, rows[count - 1].end, cold};
    WITH_CONSTANT_ROWS(score, count, scores, rows, span);
    for (int r = 0; r < count; r++) weigh(weights[r], &out[r], scores[r], rows[r], span, scale);
    WITH_CONSTANT_ROWS(mix, count, out, weights, span);
}
