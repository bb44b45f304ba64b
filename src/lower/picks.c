/* picks.c: an epilogue that picks one element of each row, as a loss picks its target's score.
 *
 * That is a maximum over the row, of minus infinity in all places but one. A maximum may take an
 * element many times, so each vector can bring the one that the whole tile has, which is loaded
 * once. */
#include "lower/lowering.h"

#include <math.h>

static bool applies(const sf_term *term, sf_op op) {
  return term->kind == SF_TERM_APPLY && term->op == op;
}

/* Whether a term counts the columns, and nothing else. */
static bool is_column_number(const sf_lowering *l, const sf_term *term) {
  const sf_class *class = l->s->class;
  uint32_t last = 1U << (class->count - 1);
  return term->kind == SF_TERM_FORM && class->count - class->first_column == 1 &&
         class->forms[term->ref].moves == last && class->forms[term->ref].unit == last;
}

static int wide_index(sf_ir *ir, int index) { return sf_ir_cast(ir, index, SF_INT64); }

int sf_pick_from_tile(sf_lowering *l, sf_point *point, int stage) {
  const sf_kernel *kernel = l->s->kernel;
  const sf_reducer *reducer = sf_reducer_at(l, stage);
  sf_ir *ir = l->ir;
  if (!ir->tiling || !ir->is_cuda || l->s->class->inner_level != SF_REDUCED ||
      reducer->part_count > 1 || reducer->identities[0] != SF_OP_MAXIMUM)
    return 0;
  const sf_term *choice = sf_term_of(kernel, reducer->inputs[0]);
  const sf_term *test = sf_term_of(kernel, choice->operands[0]);
  const sf_term *element = sf_term_of(kernel, choice->operands[1]);
  const sf_term *other = sf_term_of(kernel, choice->operands[2]);
  const sf_term *place = sf_term_of(kernel, test->operands[0]);
  if (applies(element, SF_OP_CAST)) element = sf_term_of(kernel, element->operands[0]);
  if (!applies(choice, SF_OP_SELECT) || !sf_is_float(choice->dtype) || !applies(test, SF_OP_EQ) ||
      !is_column_number(l, place) ||
      sf_term_of(kernel, test->operands[1])->axes & kernel->reduced || !sf_is_plain_load(element) ||
      kernel->forms.items[element->ref].use != SF_FORM_TILE || other->kind != SF_TERM_CONSTANT ||
      other->constant.real != -INFINITY)
    return 0;

  const sf_axis *tiles = sf_axis_of(l->s, l->tile_columns - 1);
  int width = sf_ir_index(ir, ir->tiling->columns), first = sf_ir_index(ir, 0);
  if (!tiles->is_single)
    first = sf_ir_op(ir, SF_OP_MUL, sf_index_at(l, point, l->tile_columns - 1).value, width);
  int left = sf_ir_op(ir, SF_OP_SUB, sf_size_at(l, sf_axis_of(l->s, tiles->parent)->extent), first);
  int origin =
      sf_ir_argument(ir, ir->index, (sf_argument){.kind = SF_ARG_ORIGIN, .ref = place->ref});
  int start = wide_index(ir, sf_ir_op(ir, SF_OP_ADD, origin, first));
  int column =
      sf_ir_apply(ir, SF_OP_SUB, (int[]){sf_term_at(l, point, test->operands[1]), start, 0}, false);
  int is_here = sf_ir_both(ir, sf_ir_op(ir, SF_OP_LE, wide_index(ir, sf_ir_index(ir, 0)), column),
                           sf_ir_both(ir, sf_ir_op(ir, SF_OP_LT, column, wide_index(ir, width)),
                                      sf_ir_op(ir, SF_OP_LT, column, wide_index(ir, left))));
  column = sf_ir_select(ir, is_here, sf_ir_cast(ir, column, ir->index), sf_ir_index(ir, 0));
  sf_access access = sf_form_access(l, point, element->ref, 0, 0, 0);
  access.offset =
      sf_nested_index(l, sf_index_at(l, point, l->tile_rows), sf_sym_int(l->env, ir->tiling->pitch),
                      (sf_index){column, SF_UNIFORM});
  int picked = sf_ir_cast(ir, sf_emit_load(l, access, 0), choice->dtype);
  return sf_ir_select(ir, is_here, sf_ir_cast(ir, picked, l->storages[stage].dtypes[0]),
                      sf_identity_state(l, stage).parts[0]);
}
