/* Reductions along narrow rows that do not divide into vectors. Rows that lie back to back travel
 * through shared memory as one flat tile, so memory sees only whole vectors, and a few threads work
 * on each row element by element. */
#include "schedule/auto/auto.h"

enum {
  APART = 4, /* teams of this many threads take rows this far apart */
  BLOCKS_PER_PROCESSOR = 8,
  LOOPS_OUTSIDE_STEP = 2
};

/* The rows that a thread takes in turn: a full tile's, once there are enough to fill the chip. */
static sf_sym count_steps(const sf_schedule *s, sf_sym rows) {
  sf_env *env = s->env;
  int step_bytes = s->class->unroll * SF_FLAT_TILE_THREADS * sf_tiled_bytes(s->kernel, s->class);
  int most = SF_FLAT_TILE_BYTES / (int)sf_max(step_bytes, 1);
  if (s->class->team >= APART) most = (int)sf_min(most, APART);
  int64_t filling = (int64_t)SF_FLAT_TILE_THREADS / s->class->team * BLOCKS_PER_PROCESSOR *
                    s->machine->processors;
  return sf_sym_min(env, sf_sym_ceildiv(env, rows, sf_sym_int(env, filling)),
                    sf_sym_int(env, sf_max(most, 1)));
}

/* From a tile's rows to [steps, teams]. Neighbouring rows of about 128 bytes start in the same
 * bank, so the teams that share a warp keep apart. */
static void spread_teams(sf_schedule *s, sf_nest *rows, sf_sym steps) {
  if (s->class->team < APART) {
    sf_split_off(s, rows, 1, SF_FLAT_TILE_THREADS / s->class->team, SF_THREAD_Y);
    return;
  }
  sf_split(s, rows, 1, steps);
  sf_parallelize(s, rows, 1, SF_THREAD_Y);
  sf_move(rows, 2, 1);
}

static void place_tile(sf_schedule *s, int stage, const sf_nest *nest, int run) {
  sf_transform_like(s, stage, nest);
  sf_compute_at(s, stage, 1);
  sf_set_layout(s, stage, run);
}

void sf_schedule_narrow_rows(sf_schedule *s) {
  const sf_class *class = s->class;
  int teams = SF_FLAT_TILE_THREADS / class->team;
  sf_nest rows = sf_level_nest(s);
  sf_sym steps = count_steps(s, sf_extent(s, &rows, 0));
  sf_split(s, &rows, 0, sf_sym_mul(s->env, steps, sf_sym_int(s->env, teams)));
  sf_bind_blocks(s, &rows, 1);

  sf_nest flat = rows;
  sf_flatten(s, &flat, 1);
  int run = flat.axes[1];
  sf_split_off(s, &flat, 1, class->lanes, SF_VECTOR);
  sf_split_off(s, &flat, 1, class->team, SF_THREAD_X);
  sf_split_off(s, &flat, 1, teams, SF_THREAD_Y);

  sf_split_off(s, &rows, 2, class->team, SF_THREAD_X);
  sf_fit(s, &rows, 2, sf_fewest_elements(class), class->unroll);
  sf_parallelize(s, &rows, 2, SF_UNROLL);
  spread_teams(s, &rows, steps);
  sf_transform_all_like(s, &rows);

  int stages = s->stages.count;
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    if (!sf_is_plain_load(term) || !class->forms[term->ref].aligned) continue;
    place_tile(s, sf_cache_over(s, id, SF_SHARED, sf_level_roots(s, SF_TOP_LEVELS)), &flat, run);
    sf_cache(s, id, SF_LOCAL, &rows, LOOPS_OUTSIDE_STEP);
  }
  sf_batch_loads(s, &rows, LOOPS_OUTSIDE_STEP, sf_level_roots(s, SF_KEPT));
  sf_load_columns_once(s, &rows);
  for (int id = 0; id < stages; id++) {
    if (sf_stage_of(s, id)->kind != SF_STAGE_STORE) continue;
    const sf_store *store = &s->kernel->stores.items[sf_stage_of(s, id)->term];
    if (!class->forms[store->form].aligned || store->mask || store->span != SF_TOP_LEVELS) continue;
    place_tile(s, sf_cache_store(s, id), &rows, run);
    sf_transform_like(s, id, &flat);
  }
}
