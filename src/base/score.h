/* score.h: what generated attention does to each product of a query and a key. It is plain data. */
#ifndef SF_SCORE_H
#define SF_SCORE_H

#include "base/scalar.h"

enum { SF_MAX_SCORE_TERMS = 192, SF_MAX_NUMBERS = 16, SF_MAX_SUMMARIES = 4 };
enum { SF_MAX_SCORE_OPERANDS = 8, SF_MAX_GRADIENTS = 8 };
enum { SF_WIDEST_BACKWARD = 128 }; /* the heads that a GPU's tuned backward loop takes */

/* The axes of the scores, and sets of them. */
enum { SF_BATCH_AXIS, SF_HEAD_AXIS, SF_QUERY_AXIS, SF_KEY_AXIS, SF_SCORE_RANK };
enum {
  SF_ALONG_HEADS = 1 << SF_HEAD_AXIS,
  SF_ALONG_QUERIES = 1 << SF_QUERY_AXIS,
  SF_ALONG_KEYS = 1 << SF_KEY_AXIS,
  SF_ALONG_TILE = SF_ALONG_QUERIES | SF_ALONG_KEYS
};

typedef enum {
  SF_SCORE_CONSTANT,
  SF_SCORE_SIZE,    /* the call's size `ref` */
  SF_SCORE_SCALAR,  /* the program's argument `ref` */
  SF_SCORE_PRODUCT, /* in float32 */
  SF_SCORE_INDEX,   /* along its one axis */
  SF_SCORE_OPERAND, /* the tensor that comes `ref` places after the first that follows the value */
  SF_SCORE_RANDOM,  /* random_bits(a seed, a start for the row + the key) >> `ref` */
  SF_SCORE_APPLY,
  /* Only a backward pass has these. The last three are the same along the keys. */
  SF_SCORE_SECOND_PRODUCT, /* of the output's gradient and a value */
  SF_SCORE_WEIGHT,         /* exp(score - top) */
  SF_SCORE_TOP,            /* the largest score */
  SF_SCORE_TOTAL,          /* of the weights */
  SF_SCORE_ROW_SUM         /* of the term `summed` */
} sf_score_kind;

/* A result of a backward pass is a term at every query and key, which is 0 wherever the weight is.
 * It is whole, or multiplied by a matrix that has a row for each key, or for each query. */
enum { SF_WHOLE, SF_OVER_KEYS, SF_OVER_QUERIES };
/* On a GPU, a matrix is the key, the query or the output's gradient, or else a column of ones. */
enum { SF_FOR_QUERY, SF_FOR_KEY, SF_FOR_VALUE, SF_FOR_OTHER };
typedef struct {
  uint8_t term, form, role;
} sf_score_gradient;

/* Terms are positions in the list, after their operands, and 0 stands for none. */
typedef struct {
  sf_scalar constant;
  int32_t ref;
  uint16_t op, dtype;
  uint8_t kind, operands[3];
  uint8_t axes;                    /* those that it varies along */
  uint8_t is_on_host, has_product; /* it follows from numbers alone; it needs the product */
  uint8_t unused;
} sf_score_term;

typedef struct {
  int value, live;      /* a score is the first, in float32, or minus infinity unless the second */
  int unscaled, factor; /* their product is the value, and the latter is on the host */
  /* Where this fails, the mask has made a score faint or minus infinity. A faint score has no
   * weight in a row that has a clear one. */
  int clear;
  int is_paged;        /* the key and value are caches, whose tables are the last two operands */
  int blind_gives_nan; /* for a query that sees no key; otherwise it gives zeros */
  int has_rounded_product; /* the program rounds it to 16 bits */
  int sink;                /* a further score in each row, for no value; or 0 */
  int kept;                /* a factor of the weights once they are summed, as in dropout; or 0 */
  /* With gradients, it is a backward pass. Its last operands are the output's gradient, and a
   * matrix for each. */
  int summed, gradient_count;
  /* A GPU is given each row's sum, and the two parts of its log-sum-exp, as operands. Its weights
   * are those of the softmax, and it has no top or total. */
  struct {
    int top, log_total;
  } given;
  sf_score_gradient gradients[SF_MAX_GRADIENTS];
  int count, number_count, summary_count, unused;
  uint8_t numbers[SF_MAX_NUMBERS]; /* the terms that the host works out for the kernel */
  /* The parts of `live` and `clear` whose bounds over a tile are found by looking at every element.
   */
  uint8_t summaries[SF_MAX_SUMMARIES], padding[4];
  sf_score_term terms[SF_MAX_SCORE_TERMS];
} sf_score;

/* Sets the flags of all that the flagged terms need, short of what the host keeps to itself. */
static inline void sf_mark_needed(const sf_score *score, bool *is_needed) {
  for (int id = score->count - 1; id > 0; id--)
    for (int i = 0; is_needed[id] && !score->terms[id].is_on_host && i < 3; i++)
      is_needed[score->terms[id].operands[i]] = true;
}

#endif
