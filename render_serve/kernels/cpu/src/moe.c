// The experts of one layer in two passes: gate and up with the activation, then down with the sum.
// A pair is one token with one of its experts. Pairs are sorted by expert.
#include "gemm.h"
#include "pool.h"
#include "program.h"

typedef struct {
    float *out;
    const float *x;
    int64_t x_stride;
    const float *weights;
    const int32_t *chosen;
    const word *gate_up, *down;
    const float *gate_up_bias, *down_bias;
    int64_t experts, top_k, hidden;
    int64_t gated_panels, down_words;
    double limit;
} Moe;

// Neighbouring pairs of one expert, at most BLOCK_ROWS of them.
typedef struct { int32_t expert, first, count; } Group;
typedef struct { int32_t token; float weight; } Pair;

typedef struct {
    const Moe *op;
    int64_t tokens, group_count;
    Group *groups;
    Pair *pairs;
    Operands x, activated;
} MoeJob;

static Status sort_pairs(MoeJob *job) {
    const Moe *op = job->op;
    int64_t pairs = job->tokens * op->top_k;
    int32_t counts[op->experts], cursors[op->experts];
    memset(counts, 0, sizeof counts);
    for (int64_t i = 0; i < pairs; i++) {
        if (op->chosen[i] >= op->experts) return BAD_EXPERT;
        if (op->chosen[i] >= 0) counts[op->chosen[i]]++;
    }
    for (int32_t expert = 0, first = 0; expert < op->experts; expert++) {
        cursors[expert] = first;
        for (int32_t left = counts[expert], count; left; left -= count, first += count) {
            count = ceil_div(left, ceil_div(left, BLOCK_ROWS));
            job->groups[job->group_count++] = (Group){expert, first, count};
        }
    }
    for (int64_t i = 0; i < pairs; i++)
        if (op->chosen[i] >= 0)
            job->pairs[cursors[op->chosen[i]]++] = (Pair){i / op->top_k, op->weights[i]};
    return OK;
}

// Numbers the panels of all experts in order.
static int64_t gated_panel(const MoeJob *job, int64_t task) {
    int64_t panels = job->op->gated_panels;
    return job->groups[task / panels].expert * panels + task % panels;
}

// One panel of one group.
static void gate_up_task(const void *context, int64_t task, int64_t next) {
    const MoeJob *job = context;
    const Moe *op = job->op;
    Group group = job->groups[task / op->gated_panels];
    const operand *rows[BLOCK_ROWS];
    for (int r = 0; r < group.count; r++)
        rows[r] = job->x.data + job->pairs[group.first + r].token * job->x.stride;

    vec sums[BLOCK_ROWS][TILE_VECS];
    int64_t words = ceil_div(op->hidden, PER_WORD), index = gated_panel(job, task);
    Panel panel = {
        .weights = op->gate_up + index * words * PANEL,
        .bias = op->gate_up_bias ? op->gate_up_bias + index * PANEL : NULL,
        .following = next < 0 ? NULL : op->gate_up + gated_panel(job, next) * words * PANEL,
        .words = words,
    };
    multiply_panel(sums, rows, group.count, panel);

    operand *out = job->activated.data + task % op->gated_panels * (PANEL / 2);
    for (int r = 0; r < group.count; r++)
        for (int v = 0; v < TILE_VECS / 2; v++)
            store_operands(out + (group.first + r) * job->activated.stride + v * LANES,
                           activate(sums[r][v], sums[r][v + TILE_VECS / 2], op->limit));
}

static int64_t down_panel(const MoeJob *job, int64_t group, int64_t task) {
    return job->groups[group].expert * ceil_div(job->op->hidden, PANEL) + task;
}

// One panel of every group. Owning its columns, it adds to them without locks and in a fixed order.
static void down_task(const void *context, int64_t task, int64_t next) {
    const MoeJob *job = context;
    const Moe *op = job->op;
    int64_t width = min(PANEL, op->hidden - task * PANEL), panel_words = op->down_words * PANEL;
    float *columns = op->out + task * PANEL;
    for (int64_t token = 0; token < job->tokens; token++)
        memset(columns + token * op->hidden, 0, width * sizeof(float));

    for (int64_t g = 0; g < job->group_count; g++) {
        Group group = job->groups[g];
        const operand *rows[BLOCK_ROWS];
        for (int r = 0; r < group.count; r++)
            rows[r] = job->activated.data + (group.first + r) * job->activated.stride;

        vec sums[BLOCK_ROWS][TILE_VECS];
        int64_t index = down_panel(job, g, task);
        Panel panel = {.weights = op->down + index * panel_words, .words = op->down_words};
        if (op->down_bias) panel.bias = op->down_bias + index * PANEL;
        if (g + 1 < job->group_count)
            panel.following = op->down + down_panel(job, g + 1, task) * panel_words;
        else if (next >= 0)
            panel.following = op->down + down_panel(job, 0, next) * panel_words;
        multiply_panel(sums, rows, group.count, panel);

        for (int r = 0; r < group.count; r++) {
            Pair pair = job->pairs[group.first + r];
            float *out = columns + pair.token * op->hidden;
            for (int i = 0; i < width; i += LANES) {
                vec before = load_first(out + i, width - i);
                vec after = multiply_add(sums[r][i / LANES], splat(pair.weight), before);
                store_first(out + i, after, width - i);
            }
        }
    }
}

OPERATION(moe, Moe) {
    int64_t pairs = step->tokens * op->top_k;
    MoeJob job = {.op = op, .tokens = step->tokens};
    job.groups = scratch((op->experts + pairs / BLOCK_ROWS) * sizeof(Group));
    job.pairs = scratch(pairs * sizeof(Pair));
    job.x = convert_rows(op->x, op->x_stride, step->tokens, op->hidden);
    job.activated = new_operands(pairs, op->gated_panels * (PANEL / 2));
    if (!job.groups || !job.pairs || !job.x.data || !job.activated.data) return NO_MEMORY;
    Status status = sort_pairs(&job);
    if (status != OK) return status;
    parallel_for(job.group_count * op->gated_panels, gate_up_task, &job);
    parallel_for(ceil_div(op->hidden, PANEL), down_task, &job);
    return OK;
}
