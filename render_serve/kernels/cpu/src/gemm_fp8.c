// Products with 8-bit weights.
//
// The inputs are cut into runs that share a scale. Each run is summed from zero, scaled, and added
// to the result in order. A few rows widen the weights in registers as they go. Of more rows, the
// first few do so and keep the widened run in cache for the rest. The arithmetic is the same.
#include "fp8.h"
#include "gemm.h"
#include "program.h"

EXPORT const int64_t fp8_interleaved = FP8_INTERLEAVED;

enum {
    RUN_STEPS = LANES == 16 ? 128 / STEP_WORDS : 128,  // At most 32 KiB when widened.
    GROUP_STEPS = 16,  // Every group is a multiple of this.
    REGISTER_ROWS = 5,  // The most whose sums leave registers to widen in.
    FIRST_ROWS = 4,     // Of more rows, those that widen.
    // With AVX2, one or two rows have too few sums to hide their latency. They take two runs.
    MOST_RUNS = LANES == 16 ? 1 : 2,
};

typedef struct {
    const uint8_t *weights;  // The first run's.
    const float *scales[MOST_RUNS];
    int64_t first, steps;  // The first run's first step, and the length of each.
    const char *ahead;     // Memory to prefetch, `pace` bytes for each word of a row.
    int64_t pace;
} Runs;

INLINE void fetch_ahead(Runs *runs) {
    UNROLL for (int line = 0; line < ceil_div(STEP_BYTES / STEP_WORDS, CACHE_LINE); line++)
        prefetch(runs->ahead + line * CACHE_LINE);
    runs->ahead += runs->pace;
}

INLINE void add_word(int rows, Tile sums, const operand *const *left, int64_t k, const vec *right) {
    FOR_TILE(r, v, rows) {
        vec x = (vec)INTRINSIC(set1_epi32)(((const word *)left[r])[k]);
        sums[r][v] = dot(right[v], x, sums[r][v]);
    }
}

INLINE void add_scaled(int rows, vec (*out)[TILE_VECS], Tile sums, const float *scales) {
    FOR_TILE(r, v, rows) out[r][v] = multiply_add(sums[r][v], load(scales + v * LANES), out[r][v]);
}

// Takes `count` runs. If `keep` is set, the widened weights are left in `kept`.
INLINE void multiply_bytes(int rows, int count, vec (*out)[TILE_VECS], const operand *const *from,
                           Runs runs, int keep, vec (*kept)[TILE_VECS]) {
    if (rows > REGISTER_ROWS) __builtin_unreachable();
    Tile sums[MOST_RUNS];
    const operand *left[TILE_ROWS];
    UNROLL for (int i = 0; i < count; i++) FOR_TILE(r, v, rows) {
        left[r] = from[r] + 2 * runs.first;
        sums[i][r][v] = splat(0);
    }
    for (int64_t k = 0; k < runs.steps; k++)
        UNROLL for (int part = 0; part < STEP_WORDS; part++) {
            fetch_ahead(&runs);
            UNROLL for (int i = 0; i < count; i++) {
                int64_t step = i * runs.steps + k, at = step * STEP_WORDS + part;
                vec weights[TILE_VECS];
                widen_fp8(weights, runs.weights + step * STEP_BYTES, part);
                if (keep) UNROLL for (int v = 0; v < TILE_VECS; v++) kept[at][v] = weights[v];
                add_word(rows, sums[i], left, at, weights);
            }
        }
    UNROLL for (int i = 0; i < count; i++) add_scaled(rows, out, sums[i], runs.scales[i]);
}

INLINE void multiply_widened(int rows, vec (*out)[TILE_VECS], const operand *const *from,
                             vec (*weights)[TILE_VECS], Runs runs) {
    Tile sums;
    const operand *left[TILE_ROWS];
    FOR_TILE(r, v, rows) {
        left[r] = from[r] + 2 * runs.first;
        sums[r][v] = splat(0);
    }
    for (int64_t k = 0; k < runs.steps * STEP_WORDS; k++) {
        fetch_ahead(&runs);
        add_word(rows, sums, left, k, weights[k]);
    }
    add_scaled(rows, out, sums, runs.scales[0]);
}

static void multiply_many(vec (*sums)[TILE_VECS], const operand *const *rows, int count, Runs run) {
    vec weights[RUN_STEPS * STEP_WORDS][TILE_VECS];
    int passes = ceil_div(count - FIRST_ROWS, TILE_ROWS);
    run.pace = ceil_div(run.pace, passes + 1);
    multiply_bytes(FIRST_ROWS, 1, sums, rows, run, 1, weights);
    for (int pass = 0, row = FIRST_ROWS; pass < passes; pass++) {
        int tile_rows = ceil_div(count - row, passes - pass);
        run.ahead += run.pace * run.steps * STEP_WORDS;
        WITH_CONSTANT_ROWS(multiply_widened, tile_rows, sums + row, rows + row, weights, run);
        row += tile_rows;
    }
}

void add_fp8_panel(vec (*sums)[TILE_VECS], const operand *const *rows, int count,
                   const Matrix *matrix, int64_t panel, int64_t following) {
    uint32_t steps = matrix->words, group = matrix->group ? min(matrix->group / 2, steps) : steps;
    uint32_t groups = ceil_div(steps, group), length = RUN_STEPS;
    while (groups > 1 && group % length) length -= GROUP_STEPS;
    const uint8_t *all = matrix->weights, *weights = all + panel * steps * STEP_BYTES;
    if (following < 0) following = panel;
    const float *scales = matrix->scales + panel * groups * PANEL;
    const float *following_scales = matrix->scales + following * groups * PANEL;

    for (uint32_t first = 0, end; first < steps; first = end) {
        int at_once = count <= 2 && steps - first >= MOST_RUNS * length ? MOST_RUNS : 1;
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
        runs.pace = at_once * STEP_BYTES / STEP_WORDS;
        if (count > REGISTER_ROWS) multiply_many(sums, rows, count, runs);
        else if (at_once > 1 && count == 1) multiply_bytes(1, MOST_RUNS, sums, rows, runs, 0, NULL);
        else if (at_once > 1) multiply_bytes(2, MOST_RUNS, sums, rows, runs, 0, NULL);
        else WITH_CONSTANT_ROWS(multiply_bytes, count, 1, sums, rows, runs, 0, NULL);
    }
}
