/* Kernels without a reduction. */
#include "schedule/auto/auto.h"

#include "kernel/classes/neighbours.h"

enum { THREADS = 128, PLANES_OF_THREAD = 16, THREADS_PER_PROCESSOR = 4096 };
enum { SECTOR_ELEMENTS = 16 };
enum { CPU_PLANES = 8, AHEAD_IN_PLANE = 128 };
enum { MOST_PREFETCHED_STREAMS = 5 }; /* more keep the memory busy by themselves */

/* One thread scatters, so that the order of its updates is fixed. */
static void scatter_on_cpu(sf_schedule *s) {
  sf_nest nest = sf_level_nest(s);
  sf_vectorize(s, &nest, -1);
  sf_transform_all_like(s, &nest);
}

/* The dimensions, with those that vectors run along as one. */
static sf_nest cpu_nest(sf_schedule *s) {
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  if (s->class->depth) sf_specialize(s, nest.count - 1, s->class->depth);
  if (s->class->team) sf_merge(s, &nest, nest.count - 2, 2);
  return nest;
}

static int count_streams(const sf_schedule *s) {
  int streams = 0;
  for (int f = 0; f < s->kernel->forms.count; f++) {
    const sf_form *form = &s->kernel->forms.items[f];
    streams += form->use != SF_FORM_INDEX && !form->rereads &&
               s->class->forms[f].moves + 1 == 1U << s->class->count;
  }
  return streams;
}

/* [planes, groups of rows, runs, rows, columns, lanes]. Short rows make up a run together. */
static void apply_on_cpu(sf_schedule *s) {
  sf_nest nest = cpu_nest(s);
  if (nest.count > 2) sf_merge(s, &nest, 0, nest.count - 2);
  int runs = sf_vectorize(s, &nest, -1);
  sf_sym vectors = sf_sym_max(s->env, sf_extent(s, &nest, runs), sf_sym_int(s->env, 1));
  sf_split_off(s, &nest, runs, SF_CPU_RUN, SF_SERIAL);
  if (runs) {
    sf_split(s, &nest, runs - 1, sf_sym_ceildiv(s->env, sf_sym_int(s->env, SF_CPU_RUN), vectors));
    sf_move(&nest, runs, runs + 1);
  }
  sf_bind_blocks(s, &nest, runs + 1);
  if (count_streams(s) <= MOST_PREFETCHED_STREAMS) sf_prefetch_stream(s, 0);
  sf_transform_all_like(s, &nest);
}

/* More planes share the work of finding several places, but evict one another from the cache. */
static int planes_together(const sf_schedule *s) {
  int scattered = 0;
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    scattered +=
        term->kind == SF_TERM_LOAD && (term->operands[0] || !s->class->forms[term->ref].unit);
  }
  if (!scattered && s->class->mode == SF_BY_PLANE) return CPU_PLANES / 2;
  return scattered > 2 ? 2 * CPU_PLANES : CPU_PLANES;
}

/* [groups of planes, rows, runs, columns, planes, lanes] */
static void apply_by_plane_on_cpu(sf_schedule *s) {
  sf_nest nest = cpu_nest(s);
  if (nest.count > 2) sf_merge(s, &nest, 1, nest.count - 2);
  int runs = sf_vectorize(s, &nest, -1);
  sf_split_off(s, &nest, runs, SF_CPU_RUN, SF_SERIAL);
  sf_split_off(s, &nest, 0, planes_together(s), SF_SERIAL);
  sf_move(&nest, 1, runs + 2);
  sf_bind_blocks(s, &nest, runs + 1);
  sf_prefetch(s, 0, s->class->count - 1, sf_sym_int(s->env, AHEAD_IN_PLANE), SF_ACCESSES);
  sf_transform_all_like(s, &nest);
}

/* [groups of planes, columns, rows, planes, lanes]. A group stays in the cache, so the order is
 * free, and what a column takes to work out is done once for all its rows. */
static void apply_by_small_plane(sf_schedule *s) {
  sf_nest nest = cpu_nest(s);
  if (nest.count > 2) sf_merge(s, &nest, 1, nest.count - 2);
  int columns = sf_vectorize(s, &nest, -1);
  sf_move(&nest, columns, 1);
  sf_split_off(s, &nest, 0, planes_together(s), SF_SERIAL);
  sf_move(&nest, 1, columns + 1);
  sf_bind_blocks(s, &nest, 1);
  sf_prefetch(s, 0, 0, sf_sym_int(s->env, planes_together(s)), SF_ACCESSES);
  sf_transform_all_like(s, &nest);
}

static sf_sym count_points(sf_schedule *s, const sf_nest *nest, int first, int end) {
  sf_sym points = sf_sym_int(s->env, 1);
  for (int i = first; i < end; i++) points = sf_sym_mul(s->env, points, sf_extent(s, nest, i));
  return points;
}

/* Gives each thread one point of the first `places` loops, and leaves it the others. */
static void spread_places(sf_schedule *s, sf_nest *nest, int places) {
  sf_merge(s, nest, 0, places);
  sf_split_off(s, nest, 0, THREADS, SF_THREAD_X);
  sf_bind_blocks(s, nest, 1);
  sf_transform_all_like(s, nest);
}

static bool has_loose_window(const sf_schedule *s) {
  for (int f = 0; f < s->kernel->forms.count; f++)
    if (s->class->forms[f].window == SF_LOOSE_WINDOW) return true;
  return false;
}

static bool has_costly_places(const sf_schedule *s) {
  for (int f = 0; f < s->kernel->forms.count; f++)
    if (s->kernel->forms.items[f].use == SF_FORM_INDEX || s->kernel->forms.items[f].is_indirect)
      return true;
  return false;
}

/* A group of so many planes ends where a sector does, so no two warps write to one. That takes
 * enough planes for few threads to be left with none. */
static sf_sym in_whole_sectors(sf_schedule *s, sf_sym group, sf_sym planes) {
  sf_env *env = s->env;
  sf_sym unit = sf_sym_int(env, SECTOR_ELEMENTS);
  sf_sym are_many =
      sf_sym_le(env, sf_sym_int(env, (int64_t)4 * SECTOR_ELEMENTS * PLANES_OF_THREAD), planes);
  return sf_sym_select(env, are_many, sf_sym_mul(env, sf_sym_ceildiv(env, group, unit), unit),
                       group);
}

/* [blocks, threads, steps, unroll, lanes], where steps and unroll run over the planes.
 * Neighbouring threads take neighbouring planes where those are small, so that each step of theirs
 * covers a long run of memory. */
static void apply_by_plane(sf_schedule *s) {
  sf_env *env = s->env;
  const sf_class *class = s->class;
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  /* Planes that lie a multiple of the lanes apart are in the same phase. */
  if (class->is_peeled) sf_merge(s, &nest, 1, nest.count - 1);
  if (class->is_peeled || has_loose_window(s)) sf_split_off(s, &nest, 0, class->lanes, SF_SERIAL);
  int places = sf_vectorize(s, &nest, nest.axes[1]) + 1;
  sf_sym size = count_points(s, &nest, 1, places), most = sf_sym_int(env, PLANES_OF_THREAD);
  sf_sym group = sf_sym_min(env, sf_sym_ceildiv(env, sf_sym_int(env, (int64_t)2 * THREADS), size),
                            sf_sym_ceildiv(env, sf_extent(s, &nest, 0), most));
  if (!class->is_peeled) group = in_whole_sectors(s, group, sf_extent(s, &nest, 0));
  sf_split(s, &nest, 0, group);
  sf_split_off(s, &nest, 0, class->unroll, SF_UNROLL);
  sf_move(&nest, 1, ++places);
  int inside = 2;
  if (has_costly_places(s) && class->unroll < PLANES_OF_THREAD) {
    sf_sym filling = sf_sym_int(env, (int64_t)THREADS_PER_PROCESSOR * s->machine->processors);
    sf_sym steps = sf_sym_min(env, sf_sym_ceildiv(env, count_points(s, &nest, 0, places), filling),
                              sf_sym_int(env, PLANES_OF_THREAD / class->unroll));
    sf_divide(s, &nest, 0, sf_sym_ceildiv(env, sf_extent(s, &nest, 0), steps));
    sf_move(&nest, 1, places);
    inside++;
  }
  spread_places(s, &nest, places);
  sf_batch_loads(s, &nest, inside, 1);
  if (class->team) sf_launch_bounds(s, 0, class->team * THREADS);
}

/* [blocks, threads, unroll, copies, lanes], where a thread's loads repeat one another along the
 * third. With no tests on the loads, the compiler also shares the work that repeats. */
static void apply_sliding(sf_schedule *s) {
  int along = s->class->repeats_along;
  if (s->class->depth) sf_specialize(s, along + 1, s->class->depth);
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  int places = sf_vectorize(s, &nest, -1) + 1;
  if (s->class->depth) {
    sf_parallelize(s, &nest, along + 1, SF_UNROLL);
    sf_move(&nest, along + 1, --places);
  }
  sf_split_off(s, &nest, along, s->class->unroll, SF_UNROLL);
  sf_overlap(s, &nest, along + 1);
  sf_move(&nest, along + 1, places);
  spread_places(s, &nest, places);
  sf_overlap(s, &nest, 1);
  sf_batch_loads(s, &nest, 2, 1U << along);
  if (s->class->team) sf_launch_bounds(s, 0, s->class->team * THREADS);
}

/* [blocks, threads, unroll, lanes]. Rows that lie a multiple of the lanes apart are peeled alike,
 * so a thread that takes several works out its shifts and masks once. */
static void apply_by_phase(sf_schedule *s) {
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_split(s, &nest, 0, sf_sym_int(s->env, s->class->lanes));
  sf_vectorize(s, &nest, nest.axes[1]);
  sf_split_off(s, &nest, 0, s->class->unroll, SF_UNROLL);
  sf_move(&nest, 1, 3);
  spread_places(s, &nest, 3);
  sf_batch_loads(s, &nest, 2, 1);
}

static void apply_on_gpu(sf_schedule *s) {
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_merge(s, &nest, 0, nest.count - (s->class->mode == SF_BY_ROW));
  sf_merge(s, &nest, 0, sf_vectorize(s, &nest, -1) + 1);
  sf_split_off(s, &nest, 0, THREADS, SF_THREAD_X);
  sf_split_off(s, &nest, 0, s->class->unroll, SF_UNROLL);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  sf_batch_loads(s, &nest, 1, ~0U);
}

void sf_schedule_pointwise(sf_schedule *s) {
  bool is_cuda = s->machine->is_cuda;
  switch (s->class->mode) {
  case SF_BY_PLANE: (is_cuda ? apply_by_plane : apply_by_plane_on_cpu)(s); break;
  case SF_BY_SMALL_PLANE: apply_by_small_plane(s); break;
  case SF_SLIDING: apply_sliding(s); break;
  case SF_BY_PHASE: apply_by_phase(s); break;
  default: (is_cuda ? apply_on_gpu : s->kernel->is_scatter ? scatter_on_cpu : apply_on_cpu)(s);
  }
}
