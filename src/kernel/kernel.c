#include "kernel/kernel.h"

#include "kernel/patterns.h"

uint32_t sf_level_axes(const sf_kernel *kernel, sf_levels level) {
  uint32_t kept = ((1U << kernel->axis_count) - 1) & ~(kernel->reduced | kernel->nested);
  return (level & SF_KEPT ? kept : 0) | (level & SF_REDUCED ? kernel->reduced : 0) |
         (level & SF_NESTED ? kernel->nested : 0);
}

sf_term sf_with_dependences(const sf_kernel *kernel, sf_term term) {
  term.axes = sf_has_form(&term) ? kernel->forms.items[term.ref].axes : 0;
  term.follows = sf_is_reduction(&term) ? term.ref : 0;
  term.pass = 0;
  term.is_coordinate = term.kind != SF_TERM_LOAD && !sf_is_reduction(&term);
  for (int i = 0; i < SF_COUNT(term.operands); i++) {
    const sf_term *operand = sf_term_of(kernel, term.operands[i]);
    term.axes |= operand->axes;
    term.follows |= operand->follows;
    term.is_coordinate &= operand->is_coordinate || !term.operands[i];
    if (operand->pass > term.pass) term.pass = operand->pass;
  }
  if (term.kind == SF_TERM_SCAN) {
    term.axes |= kernel->reduced;
  } else if (sf_is_reduction(&term)) {
    term.axes = sf_level_axes(kernel, sf_result_levels(term.ref));
    term.pass += term.ref != SF_NESTED;
  }
  return term;
}

int sf_kernel_add(sf_kernel *kernel, sf_arena *arena, sf_term term) {
  if (!kernel->terms.count) SF_PUSH(arena, kernel->terms, (sf_term){0});
  term = sf_with_dependences(kernel, term);
  const int64_t *known = sf_map_get(&kernel->interned, &term, sizeof term);
  if (known) return (int)*known;
  sf_map_put(&kernel->interned, arena, &term, sizeof term, kernel->terms.count);
  return SF_PUSH(arena, kernel->terms, term);
}

bool sf_has_later_pass(const sf_kernel *kernel, bool folds) {
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (sf_is_reduction(term) && term->pass > 1 && !(folds && term->fits_first_pass)) return true;
  }
  for (int i = 0; i < kernel->stores.count; i++) {
    const sf_store *store = &kernel->stores.items[i];
    if (store->span == SF_TOP_LEVELS && sf_term_of(kernel, store->value)->pass) return true;
  }
  return false;
}

bool sf_takes_one_sweep(const sf_kernel *kernel) {
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (term->axes & kernel->nested && term->follows) return false;
    if (sf_is_reduction(term) && term->ref == SF_NESTED &&
        sf_term_of(kernel, term->operands[0])->follows)
      return false;
  }
  for (int i = 0; i < kernel->stores.count; i++) {
    const sf_store *store = &kernel->stores.items[i];
    if (store->span & SF_NESTED && sf_term_of(kernel, store->value)->follows) return false;
  }
  return !kernel->is_scan && !sf_has_later_pass(kernel, true);
}

/* How much error a term's users can take. */
typedef enum { EXACT, FEW_ULPS, FLOAT32_NOISE, HALF_NOISE } slack;

static bool finishes_halves(const sf_kernel *kernel) {
  for (int f = 0; f < kernel->forms.count; f++)
    if (kernel->forms.items[f].use == SF_FORM_TILE) return sf_is_half(kernel->forms.items[f].dtype);
  return false;
}

static bool is_widened_sum(const sf_term *term) {
  return term->kind == SF_TERM_SCAN && term->op == SF_OP_ADD && term->constant.integer;
}

static slack slack_for_operands(const sf_kernel *kernel, int id, slack own) {
  const sf_term *term = sf_term_of(kernel, id);
  slack passed_on = own < FLOAT32_NOISE ? EXACT : FLOAT32_NOISE;
  /* A fast exp errs in proportion to |x - max|, where it weighs nothing in the sum. */
  sf_exponential_sum softmax = sf_match_exponential_sum(kernel, id);
  if (softmax.maximum && (!softmax.weight || sf_weighs_by_exponent(kernel, softmax)))
    return FLOAT32_NOISE;
  if (term->kind == SF_TERM_REDUCE && term->op == SF_OP_ADD) return passed_on;
  if (term->kind != SF_TERM_APPLY) return EXACT;
  switch (term->op) {
  case SF_OP_CAST:
    if (sf_is_half(term->dtype)) return HALF_NOISE;
    return is_widened_sum(sf_term_of(kernel, term->operands[0])) ? passed_on : EXACT;
  case SF_OP_ADD:
  case SF_OP_SUB:
  case SF_OP_MUL:
  case SF_OP_DIV:
  case SF_OP_NEG:
  case SF_OP_SELECT:
  case SF_OP_RSQRT:
  case SF_OP_RECIPROCAL: return passed_on;
  /* A soft cap on a matmul's result. tanh is inexact anyway, and never magnifies an error. */
  case SF_OP_TANH: return finishes_halves(kernel) ? FEW_ULPS : EXACT;
  default: return EXACT;
  }
}

static bool may_approximate(const sf_term *term, slack own) {
  if (is_widened_sum(term)) return own >= FLOAT32_NOISE;
  if (term->kind != SF_TERM_APPLY || term->dtype == SF_FLOAT64 || !sf_is_float(term->dtype))
    return false;
  switch (term->op) {
  case SF_OP_EXP:
  case SF_OP_EXP2:
  case SF_OP_SIGMOID:
  case SF_OP_RECIPROCAL:
  case SF_OP_RSQRT:
  case SF_OP_SQRT:
  case SF_OP_ERF: return own >= FLOAT32_NOISE;
  case SF_OP_DIV: return own >= FEW_ULPS;
  case SF_OP_TANH: return own == HALF_NOISE;
  default: return false;
  }
}

void sf_mark_approximations(sf_kernel *kernel, sf_arena *arena) {
  slack *slacks = SF_NEW(arena, slack, kernel->terms.count);
  for (int id = 0; id < kernel->terms.count; id++) slacks[id] = HALF_NOISE;
  for (int i = 0; i < kernel->stores.count; i++) slacks[kernel->stores.items[i].value] = EXACT;
  for (int id = kernel->terms.count - 1; id > 0; id--) {
    sf_term *term = &kernel->terms.items[id];
    term->approximate = may_approximate(term, sf_is_half(term->dtype) ? HALF_NOISE : slacks[id]);
    slack allowed = slack_for_operands(kernel, id, slacks[id]);
    for (int i = 0; i < SF_COUNT(term->operands); i++)
      if (allowed < slacks[term->operands[i]]) slacks[term->operands[i]] = allowed;
  }
}

const void *sf_kernel_key(const sf_kernel *kernel, sf_arena *arena, size_t *out_bytes) {
  const int head[] = {kernel->axis_count, (int)kernel->reduced, (int)kernel->nested,
                      kernel->terms.count, kernel->forms.count};
  const char *schedule = kernel->schedule ? kernel->schedule : "";
  const struct {
    const void *data;
    size_t bytes;
  } parts[] = {{head, sizeof head},
               {schedule, strlen(schedule) + 1},
               {kernel->terms.items, sizeof(sf_term) * (size_t)kernel->terms.count},
               {kernel->forms.items, sizeof(sf_form) * (size_t)kernel->forms.count},
               {kernel->stores.items, sizeof(sf_store) * (size_t)kernel->stores.count}};
  *out_bytes = 0;
  for (int i = 0; i < SF_COUNT(parts); i++) *out_bytes += parts[i].bytes;
  char *key = sf_arena_alloc(arena, *out_bytes), *at = key;
  for (int i = 0; i < SF_COUNT(parts); at += parts[i++].bytes)
    if (parts[i].bytes) memcpy(at, parts[i].data, parts[i].bytes);
  return key;
}

static const char *word_for(const sf_term *term) {
  if (term->kind == SF_TERM_IN_RANGE) return "index";
  if (term->kind == SF_TERM_SCAN) return "scan";
  if (term->kind == SF_TERM_ARG_REDUCE) return term->op == SF_OP_MAXIMUM ? "argmax" : "argmin";
  if (term->kind == SF_TERM_REDUCE && term->op == SF_OP_ADD) return "sum";
  if (term->kind == SF_TERM_REDUCE && term->op == SF_OP_MUL) return "prod";
  if (term->kind == SF_TERM_REDUCE) return term->op == SF_OP_MAXIMUM ? "max" : "min";
  bool tells = term->kind == SF_TERM_APPLY && term->op != SF_OP_CAST && term->axes;
  return tells ? sf_op_describe(term->op)->name : NULL;
}

const char *sf_kernel_name(const sf_kernel *kernel, sf_arena *arena) {
  enum { LONG_ENOUGH = 40 };
  sf_text name = {.arena = arena};
  for (int id = 1; id < kernel->terms.count && name.length < LONG_ENOUGH; id++) {
    const char *word = word_for(sf_term_of(kernel, id));
    if (word && !strstr(sf_text_string(&name), word))
      sf_text_add(&name, "%s%s", name.length ? "_" : "", word);
  }
  return name.length ? name.chars : "copy";
}
