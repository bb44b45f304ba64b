/* Kernels without a reduction. */
#include "schedule/auto/auto.h"

enum { THREADS = 128, PLANES_OF_THREAD = 16, THREADS_PER_PROCESSOR = 4096, LOOPS_OUTSIDE_STEP = 3 };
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

/* Neighbouring threads take neighbouring planes where those are small, so that each step of theirs
 * covers a long run of memory. */
static void interleave_planes(sf_schedule *s, sf_nest *nest, int places) {
  sf_env *env = s->env;
  sf_sym size = sf_sym_int(env, 1);
  for (int i = 1; i < places; i++) size = sf_sym_mul(env, size, sf_extent(s, nest, i));
  sf_sym most = sf_sym_ceildiv(env, sf_extent(s, nest, 0), sf_sym_int(env, PLANES_OF_THREAD));
  sf_split(s, nest, 0,
           sf_sym_min(env, sf_sym_ceildiv(env, sf_sym_int(env, (int64_t)2 * THREADS), size), most));
}

/* [blocks, threads, steps, unroll, lanes], where steps and unroll run along one dimension. */
static void walk_along(sf_schedule *s, int dimension, int most) {
  sf_env *env = s->env;
  int unroll = s->class->unroll;
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  int places = sf_vectorize(s, &nest, -1) + 1;
  if (s->class->mode == SF_BY_PLANE) interleave_planes(s, &nest, places++);
  sf_split_off(s, &nest, dimension, unroll, SF_UNROLL);
  sf_move(&nest, dimension + 1, places);
  sf_sym runs = sf_sym_int(env, 1);
  for (int i = 0; i < places; i++) runs = sf_sym_mul(env, runs, sf_extent(s, &nest, i));
  sf_sym filling = sf_sym_int(env, (int64_t)THREADS_PER_PROCESSOR * s->machine->processors);
  sf_sym steps = sf_sym_min(env, sf_sym_ceildiv(env, runs, filling),
                            sf_sym_int(env, sf_max(most / unroll, 1)));
  if (most <= unroll)
    sf_split(s, &nest, dimension, sf_sym_int(env, 1));
  else
    sf_divide(s, &nest, dimension, sf_sym_ceildiv(env, sf_extent(s, &nest, dimension), steps));
  sf_move(&nest, dimension + 1, places);
  sf_merge(s, &nest, 0, places);
  sf_split_off(s, &nest, 0, THREADS, SF_THREAD_X);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  sf_batch_loads(s, &nest, LOOPS_OUTSIDE_STEP, 1U << dimension);
}

void sf_schedule_pointwise(sf_schedule *s) {
  if (s->class->mode == SF_BY_SMALL_PLANE) {
    apply_by_small_plane(s);
    return;
  }
  if (s->class->mode == SF_BY_PLANE && !s->machine->is_cuda) {
    apply_by_plane_on_cpu(s);
    return;
  }
  if (s->class->mode == SF_BY_PLANE || s->class->mode == SF_SLIDING) {
    walk_along(s, s->class->repeats_along, s->class->mode == SF_SLIDING ? 1 : PLANES_OF_THREAD);
    return;
  }
  if (!s->machine->is_cuda) {
    (s->kernel->is_scatter ? scatter_on_cpu : apply_on_cpu)(s);
    return;
  }
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_merge(s, &nest, 0, nest.count - (s->class->mode == SF_BY_ROW));
  sf_merge(s, &nest, 0, sf_vectorize(s, &nest, -1) + 1);
  sf_split_off(s, &nest, 0, THREADS, SF_THREAD_X);
  sf_split_off(s, &nest, 0, s->class->unroll, SF_UNROLL);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  sf_batch_loads(s, &nest, 1, ~0U);
}
