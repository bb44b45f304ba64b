/* program.h: _C.Program, as the extension's other files see it. */
#ifndef SF_PY_PROGRAM_H
#define SF_PY_PROGRAM_H

#include "module.h"

#include "shapefuse/program.h"

extern PyTypeObject sf_py_program_type;

/* Some arguments that the caller has just read, which spares the run reading them again. */
typedef struct {
  Py_ssize_t argument_count;
  const int *places; /* for each argument: its place among the tensors, or -1 */
  sf_tensor *tensors;
  bool are_plain; /* none is lazily negated */
} sf_py_read_tensors;

/* For Python that stands between such a caller and its program. The first program to run on this
 * thread takes it. May be NULL. */
extern _Thread_local const sf_py_read_tensors *sf_py_just_read;

/* NULL unless this object was read, as the argument at this position. `read` may be NULL. */
static inline const sf_tensor *sf_py_recall_tensor(const sf_py_read_tensors *read,
                                                   Py_ssize_t position, const PyObject *object) {
  if (!read || position < 0 || position >= read->argument_count || read->places[position] < 0)
    return NULL;
  const sf_tensor *known = &read->tensors[read->places[position]];
  return known->owner == object ? known : NULL;
}

/* Runs a _C.Program. Returns what calling it would. `read` may be NULL. */
PyObject *sf_py_program_run(PyObject *program, PyObject *const *arguments, Py_ssize_t count,
                            const sf_py_read_tensors *read);

/* `args` holds a Program and a list of its arguments, which `look` gets instead of a run. */
PyObject *sf_py_program_inspect(PyObject *args,
                                PyObject *(*look)(sf_program *, int, const sf_datum *));

#endif
