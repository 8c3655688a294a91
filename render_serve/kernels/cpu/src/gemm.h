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

// The panels of one weight, or those of several experts in order.
typedef struct {
    const void *weights;
    const float *bias;  // [panels][PANEL], or NULL.
    int64_t words;
    // Set if the weights are 8-bit. A word is then two bytes, and `group` inputs share a scale.
    const float *scales;  // [panels][groups][PANEL]
    int64_t group;
} Matrix;

// `following` is the panel that this thread reads next, or -1.
void multiply_panel(vec (*sums)[TILE_VECS], const operand *const *rows, int count,
                    const Matrix *matrix, int64_t panel, int64_t following);

// The part of `multiply_panel` that is for 8-bit weights.
void add_fp8_panel(vec (*sums)[TILE_VECS], const operand *const *rows, int count,
                   const Matrix *matrix, int64_t panel, int64_t following);
