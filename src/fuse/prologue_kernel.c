/* Rewriting the kernel that computes a matmul's right operand, so that a main loop can ask it for
 * one run of a column. Its axes become the column and then the depth's, from the outermost in.
 *
 * Weights of a few bits are unpacked along a short last axis. That axis is unrolled, with a store
 * for each of its parts, which leaves plain arithmetic on vectors of the packed words. */
#include "fuse/epilogues.h"

#include "base/scalar.h"

enum { MOST_PARTS = 16, MOST_TERMS = 256 };

typedef struct {
  sf_arena *arena;
  sf_env *env;
  const sf_group *from;
  sf_group *to;
  int axes[SF_MAX_AXES]; /* the old axis of each new one */
  int unrolled, part;    /* an old axis or -1, and the index along it */
  int *copies;           /* for each term, in this part */
  bool is_too_large;
} unpacker;

static const sf_term *new_term(const unpacker *u, int id) { return sf_term_of(&u->to->kernel, id); }

static int constant(const unpacker *u, sf_dtype dtype, sf_scalar value) {
  return sf_kernel_add(&u->to->kernel, u->arena,
                       (sf_term){.kind = SF_TERM_CONSTANT, .dtype = dtype, .constant = value});
}

static bool is_constant(const unpacker *u, int id) {
  return id && new_term(u, id)->kind == SF_TERM_CONSTANT;
}

static uint32_t new_axes(const unpacker *u, uint32_t old) {
  uint32_t axes = 0;
  for (int axis = 0; axis < u->to->kernel.axis_count; axis++)
    axes |= (old >> u->axes[axis] & 1) << axis;
  return axes;
}

static sf_form_sizes sizes_in_part(const unpacker *u, int form) {
  const sf_form_sizes *old = &u->from->forms.items[form];
  sf_form_sizes sizes = {.buffer = old->buffer, .origin = old->origin};
  if (u->unrolled >= 0)
    sizes.origin =
        sf_sym_add(u->env, sizes.origin,
                   sf_sym_mul(u->env, old->strides[u->unrolled], sf_sym_int(u->env, u->part)));
  for (int axis = 0; axis < u->to->kernel.axis_count; axis++)
    sizes.strides[axis] = old->strides[u->axes[axis]];
  return sizes;
}

static int add_form(unpacker *u, sf_form form, const sf_form_sizes *sizes) {
  for (int id = 0; id < u->to->forms.count; id++)
    if (!memcmp(&u->to->kernel.forms.items[id], &form, sizeof form) &&
        !memcmp(&u->to->forms.items[id], sizes, sizeof *sizes))
      return id;
  u->is_too_large |= u->to->forms.count == SF_MAX_FORMS;
  SF_PUSH(u->arena, u->to->forms, *sizes);
  return SF_PUSH(u->arena, u->to->kernel.forms, form);
}

static int copy_term(unpacker *u, int id);

static int copy_with_form(unpacker *u, sf_term term) {
  sf_form form = u->from->kernel.forms.items[term.ref];
  sf_form_sizes sizes = sizes_in_part(u, term.ref);
  int64_t value = 0;
  form.axes = new_axes(u, form.axes);
  if (term.kind != SF_TERM_LOAD && !form.axes && sf_sym_is_int(u->env, sizes.origin, &value))
    return constant(u, term.dtype,
                    (sf_scalar){.integer = term.kind == SF_TERM_FORM ? value : value < 0});
  if (is_constant(u, term.operands[1])) {
    if (!new_term(u, term.operands[1])->constant.integer)
      return constant(u, term.dtype, (sf_scalar){0});
    term.operands[1] = 0;
  }
  term.ref = add_form(u, form, &sizes);
  return sf_kernel_add(&u->to->kernel, u->arena, term);
}

/* None unless constant operands decide the value. */
static int folded(const unpacker *u, const sf_term *term) {
  int count = sf_op_describe(term->op)->operands, known = 0;
  sf_scalar values[SF_COUNT(term->operands)] = {{0}};
  for (int i = 0; i < count; i++) {
    values[i] = new_term(u, term->operands[i])->constant;
    known += is_constant(u, term->operands[i]);
  }
  if (known == count)
    return constant(u, term->dtype,
                    sf_scalar_apply(term->op, new_term(u, term->operands[count - 1])->dtype,
                                    term->dtype, values));
  for (int side = 0; term->dtype == SF_BOOL && term->op == SF_OP_AND && side < 2; side++)
    if (is_constant(u, term->operands[side]))
      return term->operands[values[side].integer ? !side : side];
  return 0;
}

static int copy_term(unpacker *u, int id) {
  if (!id || u->copies[id]) return u->copies[id];
  sf_term term = *sf_term_of(&u->from->kernel, id);
  term.approximate = 0;
  int first = copy_term(u, term.operands[0]);
  if (term.kind == SF_TERM_APPLY && term.op == SF_OP_SELECT && is_constant(u, first))
    return u->copies[id] =
               copy_term(u, term.operands[new_term(u, first)->constant.integer ? 1 : 2]);
  for (int i = 0; i < SF_COUNT(term.operands); i++)
    term.operands[i] = copy_term(u, term.operands[i]);
  if (sf_has_form(&term)) return u->copies[id] = copy_with_form(u, term);
  if (sf_may_fault(&term)) term.constant.integer = new_axes(u, (uint32_t)term.constant.integer);
  int value = term.kind == SF_TERM_APPLY ? folded(u, &term) : 0;
  return u->copies[id] = value ? value : sf_kernel_add(&u->to->kernel, u->arena, term);
}

static int axis_with_stride(const unpacker *u, uint32_t axes, sf_sym stride) {
  const sf_form_sizes *stored = &u->from->forms.items[u->from->kernel.stores.items->form];
  SF_EACH_BIT (axis, axes)
    if (sf_sym_equal(u->env, stored->strides[axis], stride)) return axis;
  return -1;
}

/* False unless the kernel stores each column as one line of the whole depth. */
static bool order_axes(unpacker *u, const sf_node *operand, const sf_location *location) {
  const sf_group *group = u->from;
  uint32_t left = (1U << group->kernel.axis_count) - 1;
  int inward[SF_MAX_AXES], count = 0;
  sf_sym covered = sf_sym_int(u->env, 1);
  if (!sf_sym_is(u->env, location->strides[0], 1) || !sf_sym_is(u->env, location->offset, 0) ||
      !sf_sym_is(u->env, group->forms.items[group->kernel.stores.items->form].origin, 0))
    return false;
  while (!sf_sym_equal(u->env, covered, operand->sizes[0])) {
    int axis = inward[count++] = axis_with_stride(u, left, covered);
    if (axis < 0) return false;
    left &= ~(1U << axis);
    covered = sf_sym_mul(u->env, covered, group->extents[axis]);
  }
  int column = axis_with_stride(u, left, location->strides[1]);
  if (!count || column < 0 || left != 1U << column ||
      !sf_sym_equal(u->env, group->extents[column], operand->sizes[1]))
    return false;
  int64_t parts = 0;
  bool unrolls = count > 1 && sf_sym_is_int(u->env, group->extents[*inward], &parts) && parts > 0 &&
                 parts <= MOST_PARTS && !(parts & (parts - 1));
  bool loads_along = false;
  for (int form = 0; form < group->forms.count; form++) {
    uint32_t axes = group->kernel.forms.items[form].axes;
    loads_along |= group->kernel.forms.items[form].use == SF_FORM_LOAD && axes >> *inward & 1;
  }
  unrolls &= !loads_along;
  u->unrolled = unrolls ? *inward : -1;
  u->to->kernel.axis_count = 1 + count - unrolls;
  for (int axis = 0; axis < u->to->kernel.axis_count; axis++) {
    u->axes[axis] = axis ? inward[count - axis] : column;
    u->to->extents[axis] = group->extents[u->axes[axis]];
  }
  return true;
}

sf_group *sf_group_as_prologue(sf_arena *arena, sf_env *env, const sf_group *group,
                               const sf_node *operand, const sf_location *location) {
  const sf_kernel *old = &group->kernel;
  unpacker u = {.arena = arena, .env = env, .from = group, .to = SF_NEW(arena, sf_group, 1)};
  if (old->reduces || old->is_scatter || old->stores.count != 1 || operand->rank != 2 ||
      old->stores.items->offset || !order_axes(&u, operand, location))
    return NULL;
  sf_kernel *kernel = &u.to->kernel;
  kernel->scalar_count = old->scalar_count;
  u.to->scalars = group->scalars;
  u.to->nodes = group->nodes;
  sf_form fragment = {
      .use = SF_FORM_FRAGMENT, .dtype = operand->dtype, .axes = (1U << kernel->axis_count) - 1};
  sf_form_sizes nowhere = {.origin = sf_sym_int(env, 0)};
  for (int axis = 0; axis < kernel->axis_count; axis++) nowhere.strides[axis] = nowhere.origin;
  int64_t parts = 1;
  if (u.unrolled >= 0) sf_sym_is_int(env, group->extents[u.unrolled], &parts);
  for (; u.part < parts && !u.is_too_large; u.part++) {
    u.copies = SF_NEW(arena, int, old->terms.count);
    sf_store store = {.value = copy_term(&u, old->stores.items->value),
                      .form = add_form(&u, fragment, &nowhere),
                      .combine = SF_OP_COPY,
                      .span = SF_TOP_LEVELS};
    SF_PUSH(arena, kernel->stores, store);
  }
  if (u.is_too_large || kernel->terms.count > MOST_TERMS) return NULL;
  sf_mark_approximations(kernel, arena);
  sf_write_reducers(kernel, arena);
  return u.to;
}
