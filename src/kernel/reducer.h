/* reducer.h: how a reduction is carried out, as a tuple and functions on it.
 *
 * A sum carries one value, an argmax (extreme, position), a one-pass softmax (maximum, sums...) and
 * a one-pass variance (sum of squares, mean, count). Lowering knows none of these: it starts from
 * the identity, adds elements, merges the tuples of lanes, threads and blocks, and reads results.
 */
#ifndef SF_REDUCER_H
#define SF_REDUCER_H

#include "shapefuse/ops.h"

enum { SF_MAX_PARTS = 8 };

/* A block is the elements that one step adds together, such as the lanes of a GPU's vector. Some of
 * them may lie outside the domain. */
typedef enum {
  SF_FORMULA_OWN,      /* part `ref` of the running tuple */
  SF_FORMULA_OTHER,    /* part `ref` of the tuple that is merged into it */
  SF_FORMULA_INPUT,    /* input `ref` of each element; in a result, the argument */
  SF_FORMULA_NUMBER,   /* `ref` */
  SF_FORMULA_IDENTITY, /* of `op` */
  SF_FORMULA_APPLY,    /* pointwise `op`; `ref` allows an approximation */
  SF_FORMULA_MASKED,   /* (x, fill): outside the domain, a constant or a sample of x */
  /* The rest are one value for the whole block. */
  SF_FORMULA_ACROSS, /* (x): combined by `op` */
  SF_FORMULA_SAMPLE, /* (x): for some element inside the domain, or else 0 */
  SF_FORMULA_COUNT,  /* of the elements inside */
  SF_FORMULA_FILLED  /* the number of those outside that it takes in, with their fill */
} sf_formula_kind;

typedef struct {
  sf_dtype dtype;
  int is_position; /* an int64 that a variant may narrow to the type of its indices */
} sf_part_type;

/* Formulas are positions in the kernel's list, where 0 stands for none. */
typedef struct {
  sf_formula_kind kind;
  sf_op op;
  sf_part_type type;
  int operands[3];
  int ref;
} sf_formula;

/* The formulas from `first` up to `end`, which read only each other. */
typedef struct {
  int first, end;
  int outputs[SF_MAX_PARTS];
} sf_combiner;

typedef struct {
  int term;
  int argument; /* a term that `value` reads besides the tuple, or none */
  sf_combiner value;
} sf_reducer_result;

typedef enum {
  SF_REDUCER_OWN, /* a reduction term's own. The others may stand in for several of those. */
  SF_REDUCER_SOFTMAX,
  SF_REDUCER_VARIANCE
} sf_reducer_kind;

typedef struct {
  sf_reducer_kind kind;
  int part_count, input_count, result_count;
  sf_part_type types[SF_MAX_PARTS];
  sf_op identities[SF_MAX_PARTS]; /* each part starts at this operator's identity */
  int inputs[SF_MAX_PARTS];       /* terms */
  sf_combiner merge;
  /* Where these are empty, an element's inputs are a tuple, and are merged. */
  sf_combiner add_element, add_block;
  sf_reducer_result results[SF_MAX_PARTS];
} sf_reducer;

static inline const sf_reducer_result *sf_result_for(const sf_reducer *reducer, int term) {
  for (int i = 0; i < reducer->result_count; i++)
    if (reducer->results[i].term == term) return &reducer->results[i];
  return NULL;
}

#endif
