// Rotates queries and keys, and writes keys and values to the cache.
#include "cache.h"
#include "pool.h"
#include "program.h"

typedef struct {
    float *out;
    const float *q;
    int64_t q_stride;
    const float *k;
    int64_t k_stride;
    const float *v;
    int64_t v_stride;
    const float *cos_sin;
    int64_t positions, query_heads;
    Cache cache;
} Rope;

INLINE void rotate(float *out, const float *x, const float *cos_sin, int64_t half) {
    for (int64_t i = 0; i < half; i += LANES) {
        int64_t n = half - i;
        vec cos = load_first(cos_sin + i, n), sin = load_first(cos_sin + half + i, n);
        vec low = load_first(x + i, n), high = load_first(x + half + i, n);
        store_first(out + i, low * cos - high * sin, n);
        store_first(out + half + i, high * cos + low * sin, n);
    }
}

static void rope_row(const void *context, int64_t token) {
    const Call *call = context;
    const Rope *op = call->op;
    int64_t size = op->cache.head_dim, slot = call->step->pages[op->cache.slides].slots[token];
    const float *cos_sin = op->cos_sin + call->step->positions[token] * size;
    for (int64_t head = 0; head < op->query_heads; head++)
        rotate(op->out + (token * op->query_heads + head) * size,
               op->q + token * op->q_stride + head * size, cos_sin, size / 2);
    if (slot < 0) return;
    for (int64_t head = 0; head < op->cache.heads; head++) {
        float rotated[size];
        rotate(rotated, op->k + token * op->k_stride + head * size, cos_sin, size / 2);
        const float *v = op->v + token * op->v_stride + head * size;
        stored key[size], value[size];
        for (int64_t i = 0; i < size; i++) {
            key[i] = to_stored(rotated[i]);
            value[i] = to_stored(v[i]);
        }
        int64_t page = page_start(&op->cache, slot, head);
        stored *keys = op->cache.keys + page, *values = op->cache.values + page;
        for (int64_t i = 0; i < size; i += PER_WORD)
            memcpy(keys + key_at(slot % PAGE, i), key + i, sizeof(word));
        for (int64_t i = 0; i < size; i++) values[value_at(slot % PAGE, i, size)] = value[i];
    }
}

OPERATION(rope, Rope) {
    for (int64_t token = 0; token < step->tokens; token++) {
        if (step->positions[token] < 0 || step->positions[token] >= op->positions)
            return BAD_POSITION;
        if (step->pages[op->cache.slides].slots[token] >= op->cache.slots) return BAD_SLOT;
    }
    // A key's words each fall in a cache line of their own.
    int64_t cost = (op->query_heads + op->cache.heads * 8) * op->cache.head_dim;
    parallel_rows(step->tokens, cost, rope_row, &(Call){step, op});
    return OK;
}
