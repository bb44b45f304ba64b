/* Where stages keep their results: registers, shared memory or global scratch. */
#include "lower/lowering.h"

enum { SHARED_ALIGNMENT = 16, LINE_BYTES = 64, GLOBAL_ALIGNMENT = 256, MOST_SLOTS = 64 };

static sf_sym times(sf_env *env, sf_sym size, int64_t factor) {
  return sf_sym_mul(env, size, sf_sym_int(env, factor));
}

static sf_sym rounded_up(sf_env *env, sf_sym size, int64_t unit) {
  return times(env, sf_sym_ceildiv(env, size, sf_sym_int(env, unit)), unit);
}

static sf_sym reserve(sf_env *env, sf_sym *used, sf_sym bytes, int alignment) {
  sf_sym start = *used;
  *used = sf_sym_add(env, start, rounded_up(env, bytes, alignment));
  return start;
}

sf_sym sf_reserve_shared(sf_lowering *l, sf_sym bytes) {
  return reserve(l->env, &l->ir->shared_bytes, bytes,
                 l->ir->is_cuda ? SHARED_ALIGNMENT : LINE_BYTES);
}

bool sf_ends_in(const sf_schedule *s, const sf_stage *stage, sf_parallel type) {
  return stage->nest.count &&
         sf_axis_of(s, stage->nest.axes[stage->nest.count - 1])->parallel == type;
}

bool sf_reduces_last(const sf_schedule *s, const sf_stage *stage, sf_parallel type) {
  return sf_ends_in(s, stage, type) && !sf_keeps_columns(s, stage) &&
         sf_reduces_over(s, stage, stage->nest.axes[stage->nest.count - 1]);
}

sf_nest sf_kept_loops(const sf_schedule *s, const sf_stage *stage) {
  sf_nest kept = {0};
  for (int i = stage->at; i < stage->nest.count; i++) {
    int axis = stage->nest.axes[i];
    if (!sf_reduces_over(s, stage, axis) && sf_axis_of(s, axis)->parallel != SF_BLOCK)
      kept.axes[kept.count++] = axis;
  }
  return kept;
}

sf_sym sf_slot_count(sf_lowering *l, int stage) {
  const sf_nest *slots = &l->storages[stage].slots;
  sf_sym count = sf_sym_int(l->env, 1);
  for (int i = 0; i < slots->count; i++)
    count = sf_sym_mul(l->env, count, sf_extent(l->s, slots, i));
  return count;
}

int sf_slot_at(sf_lowering *l, const sf_point *point, int stage) {
  const sf_nest *slots = &l->storages[stage].slots;
  sf_index slot = {sf_ir_index(l->ir, 0), SF_UNIFORM};
  for (int i = 0; i < slots->count; i++)
    slot =
        sf_nested_index(l, slot, sf_extent(l->s, slots, i), sf_index_at(l, point, slots->axes[i]));
  return slot.value;
}

int sf_declare_variable(sf_lowering *l, sf_dtype dtype, bool is_vector, sf_sym count) {
  sf_instruction variable = {.code = SF_IR_VARIABLE, .dtype = dtype, .is_vector = is_vector};
  int64_t most = sf_sym_range(l->env, count).max;
  if (most <= (l->ir->is_cuda ? MOST_SLOTS * MOST_SLOTS : MOST_SLOTS)) {
    variable.ref = (int)sf_max(most, 1);
  } else if (!l->ir->is_cuda) {
    int64_t bytes = sf_max(sf_dtype_bytes(dtype), 4) * (is_vector ? l->ir->lanes : 1);
    variable.operands[0] = sf_size_at(l, sf_reserve_shared(l, times(l->env, count, bytes)));
  } else if (!l->s->error.status) {
    sf_describe_error(
        &l->s->error, SF_ERR_SCHEDULE,
        "a result in registers needs a small constant size; compute it further in, or "
        "keep it in shared or global memory");
  }
  return sf_ir_here(l->ir, variable);
}

static bool is_square_tile(sf_lowering *l, const sf_nest *axes) {
  int64_t side = 0;
  return axes->count == 2 && sf_sym_is_int(l->env, sf_extent(l->s, axes, 0), &side) &&
         sf_sym_is(l->env, sf_extent(l->s, axes, 1), side) && !(side & (side - 1)) &&
         side >= l->ir->lanes;
}

/* Whether it is a whole dimension of rows, whose length is a constant power of two. */
static bool is_whole_tile(sf_lowering *l, const sf_nest *axes) {
  int64_t side = 0;
  return axes->count == 2 && sf_axis_of(l->s, axes->axes[0])->origin == SF_AXIS_ROOT &&
         sf_sym_is_int(l->env, sf_extent(l->s, axes, 1), &side) && !(side & (side - 1)) &&
         side >= l->ir->lanes;
}

/* Rows hold whole vectors. Without vectors, one more element puts a tile's column in many banks. */
static sf_sym pitch_of(sf_lowering *l, const sf_nest *axes, int position) {
  sf_sym extent = sf_extent(l->s, axes, position);
  if (position < axes->count - 1) return extent;
  if (l->ir->lanes == 1 && is_square_tile(l, axes))
    return sf_sym_add(l->env, extent, sf_sym_int(l->env, 1));
  return rounded_up(l->env, extent, l->ir->lanes);
}

static bool is_in_memory(const sf_stage *stage) {
  return stage->memory == SF_GLOBAL ||
         (stage->memory == SF_SHARED && stage->kind == SF_STAGE_CACHE);
}

void sf_declare_storage(sf_lowering *l, int id, unsigned vector_parts) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  sf_storage *storage = &l->storages[id];
  sf_nest kept = sf_kept_loops(l->s, stage), axes = sf_storage_axes(l->s, stage);
  storage->slots.count = 0;
  for (int i = 0; i < kept.count; i++)
    if (sf_axis_of(l->s, kept.axes[i])->parallel <= SF_UNROLL)
      storage->slots.axes[storage->slots.count++] = kept.axes[i];
  sf_sym elements = sf_sym_int(l->env, 1);
  for (int i = 0; i < axes.count; i++)
    elements = sf_sym_mul(l->env, elements, pitch_of(l, &axes, i));

  for (int part = 0; part < storage->part_count; part++) {
    sf_dtype dtype = storage->dtypes[part];
    if (stage->kind == SF_STAGE_REDUCE || !is_in_memory(stage))
      storage->variables[part] =
          sf_declare_variable(l, dtype, vector_parts >> part & 1, sf_slot_count(l, id));
    if (!is_in_memory(stage) || storage->launch) continue;
    sf_sym bytes = times(l->env, elements, sf_dtype_bytes(dtype));
    storage->bases[part] = stage->memory == SF_SHARED ? sf_reserve_shared(l, bytes)
                                                      : reserve(l->env, &l->lowered->scratch_bytes,
                                                                bytes, GLOBAL_ALIGNMENT);
  }
  if (stage->is_pipelined)
    storage->upcoming =
        sf_declare_variable(l, storage->dtypes[0], vector_parts & 1, sf_slot_count(l, id));
  storage->launch = l->ir;
}

static sf_instruction reading(const sf_ir *ir, int variable, int position) {
  return (sf_instruction){.code = SF_IR_READ,
                          .dtype = sf_type_of(ir, variable),
                          .is_vector = sf_is_vector(ir, variable),
                          .operands = {variable, position}};
}

int sf_read_variable(sf_ir *ir, int variable, int position) {
  return sf_ir_here(ir, reading(ir, variable, position));
}

/* A scalar variable takes a vector whose lanes are all equal. */
void sf_write_variable(sf_ir *ir, int variable, int position, int value) {
  sf_instruction write = reading(ir, variable, position);
  write.code = SF_IR_WRITE;
  write.operands[2] = write.is_vector ? sf_ir_splat(ir, value) : sf_ir_lane(ir, value, 0);
  sf_ir_here(ir, write);
}

sf_state sf_read_slot(sf_lowering *l, const sf_point *point, int stage) {
  const sf_storage *storage = &l->storages[stage];
  sf_state state = {{0}};
  for (int part = 0; part < storage->part_count; part++)
    state.parts[part] =
        sf_read_variable(l->ir, storage->variables[part], sf_slot_at(l, point, stage));
  return state;
}

void sf_write_slot(sf_lowering *l, const sf_point *point, int stage, sf_state state) {
  sf_storage *storage = &l->storages[stage];
  for (int part = 0; part < storage->part_count; part++)
    sf_write_variable(l->ir, storage->variables[part], sf_slot_at(l, point, stage),
                      state.parts[part]);
  storage->scope = l->ir->scope;
}

int sf_upcoming(sf_lowering *l, const sf_point *point, int stage, int value) {
  int variable = l->storages[stage].upcoming, slot = sf_slot_at(l, point, stage);
  if (!value) return sf_read_variable(l->ir, variable, slot);
  sf_write_variable(l->ir, variable, slot, value);
  return value;
}

/* Moves each row's vectors about, so that a column of the tile lies in many banks. */
static sf_index swizzled(sf_lowering *l, sf_index row, sf_index column, int side) {
  sf_ir *ir = l->ir;
  bool is_one_group = row.shape == SF_UNIFORM || row.shape == SF_ALIGNED_RAMP;
  int group = sf_ir_op(ir, SF_OP_AND, is_one_group ? row.value : sf_index_lanes(l, row),
                       sf_ir_op(ir, SF_OP_SUB, side, sf_ir_index(ir, ir->lanes)));
  if (!is_one_group || column.shape == SF_RAMP)
    column = (sf_index){sf_index_lanes(l, column), SF_SCATTERED};
  column.value = sf_ir_op(ir, SF_OP_XOR, column.value, group);
  return column;
}

/* Whether an index can leave its axis, or repeat another because a piece of it has left its own. */
static bool may_stray(const sf_schedule *s, const sf_point *point, int axis) {
  for (int id = axis; id < s->axes.count; id++)
    if (point->places[id].may_pass && sf_comes_from(s->axes.items, id, axis)) return true;
  return false;
}

static bool is_tiled_exactly(const sf_schedule *s, const sf_point *point, const sf_nest *axes) {
  for (int i = 0; i < axes->count; i++)
    if (may_stray(s, point, axes->axes[i]) || !point->places[axes->axes[i]].index.value)
      return false;
  return true;
}

/* A run has room for all its rows, even at the domain's edge. */
static uint32_t roots_to_test(const sf_schedule *s, const sf_point *point, int id) {
  const sf_axis *axis = sf_axis_of(s, id);
  if (axis->origin != SF_AXIS_RUN || may_stray(s, point, axis->other)) return axis->roots;
  return axis->roots & ~sf_axis_of(s, axis->other)->roots;
}

sf_access sf_storage_access(sf_lowering *l, const sf_point *point, int id, int part) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  const sf_storage *storage = &l->storages[id];
  sf_nest axes = sf_storage_axes(l->s, stage);
  sf_access access = {.dtype = storage->dtypes[part],
                      .offset = {sf_ir_index(l->ir, 0), SF_UNIFORM},
                      .is_shared = stage->memory == SF_SHARED};
  uint32_t roots = 0;
  for (int i = 0; i < axes.count; i++) {
    sf_index index = sf_index_at(l, point, axes.axes[i]);
    if (i == 1 && access.is_shared && l->ir->is_cuda && l->ir->lanes > 1 &&
        (is_square_tile(l, &axes) || is_whole_tile(l, &axes)))
      index = swizzled(l, access.offset, index, sf_size_at(l, sf_extent(l->s, &axes, 1)));
    access.offset = sf_nested_index(l, access.offset, pitch_of(l, &axes, i), index);
    roots |= roots_to_test(l->s, point, axes.axes[i]);
  }
  /* All of a tile exists, even at the domain's edge. */
  if (!access.is_shared || !is_square_tile(l, &axes) || !is_tiled_exactly(l->s, point, &axes))
    access.validity = sf_validity_at(l, point, roots);
  sf_argument scratch = {.kind = SF_ARG_SCRATCH, .size = storage->bases[part]};
  access.base =
      access.is_shared ? sf_size_at(l, scratch.size) : sf_ir_argument(l->ir, SF_INT64, scratch);
  return access;
}

sf_state sf_read_results(sf_lowering *l, const sf_point *point, int id) {
  const sf_stage *stage = sf_stage_of(l->s, id);
  const sf_storage *storage = &l->storages[id];
  bool is_own_launch = storage->launch == l->ir;
  int scope = is_own_launch ? storage->scope : 0;
  while (!l->ir->scopes.items[scope].is_open) scope = l->ir->scopes.items[scope].parent;
  sf_state state = {{0}};
  for (int part = 0; part < storage->part_count; part++) {
    if (!is_own_launch || !storage->variables[part]) {
      state.parts[part] = sf_emit_load(l, sf_storage_access(l, point, id, part), scope);
      continue;
    }
    sf_instruction read = reading(l->ir, storage->variables[part], sf_slot_at(l, point, id));
    read.scope = scope;
    state.parts[part] = sf_ir_pure(l->ir, read);
    if (sf_reduces_last(l->s, stage, SF_VECTOR))
      state.parts[part] = sf_ir_lane(l->ir, state.parts[part], 0);
  }
  return state;
}
