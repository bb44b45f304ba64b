/* Restating the terms of a backward pass for a GPU, whose loop has only a softmax's final weights.
 *
 * A softmax is the same whatever is taken for its top. With the log-sum-exp, the total is 1. */
#include "fuse/attention.h"

#include <math.h>

/* The term is 0 if there is none. Another top would scale the old one by this power of a factor. */
typedef struct {
  int term, power;
} restated;

typedef struct {
  bool has[SF_MAX_SCORE_TERMS];
  restated terms[SF_MAX_SCORE_TERMS];
} memory;

static bool is_blind_test(const sf_score *score, int id) {
  const sf_score_term *term = &score->terms[id];
  return term->op == SF_OP_EQ && score->terms[term->operands[0]].kind == SF_SCORE_TOP &&
         sf_score_is(score, term->operands[1], -INFINITY);
}

static restated restate(sf_score *score, int id, memory *known);

static restated restate_applied(sf_score *score, sf_score_term term, memory *known) {
  restated x[3] = {0};
  for (int i = 0; i < 3 && term.operands[i]; i++) x[i] = restate(score, term.operands[i], known);
  int made = sf_score_apply(score, term.op, term.dtype, x[0].term, x[1].term, x[2].term);
  switch (term.op) {
  case SF_OP_MUL:
    if (sf_score_is(score, x[0].term, 1)) made = x[1].term;
    return (restated){sf_score_is(score, x[1].term, 1) ? x[0].term : made, x[0].power + x[1].power};
  case SF_OP_DIV:
    return (restated){sf_score_is(score, x[1].term, 1) ? x[0].term : made, x[0].power - x[1].power};
  case SF_OP_RECIPROCAL:
    return (restated){sf_score_is(score, x[0].term, 1) ? x[0].term : made, -x[0].power};
  case SF_OP_ADD:
  case SF_OP_SUB: return (restated){x[0].power == x[1].power ? made : 0, x[0].power};
  case SF_OP_SELECT:
    for (int i = 1; i <= 2; i++)
      if (sf_score_is(score, x[i].term, 0)) x[i].power = x[3 - i].power;
    /* The loop itself gives a blind row weights of 0. */
    if (is_blind_test(score, term.operands[0]) && sf_score_is(score, x[1].term, 0))
      return (restated){sf_vanishes_with_weight(score, x[2].term) ? x[2].term : made, x[2].power};
    return (restated){x[1].power == x[2].power ? made : 0, x[1].power};
  default:
    if (term.op == SF_OP_NEG || (term.op == SF_OP_CAST && sf_is_float(term.dtype)))
      return (restated){made, x[0].power};
    return (restated){x[0].power || x[1].power ? 0 : made, 0};
  }
}

static restated restate(sf_score *score, int id, memory *known) {
  const sf_score_term term = score->terms[id];
  if (!term.has_product) return (restated){id, 0};
  switch (term.kind) {
  case SF_SCORE_APPLY:
    if (!known->has[id]) known->terms[id] = restate_applied(score, term, known);
    known->has[id] = true;
    return known->terms[id];
  case SF_SCORE_WEIGHT: return (restated){id, 1};
  case SF_SCORE_TOP: return (restated){0, 0};
  case SF_SCORE_TOTAL: return (restated){sf_score_real(score, 1), 1};
  case SF_SCORE_ROW_SUM: return (restated){id, restate(score, score->summed, known).power};
  default: return (restated){id, 0};
  }
}

int sf_in_final_weights(sf_score *score, int id) {
  restated made = restate(score, id, &(memory){0});
  return made.power ? 0 : made.term;
}

static const sf_score_term *unrounded(const sf_score *score, int id) {
  while (score->terms[id].op == SF_OP_CAST && sf_is_float(score->terms[id].dtype))
    id = score->terms[id].operands[0];
  return &score->terms[id];
}

bool sf_sums_as_softmax_does(sf_score *score) {
  int id = restate(score, score->summed, &(memory){0}).term, kinds = 0;
  const sf_score_term *summed = unrounded(score, id);
  for (int i = 0; i < 2 && summed->op == SF_OP_MUL; i++)
    kinds |= 1 << unrounded(score, summed->operands[i])->kind;
  return kinds == (1 << SF_SCORE_WEIGHT | 1 << SF_SCORE_SECOND_PRODUCT);
}
