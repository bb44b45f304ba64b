/* The loop IR as CUDA. A vector is an array that is filled lane by lane, with `k` for the lane; one
 * of halves is an array of packed pairs. */
#include "codegen/render.h"

#include "embedded.h"

#include "codegen/prelude.h"

enum { WORD_BYTES = 4, SHIFTED_PIECE = 8 };

static const char *lane_of(sf_renderer *r, int id, const char *lane) {
  if (!sf_is_vector(r->ir, id)) return sf_name_of(r, id);
  if (!sf_is_half(sf_type_of(r->ir, id))) return SF_SAY(r, "t%d[%s]", id, lane);
  return SF_SAY(r, "sf_unpack_%s(t%d, %s)", sf_type_name(r, id), id, lane);
}

static const char *lane_k(sf_renderer *r, int id) { return lane_of(r, id, "k"); }

static const char *pair_k(sf_renderer *r, int id) {
  return sf_is_vector(r->ir, id) ? SF_SAY(r, "t%d[k]", id)
                                 : SF_SAY(r, "sf_twice(%s)", sf_name_of(r, id));
}

static const char *live_of(sf_renderer *r, const sf_instruction *at) {
  if (at->operands[2]) return sf_name_of(r, at->operands[2]);
  return SF_SAY(r, "%d", at->is_vector ? (1 << r->ir->lanes) - 1 : 1);
}

static const char *is_lane_live(sf_renderer *r, const sf_instruction *at) {
  const sf_instruction *set = sf_instruction_of(r->ir, at->operands[2]);
  if (at->is_vector && set->code == SF_IR_LANE_SET && !sf_is_vector(r->ir, set->operands[0]))
    return sf_name_of(r, set->operands[0]);
  return at->is_vector ? SF_SAY(r, "%s >> k & 1", live_of(r, at)) : live_of(r, at);
}

static const char *first_address(sf_renderer *r, const sf_instruction *at) {
  return SF_SAY(r, "%s + %s", sf_pointer_text(r, at), sf_name_of(r, at->operands[1]));
}

static const char *lane_address(sf_renderer *r, const sf_instruction *at) {
  if (at->ref & SF_CONTIGUOUS) return SF_SAY(r, "%s + k", first_address(r, at));
  return SF_SAY(r, "%s + %s", sf_pointer_text(r, at), lane_k(r, at->operands[1]));
}

/* The launch before may still be writing it when this one starts, so it is not read-only. */
static bool is_scratch(const sf_renderer *r, const sf_instruction *at) {
  const sf_instruction *base = sf_instruction_of(r->ir, at->operands[0]);
  return !(at->ref & SF_IN_SHARED) && base->code == SF_IR_ARGUMENT &&
         r->ir->arguments.items[base->ref].kind == SF_ARG_SCRATCH;
}

/* For a float32 `x op 0.5`: x. Otherwise none. */
static int beside_half(const sf_renderer *r, const sf_instruction *at, sf_op op) {
  const sf_instruction *right = sf_instruction_of(r->ir, at->operands[1]);
  bool is_so = at->code == SF_IR_APPLY && at->op == op && at->dtype == SF_FLOAT32 &&
               right->code == SF_IR_CONSTANT && right->constant.real == 0.5;
  return is_so ? at->operands[0] : 0;
}

/* For erf(x) * 0.5 + 0.5, with the fast erf: x. Otherwise none. */
static int under_raised_erf(const sf_renderer *r, const sf_instruction *at) {
  const sf_instruction *halved = sf_instruction_of(r->ir, beside_half(r, at, SF_OP_ADD));
  const sf_instruction *erf = sf_instruction_of(r->ir, beside_half(r, halved, SF_OP_MUL));
  return erf->code == SF_IR_APPLY && erf->op == SF_OP_ERF && erf->ref ? erf->operands[0] : 0;
}

static const char *element_value(sf_renderer *r, const sf_instruction *at) {
  const int *operands = at->operands;
  const char *type = sf_dtype_short_name(at->dtype);
  switch (at->code) {
  case SF_IR_LANE_NUMBERS: return "k";
  case SF_IR_RANDOM_WORDS:
    return SF_SAY(r, "sf_random_word(%s, ((u64)%s >> 2) + k / 4, k %% 4)",
                  sf_name_of(r, operands[0]), sf_name_of(r, operands[1]));
  case SF_IR_SPLAT: return sf_name_of(r, operands[0]);
  case SF_IR_LANE_MASK: return SF_SAY(r, "%s >> k & 1", sf_name_of(r, operands[0]));
  case SF_IR_SHUFFLE:
    if (operands[1])
      return SF_SAY(r, "sf_shuffle_from_%s(%s, %s)", type, lane_k(r, operands[0]),
                    sf_name_of(r, operands[1]));
    return SF_SAY(r, "sf_shuffle_xor_%s(%s, %d)", type, lane_k(r, operands[0]), at->ref);
  case SF_IR_LOAD:
    if (at->ref & SF_IN_SHARED)
      return SF_SAY(r, "%s ? *(%s) : 0", is_lane_live(r, at), lane_address(r, at));
    if (is_scratch(r, at))
      return SF_SAY(r, "*(%s ? %s : %s)", is_lane_live(r, at), lane_address(r, at),
                    sf_pointer_text(r, at));
    return SF_SAY(r, "sf_read_%s(%s, %s)", type, lane_address(r, at), is_lane_live(r, at));
  default: break;
  }
  if (at->op == SF_OP_CAST && sf_type_of(r->ir, operands[0]) == SF_BFLOAT16 && at->is_vector)
    return SF_SAY(r, "sf_widen_bf16(t%d, k)", operands[0]);
  if (under_raised_erf(r, at))
    return SF_SAY(r, "sf_fast_raised_erf_f32(%s)", lane_k(r, under_raised_erf(r, at)));
  return sf_call_text(r, sf_function_name(r, at, ""), at, lane_k);
}

/* The registers of a vector. */
static const char *register_type(sf_dtype dtype) {
  return sf_is_half(dtype) ? "u32" : sf_dtype_short_name(dtype);
}

static int register_count(const sf_renderer *r, sf_dtype dtype) {
  return sf_is_half(dtype) ? r->ir->lanes / 2 : r->ir->lanes;
}

static void define_registers(sf_renderer *r, int id, sf_dtype dtype, const char *value) {
  int count = register_count(r, dtype);
  sf_line(r, "%s t%d[%d]; SF_EACH(%d) t%d[k] = %s;", register_type(dtype), id, count, count, id,
          value);
}

static void define_lanes(sf_renderer *r, int id, sf_dtype dtype, const char *value) {
  if (sf_is_half(dtype))
    sf_line(r, "u32 t%d[%d] = {0}; SF_EACH(%d) sf_pack_in_%s(t%d, k, %s);", id, r->ir->lanes / 2,
            r->ir->lanes, sf_dtype_short_name(dtype), id, value);
  else
    define_registers(r, id, dtype, value);
}

static int vector_bytes(const sf_renderer *r, const sf_instruction *at) {
  return sf_dtype_bytes(at->dtype) * r->ir->lanes;
}

static int word_count(const sf_renderer *r, const sf_instruction *at) {
  return (int)sf_ceildiv(vector_bytes(r, at), WORD_BYTES);
}

static bool is_staged(const sf_renderer *r, const sf_instruction *at) {
  return r->ir->is_prologue &&
         r->ir->arguments.items[sf_instruction_of(r->ir, at->operands[0])->ref].ref ==
             r->ir->staged_form;
}

/* The helper that loads a whole vector; NULL to go lane by lane. */
static const char *wide_loader(const sf_renderer *r, const sf_instruction *at) {
  if (is_scratch(r, at)) return at->ref & SF_ALIGNED ? "sf_load_shared" : NULL;
  if (is_staged(r, at)) return "SF_LOAD_RUN";
  if (at->ref & SF_ALIGNED) return at->ref & SF_IN_SHARED ? "sf_load_shared" : "sf_load_aligned";
  bool can_shift = at->ref == SF_CONTIGUOUS && vector_bytes(r, at) >= SHIFTED_PIECE;
  return can_shift ? "sf_load_shifted" : NULL;
}

static void render_wide_load(sf_renderer *r, int id, const sf_instruction *at) {
  char words = sf_is_half(at->dtype) ? 't' : 'w';
  const char *place = at->ref & SF_ALIGNED
                          ? first_address(r, at)
                          : SF_SAY(r, "%s, %s, %s", sf_name_of(r, at->operands[0]),
                                   sf_name_of(r, at->operands[1]), sf_name_of(r, at->operands[3]));
  sf_line(r, "u32 %c%d[%d]; %s(%c%d, %s, %d, %d, %s);", words, id, word_count(r, at),
          wide_loader(r, at), words, id, place, sf_dtype_bytes(at->dtype), r->ir->lanes,
          live_of(r, at));
  if (!sf_is_half(at->dtype))
    define_registers(r, id, at->dtype, SF_SAY(r, "sf_unpack_%s(w%d, k)", sf_type_name(r, id), id));
}

/* Whether it widens 8-bit floats that are still in the words that they were loaded as. */
static bool widens_loaded_bytes(const sf_renderer *r, const sf_instruction *at) {
  const sf_instruction *from = sf_instruction_of(r->ir, at->operands[0]);
  return at->code == SF_IR_APPLY && at->op == SF_OP_CAST && sf_is_float8(from->dtype) &&
         from->code == SF_IR_LOAD && wide_loader(r, from);
}

/* Whether it chooses halves by a condition from outside its loop, which can be kept as bits. */
static bool blends_pairs(const sf_renderer *r, const sf_instruction *at) {
  return at->op == SF_OP_SELECT && sf_is_half(at->dtype) && !r->ir->tiling &&
         sf_instruction_of(r->ir, at->operands[0])->scope < at->scope;
}

/* The set of lanes that a condition was made from; or none. */
static int set_of_mask(const sf_renderer *r, int condition) {
  const sf_instruction *at = sf_instruction_of(r->ir, condition);
  return at->code == SF_IR_LANE_MASK ? at->operands[0] : 0;
}

/* The vector of 32-bit words whose low halves it takes; or none. */
static int words_of_halves(const sf_renderer *r, const sf_instruction *at) {
  const sf_instruction *cut = sf_instruction_of(r->ir, at->operands[0]);
  bool cuts = at->op == SF_OP_BITCAST && sf_is_half(at->dtype) && cut->code == SF_IR_APPLY &&
              cut->op == SF_OP_CAST && sf_type_of(r->ir, cut->operands[0]) == SF_INT32;
  return cuts ? cut->operands[0] : 0;
}

/* The compiler would take two instructions for each pair. */
static const char *picked_halves(sf_renderer *r, int words) {
  const sf_instruction *at = sf_instruction_of(r->ir, words);
  const sf_instruction *bits = sf_instruction_of(r->ir, at->operands[1]);
  bool is_high = at->code == SF_IR_APPLY && at->op == SF_OP_SHIFT_RIGHT &&
                 bits->code == SF_IR_CONSTANT && bits->constant.integer == 16;
  if (is_high) words = at->operands[0];
  return SF_SAY(r, "sf_pick_halves(t%d[2 * k], t%d[2 * k + 1], %d)", words, words, is_high);
}

static const char *field_text(sf_renderer *r, const sf_instruction *field) {
  const int *operands = field->operands;
  return SF_SAY(r, "w%d, SF_PAIR_BYTES(k, %d), %s, %s, %s, %d", operands[0],
                sf_dtype_bytes(sf_type_of(r->ir, operands[0])), sf_name_of(r, operands[1]),
                sf_name_of(r, operands[2]), sf_name_of(r, operands[3]), field->ref);
}

/* For a product that sf_scaled_field can give: which operand is the field. Otherwise -1. */
static int scaled_field_of(const sf_ir *ir, const sf_instruction *at) {
  if (at->code != SF_IR_APPLY || at->op != SF_OP_MUL || at->dtype != SF_BFLOAT16) return -1;
  int side = sf_is_vector(ir, at->operands[1]);
  const sf_instruction *field = sf_instruction_of(ir, at->operands[side]);
  if (field->code != SF_IR_BIT_FIELD || sf_is_vector(ir, at->operands[!side])) return -1;
  int64_t negated_least = -sf_instruction_of(ir, field->operands[3])->constant.integer;
  return negated_least >= 0 && !(negated_least & (negated_least - 1)) ? side : -1;
}

static void render_scaled_field(sf_renderer *r, int id, const sf_instruction *at) {
  int side = scaled_field_of(r->ir, at);
  const char *scale = sf_name_of(r, at->operands[!side]);
  sf_line(r, "has_small_scales &= sf_is_small_scale(%s);", scale);
  define_registers(r, id, at->dtype,
                   SF_SAY(r, "pass == SF_QUICK_PASS ? sf_scaled_field(%s, %s) : %s",
                          field_text(r, sf_instruction_of(r->ir, at->operands[side])), scale,
                          sf_call_text(r, "sf_mul_bf16x2", at, pair_k)));
}

static void render_vector(sf_renderer *r, int id, const sf_instruction *at) {
  const int *operands = at->operands;
  bool is_paired = at->code == SF_IR_APPLY && sf_is_half(at->dtype) && at->op != SF_OP_SELECT &&
                   at->op != SF_OP_BITCAST;
  if (at->code == SF_IR_VARIABLE)
    sf_line(r, "%s t%d[%d][%d];", register_type(at->dtype), id, at->ref,
            register_count(r, at->dtype));
  else if (at->code == SF_IR_WRITE)
    sf_line(r, "SF_EACH(%d) t%d[%s][k] = t%d[k];", register_count(r, at->dtype), operands[0],
            sf_name_of(r, operands[1]), operands[2]);
  else if (at->code == SF_IR_READ)
    define_registers(r, id, at->dtype,
                     SF_SAY(r, "t%d[%s][k]", operands[0], sf_name_of(r, operands[1])));
  else if (at->code == SF_IR_YIELD)
    sf_line(r, "SF_EACH(%d) out[%d + k] = t%d[k];", register_count(r, at->dtype),
            at->ref * register_count(r, at->dtype), operands[0]);
  else if (at->code == SF_IR_BIT_FIELD)
    define_registers(r, id, at->dtype,
                     SF_SAY(r, "sf_field_%s(%s)", sf_type_name(r, id), field_text(r, at)));
  else if (scaled_field_of(r->ir, at) >= 0)
    render_scaled_field(r, id, at);
  else if (at->code == SF_IR_FAULT)
    sf_render_fault(r, at, SF_SAY(r, "SF_EACH(%d) ", r->ir->lanes), lane_k);
  else if (at->code == SF_IR_LOAD && wide_loader(r, at))
    render_wide_load(r, id, at);
  else if (at->code == SF_IR_SWAP_LANES)
    define_registers(r, id, at->dtype,
                     SF_SAY(r, "sf_swap_halves(t%d, k, %d)", operands[0], at->ref));
  else if (r->ir->tiling && at->code == SF_IR_APPLY && at->op == SF_OP_TANH && !at->ref &&
           at->dtype == SF_FLOAT32)
    sf_line(r, "f32 t%d[%d]; sf_tanh_lanes(t%d, t%d, %d);", id, r->ir->lanes, id, operands[0],
            r->ir->lanes);
  else if (widens_loaded_bytes(r, at))
    define_registers(r, id, at->dtype,
                     SF_SAY(r, "sf_widen_%s(w%d, k)", sf_type_name(r, operands[0]), operands[0]));
  else if (is_paired && at->op == SF_OP_CAST)
    define_registers(r, id, at->dtype,
                     SF_SAY(r, "sf_pack_%s(t%d[2 * k], t%d[2 * k + 1])", sf_type_name(r, id),
                            operands[0], operands[0]));
  else if (is_paired)
    define_registers(r, id, at->dtype,
                     sf_call_text(r, SF_SAY(r, "%sx2", sf_function_name(r, at, "")), at, pair_k));
  else if (at->op == SF_OP_SELECT && sf_is_half(at->dtype) && !sf_is_vector(r->ir, operands[0]))
    define_registers(r, id, at->dtype,
                     SF_SAY(r, "%s ? %s : %s", sf_name_of(r, operands[0]), pair_k(r, operands[1]),
                            pair_k(r, operands[2])));
  else if (words_of_halves(r, at))
    define_registers(r, id, at->dtype, picked_halves(r, words_of_halves(r, at)));
  else if (blends_pairs(r, at))
    define_registers(r, id, at->dtype,
                     SF_SAY(r, "sf_blend(t%d[2 * k], t%d[2 * k + 1], %s, %s)", operands[0],
                            operands[0], pair_k(r, operands[1]), pair_k(r, operands[2])));
  else if (at->op == SF_OP_SELECT && sf_is_half(at->dtype) && set_of_mask(r, operands[0]))
    define_registers(r, id, at->dtype,
                     SF_SAY(r, "sf_blend_set(%s, k, %s, %s)",
                            sf_name_of(r, set_of_mask(r, operands[0])), pair_k(r, operands[1]),
                            pair_k(r, operands[2])));
  else
    define_lanes(r, id, at->dtype, element_value(r, at));
}

static void render_store(sf_renderer *r, int id, const sf_instruction *at) {
  const char *type = sf_dtype_short_name(at->dtype), *value = lane_k(r, at->operands[3]);
  const char *by_lane = at->op == SF_OP_COPY
                            ? SF_SAY(r, "*(%s) = %s", lane_address(r, at), value)
                            : SF_SAY(r, "sf_atomic_%s_%s(%s, %s)", sf_op_describe(at->op)->name,
                                     type, lane_address(r, at), value);
  if (at->operands[2]) by_lane = SF_SAY(r, "if (%s) %s", is_lane_live(r, at), by_lane);
  if (at->is_vector) by_lane = SF_SAY(r, "SF_EACH(%d) %s", r->ir->lanes, by_lane);
  if (!(at->ref & SF_ALIGNED) || at->op != SF_OP_COPY) {
    sf_line(r, "%s;", by_lane);
    return;
  }
  const char *words = sf_name_of(r, at->operands[3]);
  if (!sf_is_half(at->dtype)) {
    words = SF_SAY(r, "w%d", id);
    sf_line(r, "u32 %s[%d] = {0}; SF_EACH(%d) sf_pack_in_%s(%s, k, %s);", words, word_count(r, at),
            r->ir->lanes, type, words, value);
  }
  sf_line(r, "if (%s == %d) sf_store_%s(%s, %s, %d);", live_of(r, at), (1 << r->ir->lanes) - 1,
          at->ref & SF_IN_SHARED ? "shared" : "aligned", first_address(r, at), words,
          vector_bytes(r, at));
  if (at->operands[2]) sf_line(r, "else if (%s) { %s; }", live_of(r, at), by_lane);
}

static void render_lane_set(sf_renderer *r, int id, int condition) {
  if (sf_is_vector(r->ir, condition))
    sf_line(r, "i32 t%d = 0; SF_EACH(%d) t%d |= (t%d[k] != 0) << k;", id, r->ir->lanes, id,
            condition);
  else
    sf_line(r, "const i32 t%d = %s ? %d : 0;", id, sf_name_of(r, condition),
            (1 << r->ir->lanes) - 1);
}

static const char *lanes_below(sf_renderer *r, int end) {
  const sf_instruction *at = sf_instruction_of(r->ir, end);
  if (at->code == SF_IR_CONSTANT)
    return SF_SAY(r, "%d", (1 << sf_min(sf_max(at->constant.integer, 0), r->ir->lanes)) - 1);
  return SF_SAY(r, "SF_LANES_BELOW(%s, %d)", sf_name_of(r, end), r->ir->lanes);
}

/* Whether it is one of the scalars that a prologue's main loop asks for ahead of the run. */
static bool is_read_ahead(const sf_ir *ir, const sf_instruction *at) {
  return ir->is_prologue && at->code == SF_IR_LOAD && at->is_used && !at->is_vector &&
         sf_dtype_bytes(at->dtype) <= WORD_BYTES;
}

static int scalars_before(const sf_ir *ir, const sf_instruction *end) {
  int count = 0;
  for (const sf_instruction *at = ir->instructions.items; at < end; at++)
    count += is_read_ahead(ir, at);
  return count;
}

/* NULL for the scalars that every target renders alike. */
static const char *scalar_value(sf_renderer *r, const sf_instruction *at) {
  const int *operands = at->operands;
  if (is_read_ahead(r->ir, at))
    return SF_SAY(r, "SF_RUN_SCALAR(%s, %d, %s, %s)", sf_dtype_short_name(at->dtype),
                  scalars_before(r->ir, at), lane_address(r, at), is_lane_live(r, at));
  switch (at->code) {
  case SF_IR_THREAD:
    return r->ir->tiling || r->ir->is_prologue ? "thread"
                                               : SF_SAY(r, "SF_THREAD_%c", 'X' + at->ref);
  case SF_IR_LANE: return lane_of(r, operands[0], SF_SAY(r, "%d", at->ref));
  case SF_IR_LANE_RANGE:
    return SF_SAY(r, "%s & ~%s", lanes_below(r, operands[1]), lanes_below(r, operands[0]));
  case SF_IR_LANE_COUNT: return SF_SAY(r, "sf_count_bits(%s)", sf_name_of(r, operands[0]));
  case SF_IR_ANY_LANE: return SF_SAY(r, "%s != 0", sf_name_of(r, operands[0]));
  case SF_IR_APPLY:
    if (under_raised_erf(r, at)) return element_value(r, at);
    if (at->op != SF_OP_CAST || sf_type_of(r->ir, operands[0]) != SF_BFLOAT16) return NULL;
    return sf_call_text(r, "sf_widen_once_bf16", at, sf_name_of);
  case SF_IR_SHUFFLE:
  case SF_IR_LOAD: return element_value(r, at);
  default: return NULL;
  }
}

static bool render_instruction(sf_renderer *r, int id, const sf_instruction *at) {
  static const char *const syncs[] = {[SF_SYNC_BLOCK] = "sf_barrier",
                                      [SF_SYNC_OPEN_MAILBOXES] = "sf_open_mailboxes",
                                      [SF_SYNC_AWAIT_CLUSTER] = "sf_cluster_wait",
                                      [SF_SYNC_RECEIVE] = "sf_receive",
                                      [SF_SYNC_STAGED] = "sf_wait_for_staged",
                                      [SF_SYNC_ISSUED] = "sf_issue_loads"};
  const char *value = at->is_vector ? NULL : scalar_value(r, at);
  if (value)
    sf_line(r, "const %s t%d = %s;", sf_type_name(r, id), id, value);
  else if (at->code == SF_IR_SYNC)
    sf_line(r, "%s;",
            at->operands[0] ? sf_call_text(r, syncs[at->ref], at, sf_name_of)
                            : SF_SAY(r, "%s()", syncs[at->ref]));
  else if (at->code == SF_IR_SEND)
    sf_line(r, "if (%s) sf_send_%s(%s, %s, %s, %s);", live_of(r, at), sf_type_name(r, id),
            first_address(r, at), sf_name_of(r, at->operands[3]), sf_name_of(r, at->operands[4]),
            sf_name_of(r, at->operands[5]));
  else if (at->code == SF_IR_ADVANCE)
    sf_line(r, "const char *const t%d = sf_as_computed(%s + (i64)%s * %d);", id,
            sf_name_of(r, at->operands[0]), sf_name_of(r, at->operands[1]), at->ref);
  else if (at->code == SF_IR_PREFETCH)
    sf_line(r, "sf_prefetch(%s, %s);", first_address(r, at), live_of(r, at));
  else if (at->code == SF_IR_LANE_SET)
    render_lane_set(r, id, at->operands[0]);
  else if (at->code == SF_IR_STORE)
    render_store(r, id, at);
  else if (at->code == SF_IR_STAGE)
    sf_line(r, "if (%s) sf_stage((%s *)(SF_SHARED_MEMORY + %s) + %s, %s);", live_of(r, at),
            sf_type_name(r, id), sf_name_of(r, at->operands[3]), sf_name_of(r, at->operands[4]),
            first_address(r, at));
  else if (at->is_vector)
    render_vector(r, id, at);
  else
    return false;
  return true;
}

static void render_prelude(sf_text *text, int lanes) {
  (void)lanes;
  sf_add_cuda_prelude(text);
  sf_text_add(text, "%s%s%s", sf_embedded_memory_cuh, sf_embedded_packed_float8_cuh,
              sf_embedded_hopper_cuh);
}

static void render_entry(sf_renderer *r, const char *name) {
  sf_line(r, "SF_KERNEL(%d, %d) void %s(const %s_params p, const i64 first_block) {",
          r->ir->most_threads, r->ir->least_resident, name, name);
  sf_line(r, "  const i64 block = (first_block < 0 ? 0 : first_block) + SF_BLOCK;");
  sf_line(r, "  sf_follow_earlier_launch(first_block);");
  sf_render_body(r);
  sf_line(r, "  sf_outlast_earlier_launch(first_block);");
  sf_line(r, "}");
}

/* Whether its vectors all come from fields of bytes, so that their lanes may be in any order. With
 * two parts, that costs a main loop nothing when it reorders its left operand. */
static bool crosses_lanes(const sf_ir *ir) {
  int parts = 0;
  for (int id = 1; id < ir->instructions.count; id++) {
    const sf_instruction *at = sf_instruction_of(ir, id);
    parts += at->code == SF_IR_YIELD;
    if (!at->is_used || at->code == SF_IR_BIT_FIELD) continue;
    bool is_free = at->code == SF_IR_LOAD ? sf_dtype_bytes(at->dtype) == 1
                                          : at->code == SF_IR_APPLY || at->code == SF_IR_FMA ||
                                                at->code == SF_IR_SPLAT || at->code == SF_IR_YIELD;
    if (at->is_vector && !is_free) return false;
    for (int i = 0; i < SF_COUNT(at->operands); i++)
      if (sf_is_vector(ir, at->operands[i]) &&
          (!is_free || at->code == SF_IR_LOAD ||
           sf_instruction_of(ir, at->operands[i])->code == SF_IR_LOAD))
        return false;
  }
  return parts == 2 && ir->lanes >= 4;
}

static void render_prologue(sf_renderer *r) {
  const sf_instruction *end = r->ir->instructions.items + r->ir->instructions.count;
  bool has_quick_pass = false;
  for (const sf_instruction *at = r->ir->instructions.items; at < end; at++)
    has_quick_pass |= at->is_used && at->is_vector && scaled_field_of(r->ir, at) >= 0;
  sf_line(r, "#define SF_RUN_SCALARS %d", scalars_before(r->ir, end));
  sf_line(r, "#define SF_CROSSES_LANES %d", crosses_lanes(r->ir));
  sf_line(r, "#define SF_HAS_QUICK_PASS %d", has_quick_pass);
  sf_line(r,
          "SF_INLINE b8 sf_unpack_run(const sf_unpack_params p, i32 block, i32 thread, const u32 "
          "*staged, u32 *scalars, i32 pass, u32 *out) {");
  sf_line(r, "  b8 has_small_scales = 1;");
  sf_render_body(r);
  sf_line(r, "  return has_small_scales;");
}

static void render_epilogue(sf_renderer *r) {
  sf_line(r,
          "SF_INLINE void sf_finish_tile(const sf_finish_params p, i64 block, i32 tile, i32 "
          "thread%s) {",
          r->ir->tiling->has_row_window ? ", i32 first_row, i32 end_row" : "");
  sf_render_body(r);
}

static void render_function(sf_renderer *r) {
  (r->ir->is_prologue ? render_prologue : render_epilogue)(r);
  sf_line(r, "}");
}

const sf_dialect sf_cuda_dialect = {"SF_SHARED_MEMORY", {"SF_KEEP_LOOP ", "SF_UNROLL ", ""},
                                    render_prelude,     render_entry,
                                    render_function,    render_instruction};
