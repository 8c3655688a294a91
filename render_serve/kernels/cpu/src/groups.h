// Sorts a step's tokens by the weights that they need: their experts, or their adapter.
#pragma once

#include "program.h"

// A token with one of its choices, which is `choices[index]`.
typedef struct { int32_t token, index; } Pair;

// Neighbouring pairs that made the same choice.
typedef struct { int32_t choice, first, count; } Group;

typedef struct {
    Pair *pairs;
    Group *groups;
    int64_t pair_count, group_count;
} Sorted;

// Each token has `per_token` choices, which are below `options`, or negative for none. A group has
// at most `most` pairs. Takes scratch memory once.
Status sort_choices(Sorted *sorted, const int32_t *choices, int64_t tokens, int64_t per_token,
                    int64_t options, int64_t most);
