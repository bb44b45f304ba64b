/* Reductions along narrow rows that do not divide into vectors. Rows that lie back to back travel
 * through shared memory as one flat tile, so memory sees only whole vectors, and a few threads work
 * on each row element by element.
 *
 * The class's `team` is the threads that share a row, and `unroll` the most elements that each
 * takes. A form is `aligned` if it travels in a tile. */
#include "schedule/auto/auto.h"

enum {
  THREADS = 128,
  VECTOR_BYTES = 16,
  MOST_LANES = 8,
  MOST_TEAM = THREADS / MOST_LANES, /* so that every tile starts on a vector */
  MOST_REGISTERS = 48,
  FEWEST_UNROLL = 4,
  MOST_UNROLL = 16,
  SHORTEST_ROW = 3,
  LONGEST_UNTILED_ROW = 64, /* in longer ones, an operand outside the tile is worth vectors */
  TILE_BYTES = 32 << 10,
  APART = 4, /* teams of this many threads take rows this far apart */
  BLOCKS_PER_PROCESSOR = 8,
  LOOPS_OUTSIDE_STEP = 2
};

static bool is_dense(const sf_geometry *g, const sf_class *class, int form, int lanes) {
  const sf_form *own = &g->kernel->forms.items[form];
  return own->use != SF_FORM_INDEX && !own->is_indirect && class->forms[form].unit &&
         sf_is_linear(&class->forms[form], 0, g->first_inner - 1) &&
         sf_is_linear(&class->forms[form], g->first_inner, g->count - 1) &&
         g->dimensions[g->first_inner - 1].strides[form] == g->inner_size &&
         sf_origin_in_elements(g, form) % (uint64_t)lanes == 0;
}

/* Those of the widest load that is dense, or 0. */
static int choose_lanes(const sf_geometry *g, const sf_class *class) {
  int lanes = 0;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    int own = form->use == SF_FORM_LOAD ? VECTOR_BYTES / sf_dtype_bytes(form->dtype) : 0;
    if (own && own <= (lanes ? lanes : MOST_LANES) && is_dense(g, class, f, own)) lanes = own;
  }
  return lanes;
}

static int registers_per_element(const sf_geometry *g, const sf_class *class) {
  int registers = 0;
  for (int id = 1; id < g->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(g->kernel, id);
    if (term->kind == SF_TERM_LOAD && class->forms[term->ref].moves >> g->first_inner)
      registers += sf_dtype_bytes(term->dtype) > 4 ? 2 : 1;
  }
  return registers;
}

/* The bytes of one element of every tile. */
static int tiled_bytes(const sf_kernel *kernel, const sf_class *class) {
  int bytes = 0;
  for (int f = 0; f < kernel->forms.count; f++)
    if (class->forms[f].aligned) bytes += sf_dtype_bytes(kernel->forms.items[f].dtype);
  return bytes;
}

static bool fit_team(const sf_geometry *g, sf_class *class) {
  int capacity = sf_power_of_two_from(sf_max(g->inner_size, FEWEST_UNROLL));
  int unroll = (int)sf_min(capacity, MOST_UNROLL);
  while (unroll >= FEWEST_UNROLL && (unroll * registers_per_element(g, class) > MOST_REGISTERS ||
                                     unroll * THREADS * tiled_bytes(g->kernel, class) > TILE_BYTES))
    unroll /= 2;
  if (unroll < FEWEST_UNROLL || capacity / unroll > MOST_TEAM) return false;
  bool is_snug = capacity >= MOST_UNROLL && 4 * g->inner_size <= (int64_t)3 * capacity;
  class->team = (uint8_t)(capacity / unroll);
  class->unroll = (uint8_t)(is_snug ? unroll / 4 * 3 : unroll);
  return true;
}

/* Small teams move such a form a few bytes at a time, and again for each row that it differs in. */
static bool may_stay_untiled(const sf_geometry *g, const sf_class *class, int form) {
  uint32_t moves = class->forms[form].moves, rows = (1U << g->first_inner) - 1;
  const sf_form *own = &g->kernel->forms.items[form];
  if (!(moves & ~rows) || own->use == SF_FORM_INDEX) return true;
  return own->use == SF_FORM_LOAD && (!(moves & rows) || g->inner_size <= LONGEST_UNTILED_ROW);
}

static bool classify(sf_geometry *g, sf_class *class) {
  if (g->inner_role != SF_REDUCED || !g->machine->is_cuda || class->is_empty ||
      g->kernel->reduces != SF_REDUCED || g->inner_size > (int64_t)MOST_TEAM * MOST_UNROLL)
    return false;
  int lanes = choose_lanes(g, class);
  if (!lanes || g->inner_size % lanes == 0 || g->inner_size < SHORTEST_ROW) return false;
  sf_class chosen;
  memcpy(&chosen, class, sf_class_bytes(g->kernel));
  chosen.lanes = (uint8_t)lanes;
  for (int f = 0; f < g->kernel->forms.count; f++) {
    const sf_form *form = &g->kernel->forms.items[f];
    bool is_store = form->use == SF_FORM_STORE;
    if (is_dense(g, class, f, lanes) &&
        (is_store || sf_dtype_bytes(form->dtype) * lanes == VECTOR_BYTES)) {
      chosen.forms[f].aligned = true;
      chosen.forms[f].chained |= 1U << (g->first_inner - 1);
    } else if (!may_stay_untiled(g, class, f)) {
      return false;
    }
  }
  if (!fit_team(g, &chosen)) return false;
  memcpy(class, &chosen, sf_class_bytes(g->kernel));
  return true;
}

/* The rows that a thread takes in turn: a full tile's, once there are enough to fill the chip. */
static sf_sym count_steps(const sf_schedule *s, sf_sym rows) {
  sf_env *env = s->env;
  int step_bytes = s->class->unroll * THREADS * tiled_bytes(s->kernel, s->class);
  int most = TILE_BYTES / (int)sf_max(step_bytes, 1);
  if (s->class->team >= APART) most = (int)sf_min(most, APART);
  int64_t filling =
      (int64_t)THREADS / s->class->team * BLOCKS_PER_PROCESSOR * s->machine->processors;
  return sf_sym_min(env, sf_sym_ceildiv(env, rows, sf_sym_int(env, filling)),
                    sf_sym_int(env, sf_max(most, 1)));
}

/* The fewest elements of a row in this class, for the first thread of its team. */
static int fewest_elements(const sf_class *class) {
  int unroll = class->unroll;
  if (class->team * unroll == FEWEST_UNROLL) return 1;
  if (unroll % 3 == 0) return unroll / 3 * 2 + 1;
  return (class->team * unroll >= MOST_UNROLL ? unroll / 4 * 3 : unroll / 2) + 1;
}

/* From a tile's rows to [steps, teams]. Neighbouring rows of about 128 bytes start in the same
 * bank, so the teams that share a warp keep apart. */
static void spread_teams(sf_schedule *s, sf_nest *rows, sf_sym steps) {
  if (s->class->team < APART) {
    sf_split_off(s, rows, 1, THREADS / s->class->team, SF_THREAD_Y);
    return;
  }
  sf_split(s, rows, 1, steps);
  sf_parallelize(s, rows, 1, SF_THREAD_Y);
  sf_move(rows, 2, 1);
}

static void place_tile(sf_schedule *s, int stage, const sf_nest *nest, int run) {
  sf_transform_like(s, stage, nest);
  sf_compute_at(s, stage, 1);
  sf_stage_of(s, stage)->layout = (sf_nest){1, {run}};
}

static void apply(sf_schedule *s) {
  const sf_class *class = s->class;
  int teams = THREADS / class->team;
  sf_nest rows = sf_role_nest(s);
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
  sf_fit(s, &rows, 2, fewest_elements(class), class->unroll);
  sf_parallelize(s, &rows, 2, SF_UNROLL);
  spread_teams(s, &rows, steps);
  sf_transform_all_like(s, &rows);

  int stages = s->stages.count;
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    if (!sf_is_plain_load(term) || !class->forms[term->ref].aligned) continue;
    place_tile(s, sf_cache(s, id, SF_SHARED), &flat, run);
    int held = sf_cache(s, id, SF_LOCAL);
    sf_transform_like(s, held, &rows);
    sf_compute_at(s, held, LOOPS_OUTSIDE_STEP);
  }
  sf_batch_loads(s, &rows, LOOPS_OUTSIDE_STEP, sf_role_roots(s, SF_KEPT));
  sf_load_columns_once(s, &rows);
  for (int id = 0; id < stages; id++) {
    if (sf_stage_of(s, id)->kind != SF_STAGE_STORE) continue;
    const sf_store *store = &s->kernel->stores.items[sf_stage_of(s, id)->term];
    if (!class->forms[store->form].aligned || store->mask || store->span != SF_BOTH_ROLES) continue;
    place_tile(s, sf_cache_store(s, id), &rows, run);
    sf_transform_like(s, id, &flat);
  }
}

const sf_scheduler sf_narrow_row_scheduler = {"narrow_rows", classify, apply};
