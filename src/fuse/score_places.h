/* score_places.h: where a node of the original graph is read for each score. */
#ifndef SF_FUSE_SCORE_PLACES_H
#define SF_FUSE_SCORE_PLACES_H

#include "fuse/attention.h"

enum { SF_NO_AXIS = -1 };

/* Along each of a node's axes, the index is `starts` plus that of an axis of the frame, if any. The
 * frame is the shape of the scores, or one whose leading axes are a reshape of theirs. */
typedef struct {
  const sf_shape *frame;
  int axes[SF_MAX_RANK];
  sf_sym starts[SF_MAX_RANK];
} sf_score_place;

/* score_reader.c */

/* Where the first operand of a view is read. So it is for a pad whose fill is not reached. */
bool sf_move_through(const sf_score_reader *reader, const sf_node *node, const sf_score_place *at,
                     sf_score_place *out);
/* What is read of a node, as a value of the copy that broadcasts to the frame; or null. */
sf_value sf_value_in_frame(const sf_score_reader *reader, sf_value original,
                           const sf_score_place *at);

/* score_diagonals.c */

/* For a node that depends on the query and the key only through their difference: the same with
 * one row, which has an element for each diagonal from the last query's first. Otherwise null. */
sf_value sf_on_diagonals(const sf_score_reader *reader, sf_value x, const sf_score_place *at);
/* The matrices that such rows stand for, as a view. Both have four axes. */
sf_value sf_from_diagonals(const sf_score_reader *reader, sf_value rows);

#endif
