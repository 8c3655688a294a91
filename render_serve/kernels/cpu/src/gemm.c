#include "gemm.h"

#include "pool.h"
#include "program.h"

// A slab is the part of a panel that all rows use before any goes on, while it is in cache.
// With one pass nothing is reused, and a slab is only the distance at which to prefetch.
enum {
    WORD_ROW_BYTES = PANEL * sizeof(word),
    SLAB_WORDS = 32768 / WORD_ROW_BYTES,
    ONE_PASS_SLAB_WORDS = 4096 / WORD_ROW_BYTES,
};

Operands new_operands(int64_t rows, int64_t width) {
    // An odd number of cache lines keeps rows out of each other's cache sets.
    int64_t lines = ceil_div(round_up(width, LANES) * sizeof(operand), CACHE_LINE) | 1;
    int64_t bytes = lines * CACHE_LINE;
    return (Operands){scratch(rows * bytes), bytes / sizeof(operand)};
}

typedef struct {
    Operands to;
    const float *from;
    int64_t stride, width;
} Conversion;

static void convert_row(const void *context, int64_t row) {
    const Conversion *c = context;
    to_operands(c->to.data + row * c->to.stride, c->from + row * c->stride, c->width);
}

Operands convert_rows(const float *x, int64_t stride, int64_t rows, int64_t width) {
    Conversion conversion = {new_operands(rows, width), x, stride, width};
    if (conversion.to.data) parallel_rows(rows, width, convert_row, &conversion);
    return conversion.to;
}

typedef struct {
    const word *weights;
    int64_t first, end;  // Words.
    const char *ahead;   // Memory to prefetch, `pace` bytes for each cache line of weights read.
    int64_t pace;
} Slab;

INLINE void multiply_slab(int rows, vec (*out)[TILE_VECS], const operand *const *from, Slab slab) {
    Tile sums;
    const operand *left[TILE_ROWS];
    const word *right[TILE_VECS];
    FOR_TILE(r, v, rows) {
        left[r] = from[r];
        right[v] = slab.weights + v * LANES;
        sums[r][v] = out[r][v];
    }
    for (int64_t k = slab.first; k < slab.end; k++) {
        UNROLL for (int line = 0; line < WORD_ROW_BYTES / CACHE_LINE; line++) {
            prefetch(slab.ahead);
            slab.ahead += slab.pace;
        }
        tile_step(rows, sums, left, k, right, k * PANEL);
    }
    FOR_TILE(r, v, rows) out[r][v] = sums[r][v];
}

// Memory and arithmetic overlap: the passes over one slab share the work of fetching the next.
void multiply_panel(vec (*sums)[TILE_VECS], const operand *const *rows, int count,
                    const Matrix *matrix, int64_t panel, int64_t following) {
    for (int r = 0; r < count; r++)
        for (int v = 0; v < TILE_VECS; v++)
            sums[r][v] = matrix->bias ? load(matrix->bias + panel * PANEL + v * LANES) : splat(0);
    if (matrix->scales) {
        add_fp8_panel(sums, rows, count, matrix, panel, following);
        return;
    }
    int64_t words = matrix->words;
    const word *all = matrix->weights, *weights = all + panel * words * PANEL;
    const word *after = following < 0 ? NULL : all + following * words * PANEL;
    int passes = ceil_div(count, TILE_ROWS);
    int64_t slabs = ceil_div(words, passes == 1 ? ONE_PASS_SLAB_WORDS : SLAB_WORDS);
    int64_t slab_words = ceil_div(words, slabs);
    for (int64_t first = 0; first < words; first += slab_words) {
        int64_t end = min(first + slab_words, words);
        const word *next = end < words ? weights + end * PANEL : after;
        Slab slab = {weights, first, end, (const char *)(next ? next : weights),
                     next ? ceil_div(CACHE_LINE, passes) : 0};
        for (int pass = 0, row = 0; pass < passes; pass++) {
            int tile_rows = ceil_div(count - row, passes - pass);
            WITH_CONSTANT_ROWS(multiply_slab, tile_rows, sums + row, rows + row, slab);
            slab.ahead += slab.pace * (end - first) * (WORD_ROW_BYTES / CACHE_LINE);
            row += tile_rows;
        }
    }
}
