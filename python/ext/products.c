#include "products.h"

#include "expr.h"
#include "tensor.h"

static int read_axes(PyObject *list, int64_t *out) {
  if (!PyList_Check(list) || PyList_GET_SIZE(list) > SF_MAX_SPATIAL_AXES) {
    sf_py_fail(SF_ERR_SHAPE, "%R is not a list with a number for each of 1 to 3 axes.", list);
    return -1;
  }
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++)
    if (sf_py_int64(PyList_GET_ITEM(list, i), &out[i]) < 0) return -1;
  return 0;
}

int sf_py_read_attributes(PyObject *dict, sf_product *product) {
  const sf_attribute_info *each = sf_product_describe(product->op)->attributes;
  for (; each->name && !PyErr_Occurred(); each++) {
    PyObject *given = PyDict_GetItemString(dict, each->name);
    void *place = (char *)product + each->offset;
    if (!given || given == Py_None) continue;
    switch (each->type) {
    case SF_ATTRIBUTE_BOOL: *(bool *)place = PyObject_IsTrue(given) > 0; break;
    case SF_ATTRIBUTE_DTYPE:
    case SF_ATTRIBUTE_INTEGER: sf_py_int64(given, place); break;
    case SF_ATTRIBUTE_AXES: read_axes(given, place); break;
    case SF_ATTRIBUTE_REAL: *(double *)place = PyFloat_AsDouble(given); break;
    case SF_ATTRIBUTE_FACTOR: *(sf_factor *)place = (sf_factor){true, PyFloat_AsDouble(given)};
    }
  }
  return PyErr_Occurred() ? -1 : 0;
}

PyObject *sf_py_attribute(const sf_product *product, const sf_attribute_info *attribute, int rank) {
  const void *place = (const char *)product + attribute->offset;
  const sf_factor *factor = place;
  switch (attribute->type) {
  case SF_ATTRIBUTE_BOOL: return PyBool_FromLong(*(const bool *)place);
  case SF_ATTRIBUTE_DTYPE:
  case SF_ATTRIBUTE_INTEGER: return PyLong_FromLongLong(*(const int64_t *)place);
  case SF_ATTRIBUTE_AXES: return sf_py_int_tuple(rank - 2, place);
  case SF_ATTRIBUTE_REAL: return PyFloat_FromDouble(*(const double *)place);
  default: return factor->is_given ? PyFloat_FromDouble(factor->value) : Py_NewRef(Py_None);
  }
}
