// Adds each token's adapter to a linear layer's output, in two passes: down to the rank, then up.
//
// `down` has too few rows to fill a panel, so it stays in rows, and a tile holds dot products with
// its lanes along the inputs. `up` is packed like any weight.
#include "gemm.h"
#include "groups.h"
#include "pool.h"

enum {
    GROUP_ROWS = 8 * TILE_ROWS,
    RANKS_PER_TASK = 16,
    PANELS_PER_TASK = 512 / PANEL,
    DOT_INPUTS = sizeof(vec) / sizeof(operand),
};

// What one adapter adds to one projection. `rank` is a multiple of TILE_VECS, and may be 0.
typedef struct {
    int64_t rank, down_row, up_word;  // An adapter's rows of `down` lie together.
    int64_t column, outputs;
} Part;

typedef struct {
    float *out;
    int64_t out_stride;
    const float *x;
    int64_t x_stride, inputs;
    const stored *down;
    int64_t down_stride;  // Whole cache lines, filled with zeros.
    const word *up;
    const Part *parts;  // [adapters][projections]
    int64_t adapters, projections;
} Lora;

typedef struct {
    const Lora *op;
    Sorted sorted;
    Operands x, low;  // A row for each pair.
    int64_t down_tasks, up_tasks;  // For each group, and for each group and projection.
} LoraJob;

static const Part *parts_of(const Lora *op, int64_t adapter) {
    return op->parts + adapter * op->projections;
}

static int64_t total_rank(const Lora *op, int64_t adapter) {
    const Part *first = parts_of(op, adapter), *last = first + op->projections - 1;
    return last->down_row + last->rank - first->down_row;
}

static void gather_row(const void *context, int64_t pair) {
    const LoraJob *job = context;
    const Lora *op = job->op;
    operand *row = job->x.data + pair * job->x.stride;
    store(row + (op->inputs - 1) / DOT_INPUTS * DOT_INPUTS, splat(0));
    to_operands(row, op->x + job->sorted.pairs[pair].token * op->x_stride, op->inputs);
}

INLINE void dot_tile(int rows, const LoraJob *job, int64_t pair, const stored *down, int64_t rank) {
    const operand *x = job->x.data + pair * job->x.stride;
    Tile sums;
    FOR_TILE(r, v, rows) sums[r][v] = splat(0);
    for (int64_t k = 0; k < job->op->inputs; k += DOT_INPUTS) {
        vec weights[TILE_VECS];
        UNROLL for (int v = 0; v < TILE_VECS; v++)
            weights[v] = load_as_operands(down + v * job->op->down_stride + k);
        FOR_TILE(r, v, rows)
            sums[r][v] = dot(weights[v], load(x + r * job->x.stride + k), sums[r][v]);
    }
    operand *low = job->low.data + pair * job->low.stride + rank;
    FOR_TILE(r, v, rows) low[r * job->low.stride + v] = to_operand(sum_of(sums[r][v]));
}

static void down_task(const void *context, int64_t task, int64_t next) {
    const LoraJob *job = context;
    const Lora *op = job->op;
    Group group = job->sorted.groups[task / job->down_tasks];
    const stored *down = op->down + parts_of(op, group.choice)->down_row * op->down_stride;
    int64_t first = task % job->down_tasks * RANKS_PER_TASK;
    int64_t end = min(first + RANKS_PER_TASK, total_rank(op, group.choice));
    for (int row = 0; row < group.count; row += TILE_ROWS)
        for (int64_t rank = first; rank < end; rank += TILE_VECS)
            WITH_CONSTANT_ROWS(dot_tile, group.count - row, job, group.first + row,
                               down + rank * op->down_stride, rank);
}

static void up_task(const void *context, int64_t task, int64_t next) {
    const LoraJob *job = context;
    const Lora *op = job->op;
    Group group = job->sorted.groups[task / job->up_tasks / op->projections];
    const Part *parts = parts_of(op, group.choice);
    const Part *part = parts + task / job->up_tasks % op->projections;
    if (part->rank == 0) return;
    const operand *rows[GROUP_ROWS];
    for (int r = 0; r < group.count; r++)
        rows[r] = job->low.data + (group.first + r) * job->low.stride +
                  (part->down_row - parts->down_row);

    Matrix up = {.weights = op->up + part->up_word, .words = part->rank / PER_WORD};
    int64_t first = task % job->up_tasks * PANELS_PER_TASK;
    int64_t end = min(first + PANELS_PER_TASK, ceil_div(part->outputs, PANEL));
    for (int64_t panel = first; panel < end; panel++) {
        vec sums[GROUP_ROWS][TILE_VECS];
        multiply_panel(sums, rows, group.count, &up, panel, panel + 1 < end ? panel + 1 : -1);
        int64_t width = min(PANEL, part->outputs - panel * PANEL);
        for (int r = 0; r < group.count; r++) {
            int64_t token = job->sorted.pairs[group.first + r].token;
            float *out = op->out + token * op->out_stride + part->column + panel * PANEL;
            for (int i = 0; i < width; i += LANES) {
                vec before = load_first(out + i, width - i);
                store_first(out + i, before + sums[r][i / LANES], width - i);
            }
        }
    }
}

OPERATION(lora, Lora) {
    if (!step->adapters) return OK;
    int32_t *choices = scratch(step->tokens * sizeof(int32_t));
    if (!choices) return NO_MEMORY;
    int64_t most_ranks = 0, most_outputs = 0;
    for (int64_t token = 0; token < step->tokens; token++) {
        int32_t adapter = step->adapters[token];
        if (adapter >= op->adapters) return BAD_CHOICE;
        int64_t rank = adapter < 0 ? 0 : total_rank(op, adapter);
        choices[token] = rank ? adapter : -1;
        most_ranks = max(most_ranks, rank);
    }
    if (most_ranks == 0) return OK;
    for (int64_t i = 0; i < op->projections; i++)
        most_outputs = max(most_outputs, op->parts[i].outputs);

    LoraJob job = {
        .op = op,
        .down_tasks = ceil_div(most_ranks, RANKS_PER_TASK),
        .up_tasks = ceil_div(most_outputs, PANELS_PER_TASK * PANEL),
    };
    Status status = sort_choices(&job.sorted, choices, step->tokens, 1, op->adapters, GROUP_ROWS);
    if (status != OK) return status;
    job.x = new_operands(job.sorted.pair_count, op->inputs);
    job.low = new_operands(job.sorted.pair_count, most_ranks);
    if (!job.x.data || !job.low.data) return NO_MEMORY;
    parallel_rows(job.sorted.pair_count, op->inputs, gather_row, &job);
    parallel_for(job.sorted.group_count * job.down_tasks, down_task, &job);
    parallel_for(job.sorted.group_count * op->projections * job.up_tasks, up_task, &job);
    return OK;
}
