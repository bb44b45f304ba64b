/* Adding terms, scalars and forms to the kernel in hand, within its limits. */
#include "fuse/express.h"

/* These keep a kernel's build to seconds. Each pass over a row computes the earlier ones' terms
 * again, and a masked access is many instructions for each lane. */
enum { MOST_TERMS = 1500, MOST_PASSES = 7, MOST_MASKED = 96 };

int sf_give_up(sf_expression *e, const char *reason) {
  if (!e->failure) e->failure = reason;
  return 0;
}

int sf_add_term(sf_expression *e, sf_term term) {
  if (e->group->kernel.terms.count >= MOST_TERMS) sf_give_up(e, SF_TOO_LARGE);
  if (sf_has_stopped(e)) return 0;
  sf_kernel *kernel = &e->group->kernel;
  int older = kernel->terms.count, id = sf_kernel_add(kernel, e->arena, term);
  bool is_masked = sf_may_fault(&term) || (term.kind == SF_TERM_LOAD && term.operands[1]);
  e->masked_terms += is_masked && id >= older;
  bool fits = sf_term_of(kernel, id)->pass <= MOST_PASSES && e->masked_terms <= MOST_MASKED;
  return fits ? id : sf_give_up(e, SF_TOO_LARGE);
}

static sf_dtype type_of(const sf_expression *e, int term) {
  return term ? sf_term_of(&e->group->kernel, term)->dtype : SF_BOOL;
}

int sf_apply_terms(sf_expression *e, sf_op op, int a, int b) {
  if (op == SF_OP_AND && (!a || !b)) return a ? a : b;
  sf_dtype dtype = sf_op_describe(op)->flags & SF_COMPARES ? SF_BOOL : type_of(e, a);
  return sf_add_term(
      e, (sf_term){.kind = SF_TERM_APPLY, .op = op, .dtype = dtype, .operands = {a, b}});
}

int sf_select_term(sf_expression *e, int condition, int a, int b) {
  if (!condition || !b) return a;
  return sf_add_term(e, (sf_term){.kind = SF_TERM_APPLY,
                                  .op = SF_OP_SELECT,
                                  .dtype = type_of(e, a),
                                  .operands = {condition, a, b}});
}

int sf_cast_term(sf_expression *e, int term, sf_dtype dtype) {
  if (type_of(e, term) == dtype) return term;
  return sf_add_term(
      e, (sf_term){.kind = SF_TERM_APPLY, .op = SF_OP_CAST, .dtype = dtype, .operands = {term}});
}

int sf_constant_term(sf_expression *e, sf_dtype dtype, sf_scalar value) {
  return sf_add_term(e, (sf_term){.constant = value, .kind = SF_TERM_CONSTANT, .dtype = dtype});
}

int sf_scalar_number(sf_expression *e, sf_scalar_source source) {
  sf_group *group = e->group;
  for (int i = 0; i < group->scalars.count; i++)
    if (!memcmp(&group->scalars.items[i], &source, sizeof source)) return i;
  if (group->scalars.count == SF_MAX_SCALARS) return sf_give_up(e, SF_TOO_LARGE);
  group->kernel.scalar_count++;
  return SF_PUSH(e->arena, group->scalars, source);
}

static int scalar_term(sf_expression *e, int number) {
  return sf_add_term(e, (sf_term){.kind = SF_TERM_SCALAR, .dtype = SF_INT64, .ref = number});
}

int sf_size_term(sf_expression *e, sf_sym size) {
  return scalar_term(e, sf_scalar_number(e, (sf_scalar_source){.size = size}));
}

static int add_form(sf_expression *e, sf_form form, int buffer, int index) {
  /* A GPU launch carries 4 KB of arguments. */
  enum { MOST_NUMBERS = 256 };
  struct {
    sf_form form;
    int buffer, index;
  } key = {form, buffer, index};
  sf_group *group = e->group;
  const int64_t *known = sf_map_get(&e->form_ids, &key, sizeof key);
  if (known) return (int)*known;
  form.axes = sf_axes_of(e, index);
  int numbers = 1 + __builtin_popcount(form.axes);
  for (int i = 0; i < group->forms.count; i++) {
    const sf_form *earlier = &group->kernel.forms.items[i];
    numbers += 1 + __builtin_popcount(earlier->axes);
    form.rereads |= form.use == SF_FORM_LOAD && earlier->use == SF_FORM_LOAD &&
                    group->forms.items[i].buffer == buffer;
  }
  if (group->forms.count == SF_MAX_FORMS || numbers > MOST_NUMBERS)
    return sf_give_up(e, SF_TOO_LARGE);

  const sf_affine *affine = sf_affine_of(e, index);
  sf_form_sizes sizes = {.buffer = buffer, .origin = affine->constant};
  for (int axis = 0; axis < e->domain.count; axis++)
    sizes.strides[axis] = affine->steps[axis].id ? affine->steps[axis] : e->p->zero;
  sf_map_put(&e->form_ids, e->arena, &key, sizeof key, group->forms.count);
  SF_PUSH(e->arena, group->kernel.forms, form);
  return SF_PUSH(e->arena, group->forms, sizes);
}

static int linear_part(sf_expression *e, int index) {
  sf_affine affine = *sf_affine_of(e, index);
  affine.term = 0;
  return sf_intern_affine(e, affine);
}

/* 0 unless it is a small constant. More would set kernels apart for nothing. */
static int as_margin(const sf_expression *e, sf_sym size) {
  enum { WIDEST_MARGIN = 7 };
  int64_t value = 0;
  return sf_sym_is_int(e->env, size, &value) && value > 0 && value <= WIDEST_MARGIN ? (int)value
                                                                                    : 0;
}

static int index_form(sf_expression *e, int index) {
  const sf_affine *affine = sf_affine_of(e, index);
  sf_form form = {.use = SF_FORM_INDEX,
                  .dtype = SF_INT64,
                  .starts_at_zero = sf_sym_is(e->env, affine->constant, 0)};
  uint32_t axes = sf_axes_of(e, index);
  if (__builtin_popcount(axes) == 1 && sf_sym_is(e->env, affine->steps[__builtin_ctz(axes)], 1)) {
    form.before = as_margin(e, sf_sym_sub(e->env, e->p->zero, affine->constant));
    form.after =
        as_margin(e, sf_sym_add(e->env, affine->constant, e->domain.extents[__builtin_ctz(axes)]));
  }
  return add_form(e, form, 0, index);
}

int sf_index_term(sf_expression *e, int index) {
  int linear = linear_part(e, index), added = sf_affine_of(e, index)->term;
  if (!linear) return added ? added : sf_constant_term(e, SF_INT64, (sf_scalar){0});
  int own =
      sf_axes_of(e, linear)
          ? sf_add_term(
                e, (sf_term){.kind = SF_TERM_FORM, .dtype = SF_INT64, .ref = index_form(e, linear)})
          : sf_size_term(e, sf_affine_of(e, linear)->constant);
  return added ? sf_apply_terms(e, SF_OP_ADD, own, added) : own;
}

int sf_negative_term(sf_expression *e, int index) {
  if (!sf_affine_of(e, index)->term)
    return sf_add_term(
        e, (sf_term){.kind = SF_TERM_NEGATIVE, .dtype = SF_BOOL, .ref = index_form(e, index)});
  int value = sf_index_term(e, index);
  return sf_apply_terms(e, SF_OP_LT, value, sf_constant_term(e, SF_INT64, (sf_scalar){0}));
}

int sf_memory_form(sf_expression *e, const sf_node *node, sf_location location,
                   const sf_position *position, bool is_store, int *out_offset) {
  sf_form form = {.use = is_store ? SF_FORM_STORE : SF_FORM_LOAD, .dtype = node->dtype};
  int index = sf_shifted(e, 0, location.offset);
  *out_offset = 0;
  for (int axis = 0; axis < node->rank; axis++) {
    index = sf_add_scaled(e, index, linear_part(e, position->axes[axis]), location.strides[axis]);
    int term = sf_affine_of(e, position->axes[axis])->term;
    if (!term) continue;
    int pitch = sf_scalar_number(e, (sf_scalar_source){.size = location.strides[axis]});
    term = sf_apply_terms(e, SF_OP_MUL, term, scalar_term(e, pitch));
    *out_offset = *out_offset ? sf_apply_terms(e, SF_OP_ADD, *out_offset, term) : term;
    form.pitches |= 1ULL << pitch;
    form.is_indirect = true;
  }
  return add_form(e, form, location.buffer, index);
}
