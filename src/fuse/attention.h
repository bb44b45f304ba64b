/* attention.h: finding the attention that is generated, and its score function. */
#ifndef SF_FUSE_ATTENTION_H
#define SF_FUSE_ATTENTION_H

#include "fuse/libraries.h"

/* An sf_product_fusion, whose context is an sf_library_choice. It takes an attention node with the
 * work that makes its mask, or a matmul with the softmax, the scores and the matmul before it. */
bool sf_fuse_attention(const void *choice, const sf_copying *copying, int position,
                       sf_value *out_results);

/* score_terms.c. A term of 0 as an operand gives 0, and so does a score that has no more room. */

int sf_add_score_term(sf_score *score, sf_score_term term);
int sf_score_constant(sf_score *score, sf_dtype dtype, sf_scalar value);
int sf_score_product(sf_score *score);
int sf_score_index(sf_score *score, int axes);
/* The operands that it does not take are not read. */
int sf_score_apply(sf_score *score, sf_op op, sf_dtype dtype, int a, int b, int c);
/* Takes the mask out of this term, and fills in the rest of the score. False if it cannot. */
bool sf_finish_score(sf_score *score, int root, bool may_approximate);

/* score_reader.c */

/* Reads nodes that broadcast to the scores. */
typedef struct {
  const sf_copying *copying;
  int position;   /* of the product that gives the output */
  sf_shape shape; /* of the scores */
  sf_score score;
  int operand_count, size_count;
  sf_value operands[SF_MAX_SCORE_OPERANDS]; /* in the copy, with four axes */
  sf_sym sizes[SF_MAX_NUMBERS];
  bool *has_product; /* for each node, whether it follows from the first matmul; or NULL */
  sf_value product;  /* that matmul's result */
  bool *is_read;     /* for each node: it was taken in. NULL with `has_product` */
  int visits;
} sf_score_reader;

/* The term for a node of the original graph, or 0. */
int sf_read_score(sf_score_reader *reader, sf_value x);
int sf_score_size(sf_score_reader *reader, sf_sym size);
/* The operand of x if that has the same elements in the same row-major order, and otherwise null.
 * `graph` is the copy or the original. */
sf_value sf_before_reshaping(const sf_copying *copying, const sf_graph *graph, sf_value x);
bool sf_is_stored_by_rows(sf_graph *graph, const sf_node *stored);
/* x in the copy, with its leading axes as a batch and heads. */
sf_value sf_with_four_axes(sf_graph *graph, sf_value x);

/* pages.c */

typedef struct {
  sf_value cache, table; /* [pages, heads, rows, width], and int32 [batch, pages] within range */
} sf_paged;

/* For keys or values of the copy, with four axes. Both are null unless x comes from such a cache.
 */
sf_paged sf_find_pages(const sf_copying *copying, sf_value x);

#endif
