/* attention.h: finding the attention that is generated, and its score function. */
#ifndef SF_FUSE_ATTENTION_H
#define SF_FUSE_ATTENTION_H

#include "fuse/libraries.h"
#include "graph/softmax.h"

typedef struct sf_score_reader sf_score_reader;

/* An sf_product_fusion, whose context is an sf_library_choice. It takes an attention node with the
 * work that makes its mask, or a matmul with the softmax, the scores and the matmul before it. */
bool sf_fuse_attention(const void *choice, const sf_copying *copying, int position,
                       sf_value *out_results);
/* `parts` is the product at that position, and `given` has the query, key and value. On a GPU a
 * third result takes the logarithm of the total out of the second. */
bool sf_add_attention_call(sf_score_reader *reader, int position, const sf_product_parts *parts,
                           const sf_value *given, sf_library library, sf_value *out_results);
/* A copy of x if its rows are unlikely to suit the copy engine, which is far the quickest way. */
sf_value sf_in_aligned_rows(sf_graph *graph, sf_value x);

/* attention_regions.c: a copy in which the backward passes of attention that are written
 * out have become calls, or NULL if there are none. Needs a rescuer. */
sf_status sf_fuse_backward_regions(sf_arena *arena, const sf_machine *machine,
                                   const sf_graph *graph, sf_graph **out_graph, sf_error *err);

/* score_terms.c. A term of 0 as an operand gives 0, and so does a score that has no more room. */

int sf_add_score_term(sf_score *score, sf_score_term term);
int sf_score_constant(sf_score *score, sf_dtype dtype, sf_scalar value);
int sf_score_real(sf_score *score, double value);
bool sf_score_is(const sf_score *score, int id, double constant);
/* The product, or a kind that only a backward pass has. */
int sf_score_leaf(sf_score *score, sf_score_kind kind);
int sf_score_index(sf_score *score, int axes);
/* The operands that it does not take are not read. */
int sf_score_apply(sf_score *score, sf_op op, sf_dtype dtype, int a, int b, int c);
/* Whether a term is 0 wherever the weight is, as long as the rest is finite. */
bool sf_vanishes_with_weight(const sf_score *score, int root);
/* A term in float32, with the host's factors and divisors of the product gathered, and with its
 * bfloat16 arithmetic on the product in float32. */
int sf_regrouped(sf_score *score, int id);
/* Takes the mask out of this term, and fills in the rest of the score. False if it cannot.
 * The loop must go back for the keys that it skipped if a row's others are faint
 * too. */
bool sf_finish_score(sf_score *score, int root);

/* score_weights.c */

/* The same term without the top and the total, for weights that add up to 1; or 0. */
int sf_in_final_weights(sf_score *score, int id);
/* If so, each row's sum is then that of the output times its gradient. */
bool sf_sums_as_softmax_does(sf_score *score);

/* score_reader.c */

/* Reads nodes that broadcast to the scores. */
struct sf_score_reader {
  const sf_copying *copying;
  bool is_on_cpu;
  sf_shape shape; /* of the scores */
  sf_score score;
  int operand_count, size_count;
  sf_value operands[SF_MAX_SCORE_OPERANDS]; /* in the copy, with four axes */
  sf_sym sizes[SF_MAX_NUMBERS];
  sf_value leaves[SF_SCORE_ROW_SUM + 1]; /* by kind: the node that the loop works out, if any */
  bool *has_product;                     /* for each node, whether it follows from those; or NULL */
  int visits;
};

/* The term for a node of the original graph that broadcasts to the scores, or 0. */
int sf_read_score(sf_score_reader *reader, sf_value x);
/* The same for one that has an element for each score, perhaps with other leading axes. */
int sf_read_matrices(sf_score_reader *reader, sf_value x, bool is_transposed);
/* For a value of the copy, of the scores' rank, that varies along these of the four axes. */
int sf_score_operand(sf_score_reader *reader, sf_value x, int axes);
int sf_score_size(sf_score_reader *reader, sf_sym size);
/* Whether a node of the original graph has matrices of the same sizes as the scores. */
bool sf_is_like_scores(const sf_score_reader *reader, sf_value x);
/* x in the copy, with its leading axes as a batch and heads. */
sf_value sf_with_four_axes(sf_graph *graph, sf_value x);

/* attention_operands.c. The values that these give are in the copy. */

/* Reads the scores of an attention node of either form, and gives its query, key and value. */
int sf_read_attention_node(sf_score_reader *reader, const sf_product_parts *parts, int *out_scale,
                           sf_value *out_operands);
/* Whether the host's library should keep a node, because its mask is in memory as a whole matrix.
 */
bool sf_mask_suits_library(const sf_score_reader *reader);
/* An operand of a matmul in the original graph, with the leading axes of the scores; or null. */
sf_value sf_beside_scores(const sf_score_reader *reader, sf_value original, sf_dtype dtype);
/* As after a projection, whose result is parted into heads and transposed. */
bool sf_has_inner_heads(sf_graph *graph, sf_value x);
/* Keys or values that are repeated for each head of a group, without the repeats. */
sf_value sf_unrepeated(const sf_copying *copying, sf_value x);

/* attention_backward.c */

/* A call that is being put together. Its values are in the copy, with the leading axes of the
 * scores. The results are in float32, but for a GPU's of the keys and values. */
typedef struct {
  sf_score_reader reader;
  sf_value operands[SF_MASK], gradient; /* the query, key and value; that of the output */
  sf_value output, log_sum_exp;         /* for a GPU, if they were saved */
  sf_value matrices[SF_MAX_GRADIENTS], results[SF_MAX_GRADIENTS];
} sf_backward_call;

/* Whether a node of either form that has a log-sum-exp is better generated than left to the host.
 */
bool sf_trains_faster(const sf_machine *machine, const sf_score_reader *reader,
                      const sf_product_parts *parts);
/* Each adds a result, or is false. A null matrix is a column of ones. */
bool sf_add_attention_gradient(sf_backward_call *call, int term, int form, int role,
                               sf_value matrix);
/* For a term that is to be summed along these axes of the scores: it sums along one at most. */
bool sf_add_gradient_sums(sf_backward_call *call, int term, uint32_t axes);
/* Adds the call to the copy, and sets its results. */
bool sf_finish_backward_call(sf_backward_call *call, int scores);
/* A result of sf_add_gradient_sums, with the axes of the scores in their order. */
sf_value sf_partly_summed(const sf_backward_call *call, int number);
bool sf_fuse_backward_node(const sf_library_choice *choice, const sf_score_reader *reader,
                           const sf_product_parts *parts, sf_value *out_results);

/* pages.c */

typedef struct {
  sf_value cache, table; /* [pages, heads, rows, width], and int32 [batch, pages] within range */
} sf_paged;

/* For keys or values of the copy, with four axes. Both are null unless x comes from such a cache.
 */
sf_paged sf_find_pages(const sf_copying *copying, sf_value x);

#endif
