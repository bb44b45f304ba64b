/* sym.h: between Python's ShapeEnv and Expr and the library's sf_env and sf_sym. */
#ifndef SF_PY_SYM_H
#define SF_PY_SYM_H

#include "module.h"

#include "shapefuse/sym.h"

/* Borrowed from a ShapeEnv. Raises and gives NULL for any other object. */
sf_env *sf_py_env(PyObject *env);
/* A new, empty ShapeEnv. */
PyObject *sf_py_new_env(void);
/* The ShapeEnv of an Expr, borrowed. NULL, with nothing raised, for any other object. */
PyObject *sf_py_env_of(PyObject *expression);

/* Takes an integer, or an Expr of this ShapeEnv. Returns 0, or raises and returns -1. */
int sf_py_to_sym(PyObject *env, PyObject *value, sf_sym *out);
/* An int for a literal, otherwise an Expr. For the null handle, raises the environment's error. */
PyObject *sf_py_from_sym(PyObject *env, sf_sym a);
/* A tuple of those. */
PyObject *sf_py_size_tuple(PyObject *env, int count, const sf_sym *sizes);

#endif
