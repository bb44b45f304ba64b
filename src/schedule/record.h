/* record.h: how the schedulers write primitives. Each call appends to the schedule's list, and
 * keeps a nest of the caller's up to date. A negative position counts from the nest's end. */
#ifndef SF_SCHEDULE_RECORD_H
#define SF_SCHEDULE_RECORD_H

#include "schedule/schedule.h"

/* Makes every call keep a condition on its extents. */
void sf_require_of_calls(sf_schedule *s, sf_sym condition);
/* Makes an extent a constant of the code, before any loop is made from it. */
void sf_specialize(sf_schedule *s, int dimension, int64_t extent);

/* Loops. */

/* n becomes [ceil(n / factor), factor]. */
void sf_split(sf_schedule *s, sf_nest *nest, int position, sf_sym factor);
/* n becomes [at most `parts`, ceil(n / parts)]. */
void sf_divide(sf_schedule *s, sf_nest *nest, int position, sf_sym parts);
/* n, which the class keeps from `least` to `most`, becomes the constant `most`. */
void sf_fit(sf_schedule *s, sf_nest *nest, int position, int least, int most);
/* n becomes a loop of its own over the same range, which can have another parallel type. */
void sf_alias(sf_schedule *s, sf_nest *nest, int position);
/* Joins `count` neighbours. */
void sf_merge(sf_schedule *s, sf_nest *nest, int position, int count);
/* Joins the inner half of a split with the next loop. An access that walks the whole of both in
 * equal steps then needs no division. */
void sf_flatten(sf_schedule *s, sf_nest *nest, int position);
/* Shifts a loop, row by row, to the alignment of the class's anchor. If `phase` is not -1, that
 * axis of the outer level alone decides the shift. */
void sf_peel(sf_schedule *s, sf_nest *nest, int position, int phase);
void sf_parallelize(sf_schedule *s, const sf_nest *nest, int position, sf_parallel type);
/* Lets each of a GPU's threads leave a serial loop at the domain's edge. No reduction may finish
 * inside it. */
void sf_trim(sf_schedule *s, const sf_nest *nest, int position);
/* Makes a GPU's thread issue the plain loads of all an unrolled loop's iterations before any other
 * work in it. Unlike a cache, this leaves other loops to load the same terms again. */
void sf_batch(sf_schedule *s, const sf_nest *nest, int position);
/* Makes a loop over blocks count down. */
void sf_reverse(sf_schedule *s, const sf_nest *nest, int position);
/* Keeps the inner half of a split from passing the end, so that its loads need no tests: an
 * unrolled run moves back, and spare threads repeat the last. What repeats is not stored again. */
void sf_overlap(sf_schedule *s, const sf_nest *nest, int position);

/* Stages. */

void sf_set_loops(sf_schedule *s, int stage, const sf_nest *nest);
/* Gives a stage those of the reference's loops that run over its own dimensions. */
void sf_transform_like(sf_schedule *s, int stage, const sf_nest *reference);
/* Returns a new stage over these dimensions, from which every user of the term now reads it. It
 * copies the term's earlier cache, if there is one. */
int sf_cache_over(sf_schedule *s, int term, sf_memory memory, uint32_t roots);
/* The same over all dimensions, with the nest's loops, and stored inside `position` of them. */
int sf_cache(sf_schedule *s, int term, sf_memory memory, const sf_nest *nest, int position);
/* Returns a new stage, which computes a store's values into shared memory. Both run last. */
int sf_cache_store(sf_schedule *s, int store);
void sf_compute_at(sf_schedule *s, int stage, int position);
/* Indexes a shared cache by one flattened loop, whatever its own loops are. */
void sf_set_layout(sf_schedule *s, int stage, int axis);
/* Fills a local cache one iteration early, in the serial loop just outside its position. Only a
 * plain load can be: any other term would read its operands of the wrong iteration. */
void sf_pipeline(sf_schedule *s, int stage);
typedef enum { SF_LOADS = 1, SF_STORES = 2, SF_ACCESSES = 3 } sf_accesses;
/* Makes a CPU's stage ask the cache for the kernel's accesses further along a dimension, and a
 * GPU's cache of a load for that load. */
void sf_prefetch(sf_schedule *s, int stage, int dimension, sf_sym distance, sf_accesses wanted);
/* Leaves the reduction loops in `left` to a new stage, which it returns. With SF_GLOBAL that stage
 * starts from plain loops over the partial results, in a launch of its own. */
int sf_rfactor(sf_schedule *s, int stage, const sf_nest *left, sf_memory memory);
/* Leaves a reduction's results where later launches can read them. */
void sf_keep_global(sf_schedule *s, int stage);
/* Makes each sum(exp(x - max(x))) find its maximum in the same pass. */
void sf_fold_softmax(sf_schedule *s);
/* Makes each sum((x - mean(x))^2) run in the same pass as its mean. */
void sf_fold_variance(sf_schedule *s);

/* The kernel as a whole. */

/* Sets the fields of these names; 0 leaves the choice open. */
void sf_launch_bounds(sf_schedule *s, int most_threads, int resident_threads);
/* Has the stages ordered by sf_arrange_stages. */
void sf_arrange(sf_schedule *s);
void sf_comment(sf_schedule *s, const char *line);

#endif
