// Products with packed weights, shared by linear layers and experts.
//
// A weight is cut into panels of PANEL outputs, each stored as [words][PANEL], so that a product
// reads it from front to back. A gated panel has PANEL / 2 gate outputs, then their up outputs.
// Each sum adds its terms in one fixed order, so a row's result does not depend on the other rows.
#pragma once

#include "tile.h"

// Rows that share one pass over a panel.
enum { BLOCK_ROWS = 32 * TILE_ROWS };

typedef struct {
    operand *data;  // NULL if memory ran out.
    int64_t stride;
} Operands;

// These two take scratch memory.
Operands new_operands(int64_t rows, int64_t width);
Operands convert_rows(const float *x, int64_t stride, int64_t rows, int64_t width);

typedef struct {
    const word *weights;
    const float *bias;  // PANEL numbers, or NULL.
    const word *following;  // The panel that this thread reads next, or NULL.
    int64_t words;
} Panel;

void multiply_panel(vec (*sums)[TILE_VECS], const operand *const *rows, int count, Panel panel);
