/* geometry.h: one call's numbers for a kernel, and the class that they fall in.
 *
 * This runs on every launch, so it allocates nothing. */
#ifndef SF_GEOMETRY_H
#define SF_GEOMETRY_H

#include "base/machine.h"
#include "kernel/kernel.h"
#include "kernel/tiling.h"

/* The most that 32-bit indices count to. It leaves room for the last tiles to overshoot. */
enum { SF_NARROW_LIMIT = 3 << 29 };

typedef struct {
  int64_t extent;
  const int64_t *strides; /* one for each form */
  uint32_t sources;       /* the kernel's axes that it stands for */
} sf_dimension;

/* For a dimension that stands in for a level without axes. */
extern const int64_t sf_no_strides[SF_MAX_FORMS];

typedef struct {
  const sf_kernel *kernel;
  const sf_machine *machine;
  int workers;          /* CPU threads */
  bool precedes_matmul; /* which may be waiting for it */

  /* The caller fills these, in the kernel's terms. A memory form's origin is an address. */
  int64_t extents[SF_MAX_AXES];
  int64_t strides[SF_MAX_AXES][SF_MAX_FORMS];
  int64_t origins[SF_MAX_FORMS];
  sf_scalar scalars[SF_MAX_SCALARS];

  /* sf_collapse fills these. Dimensions run from outermost to innermost in memory, level by level.
   * The inner level is the one that memory has innermost, and the only one of a kernel without a
   * reduction. A nested kernel's other two keep their order, and the second starts at
   * `first_middle`, which is otherwise 0. */
  sf_dimension dimensions[SF_MAX_AXES + 1];
  int count, first_middle, first_inner;
  sf_levels inner_level;
  int64_t outer_size, inner_size;
} sf_geometry;

/* What a variant may assume about one form. Bit i stands for dimension i. */
typedef struct {
  uint32_t moves;   /* the stride is not zero */
  uint32_t chained; /* the stride is the next dimension's stride times its extent; see sf_wraps */
  uint32_t unit;    /* the stride is 1; only told of a dimension that vectors run along */
  uint32_t aligned; /* every vector starts on its natural boundary */
  /* See classes/neighbours.h. Forms count from 1 here, so that 0 is none. */
  uint8_t leader; /* it is this form, moved by `distance` elements */
  int8_t distance;
  uint8_t window; /* the leader has one of this kind */
  uint8_t donor;  /* it repeats this form */
} sf_form_class;

/* Everything that a variant's code depends on besides the kernel and the machine. */
typedef struct {
  uint8_t scheduler, mode;
  uint8_t count, first_middle, first_inner, inner_level;
  uint8_t is_wide, is_empty;
  uint8_t lanes;
  uint8_t is_peeled; /* vectors start where those of form `anchor` are aligned */
  uint8_t is_long;   /* no vector spans more than two runs of the innermost dimension */
  uint8_t anchor;
  uint8_t team, unroll, depth;     /* each scheduler says what they mean to it */
  uint8_t first_row, first_column; /* of an epilogue */
  uint8_t is_bounded;              /* on a GPU: see sf_has_narrow_coordinates */
  uint8_t repeats_along;           /* the dimension of the forms that have a donor */
  uint8_t unused[1];
  sf_tiling tiling;   /* of an epilogue */
  uint32_t divisible; /* the dimensions whose extents the lanes are known to divide */
  sf_form_class forms[SF_MAX_FORMS];
} sf_class;

static inline size_t sf_class_bytes(const sf_kernel *kernel) {
  return offsetof(sf_class, forms) + sizeof(sf_form_class) * (size_t)kernel->forms.count;
}

uint32_t sf_level_dimensions(const sf_class *class, sf_levels level);

/* Orders the axes by their strides, drops those of size 1 and joins those that every form walks
 * without a gap. Starts the class, with one lane. */
void sf_collapse(sf_geometry *geometry, sf_class *out_class);

bool sf_needs_wide_indices(const sf_geometry *geometry);
/* What a CPU's class means by not being wide, since its counters always are: that coordinates fit
 * 32 bits and pass their tests, and that the same goes for the distances between a load's elements,
 * but for offsets that come from a tensor. */
bool sf_has_narrow_coordinates(const sf_geometry *geometry);

/* Moves a dimension inwards. */
void sf_move_dimension(sf_geometry *geometry, int from, int to);

/* Fills in what the strides say about each form, after any change to the dimensions' order. */
void sf_classify_strides(const sf_geometry *geometry, sf_class *class);

/* Sets the first slots of a variant's size code: the dimensions' extents, then the workers. */
static inline void sf_bind_dimensions(const sf_geometry *geometry, int64_t *slots) {
  for (int d = 0; d < geometry->count; d++) slots[d] = geometry->dimensions[d].extent;
  slots[geometry->count] = geometry->workers;
}

/* Whether a form steps from the end of one run of `inner` straight to the start of the next. */
bool sf_is_chained(const sf_dimension *outer, const sf_dimension *inner, int form);

/* Whether a form is one multiple of the flat index over dimensions `first` to `last`. */
bool sf_is_linear(const sf_form_class *form, int first, int last);

/* Whether a form steps from the end of the last dimension straight to the next index of the outer
 * level, whatever lies between those. The last dimension's bit of `chained` says so. */
static inline bool sf_wraps(const sf_class *class, int form) {
  return class->forms[form].chained >> (class->count - 1);
}

/* sf_is_linear over all dimensions. Such a form is `aligned` along the flat index, not row by row.
 */
bool sf_is_flat(const sf_class *class, int form);

/* Whether most of what is read lies at places that vary from lane to lane in any other way than
 * by one element. Neighbouring threads must then take neighbouring elements. */
bool sf_is_mostly_scattered(const sf_geometry *geometry, const sf_class *class);

/* Chooses lanes and alignment. A GPU's vectors run over the dimensions from `first` inwards. A
 * CPU's run along the innermost, with masked tails and any alignment, so that neither makes a
 * class. */
void sf_choose_vectors(const sf_geometry *geometry, int first, bool may_peel, sf_class *class);

/* The same for a CPU's vectors over the last two dimensions. False unless coordinates are narrow.
 */
bool sf_choose_vectors_across_rows(const sf_geometry *geometry, sf_class *class);

/* The same for a GPU's vectors of at most these lanes within the last dimension, with no peeling.
 */
void sf_choose_vectors_in_rows(const sf_geometry *geometry, int most, sf_class *class);

/* The same over the dimensions from `first` inwards, with peeling. */
void sf_choose_peeled_vectors(const sf_geometry *geometry, int first, int most, sf_class *class);
uint64_t sf_origin_in_elements(const sf_geometry *geometry, int form);

/* Whether a form's vectors start where those of `anchor` do; -1 is a form that is always zero. */
bool sf_is_in_phase(const sf_geometry *geometry, int form, int anchor, int along, int lanes);
/* Whether a form's vectors along dimension `along` all start on their natural boundary. */
bool sf_is_aligned(const sf_geometry *geometry, int form, int along, int lanes);

/* The vectors that cover `elements` in this class, whatever the peeling. */
int64_t sf_vector_count(const sf_class *class, int64_t elements);

/* The bytes of a memory form's element times the points at which it differs. */
int64_t sf_form_bytes(const sf_geometry *geometry, int form);

#endif
