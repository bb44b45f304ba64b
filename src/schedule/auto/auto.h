/* auto.h: the automatic schedulers. Each sees only a class, so its code is right for every call in
 * that class. */
#ifndef SF_AUTO_H
#define SF_AUTO_H

#include "schedule/record.h"

/* Runs the scheduler that the class names. */
void sf_run_scheduler(sf_schedule *s);

#define SF_DECLARE_SCHEDULER(id, stem, name) void sf_schedule_##stem(sf_schedule *s);
SF_ALL_SCHEDULERS(SF_DECLARE_SCHEDULER)

/* What the schedulers share. */

/* The elements between a prefetch and the access that it is for. */
enum { SF_CPU_AHEAD = 512 };

/* Returns whether it folded both. A second exp would cost a CPU more than a second read. */
bool sf_fold_passes(sf_schedule *s);

/* Splits off an inner loop of a constant extent and gives it a type. */
void sf_split_off(sf_schedule *s, sf_nest *nest, int position, int extent, sf_parallel type);
/* Peels the last loop if the class says so, and splits off its lanes. Returns where the rest is. */
int sf_vectorize(sf_schedule *s, sf_nest *nest, int phase);
/* Into equal runs of at most SF_CPU_RUN. */
void sf_divide_into_runs(sf_schedule *s, sf_nest *nest, int position);
/* [outer level, inner level]. On a CPU, the innermost dimension stays a loop of its own. */
sf_nest sf_level_nest(sf_schedule *s);
/* Divides a loop among at most `blocks` blocks of a cluster. */
void sf_spread_over_cluster(sf_schedule *s, sf_nest *nest, int position, sf_sym blocks);
void sf_bind_blocks(sf_schedule *s, const sf_nest *nest, int count);
void sf_transform_all_like(sf_schedule *s, const sf_nest *reference);

/* On a CPU, makes a stage that streams along the innermost dimension ask for its memory early. */
void sf_prefetch_stream(sf_schedule *s, int stage);
/* The same for one that goes row by row, over `row_length` elements of each. */
void sf_prefetch_rows(sf_schedule *s, int stage, sf_sym row_length);

/* For a kernel whose every pass comes from memory: makes a stage ask for what it needs itself,
 * unless another of its pass does. It covers `step` elements for each index along the dimension. */
void sf_prefetch_for(sf_schedule *s, int id, int dimension, sf_sym step);

/* Caches every load that moves along all of `roots` and is needed at once, so that a GPU thread
 * issues them together. */
void sf_batch_loads(sf_schedule *s, const sf_nest *nest, int position, uint32_t roots);
/* Does the same in a serial loop that ends at `position`, and one iteration early. */
void sf_stream_loads(sf_schedule *s, const sf_nest *nest, int position);

/* Makes a thread that takes several rows load what they have in common only once. */
void sf_load_columns_once(sf_schedule *s, const sf_nest *nest);

/* Loads what is the same along a row at once, so that a block does not wait for it later. */
void sf_load_row_values_first(sf_schedule *s, const sf_nest *nest);

/* Caches what sf_find_held finds. */
void sf_hold_in(sf_schedule *s, sf_memory memory, const sf_nest *nest, int position);

/* The size of a cluster that needs at least so many blocks. */
sf_sym sf_cluster_for(sf_schedule *s, sf_sym blocks);
/* The blocks of a cluster whose shared memory is to hold so many vectors of that. */
sf_sym sf_blocks_to_stage(sf_schedule *s, sf_sym vectors, int bytes_of_block);

/* The nests of a reduction that blocks share: one that reduces, its loops over the parts, and one
 * for a pass that only stores. */
typedef struct {
  sf_nest reducing, parts, storing;
} sf_sweeps;

/* Along the inner level (rows), and across it (columns). */
sf_sweeps sf_row_sweeps_on_gpu(sf_schedule *s);
sf_sweeps sf_column_sweeps(sf_schedule *s);
/* For a GPU's nests of [results, threads..., steps, ...]. */
sf_sweeps sf_share_steps(sf_schedule *s, const sf_nest *reducing, const sf_nest *storing,
                         int steps);

/* A row of several dimensions may be very many short runs, so a CPU takes the loop over them in
 * runs as well. */
void sf_split_short_runs(sf_schedule *s, sf_nest *nest, int position);
/* Whether a reduction's error grows with the length of a serial loop. */
bool sf_drifts(const sf_schedule *s, int id);
/* On a CPU, sums each serial loop by itself, from the innermost out, so that long sums do not
 * drift. Returns the stage that has the result. */
int sf_cascade(sf_schedule *s, int id);

/* Leaves the reduction's `parts` to a second launch, whose nest is returned in `out_finish` when
 * that is still empty, and taken from there otherwise. Returns the finishing stage. */
int sf_finish_later(sf_schedule *s, int stage, const sf_nest *parts, sf_nest *finish);

#endif
