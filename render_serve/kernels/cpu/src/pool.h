// A thread pool that stays quick when other processes want the same cores.
#pragma once

#include <stdint.h>

// `next` is the task that this thread expects to run next, for prefetching, or -1.
typedef void Task(const void *context, int64_t index, int64_t next);

// Sets how many threads work, the caller included. One caller may use the pool at a time.
void pool_resize(int threads);
int pool_size(void);

// Runs tasks 0 to count - 1, and returns when all are done.
void parallel_for(int64_t count, Task *task, const void *context);

typedef void RowTask(const void *context, int64_t row);

// The same for light work on rows of `width` numbers. Small jobs stay on the caller's thread.
void parallel_rows(int64_t rows, int64_t width, RowTask *task, const void *context);
