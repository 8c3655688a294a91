// A program is a list of operations that runs without returning to Python.
//
// Each operation takes the step and a struct of its own. That struct's fields are all 8 bytes wide
// (pointers, int64_t, double), in the order in which backend.py passes them. Activations are float
// rows, one for each token, with strides counted in elements.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

// All that changes between two runs of a program. Its arrays are those of interface.Batch.
typedef struct {
    int64_t threads, tokens;
    const int32_t *token_ids, *positions, *query_starts, *context_lens, *adapters;
    struct { const int32_t *slots, *tables; } pages[2];  // Indexed by whether a cache slides.
    int64_t sequences, table_width;
    const float *embeddings;
    int64_t embedded_numbers;
} Step;

// program.py has a message for each.
typedef enum { OK, NO_MEMORY, BAD_TOKEN, BAD_POSITION, BAD_SLOT, BAD_SEQUENCE, BAD_CHOICE } Status;

#define OPERATION(name, Arguments)                                                       \
    static Status name(const Step *step, const Arguments *op);                           \
    EXPORT Status op_##name(const Step *step, const void *op) { return name(step, op); } \
    static Status name(const Step *step, const Arguments *op)

// The context for tasks that need nothing more.
typedef struct {
    const Step *step;
    const void *op;
} Call;

// Memory that lasts until the operation ends, or NULL. An operation may ask four times.
void *scratch(size_t bytes);
