/* Asking the cache for memory before it is needed. */
#include "lower/lowering.h"

static bool is_wanted(const sf_stage *stage, const sf_form *form) {
  return (form->use == SF_FORM_LOAD && stage->prefetches_loads) ||
         (form->use == SF_FORM_STORE && stage->prefetches_stores);
}

static void prefetch(sf_lowering *l, int form, int offset) {
  sf_argument address = {.kind = SF_ARG_ADDRESS, .ref = form};
  sf_ir_here(l->ir,
             (sf_instruction){.code = SF_IR_PREFETCH,
                              .dtype = l->s->kernel->forms.items[form].dtype,
                              .operands = {sf_ir_argument(l->ir, SF_INT64, address), offset}});
}

static int multiply_add(sf_ir *ir, int a, int b, int c) {
  return sf_ir_op(ir, SF_OP_ADD, sf_ir_op(ir, SF_OP_MUL, a, b), c);
}

/* The stage's last loop, if that is the inner half of the first dimension and the stage looks ahead
 * along it; otherwise -1. */
static int plane_loop(const sf_schedule *s, const sf_stage *stage) {
  int position = stage->nest.count - 1 - sf_ends_in(s, stage, SF_VECTOR);
  if (position < 0 || stage->ahead_dimension || s->class->count == 1 || s->kernel->reduces)
    return -1;
  const sf_axis *axis = sf_axis_of(s, stage->nest.axes[position]);
  return axis->origin == SF_AXIS_INNER && !axis->parent ? stage->nest.axes[position] : -1;
}

static bool rereads(const sf_kernel *kernel) {
  for (int form = 0; form < kernel->forms.count; form++)
    if (kernel->forms.items[form].rereads) return true;
  return false;
}

/* A loop over planes hops about in a group of them. The processor's own prefetcher joins in only if
 * a later group is asked for in the order of memory. */
static void sweep_planes(sf_lowering *l, const sf_point *point, const sf_stage *stage, int planes,
                         int form) {
  enum { FRACTION_BITS = 16 };
  sf_ir *ir = l->ir;
  int done = sf_ir_index(ir, 0), all = sf_ir_index(ir, 1), bits = sf_ir_index(ir, FRACTION_BITS);
  for (int i = 0; i < stage->nest.count; i++) {
    const sf_axis *axis = sf_axis_of(l->s, stage->nest.axes[i]);
    if (axis->roots & 1 || axis->parallel == SF_VECTOR) continue;
    int extent = sf_size_at(l, axis->extent);
    done = multiply_add(ir, done, extent, sf_index_at(l, point, stage->nest.axes[i]).value);
    all = sf_ir_op(ir, SF_OP_MUL, all, extent);
  }
  int stride = sf_stride_at(l, form, 0), group = sf_size_at(l, sf_axis_of(l->s, planes)->extent);
  int step = sf_ir_op(ir, SF_OP_DIV, sf_ir_op(ir, SF_OP_SHIFT_LEFT, stride, bits), all);
  done = sf_ir_op(ir, SF_OP_SHIFT_RIGHT,
                  sf_ir_op(ir, SF_OP_MUL, done, sf_ir_op(ir, SF_OP_MUL, step, group)), bits);
  int first =
      multiply_add(ir, sf_index_at(l, point, planes - 1).value, group, sf_size_at(l, stage->ahead));
  step = sf_ir_op(ir, SF_OP_SHIFT_RIGHT, step, bits);
  int offset = multiply_add(ir, sf_index_at(l, point, planes).value, step,
                            multiply_add(ir, first, stride, done));
  prefetch(l, form, offset);
  /* Several loads of one tensor may take more than a cache line of it at a step. */
  if (l->s->kernel->forms.items[form].use == SF_FORM_LOAD && rereads(l->s->kernel))
    prefetch(
        l, form,
        sf_ir_op(ir, SF_OP_ADD, offset, sf_ir_op(ir, SF_OP_SHIFT_RIGHT, step, sf_ir_index(ir, 1))));
}

/* What the first lane of a cached load will read, if the dimension goes on that far. */
static void prefetch_on_gpu(sf_lowering *l, sf_point *point, const sf_stage *stage) {
  sf_ir *ir = l->ir;
  int along = stage->ahead_dimension, distance = sf_size_at(l, stage->ahead);
  sf_index index = point->places[along].index;
  sf_access access = sf_load_access(l, point, stage->term);
  if (!index.value || index.shape != SF_UNIFORM) return;
  int stride = sf_stride_at(l, sf_term_of(l->s->kernel, stage->term)->ref, along);
  int offset = sf_lone_lane(ir, access.offset.value, 0);
  sf_dtype type = sf_type_of(ir, offset);
  int step =
      sf_ir_apply(ir, SF_OP_MUL,
                  (int[]){sf_ir_cast(ir, distance, type), sf_ir_cast(ir, stride, type), 0}, false);
  int end = sf_ir_op(ir, SF_OP_SUB, sf_size_at(l, sf_axis_of(l->s, along)->extent), distance);
  int live = sf_ir_both(ir, sf_ir_op(ir, SF_OP_LT, index.value, end), access.validity.whole);
  sf_ir_pure(
      ir, (sf_instruction){.code = SF_IR_PREFETCH,
                           .dtype = access.dtype,
                           .operands = {access.base, sf_ir_op(ir, SF_OP_ADD, offset, step), live}});
}

void sf_prefetch_ahead(sf_lowering *l, sf_point *point, const sf_stage *stage) {
  const sf_schedule *s = l->s;
  if (l->ir->is_cuda) {
    prefetch_on_gpu(l, point, stage);
    return;
  }
  int planes = plane_loop(s, stage);
  for (int form = 0; form < s->kernel->forms.count; form++) {
    const sf_form *own = &s->kernel->forms.items[form];
    uint32_t moves = s->class->forms[form].moves;
    if (!is_wanted(stage, own)) continue;
    if (planes >= 0 && moves & 1 && !own->rereads) sweep_planes(l, point, stage, planes, form);
    if (planes >= 0 || own->is_indirect || moves != (1U << s->class->count) - 1) continue;
    sf_index offset = sf_offset_at(l, point, form, ~0U);
    if (offset.shape == SF_UNIFORM || offset.shape == SF_SCATTERED) continue;
    prefetch(l, form,
             multiply_add(l->ir, sf_size_at(l, stage->ahead),
                          sf_stride_at(l, form, stage->ahead_dimension), offset.value));
  }
}

/* The offset that a load looks up, some rows later. */
static int later_offset(sf_lowering *l, const sf_point *point, int offset) {
  enum { ROWS_AHEAD = 8 };
  sf_ir *ir = l->ir;
  int rows = l->s->class->count - 2;
  sf_point *later = sf_block_point(l, &(sf_nest){0}, 0);
  for (int d = 0; d <= rows; d++) later->places[d].index = sf_index_at(l, point, d);
  int *row = &later->places[rows].index.value;
  int last =
      sf_ir_op(ir, SF_OP_SUB, sf_size_at(l, sf_axis_of(l->s, rows)->extent), sf_ir_index(ir, 1));
  *row =
      sf_ir_op(ir, SF_OP_MINIMUM, sf_ir_op(ir, SF_OP_ADD, *row, sf_ir_index(ir, ROWS_AHEAD)), last);
  return sf_term_at(l, later, offset);
}

/* Whether a load takes whole rows from places that a tensor gives, as an embedding does. */
static bool looks_up_rows(const sf_schedule *s, const sf_term *load) {
  uint32_t roots = s->term_roots[load->operands[0]];
  return s->class->count > 1 && roots >> (s->class->count - 2) == 1 &&
         !sf_term_of(s->kernel, load->operands[0])->is_coordinate &&
         s->class->forms[load->ref].unit && s->class->scheduler == SF_SCHEDULER_POINTWISE;
}

void sf_prefetch_loads(sf_lowering *l, const sf_point *point, const sf_stage *stage) {
  if (l->ir->is_cuda) return;
  sf_ir *ir = l->ir;
  const sf_schedule *s = l->s;
  int last = s->class->count - 1;
  if (!stage->prefetches_loads || stage->ahead_dimension != last) return;
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    if (term->kind != SF_TERM_LOAD || !point->terms[id]) continue;
    sf_instruction load = *sf_instruction_of(ir, point->terms[id]);
    if (load.code == SF_IR_LOAD_WINDOW) {
      int step = s->class->forms[term->ref].moves >> last ? sf_stride_at(l, term->ref, last)
                                                          : sf_ir_index(ir, 1);
      prefetch(l, term->ref, multiply_add(ir, sf_size_at(l, stage->ahead), step, load.operands[1]));
    } else if (load.ref & SF_CONTIGUOUS && looks_up_rows(s, term)) {
      int column = sf_offset_at(l, point, term->ref, ~0U).value;
      prefetch(l, term->ref,
               sf_ir_op(ir, SF_OP_ADD, column, later_offset(l, point, term->operands[0])));
    }
  }
}
