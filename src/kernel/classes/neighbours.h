/* neighbours.h: the loads of a stencil, which read one another's elements. On a GPU, a class says
 * which do, so that a thread loads each element once. */
#ifndef SF_NEIGHBOURS_H
#define SF_NEIGHBOURS_H

#include "kernel/geometry.h"

/* The term that loads a form, or NULL unless there is exactly one. */
const sf_term *sf_only_load(const sf_kernel *kernel, int form);
/* Whether a form is another, moved by this many elements. */
bool sf_is_moved(const sf_geometry *geometry, int form, int other, int64_t elements);
/* The forms in a form's run, of which each is the one before, moved by an element. */
int sf_count_neighbours(const sf_geometry *geometry, int form);
/* The kinds of window. In the first two, a form takes that step along the last dimension, and the
 * elements that each vector steps over are one aligned piece. In a loose one, two lanes of 16 bits
 * step by 2 from any address. */
enum { SF_DENSE_WINDOW = 1, SF_SPARSE_WINDOW, SF_LOOSE_WINDOW };
bool sf_has_window(const sf_geometry *geometry, int form, int window, int lanes);
/* Whether a form is where `donor` was a step earlier along a dimension, and the donor's loads were
 * not masked off there. */
bool sf_repeats(const sf_geometry *geometry, int form, int donor, int dimension);

/* These fill in the class's forms, and return whether they found anything. The first two give each
 * run of neighbours a leader, and need the lanes. */
bool sf_find_windows(const sf_geometry *geometry, sf_class *class);
bool sf_find_loose_windows(const sf_geometry *geometry, sf_class *class);
bool sf_find_repeats(const sf_geometry *geometry, int dimension, sf_class *class);

#endif
