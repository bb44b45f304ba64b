/* Reductions along contiguous rows on a GPU, each row finished by one warp, block or cluster.
 *
 * The class's `team` is the threads of a warp, or the blocks of a cluster, that share a row;
 * `unroll` is the vectors that a thread takes at once, and `depth` the rows. */
#include "schedule/auto.h"

typedef enum {
  IN_WARP,   /* the row sits in the registers of part of a warp */
  IN_BLOCK,  /* in the registers of as many warps as it needs */
  IN_SHARED, /* in the shared memory of a block or cluster */
  STREAMED   /* it is read again for every pass */
} row_mode;

enum { MOST_THREADS = 512, SHARED_RESERVE = 4096, SHORTEST_VECTOR_ROW = 3 };

static bool also_reduces_columns(const sf_kernel *kernel) { return kernel->reduces & SF_KEPT; }

/* The registers that one vector of a row takes up, for its loads and its column sums. */
static int registers_per_vector(const sf_geometry *g, const sf_class *class) {
  uint32_t inner = 1U << (g->count - 1), outer = (1U << g->first_inner) - 1;
  int bytes = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    uint32_t moves = class->forms[f].moves;
    if (form->use == SF_FORM_LOAD && moves & inner && (moves & outer || g->outer_size == 1))
      bytes += sf_dtype_bytes(form->dtype);
  }
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (sf_is_reduction(term) && term->ref == SF_KEPT) bytes += sf_dtype_bytes(term->dtype);
  }
  return (int)sf_max(bytes * class->lanes / 4, 1);
}

static bool fit_registers(const sf_geometry *g, sf_class *class) {
  int64_t vectors = sf_vector_count(class, g->inner_size);
  int registers = registers_per_vector(g, class);
  int most = (int)sf_max(
      sf_min(sf_knob("ROW_REGS", 32) / registers, sf_knob("ROW_UNROLL", class->lanes > 1 ? 4 : 8)),
      1);
  if (also_reduces_columns(g->kernel)) most = sf_knob("MIX_UNROLL", registers > 24 ? 1 : 2);
  most = sf_power_of_two_from(most + 1) / 2;
  if (vectors <= (int64_t)SF_WARP * most) {
    int capacity = sf_power_of_two_from(vectors);
    int unroll = class->lanes == 1
                     ? most
                     : sf_knob("WARP_UNROLL", class->is_peeled && capacity >= SF_WARP ? 4 : 2);
    class->mode = IN_WARP;
    class->unroll = (uint8_t)sf_max(
        capacity / SF_WARP,
        sf_min(sf_min(unroll, most), class->lanes == 1 ? capacity : (capacity + 1) / 2));
    class->team = (uint8_t)(capacity / class->unroll);
    class->depth = (uint8_t)sf_max(sf_min(unroll, most) / class->unroll, 1);
    class->depth = (uint8_t)sf_knob("WARP_DEPTH", class->depth);
    return true;
  }
  int64_t threads = sf_ceildiv(vectors, most), cluster = 1;
  if (also_reduces_columns(g->kernel))
    cluster = sf_ceildiv(threads, sf_knob("MIX_THREADS", SF_BLOCK_THREADS));
  if (cluster > g->machine->max_cluster || threads > cluster * sf_knob("ROW_THREADS", MOST_THREADS))
    return false;
  class->mode = IN_BLOCK;
  class->team = (uint8_t)sf_min(cluster, 2);
  class->depth = 1;
  /* Three vectors a thread, where a fourth would leave a warp's worth idle. */
  bool is_snug = most == 4 &&
                 sf_ceildiv(vectors, 3 * SF_WARP) * 3 < sf_ceildiv(vectors, 4 * SF_WARP) * 4 &&
                 vectors <= 3 * SF_BLOCK_THREADS;
  class->unroll = (uint8_t)(is_snug && sf_knob("ROW_SNUG", 1) ? 3 : most);
  return true;
}

static int64_t staged_bytes_per_block(void) { return sf_knob("STAGE_KB", 32) << 10; }

static bool fit_shared(const sf_geometry *g, sf_class *class) {
  sf_held held;
  sf_find_held(g->kernel, false, &held);
  int64_t bytes = (g->inner_size + 2 * class->lanes) * held.bytes;
  int64_t cluster = sf_min(sf_ceildiv(bytes, staged_bytes_per_block()), g->machine->max_cluster);
  if (!held.count || bytes / cluster + SHARED_RESERVE > g->machine->shared_per_block) return false;
  class->mode = IN_SHARED;
  class->team = (uint8_t)sf_min(cluster, 2);
  return true;
}

static bool choose_mode(const sf_geometry *g, sf_class *class) {
  enum { FEW_STEPS = 4 };
  if (!class->is_empty && fit_registers(g, class)) return true;
  if (also_reduces_columns(g->kernel)) return false;
  class->unroll = (uint8_t)sf_knob("STREAM_UNROLL", 4);
  if (sf_has_later_pass(g->kernel, true) && !class->is_empty && fit_shared(g, class)) return true;
  class->mode = STREAMED;
  return g->outer_size >= (int64_t)sf_knob("STREAM_ROWS", 6) * g->machine->processors ||
         sf_vector_count(class, g->inner_size) <= FEW_STEPS * SF_BLOCK_THREADS * class->unroll;
}

static bool classify(sf_geometry *g, sf_class *class) {
  if (g->inner_role != SF_REDUCED || !g->machine->is_cuda) return false;
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  if (g->inner_size >= sf_knob("ROW_SCALAR", 16) || g->inner_size % 8 == 0)
    sf_choose_vectors(g, g->first_inner, !also_reduces_columns(g->kernel) || g->first_inner == 1,
                      &chosen);
  if (!choose_mode(g, &chosen)) return false;
  memcpy(class, &chosen, sf_class_bytes(g->kernel));
  return true;
}

static void hold_in(sf_schedule *s, sf_memory memory, const sf_nest *nest, int position) {
  sf_held held;
  sf_find_held(s->kernel, false, &held);
  for (int i = 0; i < held.count; i++) {
    if (s->providers[held.terms[i]] >= 0) continue;
    int stage = sf_cache(s, held.terms[i], memory);
    sf_transform_like(s, stage, nest);
    sf_compute_at(s, stage, position);
  }
}

static void spread_over_cluster(sf_schedule *s, sf_nest *nest, int position, sf_sym wanted) {
  sf_divide(s, nest, position,
            sf_sym_min(s->env, wanted, sf_sym_int(s->env, s->machine->max_cluster)));
  sf_parallelize(s, nest, position, SF_CLUSTER);
}

/* Lays a row's vectors, which are the loop at `at`, over threads. Returns the warps of a row. */
static sf_sym spread_row(sf_schedule *s, sf_nest *nest, int at) {
  const sf_class *class = s->class;
  if (class->mode == IN_WARP) {
    sf_split_off(s, nest, at, class->team, SF_THREAD_X);
    sf_fit(s, nest, at, class->unroll);
    sf_parallelize(s, nest, at, SF_UNROLL);
    return sf_sym_int(s->env, SF_BLOCK_THREADS / SF_WARP);
  }
  sf_split_off(s, nest, at, SF_WARP, SF_THREAD_X);
  sf_split_off(s, nest, at, class->unroll, SF_UNROLL);
  sf_sym warps = sf_extent(s, nest, at);
  if (class->team > 1)
    spread_over_cluster(
        s, nest, at++,
        sf_sym_ceildiv(s->env, warps, sf_sym_int(s->env, s->most_threads / SF_WARP)));
  sf_parallelize(s, nest, at, SF_THREAD_Y);
  return warps;
}

/* Blocks stay for many rows and keep the column sums in registers. Where rows are peeled, a block
 * takes only rows of one alignment, so that each register stays with its column. */
static void reduce_columns_too(sf_schedule *s, sf_nest *nest, sf_sym warps, int phase,
                               int *cache_at) {
  sf_env *env = s->env;
  int64_t resident = (int64_t)s->machine->processors * s->resident_threads / SF_WARP;
  if (s->class->mode == IN_BLOCK && s->class->team > 1)
    resident = resident * sf_knob("MIX_FILL", 90) / 100;
  sf_sym blocks =
      sf_sym_div(env, sf_sym_int(env, resident / (phase < 0 ? 1 : s->class->lanes)), warps);
  sf_divide(s, nest, 0, blocks);
  sf_nest parts = {1, {nest->axes[0]}};
  if (phase >= 0) {
    sf_move(nest, sf_position_of(nest, phase), 1);
    parts.axes[parts.count++] = phase;
  }
  sf_bind_blocks(s, nest, parts.count);
  *cache_at = parts.count + 1;

  sf_nest finish = {0};
  int stages = s->stages.count;
  sf_transform_all_like(s, nest);
  for (int id = 0; id < stages; id++) {
    const sf_stage *stage = sf_stage_of(s, id);
    if (stage->reduced_roots == sf_role_roots(s, SF_KEPT))
      sf_finish_later(s, id, &parts, &finish);
    else if (stage->roots == sf_role_roots(s, SF_REDUCED))
      sf_transform_like(s, id, &finish);
  }
}

static void apply_in_registers(sf_schedule *s) {
  const sf_class *class = s->class;
  bool has_columns = also_reduces_columns(s->kernel);
  s->most_threads =
      has_columns ? sf_knob("MIX_THREADS", SF_BLOCK_THREADS) : sf_knob("ROW_THREADS", MOST_THREADS);
  s->resident_threads = has_columns ? sf_knob("MIX_RESIDENT", 768) : sf_knob("ROW_RESIDENT", 1024);
  sf_nest nest = sf_role_nest(s);
  int phase = -1, cache_at = 1;
  if (has_columns && class->is_peeled) {
    sf_split_off(s, &nest, 0, class->lanes, SF_SERIAL);
    phase = nest.axes[1];
  }
  sf_sym warps = spread_row(s, &nest, sf_vectorize(s, &nest, phase));
  if (class->mode == IN_WARP) {
    sf_split_off(s, &nest, 0,
                 (has_columns ? SF_BLOCK_THREADS : sf_knob("WARP_THREADS", 128)) / class->team,
                 SF_THREAD_Y);
    if (class->depth > 1) sf_split_off(s, &nest, 0, class->depth, SF_UNROLL);
  }
  if (has_columns) {
    reduce_columns_too(s, &nest, warps, phase, &cache_at);
  } else {
    sf_bind_blocks(s, &nest, 1);
    sf_transform_all_like(s, &nest);
  }
  int first_cache = s->stages.count;
  sf_batch_loads(s, &nest, cache_at, sf_role_roots(s, SF_KEPT));
  hold_in(s, SF_LOCAL, &nest, cache_at);
  int rows = class->mode == IN_WARP ? SF_BLOCK_THREADS / class->team * class->depth : 1;
  if (has_columns && s->stages.count > first_cache && sf_knob("MIX_AHEAD", 1))
    sf_prefetch(s, s->stages.count - 1,
                sf_sym_int(s->env, (int64_t)sf_knob("MIX_AHEAD", 1) * rows *
                                       (phase < 0 ? 1 : class->lanes)));
}

/* [serial, unroll, warps, lanes of a warp] from the vectors at `at`. */
static void stream_vectors(sf_schedule *s, sf_nest *nest, int at) {
  sf_split_off(s, nest, at, SF_WARP, SF_THREAD_X);
  sf_split_off(s, nest, at, sf_knob("STREAM_THREADS", SF_BLOCK_THREADS) / SF_WARP, SF_THREAD_Y);
  sf_split_off(s, nest, at, s->class->unroll, SF_UNROLL);
}

static void apply_in_shared(sf_schedule *s) {
  sf_nest nest = sf_role_nest(s);
  sf_held held;
  sf_find_held(s->kernel, false, &held);
  sf_sym bytes = sf_sym_mul(s->env, sf_extent(s, &nest, 1), sf_sym_int(s->env, held.bytes));
  int at = sf_vectorize(s, &nest, -1);
  if (s->class->team > 1)
    spread_over_cluster(
        s, &nest, at++,
        sf_sym_ceildiv(s->env, bytes, sf_sym_int(s->env, staged_bytes_per_block())));
  stream_vectors(s, &nest, at);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  hold_in(s, SF_SHARED, &nest, 1);
}

sf_nest sf_streaming_row_nest(sf_schedule *s, sf_sym parts, sf_nest *out_parts) {
  sf_nest nest = sf_role_nest(s);
  int at = sf_vectorize(s, &nest, -1);
  if (s->machine->is_cuda) {
    stream_vectors(s, &nest, at);
  } else {
    sf_split_off(s, &nest, at, SF_CPU_RUN, SF_SERIAL);
    sf_merge(s, &nest, 1, at);
  }
  if (parts.id) {
    sf_divide(s, &nest, 1, parts);
    *out_parts = (sf_nest){1, {nest.axes[1]}};
  }
  sf_bind_blocks(s, &nest, parts.id ? 2 : 1);
  return nest;
}

static void apply(sf_schedule *s) {
  if (s->class->mode <= IN_BLOCK) {
    apply_in_registers(s);
    return;
  }
  s->resident_threads = sf_knob("STREAM_RESIDENT", 1024);
  if (!s->class->is_empty) sf_fold_softmax(s);
  if (s->class->mode == IN_SHARED) {
    apply_in_shared(s);
    return;
  }
  sf_nest nest = sf_streaming_row_nest(s, (sf_sym){0}, NULL);
  sf_transform_all_like(s, &nest);
}

const sf_scheduler sf_row_scheduler = {"rows", classify, apply};
