/* products.h: a product's attributes to and from Python, by the table in shapefuse/products.h. */
#ifndef SF_PY_PRODUCTS_H
#define SF_PY_PRODUCTS_H

#include "module.h"

#include "shapefuse/products.h"

/* Sets the attributes that the dict names. Returns 0, or -1 with an exception set. */
int sf_py_read_attributes(PyObject *dict, sf_product *product);

/* A new reference. `rank` is that of the product's first operand. */
PyObject *sf_py_attribute(const sf_product *product, const sf_attribute_info *attribute, int rank);

#endif
