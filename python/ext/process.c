/* process.c: the interpreter's signals, PyTorch's count of threads, and the cache's folder. */
#include "module.h"

#include "shapefuse/system.h"

/* The exception that a handler raises stays pending, for sf_py_raise to keep. */
static bool has_signal_raised(void) {
  PyGILState_STATE state = PyGILState_Ensure();
  bool has_raised = PyErr_CheckSignals() < 0;
  PyGILState_Release(state);
  return has_raised;
}

static PyObject *cache_folder(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  sf_cache_info cache;
  sf_error err;
  if (sf_cache_describe(&cache, &err) != SF_OK) return sf_py_raise(&err);
  return PyUnicode_DecodeFSDefault(cache.folder);
}

int sf_py_add_process(PyObject *module) {
  static PyMethodDef functions[] = {
      {"cache_folder", cache_folder, METH_NOARGS, "Where built kernels are kept."},
      {NULL, NULL, 0, NULL},
  };
  sf_set_interrupt_check(has_signal_raised);
  return PyModule_AddFunctions(module, functions);
}

/* OpenMP keeps a count for each thread, which PyTorch sets when that thread first asks for it. */
int sf_py_adopt_thread_count(void) {
  static _Thread_local bool is_adopted;
  PyObject *torch = is_adopted ? NULL : PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!torch || torch == Py_None) return 0;
  PyObject *count = PyObject_CallMethod(torch, "get_num_threads", NULL);
  is_adopted = count;
  Py_XDECREF(count);
  return is_adopted ? 0 : -1;
}
