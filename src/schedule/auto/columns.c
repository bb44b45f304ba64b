/* Reductions across contiguous memory: neighbouring threads and lanes take neighbouring results.
 *
 * On a GPU the class's `team` is the base-2 logarithm of the threads across, the rest of the block
 * sharing the rows, and `unroll` is the rows that a thread takes at once. If those are all that it
 * has, they are held in registers, and `depth` is the vectors of each row that it takes. */
#include "schedule/auto/auto.h"

typedef enum { STREAMED, HELD } column_mode;

enum {
  CPU_ROWS_PER_RUN = 128,
  FEW_ROWS = 16,
  FEW_STEPS = 4,
  RESIDENT_BLOCKS = 4,
  MOST_REGISTERS = 32,
  SHORTEST_SEGMENT = 64 /* the bytes of a row that a block reads */
};

void sf_classify_columns(const sf_geometry *g, sf_class *class) {
  if (!g->machine->is_cuda) return;
  int64_t across = sf_power_of_two_from(sf_vector_count(class, g->inner_size));
  across = sf_min(across, g->outer_size <= FEW_ROWS ? SF_BLOCK_THREADS : SF_WARP);
  class->team = (uint8_t)__builtin_ctzll((uint64_t)across);
  class->unroll = class->lanes > 1 ? 4 : 8;
}

static bool fills_the_machine(const sf_geometry *g, const sf_class *class) {
  int64_t vectors = sf_vector_count(class, g->inner_size);
  if (!g->machine->is_cuda)
    return !sf_is_worth_threads(g) || vectors >= (int64_t)4 * g->workers * SF_CPU_RUN ||
           g->outer_size <= FEW_ROWS;
  int64_t rows_per_step = (int64_t)(SF_BLOCK_THREADS >> class->team) * class->unroll;
  return vectors >> class->team >= (int64_t)(RESIDENT_BLOCKS - 1) * g->machine->processors ||
         g->outer_size <= FEW_STEPS * rows_per_step;
}

static void try_holding(const sf_geometry *g, sf_class *class) {
  if (!g->machine->is_cuda || class->is_empty ||
      (g->outer_size > FEW_ROWS && !sf_has_later_pass(g->kernel, false)))
    return;
  int bytes = 0, widest = 1;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    if (form->use != SF_FORM_LOAD || !(class->forms[f].moves >> g->first_inner)) continue;
    int own = sf_dtype_bytes(form->dtype) * class->lanes;
    bytes += (int)sf_max(own, 4);
    widest = (int)sf_max(widest, own);
  }
  int64_t registers = sf_max(bytes / 4, 2);
  int most = sf_power_of_two_from(sf_max(MOST_REGISTERS / registers, 1) + 1) / 2;
  int across =
      (int)sf_min(sf_power_of_two_from(sf_vector_count(class, g->inner_size)), SF_BLOCK_THREADS);
  while (g->outer_size > (int64_t)SF_BLOCK_THREADS / across * most) {
    across /= 2;
    if (across * widest < SHORTEST_SEGMENT) return;
  }
  class->mode = HELD;
  class->team = (uint8_t)__builtin_ctz((unsigned)across);
  class->unroll =
      (uint8_t)sf_power_of_two_from(sf_ceildiv(g->outer_size, SF_BLOCK_THREADS / across));
  class->depth = (uint8_t)(across < SF_BLOCK_THREADS ? 1 : sf_max(most / 2 / class->unroll, 1));
}

static bool classify(sf_geometry *g, sf_class *class) {
  if (g->inner_role != SF_KEPT || g->kernel->reduces != SF_REDUCED) return false;
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  sf_choose_vectors(g, g->first_inner, false, &chosen);
  sf_classify_columns(g, &chosen);
  try_holding(g, &chosen);
  if (!fills_the_machine(g, &chosen)) return false;
  memcpy(class, &chosen, sf_class_bytes(g->kernel));
  return true;
}

/* From [rows, columns...] to [column blocks..., steps, rows of a step..., columns of a block...].
 * Returns the number of column block loops. */
static int tile_columns(sf_schedule *s, sf_nest *nest) {
  int columns = sf_vectorize(s, nest, -1);
  if (s->machine->is_cuda) {
    sf_split_off(s, nest, columns, 1 << s->class->team, SF_THREAD_X);
  } else {
    sf_sym run = sf_sym_int(s->env, SF_CPU_RUN);
    sf_divide(s, nest, columns, sf_sym_ceildiv(s->env, sf_extent(s, nest, columns), run));
  }
  int blocks = columns; /* rows are the one other loop before the last of them */
  for (int i = 0; i < blocks; i++) sf_move(nest, 1 + i, i);
  if (s->machine->is_cuda) {
    sf_split_off(s, nest, blocks, SF_BLOCK_THREADS >> s->class->team, SF_THREAD_Y);
    sf_split_off(s, nest, blocks, s->class->unroll, SF_UNROLL);
  } else {
    sf_split_off(s, nest, blocks, CPU_ROWS_PER_RUN, SF_SERIAL);
  }
  return blocks;
}

sf_nest sf_column_nest(sf_schedule *s, bool is_split, sf_nest *out_parts) {
  sf_env *env = s->env;
  sf_nest nest = sf_role_nest(s);
  int blocks = tile_columns(s, &nest);
  if (is_split) {
    int64_t wanted = (int64_t)RESIDENT_BLOCKS * s->machine->processors;
    sf_sym parts = s->workers;
    if (s->machine->is_cuda)
      parts = sf_sym_div(env, sf_sym_int(env, wanted), sf_extent(s, &nest, 0));
    sf_divide(s, &nest, blocks, parts);
    sf_move(&nest, blocks++, 0);
    *out_parts = (sf_nest){1, {nest.axes[0]}};
  }
  sf_bind_blocks(s, &nest, blocks);
  return nest;
}

/* [column blocks, depth, threads across, threads down, unroll, lanes] */
static void hold_rows(sf_schedule *s) {
  const sf_class *class = s->class;
  sf_nest nest = sf_role_nest(s);
  sf_vectorize(s, &nest, -1);
  sf_split_off(s, &nest, 1, 1 << class->team, SF_THREAD_X);
  sf_split_off(s, &nest, 1, class->depth, SF_UNROLL);
  sf_move(&nest, 0, 3);
  sf_split_off(s, &nest, 3, SF_BLOCK_THREADS >> class->team, SF_THREAD_Y);
  sf_fit(s, &nest, 3, class->unroll / 2 + 1, class->unroll);
  sf_parallelize(s, &nest, 3, SF_UNROLL);
  sf_bind_blocks(s, &nest, 1);
  sf_transform_all_like(s, &nest);
  sf_batch_loads(s, &nest, 1, sf_role_roots(s, SF_REDUCED));
  sf_hold_in(s, SF_LOCAL, &nest, 1);
  s->resident_threads = class->unroll > 2 ? 2 * SF_BLOCK_THREADS : 0;
}

static void apply(sf_schedule *s) {
  if (s->class->mode == HELD) {
    hold_rows(s);
    return;
  }
  sf_fold_passes(s);
  sf_nest nest = sf_column_nest(s, false, NULL);
  sf_transform_all_like(s, &nest);
  sf_prefetch_rows(s, 0, sf_axis_of(s, s->class->count - 1)->extent);
  for (int id = 0, stages = s->stages.count; id < stages; id++)
    if (sf_stage_of(s, id)->kind == SF_STAGE_REDUCE) sf_cascade(s, id);
}

const sf_scheduler sf_column_scheduler = {"columns", classify, apply};
