/* Kernels without a reduction. */
#include "schedule/auto/auto.h"

enum { THREADS = 128, PLANES_OF_THREAD = 16, THREADS_PER_PROCESSOR = 4096, LOOPS_OUTSIDE_STEP = 3 };
enum { CPU_PLANES = 8 }; /* more would evict one another where their size is a power of two */

static void apply_on_cpu(sf_schedule *s) {
  sf_nest nest = sf_level_nest(s);
  int columns = sf_vectorize(s, &nest, -1);
  /* One thread scatters, so that the order of its updates is fixed. */
  if (!s->kernel->is_scatter) {
    sf_split_off(s, &nest, columns, SF_CPU_RUN, SF_SERIAL);
    sf_bind_blocks(s, &nest, columns + 1);
    sf_prefetch_stream(s, 0);
  }
  sf_transform_all_like(s, &nest);
}

/* [groups of planes, rows, runs, columns, planes, lanes] */
static void apply_by_plane_on_cpu(sf_schedule *s) {
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  if (nest.count > 2) sf_merge(s, &nest, 1, nest.count - 2);
  int runs = sf_vectorize(s, &nest, -1);
  sf_split_off(s, &nest, runs, SF_CPU_RUN, SF_SERIAL);
  sf_split_off(s, &nest, 0, CPU_PLANES, SF_SERIAL);
  sf_move(&nest, 1, runs + 2);
  sf_bind_blocks(s, &nest, runs + 1);
  sf_transform_all_like(s, &nest);
}

/* [blocks, threads, steps, unroll, lanes], where steps and unroll run over the planes. */
static void apply_by_plane(sf_schedule *s) {
  sf_env *env = s->env;
  int unroll = s->class->unroll;
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_merge(s, &nest, 1, nest.count - 1);
  sf_vectorize(s, &nest, -1);
  sf_split_off(s, &nest, 0, unroll, SF_UNROLL);
  sf_sym filling = sf_sym_int(env, (int64_t)THREADS_PER_PROCESSOR * s->machine->processors);
  sf_sym steps =
      sf_sym_ceildiv(env, sf_sym_mul(env, sf_extent(s, &nest, 0), sf_extent(s, &nest, 2)), filling);
  steps = sf_sym_min(env, steps, sf_sym_int(env, PLANES_OF_THREAD / unroll));
  sf_divide(s, &nest, 0, sf_sym_ceildiv(env, sf_extent(s, &nest, 0), steps));
  sf_move(&nest, 3, 1);
  sf_merge(s, &nest, 0, 2);
  sf_split_off(s, &nest, 0, THREADS, SF_THREAD_X);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  sf_batch_loads(s, &nest, LOOPS_OUTSIDE_STEP, 1);
}

void sf_schedule_pointwise(sf_schedule *s) {
  if (s->class->mode == SF_BY_PLANE) {
    (s->machine->is_cuda ? apply_by_plane : apply_by_plane_on_cpu)(s);
    return;
  }
  if (!s->machine->is_cuda) {
    apply_on_cpu(s);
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
