/* program.h: _C.Program, as the extension's other files see it. */
#ifndef SF_PY_PROGRAM_H
#define SF_PY_PROGRAM_H

#include "module.h"

extern PyTypeObject sf_py_program_type;

/* Runs a _C.Program. Returns what calling it would. */
PyObject *sf_py_program_run(PyObject *program, PyObject *const *arguments, Py_ssize_t count);

#endif
