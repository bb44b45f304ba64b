/* expr.h: the objects behind ShapeEnv and Expr, shared by sym.c and expr.c. */
#ifndef SF_PY_EXPR_H
#define SF_PY_EXPR_H

#include "sym.h"

typedef struct {
  PyObject ob_base;
  sf_env *env;
} sf_py_shape_env;

/* As sf_py_from_sym, but a literal stays an Expr. */
PyObject *sf_py_expr(PyObject *env, sf_sym a);
/* Returns 0, or raises and returns -1. */
int sf_py_int64(PyObject *value, int64_t *out);
/* Returns the answer, which becomes a guard if it is not proved, or raises and returns -1. */
int sf_py_guard(PyObject *env, sf_sym condition);

#endif
