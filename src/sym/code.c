/* Writing expressions as a flat program. */
#include "sym/node.h"

struct sf_code_writer {
  sf_arena *arena;
  sf_env *env;
  sf_map slots, steps; /* by expression, and by step */
};

sf_sym_code *sf_sym_code_create(sf_arena *arena, sf_env *env) {
  sf_sym_code *code = SF_NEW(arena, sf_sym_code, 1);
  code->symbol_count = env->symbols.count;
  code->writer = SF_COPY(arena, (&(struct sf_code_writer){.arena = arena, .env = env}), 1);
  return code;
}

static int emit(sf_sym_code *code, sf_code_op op, int a, int b, int64_t k) {
  return code->symbol_count +
         SF_PUSH(code->writer->arena, code->steps, (sf_code_step){op, a, b, k});
}

int sf_sym_code_emit(sf_sym_code *code, sf_code_step step) {
  const int64_t key[] = {step.op, step.a, step.b, step.k};
  const int64_t *known = sf_map_get(&code->writer->steps, key, sizeof key);
  if (known) return (int)*known;
  int slot = emit(code, step.op, step.a, step.b, step.k);
  sf_map_put(&code->writer->steps, code->writer->arena, key, sizeof key, slot);
  return slot;
}

static int emit_sum(sf_sym_code *code, const sf_sym_node *node) {
  if (!node->count) return emit(code, SF_CODE_LITERAL, 0, 0, node->value);
  int slot = sf_sym_code_slot(code, node->parts[0].of);
  if (node->parts[0].scale != 1) slot = emit(code, SF_CODE_SCALE, slot, 0, node->parts[0].scale);
  for (int i = 1; i < node->count; i++) {
    int term = sf_sym_code_slot(code, node->parts[i].of);
    slot = emit(code, SF_CODE_ADD_SCALED, slot, term, node->parts[i].scale);
  }
  return node->value ? emit(code, SF_CODE_OFFSET, slot, 0, node->value) : slot;
}

static int emit_binary(sf_sym_code *code, sf_sym a) {
  const sf_sym_node *node = sf_node_of(code->writer->env, a);
  sf_sym left = node->parts[0].of, right = node->parts[1].of;
  sf_form form = sf_form_rounds_up(code->writer->env, a, &left) ? SF_FORM_CEILDIV : node->form;
  int first = sf_sym_code_slot(code, left);
  int64_t by;
  if (sf_sym_is_int(code->writer->env, right, &by) && by > 0 && !(by & (by - 1))) {
    int bits = __builtin_ctzll((uint64_t)by);
    if (form == SF_FORM_DIV) return emit(code, SF_CODE_SHIFT, first, 0, bits);
    if (form == SF_FORM_CEILDIV) return emit(code, SF_CODE_SHIFT_UP, first, 0, bits);
    if (form == SF_FORM_MOD) return emit(code, SF_CODE_MASK, first, 0, by - 1);
  }
  return emit(code, SF_CODE_APPLY, first, sf_sym_code_slot(code, right), form);
}

static int emit_node(sf_sym_code *code, sf_sym a) {
  const sf_sym_node *node = sf_node_of(code->writer->env, a);
  switch (node->form) {
  case SF_FORM_NULL: return emit(code, SF_CODE_FAIL, 0, 0, 0);
  case SF_FORM_SYMBOL:
    return node->value < code->symbol_count ? (int)node->value : emit(code, SF_CODE_FAIL, 0, 0, 0);
  case SF_FORM_SUM: return emit_sum(code, node);
  case SF_FORM_GROUP:
  case SF_FORM_PRODUCT: {
    int slot = sf_sym_code_slot(code, node->parts[0].of);
    for (int i = 1; i < node->count; i++)
      slot = emit(code, SF_CODE_MUL, slot, sf_sym_code_slot(code, node->parts[i].of), 0);
    return slot;
  }
  case SF_FORM_SELECT: {
    int slots[3];
    for (int i = 0; i < 3; i++) slots[i] = sf_sym_code_slot(code, node->parts[i].of);
    return emit(code, SF_CODE_SELECT, slots[1], slots[2], slots[0]);
  }
  default: return emit_binary(code, a);
  }
}

int sf_sym_code_slot(sf_sym_code *code, sf_sym a) {
  const int64_t *known = sf_map_get(&code->writer->slots, &a, sizeof a);
  if (known) return (int)*known;
  int slot = emit_node(code, a);
  sf_map_put(&code->writer->slots, code->writer->arena, &a, sizeof a, slot);
  return slot;
}
