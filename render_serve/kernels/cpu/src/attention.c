// Paged attention for any mix of prefill and decode.
//
// A row is one token's query for one head. A task takes a band of rows that share a KV head, and
// walks their context in segments at fixed positions, merging the results in order. When bands are
// too few to occupy the threads, each segment becomes a task and the same merge follows. A row's
// result is therefore the same, to the bit, however tokens are batched or chunked.
#include <math.h>
#include <stdbool.h>

#include "pool.h"
#include "program.h"
#include "segment.h"

enum { BAND_ROWS = 8 * TILE_ROWS, BANDS_PER_THREAD = 4, MAX_SPLIT_BYTES = 64 << 20 };

typedef struct {
    float *out;
    const float *q;
    int64_t q_stride, query_heads;
    Cache cache;
    int64_t block_size, window, causal;
    const float *sinks;
    double scale;
} Attention;

typedef struct {
    int32_t sequence, kv_head;
    int32_t first_row, rows;  // A sequence's rows are numbered token * group + head in the group.
    int32_t first_segment, segments;
} Band;

typedef struct {
    const Step *step;
    const Attention *op;
    int64_t group, padded_dim;
    Band *bands;
    int64_t band_count, most_rows, most_segments;
    Partial *parts;  // When split, [band][segment][row].
} Job;

typedef struct { int64_t token, head, first, end; } Query;

static Query query_of(const Job *job, const Band *band, int row) {
    uint32_t number = band->first_row + row, group = job->group;
    int64_t token = job->step->query_starts[band->sequence] + number / group;
    int64_t end = job->step->positions[token] + 1, window = job->op->window;
    if (!job->op->causal) end = job->step->context_lens[band->sequence];
    int64_t first = window ? max(end - window, 0) : 0;
    return (Query){token, band->kv_head * group + number % group, first, end};
}

static const int32_t *table_of(const Step *step, const Cache *cache, int64_t sequence) {
    return step->pages[cache->slides].tables + sequence * step->table_width;
}

// `spare` has room for a segment's keys and values.
static void find_pages(Pages *pages, const Job *job, const Band *band, int64_t start, int count,
                       stored *spare) {
    const Cache *cache = &job->op->cache;
    const int32_t *table = table_of(job->step, cache, band->sequence);
    uint32_t block_size = job->op->block_size;
    int64_t size = cache->head_dim, used = ceil_div(count, PAGE);
    int64_t oldest = query_of(job, band, 0).first;
    for (int page = 0; page < used; page++) {
        uint32_t position = start + page * PAGE, filled = min(PAGE, count - page * PAGE);
        stored *keys = spare + 2 * page * PAGE * size, *values = keys + PAGE * size;
        pages->keys[page] = keys;
        pages->values[page] = values;
        for (uint32_t row = 0; row < filled; row++, position++) {
            int64_t slot = (int64_t)table[position / block_size] * block_size;
            slot += position % block_size;
            int64_t from = page_start(cache, slot, band->kv_head), source = slot % PAGE;
            if (block_size % PAGE == 0) {
                pages->keys[page] = cache->keys + from;
                if (filled % PER_WORD == 0) pages->values[page] = cache->values + from;
                else memcpy(values, cache->values + from, (filled + 1) * size * sizeof(stored));
                break;
            }
            // Blocks that do not line up with pages are copied together, slot by slot. One behind
            // the window may have been given away, though the rest of its page is seen.
            bool seen = position >= oldest;
            for (int64_t i = 0; i < size; i++) {
                keys[key_at(row, i)] = seen ? cache->keys[from + key_at(source, i)] : 0;
                values[value_at(row, i, size)] =
                    seen ? cache->values[from + value_at(source, i, size)] : 0;
            }
        }
        // The rest of the last word is stale, and a NaN there would survive a weight of 0.
        if (filled % PER_WORD)
            for (int64_t i = 0; i < size; i++) values[value_at(filled, i, size)] = 0;
    }
    for (int page = used; page < SEGMENT_PAGES; page++) {
        pages->keys[page] = pages->keys[used - 1];
        pages->values[page] = pages->values[used - 1];
    }
}

// Not inlined, so that both callers round alike.
__attribute__((noinline)) static void merge(Partial *into, const Partial *part, int64_t width) {
    if (part->total == 0) return;
    float peak = into->peak > part->peak ? into->peak : part->peak;
    vec old = exponential(splat(into->peak - peak)), new = exponential(splat(part->peak - peak));
    into->peak = peak;
    into->total = into->total * old[0] + part->total * new[0];
    for (int64_t i = 0; i < width; i += LANES)
        store(into->values + i, load(into->values + i) * old + load(part->values + i) * new);
}

// A sink is a score whose value is zero.
static Partial begin(const Job *job, Query query, float *values) {
    const float *sinks = job->op->sinks;
    memset(values, 0, job->padded_dim * sizeof(float));
    return (Partial){sinks ? sinks[query.head] : -INFINITY, sinks ? 1 : 0, values};
}

static void finish(const Job *job, Query query, const Partial *sum) {
    int64_t size = job->op->cache.head_dim;
    float *out = job->op->out + (query.token * job->op->query_heads + query.head) * size;
    float factor = 1 / sum->total;
    for (int64_t i = 0; i < size; i += LANES)
        store_first(out + i, load(sum->values + i) * factor, size - i);
}

// Attends over `count` of the band's segments. Leaves the one result in `parts` if that is set, and
// otherwise writes the output.
static void attend(const Job *job, const Band *band, int first_segment, int count, Partial *parts) {
    const Attention *op = job->op;
    int64_t size = op->cache.head_dim, padded = job->padded_dim;
    _Alignas(CACHE_LINE) operand operands[band->rows][padded];
    _Alignas(CACHE_LINE) float values[band->rows + TILE_ROWS][padded];
    _Alignas(CACHE_LINE) stored spare[2 * SEGMENT * size + PANEL * PER_WORD];
    Query queries[BAND_ROWS];
    Partial sums[BAND_ROWS], fresh[TILE_ROWS];
    for (int r = 0; r < band->rows; r++) {
        Query query = queries[r] = query_of(job, band, r);
        to_operands(operands[r], op->q + query.token * op->q_stride + query.head * size, size);
        sums[r] = begin(job, query, values[r]);
    }
    for (int r = 0; r < TILE_ROWS; r++) fresh[r].values = values[band->rows + r];

    for (int64_t start = first_segment * SEGMENT; count--; start += SEGMENT) {
        Pages pages;
        int length = min(SEGMENT, queries[band->rows - 1].end - start);
        find_pages(&pages, job, band, start, length, spare);
        for (int first = 0; first < band->rows; first += TILE_ROWS) {
            int tile_rows = min(TILE_ROWS, band->rows - first);
            Row rows[TILE_ROWS];
            for (int r = 0; r < tile_rows; r++) {
                Query query = queries[first + r];
                rows[r] = (Row){operands[first + r], min(max(query.first - start, 0), SEGMENT),
                                min(max(query.end - start, 0), SEGMENT)};
            }
            attend_segment(parts ? parts + first : fresh, rows, tile_rows, &pages, size, op->scale,
                           first == 0);
            for (int r = 0; !parts && r < tile_rows; r++) merge(&sums[first + r], &fresh[r], size);
        }
    }
    for (int r = 0; !parts && r < band->rows; r++) finish(job, queries[r], &sums[r]);
}

static void band_task(const void *context, int64_t task, int64_t next) {
    const Job *job = context;
    const Band *band = &job->bands[task];
    attend(job, band, band->first_segment, band->segments, NULL);
}

static void segment_task(const void *context, int64_t task, int64_t next) {
    const Job *job = context;
    const Band *band = &job->bands[task / job->most_segments];
    int segment = task % job->most_segments;
    if (segment < band->segments)
        attend(job, band, band->first_segment + segment, 1, job->parts + task * job->most_rows);
}

static void merge_band(const void *context, int64_t index) {
    const Job *job = context;
    const Band *band = &job->bands[index];
    const Partial *parts = job->parts + index * job->most_segments * job->most_rows;
    float values[job->padded_dim];
    for (int r = 0; r < band->rows; r++) {
        Query query = query_of(job, band, r);
        Partial sum = begin(job, query, values);
        for (int segment = 0; segment < band->segments; segment++)
            merge(&sum, &parts[segment * job->most_rows + r], job->op->cache.head_dim);
        finish(job, query, &sum);
    }
}

static Status check_sequence(const Step *step, const Attention *op, int64_t sequence) {
    int64_t first = step->query_starts[sequence], end = step->query_starts[sequence + 1];
    int64_t length = step->context_lens[sequence], blocks = ceil_div(length, op->block_size);
    if (first < 0 || first > end || end > step->tokens || length < 0 || blocks > step->table_width)
        return BAD_SEQUENCE;
    for (int64_t token = first; length && token < end; token++)
        if (step->positions[token] < 0 || step->positions[token] != length - (end - token))
            return BAD_SEQUENCE;
    const int32_t *table = table_of(step, &op->cache, sequence);
    for (int64_t i = 0; i < blocks; i++)
        if (table[i] < 0 || (table[i] + 1ll) * op->block_size > op->cache.slots) return BAD_SLOT;
    return OK;
}

static void add_bands(Job *job, int32_t sequence) {
    const Attention *op = job->op;
    int64_t first = job->step->query_starts[sequence], end = job->step->query_starts[sequence + 1];
    if (job->step->context_lens[sequence] == 0) {
        int64_t width = op->query_heads * op->cache.head_dim;
        memset(op->out + first * width, 0, (end - first) * width * sizeof(float));
        return;
    }
    int64_t rows = (end - first) * job->group;
    for (int32_t head = 0; head < op->cache.heads; head++)
        for (int32_t row = 0; row < rows; row += BAND_ROWS) {
            Band *band = &job->bands[job->band_count++];
            *band = (Band){sequence, head, row, min(BAND_ROWS, rows - row), 0, 0};
            band->first_segment = query_of(job, band, 0).first / SEGMENT;
            band->segments =
                ceil_div(query_of(job, band, band->rows - 1).end, SEGMENT) - band->first_segment;
            job->most_rows = max(job->most_rows, band->rows);
            job->most_segments = max(job->most_segments, band->segments);
        }
}

OPERATION(attention, Attention) {
    Job job = {
        .step = step,
        .op = op,
        .group = op->query_heads / op->cache.heads,
        .padded_dim = round_up(op->cache.head_dim, PANEL),
    };
    int64_t most_bands = (step->tokens * job.group / BAND_ROWS + step->sequences) * op->cache.heads;
    if (!(job.bands = scratch(most_bands * sizeof(Band)))) return NO_MEMORY;
    for (int32_t sequence = 0; sequence < step->sequences; sequence++) {
        Status status = check_sequence(step, op, sequence);
        if (status != OK) return status;
        add_bands(&job, sequence);
    }
    int64_t parts = job.band_count * job.most_segments * job.most_rows;
    int64_t bytes = parts * job.padded_dim * sizeof(float);
    bool few = pool_size() > 1 && job.band_count < BANDS_PER_THREAD * pool_size();
    if (!few || job.most_segments < 2 || bytes > MAX_SPLIT_BYTES) {
        parallel_for(job.band_count, band_task, &job);
        return OK;
    }
    float *values = scratch(bytes);
    job.parts = scratch(parts * sizeof(Partial));
    if (!values || !job.parts) return NO_MEMORY;
    for (int64_t i = 0; i < parts; i++) job.parts[i].values = values + i * job.padded_dim;
    parallel_for(job.band_count * job.most_segments, segment_task, &job);
    parallel_rows(job.band_count, parts / job.band_count * job.padded_dim, merge_band, &job);
    return OK;
}
