/* graph.h: _C.Graph, as the extension's other files see it. */
#ifndef SF_PY_GRAPH_H
#define SF_PY_GRAPH_H

#include "module.h"

#include "shapefuse/graph.h"

typedef struct {
  PyObject_HEAD PyObject *env;
  sf_graph *graph;
  int output_count;
} sf_py_graph;

extern PyTypeObject sf_py_graph_type;

#endif
