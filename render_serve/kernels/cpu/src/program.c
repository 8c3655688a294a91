#include "program.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "pool.h"
#include "tile.h"

enum { MAX_ARGUMENTS = 23, SCRATCH_AREAS = 4, HUGE_PAGE = 2 << 20 };

typedef struct {
    Status (*run)(const Step *step, const void *arguments);
    int64_t arguments[MAX_ARGUMENTS];
} Operation;

EXPORT const int64_t panel_width = PANEL;

static pthread_mutex_t running = PTHREAD_MUTEX_INITIALIZER;
static struct { void *memory; size_t bytes; } areas[SCRATCH_AREAS];
static int areas_taken;

void *scratch(size_t bytes) {
    int i = areas_taken++;
    if (!areas[i].memory || areas[i].bytes < bytes) {
        free(areas[i].memory);
        areas[i].bytes = round_up(bytes + 1, HUGE_PAGE);
        areas[i].memory = aligned_alloc(HUGE_PAGE, areas[i].bytes);
        if (areas[i].memory) madvise(areas[i].memory, areas[i].bytes, MADV_HUGEPAGE);
    }
    return areas[i].memory;
}

EXPORT Status run_program(const Operation *operations, int64_t count, const Step *step) {
    Status status = OK;
    pthread_mutex_lock(&running);
    pool_resize(step->threads);
    for (int64_t i = 0; i < count && status == OK; i++) {
        areas_taken = 0;
        status = operations[i].run(step, operations[i].arguments);
    }
    pthread_mutex_unlock(&running);
    return status;
}
