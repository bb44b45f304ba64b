/* axes.h: loops, and how each was made from others. A kernel's stages and a user's tensors both
 * have nests of them. An axis is a position in an array, after those that it was made from. */
#ifndef SF_AXES_H
#define SF_AXES_H

#include "base/base.h"
#include "shapefuse/primitives.h"
#include "shapefuse/sym.h"

typedef enum {
  SF_SERIAL,
  SF_UNROLL,
  SF_VECTOR, /* the innermost loop only */
  SF_BLOCK,  /* the outermost loops only; all of them share one flat grid */
  SF_THREAD_X,
  SF_THREAD_Y,
  SF_THREAD_Z,
  SF_CLUSTER
} sf_parallel;

typedef enum {
  SF_AXIS_ROOT,
  SF_AXIS_OUTER, /* of a split of `parent`; the inner half is the next axis */
  SF_AXIS_INNER,
  SF_AXIS_MERGED,  /* `parent` outside `other` */
  SF_AXIS_RUN,     /* of merged `parent`: the part that one round of inner half `other` covers */
  SF_AXIS_ALIGNED, /* `parent`, shifted so that the class's anchor is aligned */
} sf_axis_origin;

typedef struct {
  sf_axis_origin origin;
  int parent, other; /* aligned: `other` is the axis that stands for the outer level, or -1 */
  sf_sym extent;
  sf_parallel parallel;
  uint32_t roots; /* the dimensions, or a tensor's axes, that it comes from */
  bool is_trimmed, is_batched, is_reversed, is_overlapped;
  bool is_single; /* an outer half that sf_fit left out of the loops */
  int least;      /* of a fitted loop: the extent that it stands for is at least this */
} sf_axis;

/* Whether it is the inner half of a split that has an outer loop. */
static inline bool sf_is_piece(const sf_axis *axis) {
  return axis->origin == SF_AXIS_INNER && !axis[-1].is_single;
}

/* Loops, outermost first. */
typedef struct {
  int count;
  int axes[SF_MAX_LOOPS];
} sf_nest;

/* A negative position counts from the end. */
static inline int sf_wrap(const sf_nest *nest, int position) {
  return position < 0 ? position + nest->count : position;
}
void sf_move(sf_nest *nest, int from, int to);
sf_nest sf_root_nest(uint32_t roots);
/* -1 if the nest has no such loop. */
int sf_position_of(const sf_nest *nest, int axis);
static inline bool sf_nest_has(const sf_nest *nest, int axis) {
  return sf_position_of(nest, axis) >= 0;
}
bool sf_same_nest(const sf_nest *a, const sf_nest *b);

/* Whether an axis is another, or was made from it. */
bool sf_comes_from(const sf_axis *axes, int id, int ancestor);
/* The dimensions that a nest visits in full. */
uint32_t sf_whole_roots(const sf_axis *axes, sf_nest nest);
/* Whether two nests visit the same points, each once. */
bool sf_cover_alike(const sf_axis *axes, sf_nest a, sf_nest b);
/* Whether the loops count through their dimensions in row-major order. */
bool sf_runs_in_order(const sf_axis *axes, sf_nest nest);

#endif
