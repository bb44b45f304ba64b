/* Expressions as a flat program, which every call runs. */
#include "sym/node.h"

typedef enum {
  STEP_LITERAL,    /* k */
  STEP_OFFSET,     /* a + k */
  STEP_SCALE,      /* a * k */
  STEP_ADD_SCALED, /* a + b * k */
  STEP_MUL,        /* a * b */
  STEP_SHIFT,      /* a // 2^k */
  STEP_SHIFT_UP,   /* ceildiv(a, 2^k) */
  STEP_MASK,       /* a & k */
  STEP_SELECT,     /* slot k ? a : b */
  STEP_APPLY,      /* the atom of form k */
  STEP_FAIL        /* an expression that could not be built */
} step_kind;

typedef struct {
  step_kind kind;
  int a, b;
  int64_t k;
} step;

struct sf_sym_code {
  sf_arena *arena;
  sf_env *env;
  int symbol_count;
  SF_LIST(step) steps;
  sf_map slots;
};

sf_sym_code *sf_sym_code_create(sf_arena *arena, sf_env *env) {
  sf_sym_code *code = SF_NEW(arena, sf_sym_code, 1);
  *code = (sf_sym_code){.arena = arena, .env = env, .symbol_count = env->symbols.count};
  return code;
}

int sf_sym_code_size(const sf_sym_code *code) { return code->symbol_count + code->steps.count; }

static int emit(sf_sym_code *code, step_kind kind, int a, int b, int64_t k) {
  return code->symbol_count + SF_PUSH(code->arena, code->steps, (step){kind, a, b, k});
}

static int emit_sum(sf_sym_code *code, const sf_sym_node *node) {
  if (!node->count) return emit(code, STEP_LITERAL, 0, 0, node->value);
  int slot = sf_sym_code_slot(code, node->parts[0].of);
  if (node->parts[0].scale != 1) slot = emit(code, STEP_SCALE, slot, 0, node->parts[0].scale);
  for (int i = 1; i < node->count; i++) {
    int term = sf_sym_code_slot(code, node->parts[i].of);
    slot = emit(code, STEP_ADD_SCALED, slot, term, node->parts[i].scale);
  }
  return node->value ? emit(code, STEP_OFFSET, slot, 0, node->value) : slot;
}

static int emit_binary(sf_sym_code *code, sf_sym a) {
  const sf_sym_node *node = sf_node_of(code->env, a);
  sf_sym left = node->parts[0].of, right = node->parts[1].of;
  sf_form form = sf_form_rounds_up(code->env, a, &left) ? SF_FORM_CEILDIV : node->form;
  int first = sf_sym_code_slot(code, left);
  int64_t by;
  if (sf_sym_is_int(code->env, right, &by) && by > 0 && !(by & (by - 1))) {
    int bits = __builtin_ctzll((uint64_t)by);
    if (form == SF_FORM_DIV) return emit(code, STEP_SHIFT, first, 0, bits);
    if (form == SF_FORM_CEILDIV) return emit(code, STEP_SHIFT_UP, first, 0, bits);
    if (form == SF_FORM_MOD) return emit(code, STEP_MASK, first, 0, by - 1);
  }
  return emit(code, STEP_APPLY, first, sf_sym_code_slot(code, right), form);
}

static int emit_node(sf_sym_code *code, sf_sym a) {
  const sf_sym_node *node = sf_node_of(code->env, a);
  switch (node->form) {
  case SF_FORM_NULL: return emit(code, STEP_FAIL, 0, 0, 0);
  case SF_FORM_SYMBOL:
    return node->value < code->symbol_count ? (int)node->value : emit(code, STEP_FAIL, 0, 0, 0);
  case SF_FORM_SUM: return emit_sum(code, node);
  case SF_FORM_GROUP:
  case SF_FORM_PRODUCT: {
    int slot = sf_sym_code_slot(code, node->parts[0].of);
    for (int i = 1; i < node->count; i++)
      slot = emit(code, STEP_MUL, slot, sf_sym_code_slot(code, node->parts[i].of), 0);
    return slot;
  }
  case SF_FORM_SELECT: {
    int slots[3];
    for (int i = 0; i < 3; i++) slots[i] = sf_sym_code_slot(code, node->parts[i].of);
    return emit(code, STEP_SELECT, slots[1], slots[2], slots[0]);
  }
  default: return emit_binary(code, a);
  }
}

int sf_sym_code_slot(sf_sym_code *code, sf_sym a) {
  const int64_t *known = sf_map_get(&code->slots, &a, sizeof a);
  if (known) return (int)*known;
  int slot = emit_node(code, a);
  sf_map_put(&code->slots, code->arena, &a, sizeof a, slot);
  return slot;
}

bool sf_sym_code_run(const sf_sym_code *code, int64_t *slots, int begin, int end) {
  bool overflow = false;
  const step *steps = code->steps.items;
  int first = code->symbol_count;
  for (int slot = begin > first ? begin : first; slot < end; slot++) {
    step s = steps[slot - first];
    int64_t value = 0;
    switch (s.kind) {
    case STEP_LITERAL: value = s.k; break;
    case STEP_OFFSET: overflow |= __builtin_add_overflow(slots[s.a], s.k, &value); break;
    case STEP_SCALE: overflow |= __builtin_mul_overflow(slots[s.a], s.k, &value); break;
    case STEP_ADD_SCALED:
      overflow |= __builtin_mul_overflow(slots[s.b], s.k, &value);
      overflow |= __builtin_add_overflow(slots[s.a], value, &value);
      break;
    case STEP_MUL: overflow |= __builtin_mul_overflow(slots[s.a], slots[s.b], &value); break;
    case STEP_SHIFT: value = slots[s.a] >> s.k; break;
    case STEP_SHIFT_UP:
      value = (slots[s.a] >> s.k) + ((slots[s.a] & (((int64_t)1 << s.k) - 1)) != 0);
      break;
    case STEP_MASK: value = slots[s.a] & s.k; break;
    case STEP_SELECT: value = slots[s.k] ? slots[s.a] : slots[s.b]; break;
    case STEP_APPLY:
      overflow |= !sf_form_apply((sf_form)s.k, slots[s.a], slots[s.b], &value);
      break;
    case STEP_FAIL: overflow = true; break;
    }
    slots[slot] = value;
  }
  return !overflow;
}
