// The KV cache's layout. Slots form pages of PAGE, whatever the engine's block size, and each head
// has its own run of PAGE * head_dim elements in a page. Words lie along the axis that attention
// sums over, so that both of its products read the cache as they would read a packed weight:
//
//   keys    [head_dim / PER_WORD][PAGE] words
//   values  [PAGE / PER_WORD][head_dim] words
//
// PANEL spare words follow the last page, because a tile may read past the end of a value row.
#pragma once

#include "simd.h"

enum { PAGE = 16 };

typedef struct {
    stored *keys, *values;
    int64_t slots, heads, head_dim, slides;
} Cache;

INLINE int64_t page_start(const Cache *cache, int64_t slot, int64_t head) {
    return (slot / PAGE * cache->heads + head) * PAGE * cache->head_dim;
}

INLINE uint64_t key_at(uint64_t row, uint64_t channel) {
    return (channel / PER_WORD * PAGE + row) * PER_WORD + channel % PER_WORD;
}

INLINE uint64_t value_at(uint64_t row, uint64_t channel, uint64_t head_dim) {
    return (row / PER_WORD * head_dim + channel) * PER_WORD + row % PER_WORD;
}
