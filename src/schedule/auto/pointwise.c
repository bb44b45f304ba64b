/* Kernels without a reduction. */
#include "schedule/auto/auto.h"

/* A GPU's vectors run over the flat index, or within each row where that keeps more loads wide.
 * Where places are costly to work out and the same in every plane, a thread keeps its place and
 * goes through the planes. */
enum { FLAT, BY_ROW, BY_PLANE };
enum {
  THREADS = 128,
  SHORTEST_PEELED_ROW = 128,
  BYTES_IN_FLIGHT = 32,
  MOST_LOADS = 16,
  FEWEST_PLANES = 16,
  PLANES_OF_THREAD = 16,
  THREADS_PER_PROCESSOR = 4096,
  LOOPS_OUTSIDE_STEP = 3
};

static int choose_unroll(const sf_geometry *g, const sf_class *class) {
  int64_t total = sf_max(g->inner_size, 1), bytes = 0, loads = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    if (g->kernel->forms.items[f].use != SF_FORM_LOAD) continue;
    bytes += sf_form_bytes(g, f);
    loads += class->forms[f].unit ? 1 : class->forms[f].moves >> (g->count - 1) ? class->lanes : 0;
  }
  /* Rounded, so that a small operand's share does not make a class. */
  int64_t per_thread = sf_max((bytes + total / 2) / total, 2) * class->lanes;
  int most = sf_is_large(g->kernel) ? 1 : class->lanes > 1 ? 4 : 8;
  while (most > 1 && most * loads > MOST_LOADS) most /= 2;
  return (int)sf_min(sf_power_of_two_from(sf_max(sf_ceildiv(BYTES_IN_FLIGHT, per_thread), 2)),
                     most);
}

/* Whether the outermost dimension plays no part in the indices and masks of loads. */
static bool has_alike_planes(const sf_geometry *g) {
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    for (int i = 0; i < 2 && term->kind == SF_TERM_LOAD; i++)
      if (sf_term_of(g->kernel, term->operands[i])->axes & g->dimensions[0].sources) return false;
  }
  return true;
}

static bool goes_by_plane(const sf_geometry *g, const sf_class *class) {
  return g->machine->is_cuda && !g->kernel->is_scatter && !class->is_empty && g->count > 1 &&
         g->dimensions[0].extent >= FEWEST_PLANES &&
         g->inner_size / g->dimensions[0].extent >= SF_WARP && sf_is_mostly_scattered(g, class) &&
         has_alike_planes(g);
}

static bool classify(sf_geometry *g, sf_class *class) {
  if (g->kernel->reduces) return false;
  int last = g->count - 1;
  if (goes_by_plane(g, class)) {
    sf_choose_scattered_vectors(g, class);
    class->mode = BY_PLANE;
    class->unroll = (uint8_t)choose_unroll(g, class);
    return true;
  }
  bool by_row = last && g->dimensions[last].extent >= SHORTEST_PEELED_ROW;
  sf_choose_vectors(g, by_row ? last : 0, true, class);
  if (!g->machine->is_cuda) return true;
  class->mode = by_row && class->is_peeled ? BY_ROW : FLAT;
  class->unroll = (uint8_t)choose_unroll(g, class);
  return true;
}

static void apply_on_cpu(sf_schedule *s) {
  sf_nest nest = sf_role_nest(s);
  int columns = sf_vectorize(s, &nest, -1);
  /* One thread scatters, so that the order of its updates is fixed. */
  if (!s->kernel->is_scatter) {
    sf_split_off(s, &nest, columns, SF_CPU_RUN, SF_SERIAL);
    sf_bind_blocks(s, &nest, columns + 1);
    sf_prefetch_stream(s, 0);
  }
  sf_transform_all_like(s, &nest);
}

/* [blocks, threads, steps, unroll, lanes], where steps and unroll run over the planes. */
static void apply_by_plane(sf_schedule *s) {
  sf_env *env = s->env;
  int unroll = s->class->unroll;
  sf_nest nest = sf_root_nest(sf_role_roots(s, SF_BOTH_ROLES));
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

static void apply(sf_schedule *s) {
  if (s->class->mode == BY_PLANE) {
    apply_by_plane(s);
    return;
  }
  if (!s->machine->is_cuda) {
    apply_on_cpu(s);
    return;
  }
  sf_nest nest = sf_root_nest(sf_role_roots(s, SF_BOTH_ROLES));
  sf_merge(s, &nest, 0, nest.count - (s->class->mode == BY_ROW));
  sf_merge(s, &nest, 0, sf_vectorize(s, &nest, -1) + 1);
  sf_split_off(s, &nest, 0, THREADS, SF_THREAD_X);
  sf_split_off(s, &nest, 0, s->class->unroll, SF_UNROLL);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  sf_batch_loads(s, &nest, 1, ~0U);
}

const sf_scheduler sf_pointwise_scheduler = {"pointwise", classify, apply};
