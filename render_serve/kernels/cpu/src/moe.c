// The experts of one layer in two passes: gate and up with the activation, then down with the sum.
#include "gemm.h"
#include "groups.h"
#include "pool.h"

typedef struct {
    float *out;
    const float *x;
    int64_t x_stride;
    const float *weights;
    const int32_t *chosen;
    Matrix gate_up, down;
    int64_t experts, top_k, hidden, gated_panels;
    double limit;
} Moe;

typedef struct {
    const Moe *op;
    int64_t tokens;
    Sorted sorted;
    Operands x, activated;
} MoeJob;

// Numbers the panels of all experts in order.
static int64_t gated_panel(const MoeJob *job, int64_t task) {
    int64_t panels = job->op->gated_panels;
    return job->sorted.groups[task / panels].choice * panels + task % panels;
}

// One panel of one group.
static void gate_up_task(const void *context, int64_t task, int64_t next) {
    const MoeJob *job = context;
    const Moe *op = job->op;
    Group group = job->sorted.groups[task / op->gated_panels];
    const operand *rows[BLOCK_ROWS];
    for (int r = 0; r < group.count; r++)
        rows[r] = job->x.data + job->sorted.pairs[group.first + r].token * job->x.stride;

    vec sums[BLOCK_ROWS][TILE_VECS];
    int64_t following = next < 0 ? -1 : gated_panel(job, next);
    multiply_panel(sums, rows, group.count, &op->gate_up, gated_panel(job, task), following);

    operand *out = job->activated.data + task % op->gated_panels * (PANEL / 2);
    for (int r = 0; r < group.count; r++)
        for (int v = 0; v < TILE_VECS / 2; v++)
            store_operands(out + (group.first + r) * job->activated.stride + v * LANES,
                           activate(sums[r][v], sums[r][v + TILE_VECS / 2], op->limit));
}

static int64_t down_panel(const MoeJob *job, int64_t group, int64_t task) {
    return job->sorted.groups[group].choice * ceil_div(job->op->hidden, PANEL) + task;
}

// One panel of every group. Owning its columns, it adds to them without locks and in a fixed order.
static void down_task(const void *context, int64_t task, int64_t next) {
    const MoeJob *job = context;
    const Moe *op = job->op;
    int64_t width = min(PANEL, op->hidden - task * PANEL);
    float *columns = op->out + task * PANEL;
    for (int64_t token = 0; token < job->tokens; token++)
        memset(columns + token * op->hidden, 0, width * sizeof(float));

    for (int64_t g = 0; g < job->sorted.group_count; g++) {
        Group group = job->sorted.groups[g];
        const operand *rows[BLOCK_ROWS];
        for (int r = 0; r < group.count; r++)
            rows[r] = job->activated.data + (group.first + r) * job->activated.stride;

        vec sums[BLOCK_ROWS][TILE_VECS];
        int64_t following = next < 0 ? -1 : down_panel(job, 0, next);
        if (g + 1 < job->sorted.group_count) following = down_panel(job, g + 1, task);
        multiply_panel(sums, rows, group.count, &op->down, down_panel(job, g, task), following);

        for (int r = 0; r < group.count; r++) {
            Pair pair = job->sorted.pairs[group.first + r];
            vec weight = splat(op->weights[pair.index]);
            float *out = columns + pair.token * op->hidden;
            for (int i = 0; i < width; i += LANES) {
                vec before = load_first(out + i, width - i);
                vec after = multiply_add(sums[r][i / LANES], weight, before);
                store_first(out + i, after, width - i);
            }
        }
    }
}

OPERATION(moe, Moe) {
    MoeJob job = {.op = op, .tokens = step->tokens};
    Status status =
        sort_choices(&job.sorted, op->chosen, step->tokens, op->top_k, op->experts, BLOCK_ROWS);
    if (status != OK) return status;
    job.x = convert_rows(op->x, op->x_stride, step->tokens, op->hidden);
    job.activated = new_operands(job.sorted.pair_count, op->gated_panels * (PANEL / 2));
    if (!job.x.data || !job.activated.data) return NO_MEMORY;
    parallel_for(job.sorted.group_count * op->gated_panels, gate_up_task, &job);
    parallel_for(ceil_div(op->hidden, PANEL), down_task, &job);
    return OK;
}
