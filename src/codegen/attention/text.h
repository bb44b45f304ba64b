/* text.h: the source of generated attention. */
#ifndef SF_ATTENTION_TEXT_H
#define SF_ATTENTION_TEXT_H

#include "base/text.h"
#include "runtime/attention/attention.h"

/* A whole source, whose entry points have these names. Gives the position at which the prelude
 * ends. */
const char *sf_attention_source(sf_arena *arena, const sf_machine *machine, const sf_score *score,
                                const sf_class *class, const char *const *names,
                                size_t *out_prelude_length);

/* score.c: the functions that the loops call. Those on a point take `batch, head, query, key`.
 *
 *     f32 sf_score(p, point, product)       less any factor that is left to the exponential
 *     sf_truth sf_is_live(p, point)
 *     i64 sf_summarised(p, number, point)
 *     sf_bounds sf_bound_live(p, tile), sf_bound_clear(p, tile)
 *
 * A GPU's backward pass also has sf_given_figures, sf_gradient_term and sf_gradient_factor.
 * SF_EACH_GRADIENT lists each gradient's number, its form, whether it needs the second product, and
 * the bytes of its elements. SF_FOR_QUERY, SF_FOR_KEY and SF_FOR_VALUE are such numbers, or -1.
 *
 * In place of the first two a CPU has functions of the type sf_keys_function: sf_score_keys and
 * sf_mask_keys; sf_keep_keys and sf_sink_keys if it has those terms; and in a backward pass
 * sf_summed_keys, with SF_GRADIENTS to list each gradient's function and form. */
void sf_add_score_functions(sf_text *text, const sf_score *score, const sf_class *class,
                            bool is_cuda);

#endif
