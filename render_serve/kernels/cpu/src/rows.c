// Operations that treat each token's row alone.
#include <math.h>

#include "pool.h"
#include "program.h"
#include "simd.h"

typedef struct {
    float *out;
    const float *x;
    int64_t x_stride;
    float *residual;  // If set, it gains scale * x and is normalised in x's place.
    const float *weight;
    const float *bias;  // If set, this is LayerNorm and not RMSNorm.
    int64_t groups, width;  // A row is `groups` vectors of `width`, each with its own norm.
    double eps, scale;
} Norm;

// The variance gets a pass of its own, since a large mean would cancel its digits.
static void layer_norm(const Norm *op, float *out, const float *x) {
    int64_t width = op->width;
    vec sums = splat(0), squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) sums += load_first(x + i, width - i);
    float mean = sum_of(sums) / width;
    for (int64_t i = 0; i < width; i += LANES) {
        ivec inside = lane_numbers() < (int32_t)(width - i);
        vec value = choose(inside, load_first(x + i, width - i) - mean, splat(0));
        squares = multiply_add(value, value, squares);
    }
    float factor = 1 / sqrtf(sum_of(squares) / width + (float)op->eps);
    for (int64_t i = 0; i < width; i += LANES) {
        int64_t n = width - i;
        vec value = (load_first(x + i, n) - mean) * factor;
        value = multiply_add(value, load_first(op->weight + i, n), load_first(op->bias + i, n));
        store_first(out + i, value, n);
    }
}

static void norm_row(const void *context, int64_t token) {
    const Norm *op = context;
    int64_t width = op->width;
    for (int64_t group = 0; group < op->groups; group++) {
        int64_t at = (token * op->groups + group) * width;
        const float *x = op->x + token * op->x_stride + group * width;
        float *residual = op->residual ? op->residual + at : NULL;
        vec squares = splat(0), scale = splat(op->scale);
        for (int64_t i = 0; i < width; i += LANES) {
            vec value = load_first(x + i, width - i);
            if (residual) {
                value = multiply_add(value, scale, load_first(residual + i, width - i));
                store_first(residual + i, value, width - i);
            }
            squares = multiply_add(value, value, squares);
        }
        if (residual) x = residual;
        if (op->bias) {
            layer_norm(op, op->out + at, x);
            continue;
        }
        float factor = 1 / sqrtf(sum_of(squares) / width + (float)op->eps);
        for (int64_t i = 0; i < width; i += LANES) {
            vec value = load_first(x + i, width - i) * factor;
            store_first(op->out + at + i, value * load_first(op->weight + i, width - i), width - i);
        }
    }
}

OPERATION(norm, Norm) {
    parallel_rows(step->tokens, op->groups * op->width, norm_row, op);
    return OK;
}

typedef struct {
    float *out;
    const float *x;
    int64_t x_stride, width;
} Swiglu;

static void swiglu_row(const void *context, int64_t token) {
    const Swiglu *op = context;
    const float *gate = op->x + token * op->x_stride, *up = gate + op->width;
    for (int64_t i = 0; i < op->width; i += LANES) {
        int64_t count = op->width - i;
        vec value = activate(load_first(gate + i, count), load_first(up + i, count), 0);
        store_first(op->out + token * op->width + i, value, count);
    }
}

OPERATION(swiglu, Swiglu) {
    parallel_rows(step->tokens, op->width, swiglu_row, op);
    return OK;
}

typedef struct {
    float *weights;
    int32_t *chosen;
    const float *logits;
    int64_t logits_stride;
    const float *bias;
    int64_t experts, top_k, use_sigmoid, renormalize;
} Route;

static void score_experts(const Route *op, const float *logits, float *scores) {
    float peak = -INFINITY, total = 0;
    for (int64_t e = 0; e < op->experts; e++) peak = logits[e] > peak ? logits[e] : peak;
    for (int64_t e = 0; e < op->experts; e += LANES) {
        vec x = load_first(logits + e, op->experts - e);
        x = op->use_sigmoid ? sigmoid(x) : exponential(x - peak);
        store_first(scores + e, x, op->experts - e);
    }
    if (op->use_sigmoid) return;
    for (int64_t e = 0; e < op->experts; e++) total += scores[e];
    for (int64_t e = 0; e < op->experts; e++) scores[e] /= total;
}

static void route_row(const void *context, int64_t token) {
    const Call *call = context;
    const Route *op = call->op;
    float *weights = op->weights + token * op->top_k;
    int32_t *chosen = op->chosen + token * op->top_k;
    if (call->step->pages[0].slots[token] < 0) {
        for (int64_t rank = 0; rank < op->top_k; rank++) weights[rank] = 0, chosen[rank] = -1;
        return;
    }
    float scores[op->experts], ranked[op->experts], total = 0;
    score_experts(op, op->logits + token * op->logits_stride, scores);
    for (int64_t e = 0; e < op->experts; e++) ranked[e] = scores[e] + (op->bias ? op->bias[e] : 0);
    for (int64_t rank = 0; rank < op->top_k; rank++) {
        int best = 0;
        for (int e = 1; e < op->experts; e++) best = ranked[e] > ranked[best] ? e : best;
        ranked[best] = -INFINITY;
        chosen[rank] = best;
        total += weights[rank] = scores[best];
    }
    if (op->renormalize)
        for (int64_t rank = 0; rank < op->top_k; rank++) weights[rank] /= total;
}

OPERATION(route, Route) {
    parallel_rows(step->tokens, op->experts * op->top_k, route_row, &(Call){step, op});
    return OK;
}
