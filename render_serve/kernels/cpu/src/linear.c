// Linear layers, with or without an activation, and rows of a packed weight as embeddings.
#include "gemm.h"
#include "pool.h"
#include "program.h"

typedef struct {
    float *out;
    const float *x;
    int64_t x_stride;
    Matrix matrix;
    int64_t inputs, outputs, gated, use_gelu;
} Linear;

typedef struct {
    const Linear *op;
    Operands x;
    int64_t tokens, block_rows, panels;
} LinearJob;

static void linear_task(const void *context, int64_t task, int64_t next) {
    const LinearJob *job = context;
    const Linear *op = job->op;
    int64_t panel = task % job->panels, first = task / job->panels * job->block_rows;
    int count = min(job->block_rows, job->tokens - first);
    const operand *rows[BLOCK_ROWS];
    for (int r = 0; r < count; r++) rows[r] = job->x.data + (first + r) * job->x.stride;

    vec sums[BLOCK_ROWS][TILE_VECS];
    multiply_panel(sums, rows, count, &op->matrix, panel, next < 0 ? -1 : next % job->panels);

    int vecs = op->gated ? TILE_VECS / 2 : TILE_VECS;
    int64_t column = panel * vecs * LANES, remaining = op->outputs - column;
    for (int r = 0; r < count; r++) {
        float *out = op->out + (first + r) * op->outputs + column;
        for (int v = 0; v < vecs && v * LANES < remaining; v++) {
            vec y = op->gated ? activate(sums[r][v], sums[r][v + vecs], 0) : sums[r][v];
            store_first(out + v * LANES, op->use_gelu ? gelu(y) : y, remaining - v * LANES);
        }
    }
}

OPERATION(linear, Linear) {
    int64_t blocks = ceil_div(step->tokens, BLOCK_ROWS);
    LinearJob job = {
        .op = op,
        .x = convert_rows(op->x, op->x_stride, step->tokens, op->inputs),
        .tokens = step->tokens,
        .block_rows = round_up(ceil_div(step->tokens, blocks), TILE_ROWS),
        .panels = ceil_div(op->outputs, op->gated ? PANEL / 2 : PANEL),
    };
    if (!job.x.data) return NO_MEMORY;
    parallel_for(ceil_div(step->tokens, job.block_rows) * job.panels, linear_task, &job);
    return OK;
}

typedef struct {
    float *out;
    const stored *weights;
    int64_t width, vocabulary;
    double scale;
} Embed;

static void embed_row(const void *context, int64_t token) {
    const Call *call = context;
    const Embed *op = call->op;
    int64_t id = call->step->token_ids[token], words = ceil_div(op->width, PER_WORD);
    if (id < 0) {
        const float *given = call->step->embeddings + ~id * op->width;
        memcpy(op->out + token * op->width, given, op->width * sizeof(float));
        return;
    }
    const stored *column = op->weights + (id / PANEL * words * PANEL + id % PANEL) * PER_WORD;
    for (int64_t i = 0; i < op->width; i++) {
        stored value = column[i / PER_WORD * PANEL * PER_WORD + i % PER_WORD];
        op->out[token * op->width + i] = from_stored(value) * (float)op->scale;
    }
}

OPERATION(embed, Embed) {
    int64_t lowest = -(step->embedded_numbers / op->width);
    for (int64_t token = 0; token < step->tokens; token++)
        if (step->token_ids[token] < lowest || step->token_ids[token] >= op->vocabulary)
            return BAD_TOKEN;
    // Each number costs a cache line of its own.
    parallel_rows(step->tokens, op->width * LANES, embed_row, &(Call){step, op});
    return OK;
}
