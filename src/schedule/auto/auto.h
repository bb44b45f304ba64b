/* auto.h: the automatic schedulers.
 *
 * Each has two halves. `classify` sees one call's real numbers and boils them down to a class.
 * `apply` sees only the class, so its code is right for every call in it. */
#ifndef SF_AUTO_H
#define SF_AUTO_H

#include "schedule/schedule.h"

typedef struct {
  const char *name;
  /* Returns false, with the class unchanged, to leave the call to the next scheduler. */
  bool (*classify)(sf_geometry *geometry, sf_class *class);
  void (*apply)(sf_schedule *s);
} sf_scheduler;

extern const sf_scheduler sf_user_scheduler, sf_scan_scheduler, sf_transpose_scheduler,
    sf_pointwise_scheduler, sf_cpu_row_scheduler, sf_narrow_row_scheduler, sf_row_scheduler,
    sf_long_row_scheduler, sf_column_scheduler, sf_split_scheduler;

void sf_classify(sf_geometry *geometry, sf_class *out_class);
const sf_scheduler *sf_scheduler_of(const sf_class *class);

/* The class that is right for every call, and the dimensions that its variant takes. */
void sf_general_class(const sf_kernel *kernel, const sf_machine *machine, sf_class *out_class);
void sf_arrange_generally(sf_geometry *geometry);

/* What the schedulers share. */

enum { SF_BLOCK_THREADS = 256 };
/* The vectors in a CPU's innermost loop: enough to stream, few enough to sum without drift. */
enum { SF_CPU_RUN = 256 };
/* The elements between a prefetch and the access that it is for. */
enum { SF_CPU_AHEAD = 512 };

int sf_power_of_two_from(int64_t value);
/* Whether a CPU would do this much work faster on several threads. */
bool sf_is_worth_threads(const sf_geometry *geometry);
/* Whether anything that ranges over both roles needs a finished reduction, with or without the
 * folds of softmax and variance. */
bool sf_has_later_pass(const sf_kernel *kernel, bool folds);

/* Folds both on a GPU. A CPU has the row in its cache, and spares the arithmetic. */
bool sf_fold_passes(sf_schedule *s);

/* Splits off an inner loop of a constant extent and gives it a type. */
void sf_split_off(sf_schedule *s, sf_nest *nest, int position, int extent, sf_parallel type);
/* Peels the last loop if the class says so, and splits off its lanes. Returns where the rest is. */
int sf_vectorize(sf_schedule *s, sf_nest *nest, int row);
/* [outer role, inner role]. On a CPU, the innermost dimension stays a loop of its own. */
sf_nest sf_role_nest(sf_schedule *s);
/* Divides a loop among at most `blocks` blocks of a cluster. */
void sf_spread_over_cluster(sf_schedule *s, sf_nest *nest, int position, sf_sym blocks);
void sf_bind_blocks(sf_schedule *s, const sf_nest *nest, int count);
void sf_transform_all_like(sf_schedule *s, const sf_nest *reference);

/* On a CPU, makes a stage that streams along the innermost dimension ask for its memory early. */
void sf_prefetch_stream(sf_schedule *s, int stage);
/* The same for one that goes row by row, over `row_length` elements of each. */
void sf_prefetch_rows(sf_schedule *s, int stage, sf_sym row_length);

/* Caches every load that moves along all of `roots` and is needed at once, so that a GPU thread
 * issues them together. */
void sf_batch_loads(sf_schedule *s, const sf_nest *nest, int position, uint32_t roots);
/* Does the same in a serial loop that ends at `position`, and one iteration early. */
void sf_stream_loads(sf_schedule *s, const sf_nest *nest, int position);

/* Makes a thread that takes several rows load what they have in common only once. */
void sf_load_columns_once(sf_schedule *s, const sf_nest *nest);

/* The terms that are best kept from one pass over a row for the later ones. Allocates nothing. */
typedef struct {
  int terms[SF_MAX_FORMS];
  int count, bytes; /* of one element of each */
} sf_held;

void sf_find_held(const sf_kernel *kernel, bool spares_work, sf_held *out_held);
/* Caches them, on a GPU. */
void sf_hold_in(sf_schedule *s, sf_memory memory, const sf_nest *nest, int position);

/* Nests that reduce along the inner role (rows) or across it (columns). With a `parts` that is not
 * null, the reduction is shared among that many blocks, whose loops come back in `out_parts`. */
sf_nest sf_streaming_row_nest(sf_schedule *s, sf_sym parts, sf_nest *out_parts);
sf_nest sf_column_nest(sf_schedule *s, bool is_split, sf_nest *out_parts);
void sf_classify_columns(const sf_geometry *geometry, sf_class *class);

/* A row of several dimensions may be very many short runs, so a CPU takes the loop over them in
 * runs as well. */
void sf_split_short_runs(sf_schedule *s, sf_nest *nest, int position);
/* On a CPU, sums each serial loop by itself, from the innermost out, so that long sums do not
 * drift. Returns the stage that has the result. */
int sf_cascade(sf_schedule *s, int id);

/* Leaves the reduction's `parts` to a second launch, whose nest is returned in `out_finish` when
 * that is still empty, and taken from there otherwise. Returns the finishing stage. */
int sf_finish_later(sf_schedule *s, int stage, const sf_nest *parts, sf_nest *finish);

#endif
