/* Epilogues of matmuls. The block loops run over the tiles, and the main loop stands in for them.
 * A reduction leaves a partial result for each tile, which a second launch combines, unless one
 * tile holds whole rows. */
#include "schedule/auto/auto.h"

#include "kernel/classes/tiles.h"

enum {
  VECTORS_IN_FLIGHT = 4,
  MOST_LOADS_IN_FLIGHT = 8,
  COALESCING_TEAM = 8, /* the threads whose vectors fill a line of the cache */
  LONG_EPILOGUE = 12,  /* in instructions for an element */
  FINISH_UNROLL = 8,
  FEW_RESULTS = 8
};

/* [batch, row tiles, column tiles, rows, columns], with a batch, and more than one column
 * tile, only if the class has them. */
static sf_nest tile_nest(sf_schedule *s) {
  const sf_class *class = s->class;
  sf_nest nest = sf_root_nest(sf_level_roots(s, SF_TOP_LEVELS));
  sf_merge(s, &nest, class->first_column, nest.count - class->first_column);
  sf_merge(s, &nest, class->first_row, class->first_column - class->first_row);
  if (class->first_row) sf_merge(s, &nest, 0, class->first_row);
  int rows = nest.count - 2;
  if (class->mode == SF_ONE_TILE)
    sf_fit(s, &nest, -1, 1, class->tiling.columns);
  else
    sf_split(s, &nest, -1, sf_sym_int(s->env, class->tiling.columns));
  sf_split(s, &nest, rows, sf_sym_int(s->env, class->tiling.rows));
  sf_move(&nest, rows + 1, -2);
  sf_bind_blocks(s, &nest, nest.count - 2);
  return nest;
}

static bool streams_memory(const sf_schedule *s) {
  for (int f = 0; f < s->kernel->forms.count; f++) {
    const sf_form *form = &s->kernel->forms.items[f];
    uint32_t moves = s->class->forms[f].moves;
    if ((form->use == SF_FORM_LOAD || form->use == SF_FORM_STORE) &&
        moves >> s->class->first_column && moves & ((1U << s->class->first_column) - 1))
      return true;
  }
  return false;
}

/* The threads that share a row. The fewer they are, the less a reduction along it exchanges. */
static int threads_across(const sf_schedule *s) {
  const sf_tiling *tiling = &s->class->tiling;
  int across = SF_WARP;
  if (s->class->inner_level == SF_REDUCED) across = streams_memory(s) ? COALESCING_TEAM : 1;
  across = (int)sf_max(across, tiling->finishers / tiling->rows);
  return (int)sf_min(across, tiling->columns / s->class->lanes);
}

/* Each takes registers until it is used, and a tile's finishers have few. */
static int vectors_in_flight(const sf_schedule *s) {
  int loads = 0;
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    loads += term->kind == SF_TERM_LOAD && s->kernel->forms.items[term->ref].use != SF_FORM_TILE &&
             s->term_roots[id] >> (s->class->count - 1) & 1;
  }
  /* A long loop of arithmetic would only crowd the main loop out of the instruction cache. */
  if (!loads) return VECTORS_IN_FLIGHT / (sf_finish_cost(s->kernel) > LONG_EPILOGUE ? 2 : 1);
  int vectors = MOST_LOADS_IN_FLIGHT;
  while (vectors > 1 && vectors * loads > MOST_LOADS_IN_FLIGHT) vectors /= 2;
  return vectors;
}

/* From [rows, vectors, ...] at `rows` to [steps, down, steps, unroll, across, ...] for a reduction
 * along the rows, and otherwise to [steps, unroll, down, unroll, across, ...]. Returns how many
 * loops lie outside those whose loads are issued together. */
static int spread_threads(sf_schedule *s, sf_nest *nest, int rows) {
  const sf_tiling *tiling = &s->class->tiling;
  int across = threads_across(s), down = tiling->finishers / across;
  int each = tiling->columns / s->class->lanes / across, in_flight = vectors_in_flight(s);
  bool is_reduced = s->class->inner_level == SF_REDUCED;
  sf_split_off(s, nest, rows, down, SF_THREAD_Y);
  if (is_reduced && across == 2) {
    /* Rows start one vector apart in the banks, so two threads of a row keep four apart. */
    sf_split_off(s, nest, rows + 2, (int)sf_min(each, VECTORS_IN_FLIGHT), SF_SERIAL);
    sf_split_off(s, nest, rows + 2, across, SF_THREAD_X);
    sf_split_off(s, nest, rows + 4, (int)sf_min(sf_min(each, VECTORS_IN_FLIGHT), in_flight),
                 SF_UNROLL);
    return rows + 5;
  }
  sf_split_off(s, nest, rows + 2, across, SF_THREAD_X);
  if (is_reduced) {
    sf_split_off(s, nest, rows + 2, (int)sf_min(each, in_flight), SF_UNROLL);
    return rows + 3;
  }
  sf_parallelize(s, nest, rows + 2, SF_UNROLL);
  sf_split_off(s, nest, rows, (int)sf_min(tiling->rows / down, sf_ceildiv(in_flight, each)),
               SF_UNROLL);
  return rows + 1;
}

/* From [parts..., results...] to the loops of the second launch. */
static void shape_finish(sf_schedule *s, sf_nest *nest, int parts) {
  sf_merge(s, nest, parts, nest->count - parts);
  sf_merge(s, nest, 0, parts);
  sf_move(nest, 0, 1);
  if (!s->machine->is_cuda) {
    sf_split_off(s, nest, 1, SF_CPU_RUN, SF_SERIAL);
    sf_split_off(s, nest, 0, FEW_RESULTS, SF_SERIAL);
  } else if (s->class->mode == SF_FEW_TILES) {
    sf_split_off(s, nest, 1, FINISH_UNROLL, SF_UNROLL);
    sf_split_off(s, nest, 0, SF_BLOCK_THREADS, SF_THREAD_X);
  } else {
    int threads = SF_MOST_BLOCK_THREADS / (s->class->mode == SF_VERY_MANY_TILES ? 1 : 2);
    sf_split_off(s, nest, 1, threads / FEW_RESULTS, SF_THREAD_Y);
    sf_split_off(s, nest, 1, FINISH_UNROLL, SF_UNROLL);
    sf_split_off(s, nest, 0, FEW_RESULTS, SF_THREAD_X);
    sf_move(nest, 1, -1);
  }
  sf_bind_blocks(s, nest, 1);
}

/* The loops that no finisher can reduce over: the tiles, and threads of other warps. */
static sf_nest loops_to_leave(const sf_schedule *s, const sf_nest *nest) {
  sf_nest reduced = sf_loops_over(s, nest, sf_level_roots(s, SF_REDUCED)), left = {0};
  for (int i = 0; i < reduced.count; i++) {
    sf_parallel type = sf_axis_of(s, reduced.axes[i])->parallel;
    if (type == SF_BLOCK || type == SF_THREAD_Y) left.axes[left.count++] = reduced.axes[i];
  }
  return left;
}

static void finish_reductions(sf_schedule *s, const sf_nest *nest) {
  sf_nest parts = loops_to_leave(s, nest), finish = {0};
  for (int id = 0, stages = s->stages.count; id < stages; id++) {
    const sf_stage *stage = sf_stage_of(s, id);
    if (stage->kind == SF_STAGE_STORE && s->kernel->stores.items[stage->term].span == SF_KEPT)
      sf_transform_like(s, id, &finish);
    if (stage->kind != SF_STAGE_REDUCE) continue;
    int rest = sf_rfactor(s, id, &parts, SF_GLOBAL);
    if (!finish.count) {
      finish = sf_stage_of(s, rest)->nest;
      shape_finish(s, &finish, parts.count);
    }
    sf_transform_like(s, rest, &finish);
  }
}

void sf_schedule_tiles(sf_schedule *s) {
  sf_fold_softmax(s);
  sf_fold_variance(s);
  sf_nest nest = tile_nest(s);
  int rows = sf_vectorize(s, &nest, -1) - 1;
  int outside = s->machine->is_cuda ? spread_threads(s, &nest, rows) : 0;
  sf_transform_all_like(s, &nest);
  if (s->kernel->reduces && s->class->mode != SF_ONE_TILE) finish_reductions(s, &nest);
  /* What varies only along the kept level may be for the second launch. */
  uint32_t streamed = s->kernel->reduces ? sf_level_roots(s, SF_REDUCED) : ~0U;
  if (s->machine->is_cuda) sf_batch_loads(s, &nest, outside, streamed);
}
