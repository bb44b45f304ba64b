/* tensor.h: Python arrays as sf_tensor, without linking to their libraries. */
#ifndef SF_PY_TENSOR_H
#define SF_PY_TENSOR_H

#include "module.h"

/* Describes a PyTorch tensor, or a NumPy array or other buffer. `owner` becomes the object, as a
 * borrowed reference. Returns 0, or -1 with an exception set. */
int sf_py_read_tensor(PyObject *object, bool for_writing, sf_tensor *out);

/* 1 if the object's memory holds the negatives of its values, 0 if not, -1 on an exception. */
int sf_py_is_negated(PyObject *object);

/* The stream on which the library of `tensor_type` now queues work for the device. */
int sf_py_current_stream(PyTypeObject *tensor_type, sf_device device, void **out_stream);

/* A new tuple of Python ints. */
PyObject *sf_py_int_tuple(int count, const int64_t *values);

#endif
