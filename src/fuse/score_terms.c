/* Building a score function, and parting it into a mask and what is left where that holds. */
#include "fuse/attention.h"

#include <math.h>

/* Depths of a finite mask. The first takes in 1e9 as bfloat16 rounds it. Any score that has not
 * overflowed stays above the second. */
#define FAINT 9.9e8
#define DEEPEST 3e38

int sf_add_score_term(sf_score *score, sf_score_term term) {
  term.is_on_host = term.kind <= SF_SCORE_SCALAR || term.kind == SF_SCORE_APPLY;
  term.has_product = term.kind == SF_SCORE_PRODUCT || term.kind > SF_SCORE_APPLY;
  for (int i = 0; i < 3 && term.operands[i]; i++) {
    const sf_score_term *operand = &score->terms[term.operands[i]];
    term.axes |= operand->axes;
    term.is_on_host &= operand->is_on_host;
    term.has_product |= operand->has_product;
  }
  for (int id = 1; id < score->count; id++)
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): it has no padding, and bits count */
    if (!memcmp(&score->terms[id], &term, sizeof term)) return id;
  if (score->count == SF_MAX_SCORE_TERMS) return 0;
  score->terms[score->count] = term;
  return score->count++;
}

int sf_score_constant(sf_score *score, sf_dtype dtype, sf_scalar value) {
  return sf_add_score_term(
      score,
      (sf_score_term){.kind = SF_SCORE_CONSTANT, .dtype = (uint16_t)dtype, .constant = value});
}

int sf_score_leaf(sf_score *score, sf_score_kind kind) {
  int axes = (1 << SF_SCORE_RANK) - 1 - (kind >= SF_SCORE_TOP ? SF_ALONG_KEYS : 0);
  return sf_add_score_term(
      score, (sf_score_term){.kind = (uint8_t)kind, .dtype = SF_FLOAT32, .axes = (uint8_t)axes});
}

int sf_score_real(sf_score *score, double value) {
  return sf_score_constant(score, SF_FLOAT32, (sf_scalar){.real = (float)value});
}

int sf_score_index(sf_score *score, int axes) {
  return sf_add_score_term(
      score, (sf_score_term){.kind = SF_SCORE_INDEX, .dtype = SF_INT64, .axes = (uint8_t)axes});
}

static int truth(sf_score *score, bool holds) {
  return sf_score_constant(score, SF_BOOL, (sf_scalar){.integer = holds});
}

/* NaN for a term that is no constant. */
static double constant_of(const sf_score *score, int id) {
  const sf_score_term *term = &score->terms[id];
  if (!id || term->kind != SF_SCORE_CONSTANT) return NAN;
  return sf_is_float(term->dtype) ? term->constant.real : (double)term->constant.integer;
}

bool sf_score_is(const sf_score *score, int id, double constant) {
  return constant_of(score, id) == constant;
}

int sf_score_apply(sf_score *score, sf_op op, sf_dtype dtype, int a, int b, int c) {
  sf_score_term term = {.kind = SF_SCORE_APPLY, .op = (uint16_t)op, .dtype = (uint16_t)dtype};
  const int operands[] = {a, b, c};
  for (int i = 0; i < SF_COUNT(operands) && i < sf_op_describe(op)->operands; i++)
    if (!(term.operands[i] = (uint8_t)operands[i])) return 0;
  if (op == SF_OP_CAST && score->terms[a].dtype == dtype) return a;
  if (op == SF_OP_CAST && score->terms[a].kind == SF_SCORE_CONSTANT)
    return sf_score_constant(
        score, dtype, sf_scalar_cast(score->terms[a].constant, score->terms[a].dtype, dtype));
  if (op == SF_OP_SELECT && b == c) return b;
  if (op == SF_OP_AND && dtype == SF_BOOL &&
      (constant_of(score, a) == 1 || constant_of(score, b) == 1))
    return constant_of(score, a) == 1 ? b : a;
  return sf_add_score_term(score, term);
}

static int both(sf_score *score, int a, int b) {
  return sf_score_apply(score, SF_OP_AND, SF_BOOL, a, b, 0);
}

/* A float is `value` where `live` holds, and is elsewhere masked. */
typedef struct {
  int live, value;
} parted;

typedef struct parting {
  double ceiling;          /* a constant up to this masks */
  struct parting *of_bias; /* if not this: for what is added to a product, which may make it up */
  parted parts[SF_MAX_SCORE_TERMS];
} parting;

static parted part(sf_score *score, int id, parting *known);

static parted part_choice(sf_score *score, const sf_score_term *term, parting *known) {
  int condition = term->operands[0];
  parted a = part(score, term->operands[1], known), b = part(score, term->operands[2], known);
  if (constant_of(score, b.live) == 0) return (parted){both(score, condition, a.live), a.value};
  if (constant_of(score, a.live) == 0)
    return (parted){both(score, sf_score_apply(score, SF_OP_NOT, SF_BOOL, condition, 0, 0), b.live),
                    b.value};
  return (parted){sf_score_apply(score, SF_OP_SELECT, SF_BOOL, condition, a.live, b.live),
                  sf_score_apply(score, SF_OP_SELECT, term->dtype, condition, a.value, b.value)};
}

static parted part_addend(sf_score *score, int id, parting *known) {
  return part(score, id, known->of_bias && !score->terms[id].has_product ? known->of_bias : known);
}

static parted part_anew(sf_score *score, int id, parting *known) {
  const sf_score_term *term = &score->terms[id];
  int first = term->operands[0], second = term->operands[1];
  if (constant_of(score, id) <= known->ceiling) return (parted){truth(score, false), id};
  if (term->kind == SF_SCORE_OPERAND && (term->axes & SF_ALONG_TILE) == SF_ALONG_KEYS) {
    int unseen = sf_score_constant(score, term->dtype, (sf_scalar){.real = -INFINITY});
    return (parted){sf_score_apply(score, SF_OP_NE, SF_BOOL, id, unseen, 0), id};
  }
  sf_op op = term->kind == SF_SCORE_APPLY ? term->op : SF_OP_COPY;
  if (op == SF_OP_SELECT) return part_choice(score, term, known);
  if (op == SF_OP_ADD) {
    parted a = part_addend(score, first, known), b = part_addend(score, second, known);
    int sum = constant_of(score, b.value) == 0 ? a.value
              : constant_of(score, a.value) == 0
                  ? b.value
                  : sf_score_apply(score, op, term->dtype, a.value, b.value, 0);
    return (parted){both(score, a.live, b.live), sum};
  }
  bool scales = (op == SF_OP_MUL || op == SF_OP_DIV) && known->ceiling == -INFINITY &&
                constant_of(score, second) > 0 && isfinite(constant_of(score, second));
  if (!scales && op != SF_OP_SUB && !(op == SF_OP_CAST && sf_is_float(score->terms[first].dtype)))
    return (parted){truth(score, true), id};
  parted a = part(score, first, known);
  return (parted){a.live, sf_score_apply(score, op, term->dtype, a.value, second, 0)};
}

static parted part(sf_score *score, int id, parting *known) {
  if (!known->parts[id].value) known->parts[id] = part_anew(score, id, known);
  return known->parts[id];
}

/* Whether nothing in the term could be a further mask, which might be as deep as a faint one. */
static bool is_moderate(const sf_score *score, int root) {
  bool is_needed[SF_MAX_SCORE_TERMS] = {0}, holds = true;
  is_needed[root] = true;
  sf_mark_needed(score, is_needed);
  for (int id = 1; id <= root; id++) {
    const sf_score_term *term = &score->terms[id];
    bool may_mask = term->kind == SF_SCORE_OPERAND
                        ? term->axes & SF_ALONG_TILE
                        : term->op == SF_OP_SELECT || term->op == SF_OP_LOG ||
                              fabs(constant_of(score, id)) > FAINT / 1024;
    holds &= !is_needed[id] || !may_mask;
  }
  return holds;
}

static bool is_scaling(const sf_score *score, int id) {
  const sf_score_term *term = &score->terms[id];
  return term->kind == SF_SCORE_APPLY && term->op == SF_OP_MUL && term->dtype == SF_FLOAT32 &&
         term->has_product && score->terms[term->operands[1]].is_on_host;
}

static int regrouped(sf_score *score, int id, int *known) {
  const sf_score_term term = score->terms[id];
  sf_op op = term.op;
  bool is_plain = op == SF_OP_ADD || op == SF_OP_SUB || op == SF_OP_MUL || op == SF_OP_DIV ||
                  op == SF_OP_TANH || op == SF_OP_CAST || op == SF_OP_SELECT;
  if (known[id]) return known[id];
  if (!term.has_product || term.kind != SF_SCORE_APPLY || !is_plain ||
      (term.dtype != SF_FLOAT32 && term.dtype != SF_BFLOAT16))
    return sf_score_apply(score, SF_OP_CAST, SF_FLOAT32, id, 0, 0);
  if (op == SF_OP_SELECT) {
    int chosen = regrouped(score, term.operands[1], known);
    return known[id] = sf_score_apply(score, op, SF_FLOAT32, term.operands[0], chosen,
                                      regrouped(score, term.operands[2], known));
  }
  int a = regrouped(score, term.operands[0], known);
  int b = term.operands[1] ? regrouped(score, term.operands[1], known) : 0;
  if (op == SF_OP_DIV && score->terms[b].is_on_host)
    op = SF_OP_MUL, b = sf_score_apply(score, SF_OP_RECIPROCAL, SF_FLOAT32, b, 0, 0);
  if (op == SF_OP_MUL && score->terms[a].is_on_host) {
    int number = a;
    a = b, b = number;
  }
  if (op == SF_OP_MUL && score->terms[b].is_on_host && is_scaling(score, a)) {
    b = sf_score_apply(score, op, SF_FLOAT32, score->terms[a].operands[1], b, 0);
    a = score->terms[a].operands[0];
  }
  return known[id] = sf_score_apply(score, op, SF_FLOAT32, a, b, 0);
}

int sf_regrouped(sf_score *score, int id) {
  return regrouped(score, id, (int[SF_MAX_SCORE_TERMS]){0});
}

/* Whether attention_bounds.h can bound the term from bounds on its operands. */
static bool has_rule(const sf_score *score, const sf_score_term *term) {
  if (term->kind != SF_SCORE_APPLY) return term->kind == SF_SCORE_INDEX;
  bool is_truth = term->dtype == SF_BOOL;
  if (sf_is_float(score->terms[term->operands[0]].dtype)) return false;
  switch (term->op) {
  case SF_OP_AND:
  case SF_OP_OR:
  case SF_OP_NOT: return is_truth;
  case SF_OP_CAST:
  case SF_OP_ADD:
  case SF_OP_SUB:
  case SF_OP_NEG:
  case SF_OP_ABS: return !is_truth;
  case SF_OP_FLOOR_DIV: return constant_of(score, term->operands[1]) > 0;
  case SF_OP_MUL:
  case SF_OP_MINIMUM:
  case SF_OP_MAXIMUM:
  case SF_OP_SELECT: return true;
  default: return sf_op_describe(term->op)->flags & SF_COMPARES;
  }
}

/* A term along one axis is summarised whole, which is exact and as cheap as any part of it. */
static void choose_summaries(sf_score *score) {
  bool is_opaque[SF_MAX_SCORE_TERMS] = {0}, is_bounded[SF_MAX_SCORE_TERMS] = {0};
  for (int id = 1; id < score->count; id++) {
    const sf_score_term *term = &score->terms[id];
    is_opaque[id] = term->axes & SF_ALONG_TILE && !has_rule(score, term);
    for (int i = 0; i < 3; i++) is_opaque[id] |= is_opaque[term->operands[i]];
  }
  is_bounded[score->live] = is_bounded[score->clear] = true;
  for (int id = score->count - 1; id > 0; id--) {
    const sf_score_term *term = &score->terms[id];
    if (!is_bounded[id] || !is_opaque[id]) continue;
    if ((term->axes & SF_ALONG_TILE) == SF_ALONG_TILE && has_rule(score, term)) {
      for (int i = 0; i < 3; i++) is_bounded[term->operands[i]] = true;
    } else if (score->summary_count < SF_MAX_SUMMARIES) {
      score->summaries[score->summary_count++] = (uint8_t)id;
    } else {
      memset(score->summaries, 0, sizeof score->summaries);
      score->summary_count = 0;
      if (is_opaque[score->live]) score->summaries[score->summary_count++] = (uint8_t)score->live;
      if (is_opaque[score->clear] && score->clear != score->live)
        score->summaries[score->summary_count++] = (uint8_t)score->clear;
      return;
    }
  }
}

static bool list_numbers(sf_score *score) {
  bool is_needed[SF_MAX_SCORE_TERMS] = {0};
  is_needed[score->value] = is_needed[score->live] = is_needed[score->clear] = true;
  is_needed[score->sink] = is_needed[score->kept] = is_needed[score->summed] = true;
  for (int i = 0; i < score->gradient_count; i++) is_needed[score->gradients[i].term] = true;
  sf_mark_needed(score, is_needed);
  for (int id = 1; id < score->count; id++) {
    if (!is_needed[id] || !score->terms[id].is_on_host ||
        score->terms[id].kind == SF_SCORE_CONSTANT)
      continue;
    if (score->number_count == SF_MAX_NUMBERS) return false;
    score->numbers[score->number_count++] = (uint8_t)id;
  }
  return true;
}

bool sf_vanishes_with_weight(const sf_score *score, int root) {
  bool vanishes[SF_MAX_SCORE_TERMS] = {0};
  for (int id = 1; id <= root; id++) {
    const sf_score_term *term = &score->terms[id];
    bool a = vanishes[term->operands[0]], b = vanishes[term->operands[1]];
    vanishes[id] = term->kind == SF_SCORE_WEIGHT || constant_of(score, id) == 0;
    if (term->kind != SF_SCORE_APPLY) continue;
    switch (term->op) {
    case SF_OP_MUL: vanishes[id] = a || b; break;
    case SF_OP_ADD:
    case SF_OP_SUB: vanishes[id] = a && b; break;
    case SF_OP_SELECT: vanishes[id] = b && vanishes[term->operands[2]]; break;
    case SF_OP_DIV:
    case SF_OP_NEG:
    case SF_OP_CAST: vanishes[id] = a; break;
    default: break;
    }
  }
  return vanishes[root];
}

bool sf_finish_score(sf_score *score, int root) {
  if (!root) return false;
  parted whole = part(score, root, &(parting){.ceiling = -INFINITY});
  parting deepest = {.ceiling = -DEEPEST}, faint = {.ceiling = -FAINT, .of_bias = &deepest};
  parted bright = part(score, root, &faint);
  score->live = whole.live;
  score->clear = is_moderate(score, bright.value) ? bright.live : whole.live;
  score->value = sf_regrouped(score, whole.value);
  bool scales = is_scaling(score, score->value);
  const uint8_t *operands = score->terms[score->value].operands;
  score->unscaled = scales ? operands[0] : score->value;
  score->factor = scales ? operands[1] : sf_score_real(score, 1);
  if (score->terms[score->clear].has_product) score->clear = score->live;
  if (score->count == SF_MAX_SCORE_TERMS || score->terms[score->live].has_product) return false;
  choose_summaries(score);
  return list_numbers(score);
}
