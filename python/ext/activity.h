/* activity.h: what the process has done, as counts and as the log. */
#ifndef SF_PY_ACTIVITY_H
#define SF_PY_ACTIVITY_H

#include "module.h"

#include "shapefuse/products.h"

/* Counts a product that the host computes, once between resets. `counted` is its program's dict,
 * which starts empty. Returns 0, or -1 with an exception set. */
int sf_py_count_product(PyObject *counted, const sf_product *product, int rank);

#endif
