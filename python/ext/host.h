/* host.h: an sf_host whose tensors are those of a Python array library. */
#ifndef SF_PY_HOST_H
#define SF_PY_HOST_H

#include "module.h"

#include "shapefuse/program.h"

/* _C.Framework: how one library makes tensors on one device. See _C.pyi. */
typedef struct {
  PyObject_HEAD sf_device device;
  PyTypeObject *tensor_type;
  PyObject *dtypes, *allocate, *view, *view_as, *copy;
  PyObject *allocate_row_major, *address; /* may be NULL */
} sf_py_framework;

extern PyTypeObject sf_py_framework_type;

/* The state of one run. Every `owner` that it hands out is a new reference to a Python tensor. */
typedef struct {
  sf_host host;
  const sf_py_framework *framework;
  PyObject *calls;    /* a tuple of callables, by token */
  PyObject *products; /* a tuple of callables in the order of the ops, or None */
  PyObject *counted;  /* as for sf_py_count_product */
  PyThreadState *suspended;
} sf_py_host;

/* Borrows the framework and the other objects. Returns 0, or -1 with an exception set. */
int sf_py_host_init(sf_py_host *host, const sf_py_framework *framework, PyObject *calls,
                    PyObject *products, PyObject *counted);

#endif
