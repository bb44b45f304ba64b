/* module.h: what the files of the extension shapefuse._C share. */
#ifndef SF_PY_MODULE_H
#define SF_PY_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "shapefuse/core.h"

/* Raises the subclass of sf.Error that matches the status, and returns NULL. After a failed
 * callback, the Python exception that it left pending is kept instead. */
PyObject *sf_py_raise(const sf_error *err);
/* The same with a message in the format of PyErr_Format. */
PyObject *sf_py_fail(sf_status status, const char *format, ...);

/* None, or else as sf_py_raise. */
PyObject *sf_py_none_or_raise(sf_status status, const sf_error *err);

/* These two take the item's reference, and give the sequence up if the item is NULL. */
/* Fills a place of a new list or tuple. */
static inline void sf_py_put(PyObject **sequence, Py_ssize_t place, PyObject *item) {
  if (item)
    PySequence_Fast_ITEMS(*sequence)[place] = item;
  else
    Py_CLEAR(*sequence);
}

static inline void sf_py_append(PyObject **list, PyObject *item) {
  if (!item || PyList_Append(*list, item) < 0) Py_CLEAR(*list);
  Py_XDECREF(item);
}

/* Gives this thread the count of CPU threads that PyTorch was set to. Returns 0 or -1. */
int sf_py_adopt_thread_count(void);

/* For method tables and slots, whose entries have many signatures. */
#define SF_PY_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Each topic adds its names to the module, and returns 0 or -1. */
int sf_py_add_activity(PyObject *module);
int sf_py_add_arrays(PyObject *module);
int sf_py_add_bundle(PyObject *module);
int sf_py_add_capsules(PyObject *module);
int sf_py_add_errors(PyObject *module);
int sf_py_add_explain(PyObject *module);
int sf_py_add_expr(PyObject *module);
int sf_py_add_frames(PyObject *module);
int sf_py_add_gradient(PyObject *module);
int sf_py_add_graph(PyObject *module);
int sf_py_add_host(PyObject *module);
int sf_py_add_jit(PyObject *module);
int sf_py_add_kmeans(PyObject *module);
int sf_py_add_process(PyObject *module);
int sf_py_add_program(PyObject *module);
int sf_py_add_padding(PyObject *module);
int sf_py_add_schedule(PyObject *module);
int sf_py_add_sym(PyObject *module);

static inline sf_device sf_py_device_at(int cuda_index) {
  return cuda_index < 0 ? (sf_device){SF_DEVICE_CPU, 0} : (sf_device){SF_DEVICE_CUDA, cuda_index};
}

#endif
