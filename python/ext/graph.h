/* graph.h: _C.Graph, as the extension's other files see it. */
#ifndef SF_PY_GRAPH_H
#define SF_PY_GRAPH_H

#include "module.h"

#include "shapefuse/graph.h"

typedef struct {
  PyObject_HEAD PyObject *env;
  sf_graph *graph;
} sf_py_graph;

extern PyTypeObject sf_py_graph_type;

typedef struct {
  int count;
  sf_value *items;
} sf_py_values;

/* Reads a list, as for "O&". The caller frees `items` with PyMem_Free, after a failure too. */
int sf_py_parse_values(PyObject *list, void *target);

#endif
