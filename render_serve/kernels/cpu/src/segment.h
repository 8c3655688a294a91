// Attention over one segment of a sequence's positions, for one KV head.
#pragma once

#include "cache.h"
#include "tile.h"

enum { SEGMENT = 256, SEGMENT_PAGES = SEGMENT / PAGE };

// Every entry points at readable memory. Values past the sequence's end are zero. A page that lies
// wholly before the first row's first position may hold anything.
typedef struct {
    const stored *keys[SEGMENT_PAGES], *values[SEGMENT_PAGES];
} Pages;

// A softmax-weighted sum in the making: its result is `values / total`.
typedef struct {
    float peak, total;  // The highest score, and the sum of e^(score - peak).
    float *values;      // head_dim numbers, padded to whole panels.
} Partial;

typedef struct {
    const operand *query;
    int first, end;  // The positions that it sees, counted from the segment's start. May be none.
} Row;

// Fills one partial for each of up to TILE_ROWS rows. `cold` says to prefetch the values.
void attend_segment(Partial *out, const Row *rows, int count, const Pages *pages, int64_t head_dim,
                    float scale, int cold);
