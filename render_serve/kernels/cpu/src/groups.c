#include "groups.h"

#include "simd.h"

Status sort_choices(Sorted *sorted, const int32_t *choices, int64_t tokens, int64_t per_token,
                    int64_t options, int64_t most) {
    int64_t total = tokens * per_token;
    Pair *pairs = scratch(total * sizeof(Pair) + (options + total / most) * sizeof(Group));
    if (!pairs) return NO_MEMORY;
    *sorted = (Sorted){pairs, (Group *)(pairs + total), 0, 0};
    int32_t counts[options], cursors[options];
    memset(counts, 0, sizeof counts);
    for (int64_t i = 0; i < total; i++) {
        if (choices[i] >= options) return BAD_CHOICE;
        if (choices[i] >= 0) counts[choices[i]]++;
    }
    for (int32_t choice = 0; choice < options; choice++) {
        cursors[choice] = sorted->pair_count;
        for (int32_t left = counts[choice], count; left; left -= count) {
            count = ceil_div(left, ceil_div(left, most));
            sorted->groups[sorted->group_count++] = (Group){choice, sorted->pair_count, count};
            sorted->pair_count += count;
        }
    }
    for (int64_t i = 0; i < total; i++)
        if (choices[i] >= 0) pairs[cursors[choices[i]]++] = (Pair){i / per_token, i};
    return OK;
}
