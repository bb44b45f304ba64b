/* logits.h: the wide result of a matmul that a softmax takes, such as a language model's scores.
 *
 * A backward pass computes such logits again, and only a chunk of their columns at a time. These
 * functions need a rescuer. */
#ifndef SF_LOGITS_H
#define SF_LOGITS_H

#include "graph/build.h"

typedef struct {
  enum {
    SF_APART,     /* from the logits */
    SF_BY_COLUMN, /* each of its columns needs only that column of the logits */
    SF_JOINED,    /* likewise, but it is small, and is put together from its chunks */
    SF_ADDED,     /* a matmul along the columns, which is the sum of those of the chunks */
    SF_LATER      /* needs one of the last two */
  } kind;
  int axis;        /* that has the columns */
  bool is_shifted; /* a number for each row has been subtracted */
} sf_logit_use;

typedef struct {
  int first, last;    /* the matmul, and the last node that is joined or added */
  sf_logit_use *uses; /* for each node, less `first`. A matmul's is also that of its result. */
} sf_logits;

/* Whether a matmul gives logits that every `live` node can take in chunks. With `in_forward`, those
 * nodes may reduce or pick from them in any way. */
bool sf_find_logits(sf_arena *arena, const sf_graph *graph, int matmul, const bool *live,
                    const bool *in_forward, sf_logits *out_logits);

/* A copy in which logits are computed in chunks, or NULL if there are none. */
sf_status sf_chunk_logits(sf_arena *arena, const sf_graph *graph, sf_graph **out_graph,
                          sf_error *err);

#endif
