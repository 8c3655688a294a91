// Each thread has a run of neighbouring tasks, and steals from the far end of the others' runs when
// it is done. The caller waits for tasks, never for threads: one that has no core holds nobody up
// unless it is inside a task. Waiting threads spin briefly, then offer their core, then sleep.
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "simd.h"

enum { MAX_THREADS = 256, SPIN_NS = 30000, YIELD_NS = 1000000, NUMBERS_PER_TASK = 16384 };

// The first task in the high half, and one past the last in the low half.
static struct { _Alignas(CACHE_LINE) _Atomic uint64_t bounds; } runs[MAX_THREADS];

static _Alignas(CACHE_LINE) struct {
    _Atomic uint32_t number;
    _Atomic int threads;
    Task *task;
    const void *context;
} job;

static _Alignas(CACHE_LINE) _Atomic int64_t unfinished;
static _Alignas(CACHE_LINE) _Atomic int sleepers;
static int started = 1;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

// Lets a moment pass. Returns false once the wait has grown long.
static bool linger(int64_t since) {
    int64_t waited = now_ns() - since;
    if (waited < SPIN_NS) _mm_pause();
    else sched_yield();
    return waited < YIELD_NS;
}

static bool run_one(int owner, bool own) {
    uint64_t bounds = atomic_load(&runs[owner].bounds);
    int64_t first, end;
    do {
        first = bounds >> 32;
        end = (uint32_t)bounds;
        if (first >= end) return false;
    } while (!atomic_compare_exchange_weak(&runs[owner].bounds, &bounds,
                                           own ? bounds + (1ull << 32) : bounds - 1));
    // The job cannot end while this task is open, so only now is it safe to read.
    job.task(job.context, own ? first : end - 1, own && first + 1 < end ? first + 1 : -1);
    return true;
}

static void take_part(int self) {
    int threads = job.threads;
    if (self >= threads) return;
    int64_t done = 0;
    for (int i = 0; i < threads; i++)
        while (run_one((self + i) % threads, i == 0)) done++;
    if (done) unfinished -= done;
}

static void *work(void *self) {
    for (;;) {
        uint32_t seen = job.number;
        take_part((intptr_t)self);
        for (int64_t since = now_ns(); job.number == seen;) {
            if (linger(since)) continue;
            sleepers++;
            syscall(SYS_futex, &job.number, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
            sleepers--;
        }
    }
    return NULL;
}

// If the system refuses a thread, the pool makes do with those it has.
static void start_threads(int threads) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // Signals are for the interpreter's threads.
    for (pthread_t thread; started < threads; started++) {
        if (pthread_create(&thread, NULL, work, (void *)(intptr_t)started)) break;
        pthread_setname_np(thread, "kernels");
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void pool_resize(int threads) {
    threads = min(threads, MAX_THREADS);
    if (started < threads) start_threads(threads);
    job.threads = min(threads, started);
}

int pool_size(void) { return job.threads; }

void parallel_for(int64_t count, Task *task, const void *context) {
    int threads = job.threads;
    if (threads == 1 || count <= 1) {
        for (int64_t i = 0; i < count; i++) task(context, i, i + 1 < count ? i + 1 : -1);
        return;
    }
    job.task = task;
    job.context = context;
    unfinished = count;
    for (int i = 0; i < threads; i++) {
        uint64_t first = ceil_div(count * i, threads), end = ceil_div(count * (i + 1), threads);
        atomic_store_explicit(&runs[i].bounds, first << 32 | end, memory_order_release);
    }
    job.number++;
    if (sleepers) syscall(SYS_futex, &job.number, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
    take_part(0);
    for (int64_t since = now_ns(); unfinished;) linger(since);
}

typedef struct {
    RowTask *task;
    const void *context;
    int64_t rows, rows_per_task;
} RowJob;

static void run_rows(const void *context, int64_t index, int64_t next) {
    const RowJob *rows = context;
    int64_t first = index * rows->rows_per_task, end = min(first + rows->rows_per_task, rows->rows);
    for (int64_t row = first; row < end; row++) rows->task(rows->context, row);
}

void parallel_rows(int64_t rows, int64_t width, RowTask *task, const void *context) {
    RowJob row_job = {task, context, rows, ceil_div(NUMBERS_PER_TASK, width)};
    parallel_for(ceil_div(rows, row_job.rows_per_task), run_rows, &row_job);
}
