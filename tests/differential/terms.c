#include "detours.h"

#include "base/scalar.h"
#include "runtime/generated.h"
#include "tuples.h"

static bool evaluates;

void evaluate_terms(bool is_wanted) { evaluates = is_wanted; }

typedef struct {
  int64_t at[SF_MAX_AXES];
} point;

typedef struct {
  sf_scalar value;
  bool is_known;
} cell;

typedef struct {
  sf_arena arena;
  const sf_running *run;
  const sf_image_step *step;
  const sf_kernel *kernel;
  cell **tables; /* for each term, over the axes that it varies along */
  bool has_fault;
} evaluation;

static int64_t extent_of(const evaluation *e, int axis) {
  return e->run->slots[e->step->extents[axis]];
}

static int64_t count_points(const evaluation *e, uint32_t axes) {
  int64_t count = 1;
  SF_EACH_BIT (axis, axes) count *= extent_of(e, axis);
  return count;
}

/* Moves to a row-major position among these axes. */
static point moved(const evaluation *e, point p, uint32_t axes, int64_t position) {
  for (int axis = e->kernel->axis_count - 1; axis >= 0; axis--) {
    if (!(axes >> axis & 1)) continue;
    p.at[axis] = position % extent_of(e, axis);
    position /= extent_of(e, axis);
  }
  return p;
}

static cell *cell_of(evaluation *e, int id, const point *p) {
  uint32_t axes = sf_term_of(e->kernel, id)->axes;
  if (!e->tables[id]) e->tables[id] = SF_NEW(&e->arena, cell, count_points(e, axes));
  int64_t position = 0;
  SF_EACH_BIT (axis, axes) position = position * extent_of(e, axis) + p->at[axis];
  return &e->tables[id][position];
}

static int64_t form_at(const evaluation *e, int form, const point *p) {
  const int64_t *slots = e->run->slots;
  int64_t value = slots[e->step->forms[form].origin];
  SF_EACH_BIT (axis, e->kernel->forms.items[form].axes)
    value += p->at[axis] * slots[e->step->strides[axis * e->kernel->forms.count + form]];
  return value;
}

static char *address_of(const evaluation *e, int form, const point *p, int64_t offset) {
  sf_form_slots own = e->step->forms[form];
  return e->run->blocks[own.buffer].data + (form_at(e, form, p) + offset) * own.bytes;
}

static sf_scalar scalar_of(const evaluation *e, int number) {
  sf_scalar_slot source = e->step->scalars[number];
  return source.slot >= 0 ? (sf_scalar){e->run->slots[source.slot]}
                          : e->run->arguments[source.argument].scalar;
}

static sf_scalar value_at(evaluation *e, int id, const point *p);

static sf_scalar scan(evaluation *e, int id, const point *p) {
  const sf_term *term = sf_term_of(e->kernel, id);
  uint32_t axes = sf_level_axes(e->kernel, (sf_levels)term->ref);
  sf_total total = sf_total_start(term->op, term->dtype);
  for (int64_t i = 0, count = count_points(e, axes); i < count; i++) {
    point next = moved(e, *p, axes, i);
    sf_total_add(&total, value_at(e, term->operands[0], &next));
    *cell_of(e, id, &next) = (cell){sf_total_result(&total), true};
  }
  return cell_of(e, id, p)->value;
}

/* One that finds the term in one pass with others, where there is one and any element. */
static const sf_reducer *reducer_for(const sf_kernel *kernel, int id, int64_t count) {
  for (int i = 1; i < kernel->reducers.count && count; i++) {
    const sf_reducer *reducer = sf_reducer_of(kernel, i);
    if (reducer->kind != SF_REDUCER_OWN && sf_result_for(reducer, id)) return reducer;
  }
  return sf_reducer_of(kernel, sf_term_of(kernel, id)->reducer);
}

static sf_scalar reduce(evaluation *e, int id, const point *p) {
  uint32_t axes = sf_level_axes(e->kernel, (sf_levels)sf_term_of(e->kernel, id)->ref);
  int64_t count = count_points(e, axes);
  const sf_reducer *reducer = reducer_for(e->kernel, id, count);
  sf_arena scratch = {0};
  tuple *inputs = SF_NEW(&scratch, tuple, count);
  for (int64_t i = 0; i < count; i++) {
    point next = moved(e, *p, axes, i);
    for (int k = 0; k < reducer->input_count; k++)
      inputs[i].parts[k] = value_at(e, reducer->inputs[k], &next);
  }
  tuple total = reduce_elements(e->kernel, reducer, inputs, count);
  sf_arena_free(&scratch);
  const sf_reducer_result *result = sf_result_for(reducer, id);
  return result_of(e->kernel, result, total, value_at(e, result->argument, p));
}

/* Every operand is computed, as in a kernel, so only a mask keeps a load inside its tensor. */
static sf_scalar compute(evaluation *e, int id, const point *p) {
  const sf_term *term = sf_term_of(e->kernel, id);
  if (term->kind == SF_TERM_SCAN) return scan(e, id, p);
  if (sf_is_reduction(term)) return reduce(e, id, p);
  sf_scalar x[3];
  sf_dtype from = term->dtype;
  for (int i = 0; i < SF_COUNT(x); i++) {
    x[i] = value_at(e, term->operands[i], p);
    if (term->operands[i]) from = sf_term_of(e->kernel, term->operands[i])->dtype;
  }
  switch (term->kind) {
  case SF_TERM_CONSTANT: return term->constant;
  case SF_TERM_SCALAR: return scalar_of(e, term->ref);
  case SF_TERM_FORM: return (sf_scalar){form_at(e, term->ref, p)};
  case SF_TERM_NEGATIVE: return (sf_scalar){form_at(e, term->ref, p) < 0};
  case SF_TERM_QUOTIENT: /* of a negative number, a kernel's is arbitrary */
    return (sf_scalar){
        x[0].integer < 0 ? INT32_MAX : x[0].integer / sf_max(scalar_of(e, term->ref).integer, 1)};
  case SF_TERM_LOAD:
    if (term->operands[1] && !x[1].integer)
      return sf_scalar_cast((sf_scalar){123}, SF_INT64, term->dtype);
    return sf_scalar_load(address_of(e, term->ref, p, x[0].integer), term->dtype);
  case SF_TERM_IN_RANGE: {
    bool counts = !term->operands[2] || x[2].integer;
    bool is_inside = x[0].integer < x[1].integer && x[0].integer >= (term->ref ? -x[1].integer : 0);
    e->has_fault |= counts && !is_inside;
    return (sf_scalar){counts && is_inside};
  }
  default: return sf_scalar_apply(term->op, from, term->dtype, x);
  }
}

static sf_scalar value_at(evaluation *e, int id, const point *p) {
  if (!id) return (sf_scalar){0};
  cell *kept = cell_of(e, id, p);
  if (!kept->is_known) *kept = (cell){compute(e, id, p), true};
  return kept->value;
}

static void store_at(evaluation *e, const sf_store *store, const point *p, bool writes) {
  sf_dtype dtype = e->kernel->forms.items[store->form].dtype;
  sf_scalar pair[2] = {{0}, value_at(e, store->value, p)};
  int64_t offset = value_at(e, store->offset, p).integer;
  if ((store->mask && !value_at(e, store->mask, p).integer) || !writes) return;
  char *address = address_of(e, store->form, p, offset);
  pair[0] = sf_scalar_load(address, dtype);
  sf_scalar_store(
      address, dtype,
      store->combine == SF_OP_COPY ? pair[1] : sf_scalar_apply(store->combine, dtype, dtype, pair));
}

/* A point's loads all come before its stores, and nothing else is promised about the order. */
static void store_over(evaluation *e, sf_levels span) {
  uint32_t axes = sf_level_axes(e->kernel, span);
  for (int64_t i = count_points(e, axes) - 1; i >= 0; i--) {
    point p = moved(e, (point){{0}}, axes, i);
    for (int writes = 0; writes <= 1; writes++)
      for (int k = 0; k < e->kernel->stores.count; k++)
        if (e->kernel->stores.items[k].span == span)
          store_at(e, &e->kernel->stores.items[k], &p, writes);
  }
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
sf_status __real_sf_run_kernels(const sf_running *run, int step, sf_error *err);

void __real_sf_choose_matmul(const sf_running *run, int number, sf_matmul_choice *out_choice);

void __wrap_sf_choose_matmul(const sf_running *run, int number, sf_matmul_choice *out_choice) {
  __real_sf_choose_matmul(run, number, out_choice);
  if (evaluates) out_choice->epilogue = NULL, out_choice->steps = 1;
}

sf_status __wrap_sf_run_kernels(const sf_running *run, int step, sf_error *err) {
  if (!evaluates) return __real_sf_run_kernels(run, step, err);
  /* NOLINTEND(bugprone-reserved-identifier) */
  evaluation e = {.run = run, .step = &run->image->steps.items[step]};
  e.kernel = sf_family_of(run->image, e.step)->kernel;
  e.tables = SF_NEW(&e.arena, cell *, e.kernel->terms.count);
  for (sf_levels span = SF_KEPT; span <= SF_ALL_LEVELS; span++) store_over(&e, span);
  sf_arena_free(&e.arena);
  return e.has_fault ? sf_fail(err, SF_ERR_INDEX, "an index is out of range") : SF_OK;
}
