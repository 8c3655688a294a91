// Products with 8-bit weights.
//
// The inputs are cut into runs that share a scale. Each run is summed from zero, scaled, and added
// to the result in order. A few rows widen the weights in registers as they go. More rows widen a
// run once, into memory that stays in cache. Both do the same arithmetic.
#include "fp8.h"
#include "gemm.h"
#include "program.h"

EXPORT const int64_t fp8_interleaved = FP8_INTERLEAVED;

enum {
    RUN_STEPS = 64,
    GROUP_STEPS = 16,  // Every group is a multiple of this.
    REGISTER_ROWS = LANES == 16 ? 4 : 3,
    // One row has too few sums under AVX2 to hide their latency, so it takes two runs at once.
    MOST_RUNS = LANES == 16 ? 1 : 2,
};

typedef struct {
    const uint8_t *weights;  // The first run's.
    const float *scales[MOST_RUNS];
    int64_t first, steps;  // The first run's first step, and the length of each.
    const char *ahead;     // Memory to prefetch, `pace` bytes for each step.
    int64_t pace;
} Runs;

INLINE void fetch_ahead(Runs *runs) {
    UNROLL for (int line = 0; line < ceil_div(STEP_BYTES, CACHE_LINE); line++)
        prefetch(runs->ahead + line * CACHE_LINE);
    runs->ahead += runs->pace;
}

INLINE void add_step(int rows, Tile sums, const operand *const *left, int64_t k, Widened weights) {
    UNROLL for (int i = 0; i < STEP_OPERANDS; i++) FOR_TILE(r, v, rows) {
        vec x = (vec)INTRINSIC(set1_epi32)(((const word *)left[r])[k * STEP_OPERANDS + i]);
        sums[r][v] = dot(weights[i][v], x, sums[r][v]);
    }
}

INLINE void add_scaled(int rows, vec (*out)[TILE_VECS], Tile sums, const float *scales) {
    FOR_TILE(r, v, rows) out[r][v] = multiply_add(sums[r][v], load(scales + v * LANES), out[r][v]);
}

INLINE void multiply_bytes(int rows, int count, vec (*out)[TILE_VECS], const operand *const *from,
                           Runs runs) {
    if (rows > REGISTER_ROWS) __builtin_unreachable();
    Tile sums[MOST_RUNS];
    const operand *left[TILE_ROWS];
    UNROLL for (int i = 0; i < count; i++) FOR_TILE(r, v, rows) {
        left[r] = from[r] + 2 * runs.first;
        sums[i][r][v] = splat(0);
    }
    for (int64_t k = 0; k < runs.steps; k++) {
        fetch_ahead(&runs);
        UNROLL for (int i = 0; i < count; i++) {
            Widened weights;
            widen_step(weights, runs.weights + (i * runs.steps + k) * STEP_BYTES);
            add_step(rows, sums[i], left, i * runs.steps + k, weights);
        }
    }
    UNROLL for (int i = 0; i < count; i++) add_scaled(rows, out, sums[i], runs.scales[i]);
}

INLINE void multiply_widened(int rows, vec (*out)[TILE_VECS], const operand *const *from,
                             Widened *weights, Runs runs) {
    Tile sums;
    const operand *left[TILE_ROWS];
    FOR_TILE(r, v, rows) {
        left[r] = from[r] + 2 * runs.first;
        sums[r][v] = splat(0);
    }
    for (int64_t k = 0; k < runs.steps; k++) {
        fetch_ahead(&runs);
        add_step(rows, sums, left, k, weights[k]);
    }
    add_scaled(rows, out, sums, runs.scales[0]);
}

static void multiply_many(vec (*sums)[TILE_VECS], const operand *const *rows, int count, Runs run) {
    Widened weights[RUN_STEPS];
    int passes = ceil_div(count, TILE_ROWS);
    run.pace = ceil_div(run.pace, passes + 1);
    for (int64_t k = 0; k < run.steps; k++) {
        fetch_ahead(&run);
        widen_step(weights[k], run.weights + k * STEP_BYTES);
    }
    for (int pass = 0, row = 0; pass < passes; pass++) {
        int tile_rows = ceil_div(count - row, passes - pass);
        WITH_CONSTANT_ROWS(multiply_widened, tile_rows, sums + row, rows + row, weights, run);
        run.ahead += run.pace * run.steps;
        row += tile_rows;
    }
}

void add_fp8_panel(vec (*sums)[TILE_VECS], const operand *const *rows, int count,
                   const Matrix *matrix, int64_t panel, int64_t following) {
    uint32_t steps = matrix->words, group = matrix->group ? matrix->group / 2 : steps;
    uint32_t groups = ceil_div(steps, group), length = RUN_STEPS;
    while (groups > 1 && group % length) length -= GROUP_STEPS;
    const uint8_t *all = matrix->weights, *weights = all + panel * steps * STEP_BYTES;
    if (following < 0) following = panel;
    const float *scales = matrix->scales + panel * groups * PANEL;
    const float *following_scales = matrix->scales + following * groups * PANEL;

    for (uint32_t first = 0, end; first < steps; first = end) {
        int at_once = count == 1 && steps - first >= MOST_RUNS * length ? MOST_RUNS : 1;
        Runs runs = {.weights = weights + first * STEP_BYTES, .first = first};
        runs.steps = min(length, steps - first);
        end = first + at_once * runs.steps;
        for (int i = 0; i < at_once; i++) {
            int64_t offset = (first + i * length) / group * PANEL;
            runs.scales[i] = scales + offset;
            for (int j = 0; j < PANEL; j += CACHE_LINE / sizeof(float))
                prefetch(following_scales + offset + j);
        }
        runs.ahead = (const char *)(end < steps ? weights + end * STEP_BYTES
                                                : all + following * steps * STEP_BYTES);
        runs.pace = at_once * STEP_BYTES;
        if (count > REGISTER_ROWS) multiply_many(sums, rows, count, runs);
        else if (at_once > 1) multiply_bytes(1, MOST_RUNS, sums, rows, runs);
        else WITH_CONSTANT_ROWS(multiply_bytes, count, 1, sums, rows, runs);
    }
}
