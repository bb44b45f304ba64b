/* twin_loads.c: an epilogue's two loads under opposite masks, as for the halves of a cat, become
 * one from either place. Work that both halves do alike is then done once. */
#include "kernel/classes/tiles.h"
#include "lower/lowering.h"

static sf_access unmasked_access(sf_lowering *l, const sf_point *point, int id) {
  return sf_form_access(l, point, sf_term_of(l->s->kernel, id)->ref, 0, 0, l->tested_roots[id]);
}

static int origin_of(sf_lowering *l, int id) {
  sf_argument origin = {.kind = SF_ARG_ORIGIN, .ref = sf_term_of(l->s->kernel, id)->ref};
  return sf_ir_argument(l->ir, SF_INT64, origin);
}

int sf_load_with_twin(sf_lowering *l, sf_point *point, int id) {
  sf_ir *ir = l->ir;
  int twin = ir->tiling && ir->is_cuda ? sf_twin_load(l->s->kernel, id) : 0;
  if (!twin) return 0;
  int first = (int)sf_min(id, twin), second = (int)sf_max(id, twin);
  int is_first = sf_term_at(l, point, sf_term_of(l->s->kernel, first)->operands[1]);
  sf_access a = unmasked_access(l, point, first), b = unmasked_access(l, point, second);
  if (sf_is_vector(ir, is_first) || a.offset.shape != SF_ALIGNED_RAMP ||
      b.offset.shape != SF_ALIGNED_RAMP || memcmp(&a.validity, &b.validity, sizeof a.validity) != 0)
    return 0;
  if (a.is_shared) {
    a.base = sf_ir_select(ir, is_first, a.base, b.base);
  } else {
    int apart = sf_ir_op(ir, SF_OP_SUB, origin_of(l, second), origin_of(l, first));
    int own = sf_ir_cast(ir, sf_ir_select(ir, is_first, a.offset.value, b.offset.value), SF_INT64);
    int zero = sf_ir_constant(ir, SF_INT64, (sf_scalar){0});
    a.offset.value = sf_ir_op(ir, SF_OP_ADD, own, sf_ir_select(ir, is_first, zero, apart));
  }
  return sf_emit_load(l, a, 0);
}
