/* program.h: _C.Program, as the extension's other files see it. */
#ifndef SF_PY_PROGRAM_H
#define SF_PY_PROGRAM_H

#include "module.h"

#include "shapefuse/program.h"

extern PyTypeObject sf_py_program_type;

/* Some arguments that the caller has just read, which spares the run reading them again. */
typedef struct {
  int count;
  bool are_plain; /* none is lazily negated */
  sf_tensor tensors[8];
} sf_py_read_tensors;

/* Runs a _C.Program. Returns what calling it would. `read` may be NULL. */
PyObject *sf_py_program_run(PyObject *program, PyObject *const *arguments, Py_ssize_t count,
                            const sf_py_read_tensors *read);

/* `args` holds a Program and a list of its arguments, which `look` gets instead of a run. */
PyObject *sf_py_program_inspect(PyObject *args,
                                PyObject *(*look)(sf_program *, int, const sf_datum *));

#endif
