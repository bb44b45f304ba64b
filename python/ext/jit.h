/* jit.h: _C.Pattern, which tells whether a call is one that a trace was made for.
 *
 * A pattern is a list of steps. Each fetches one object into its own slot, from the call or from an
 * earlier slot, and tests it. The slots are then the arguments of the trace's program. */
#ifndef SF_PY_JIT_H
#define SF_PY_JIT_H

#include "program.h"

typedef struct sf_py_step sf_py_step;

typedef struct {
  PyObject ob_base;
  PyObject *description; /* owns every object that the steps point to */
  PyObject *keywords;    /* a tuple of names */
  PyObject *marked;      /* the marks on live arrays, by id */
  PyObject *run;
  /* Optional. Given every array that was read, it says at once whether they are plain and pass the
   * steps that are batched. If it does not say so, those steps are taken after all. */
  PyObject *batch_test;
  Py_ssize_t positional_count, step_count;
  sf_py_step *steps;
  int array_count, *array_places; /* as in sf_py_read_tensors */
  /* Why it last refused a call: at a step, or -1 for the arguments' count or keywords, or else by a
   * guard, whose error is kept. */
  Py_ssize_t failed_step;
  PyObject *failed_guard;
} sf_py_pattern;

extern PyTypeObject sf_py_pattern_type;

/* Returns 1 and leaves a new reference in each slot, 0 for another kind of call, or -1 with an
 * exception set. `out_read` has room for its arrays. The last three parameters are those of a
 * vectorcall. */
int sf_py_pattern_match(sf_py_pattern *pattern, PyObject **slots, sf_py_read_tensors *out_read,
                        PyObject *const *arguments, Py_ssize_t positional_count,
                        PyObject *keywords);

#endif
