/* The loop IR as C with vector types. */
#include "codegen/render.h"

#include "codegen/prelude.h"

static const char *vector_of(sf_renderer *r, int id) {
  if (sf_is_vector(r->ir, id)) return sf_name_of(r, id);
  return SF_SAY(r, "sf_splat_v%s(%s)", sf_type_name(r, id), sf_name_of(r, id));
}

/* Offsets are worked out again as scalars, which is cheaper than taking a vector apart. */
static const char *lane_of(sf_renderer *r, int id, const char *lane, int depth) {
  enum { DEEPEST = 4 };
  const sf_instruction *at = sf_instruction_of(r->ir, id);
  if (!at->is_vector) return sf_name_of(r, id);
  if (at->code == SF_IR_LANE_NUMBERS) return lane;
  if (at->code == SF_IR_APPLY && at->dtype == SF_INT64 && depth < DEEPEST &&
      (at->op == SF_OP_ADD || at->op == SF_OP_MUL))
    return SF_SAY(r, "(%s %c %s)", lane_of(r, at->operands[0], lane, depth + 1),
                  at->op == SF_OP_ADD ? '+' : '*', lane_of(r, at->operands[1], lane, depth + 1));
  return SF_SAY(r, "%st%d[%s]", at->dtype == SF_BOOL ? "-" : "", id, lane);
}

static const char *lane_k(sf_renderer *r, int id) { return lane_of(r, id, "k", 0); }

static const char *lane_by_lane(sf_renderer *r, const sf_instruction *at, int mask) {
  sf_text lanes = {.arena = r->text->arena};
  for (int k = 0; k < r->ir->lanes; k++) {
    const char *lane = SF_SAY(r, "%d", k);
    if (mask) sf_text_add(&lanes, "!t%d[%d] ? 0 : ", mask, k);
    sf_text_add(&lanes, "%s[%s], ", sf_pointer_text(r, at), lane_of(r, at->operands[1], lane, 0));
  }
  return SF_SAY(r, "(v%s){%s}%s", sf_dtype_short_name(at->dtype), lanes.chars,
                at->dtype == SF_BOOL ? " != 0" : "");
}

/* Most vectors have every lane, and then one branch does for all. */
static const char *gathered(sf_renderer *r, const sf_instruction *at) {
  int mask = at->operands[2];
  const char *whole = lane_by_lane(r, at, 0);
  return mask ? SF_SAY(r, "__builtin_expect(sf_any(~t%d), 0) ? %s : %s", mask,
                       lane_by_lane(r, at, mask), whole)
              : whole;
}

/* A load or store of neighbouring elements; `value` is a store's, after a comma. */
static const char *moved(sf_renderer *r, const sf_instruction *at, const char *verb,
                         const char *value) {
  int live = at->operands[2];
  return SF_SAY(r, "sf_%s%s_v%s(%s + %s%s%s)", verb, live ? "_masked" : "",
                sf_dtype_short_name(at->dtype), sf_pointer_text(r, at),
                sf_name_of(r, at->operands[1]), value, live ? SF_SAY(r, ", t%d", live) : "");
}

static const char *vector_value(sf_renderer *r, const sf_instruction *at) {
  const int *operands = at->operands;
  const char *type = sf_dtype_short_name(at->dtype);
  switch (at->code) {
  case SF_IR_LANE_NUMBERS: return SF_SAY(r, "sf_lane_numbers_v%s()", type);
  case SF_IR_SPLAT: return vector_of(r, operands[0]);
  case SF_IR_SWAP_LANES:
    if (operands[1]) return SF_SAY(r, "sf_look_up_v%s(t%d, t%d)", type, operands[0], operands[1]);
    return SF_SAY(r, "sf_swap_lanes_v%s(t%d, %d)", type, operands[0], at->ref);
  case SF_IR_LANE_RANGE: return sf_call_text(r, "sf_lane_range", at, sf_name_of);
  case SF_IR_READ: return SF_SAY(r, "t%d[%s]", operands[0], sf_name_of(r, operands[1]));
  case SF_IR_LOAD: return at->ref & SF_CONTIGUOUS ? moved(r, at, "load", "") : gathered(r, at);
  case SF_IR_LOAD_WINDOW:
    return SF_SAY(r, "sf_load_window_v%s(%s + %s, t%d, t%d, t%d)", type, sf_pointer_text(r, at),
                  sf_name_of(r, operands[1]), operands[2], operands[3], operands[4]);
  case SF_IR_DIVIDE: return sf_call_text(r, sf_function_name(r, at, "v"), at, sf_name_of);
  default: return sf_call_text(r, sf_function_name(r, at, "v"), at, vector_of);
  }
}

static void render_store(sf_renderer *r, const sf_instruction *at) {
  const int *operands = at->operands;
  if (at->ref & SF_CONTIGUOUS && at->op == SF_OP_COPY) {
    sf_line(r, "%s;", moved(r, at, "store", SF_SAY(r, ", t%d", operands[3])));
    return;
  }
  const char *type = sf_dtype_short_name(at->dtype), *op = sf_op_describe(at->op)->name;
  const char *place = SF_SAY(r, "%s[%s%s]", sf_pointer_text(r, at), lane_k(r, operands[1]),
                             at->ref & SF_CONTIGUOUS ? " + k" : "");
  const char *value = lane_k(r, operands[3]);
  if (at->op != SF_OP_COPY && sf_is_narrow_float(at->dtype))
    value = SF_SAY(r, "sf_%s_from_f32(sf_%s_f32(sf_f32_from_%s(%s), sf_f32_from_%s(%s)))", type, op,
                   type, place, type, value);
  else if (at->op != SF_OP_COPY)
    value = SF_SAY(r, "sf_%s_%s(%s, %s)", op, type, place, value);
  sf_line(r, "%s%s%s = %s;", at->is_vector ? "SF_EACH_LANE " : "",
          operands[2] ? SF_SAY(r, "if (%s) ", lane_k(r, operands[2])) : "", place, value);
}

static void render_variable(sf_renderer *r, int id, const sf_instruction *at) {
  const char *type = SF_SAY(r, "%s%s", at->is_vector ? "v" : "", sf_type_name(r, id));
  if (at->operands[0])
    sf_line(r, "%s *const t%d = (%s *)(scratch + %s);", type, id, type,
            sf_name_of(r, at->operands[0]));
  else
    sf_line(r, "%s t%d[%d];", type, id, at->ref);
}

/* Being volatile keeps GCC from vectorising such loads, in which versions without the fix for its
 * bug 114375 drop the order of the lanes. */
static void render_guarded_load(sf_renderer *r, int id, const sf_instruction *at) {
  const char *type = sf_type_name(r, id);
  sf_line(r, "const %s t%d = %s ? ((volatile %s *)%s)[%s] : 0;", type, id,
          sf_name_of(r, at->operands[2]), type, sf_pointer_text(r, at),
          sf_name_of(r, at->operands[1]));
}

static bool render_instruction(sf_renderer *r, int id, const sf_instruction *at) {
  const char *type = sf_type_name(r, id);
  if (at->code == SF_IR_STORE)
    render_store(r, at);
  else if (at->code == SF_IR_YIELD)
    sf_line(r, "((v%s *)out)[%d] = t%d;", type, at->ref, at->operands[0]);
  else if (at->code == SF_IR_PREFETCH)
    sf_line(r, "__builtin_prefetch(%s + %s);", sf_pointer_text(r, at),
            sf_name_of(r, at->operands[1]));
  else if (at->code == SF_IR_LOAD && !at->is_vector && at->operands[2])
    render_guarded_load(r, id, at);
  else if (at->code == SF_IR_VARIABLE)
    render_variable(r, id, at);
  else if (at->code == SF_IR_LANE)
    sf_line(r, "const %s t%d = %s;", type, id,
            lane_of(r, at->operands[0], SF_SAY(r, "%d", at->ref), 0));
  else if (at->code == SF_IR_ANY_LANE)
    sf_line(r, "const b8 t%d = sf_any(t%d);", id, at->operands[0]);
  else if (!at->is_vector || at->code == SF_IR_WRITE)
    return false;
  else if (at->code == SF_IR_FAULT)
    sf_render_fault(r, at, SF_SAY(r, "if (sf_any(t%d)) SF_EACH_LANE ", at->operands[1]), lane_k);
  else
    sf_line(r, "const v%s t%d = %s;", type, id, vector_value(r, at));
  return true;
}

static void render_entry(sf_renderer *r, const char *name) {
  sf_line(r,
          "SF_KERNEL void %s(const void *params, i64 first_block, i64 end_block, char *scratch) {",
          name);
  r->depth++;
  sf_line(r, "const %s_params p = *(const %s_params *)params;", name, name);
  sf_line(r, "for (i64 block = first_block; block < end_block; block++) {");
  sf_render_body(r);
  sf_line(r, "}");
  r->depth--;
  sf_line(r, "}");
}

static void render_function(sf_renderer *r) {
  if (r->ir->is_prologue)
    sf_line(r, "SF_INLINE void sf_unpack_run(const sf_unpack_params *params, i64 block, i64 "
               "segment, i64 thread, void *out) {");
  else
    sf_line(r, "SF_OUTLINE void sf_finish_tile(const sf_finish_params *params, i64 block, i64 "
               "tile, char *scratch) {");
  sf_line(r, "  const __typeof__(*params) p = *params;");
  sf_render_body(r);
  sf_line(r, "}");
}

const sf_dialect sf_cpu_dialect = {"scratch",          {"", "_Pragma(\"GCC unroll 16\") ", ""},
                                   sf_add_cpu_prelude, render_entry,
                                   render_function,    render_instruction};
