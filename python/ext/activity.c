/* activity.c: what the process has done, as counts and as the log. */
#include "module.h"
#include "shapefuse/program.h"
#include "shapefuse/system.h"

static PyObject *stats(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  sf_stats now = sf_get_stats();
  return Py_BuildValue("{sLsLsLsL}", "builds", (long long)now.builds, "cache_hits",
                       (long long)now.cache_hits, "launches", (long long)now.launches, "replays",
                       (long long)now.replays);
}

static PyObject *reset_stats(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  sf_reset_stats();
  Py_RETURN_NONE;
}

static PyObject *release_records(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  sf_release_records();
  Py_RETURN_NONE;
}

static PyObject *log_line(PyObject *Py_UNUSED(module), PyObject *args) {
  int topic;
  const char *line;
  if (!PyArg_ParseTuple(args, "is", &topic, &line)) return NULL;
  sf_log_line((sf_log_topic)topic, line);
  Py_RETURN_NONE;
}

int sf_py_add_activity(PyObject *module) {
  static PyMethodDef functions[] = {
      {"stats", stats, METH_NOARGS, "The library's counts for the whole process."},
      {"reset_stats", reset_stats, METH_NOARGS, "Sets those counts to zero."},
      {"release_records", release_records, METH_NOARGS,
       "Frees every program's recorded launches. Later calls record again."},
      {"log_line", log_line, METH_VARARGS, "Writes a line if SHAPEFUSE_LOG names its topic."},
      {NULL, NULL, 0, NULL},
  };
  if (PyModule_AddFunctions(module, functions) < 0) return -1;
  return PyModule_AddIntMacro(module, SF_LOG_TRACE) < 0
             ? -1
             : PyModule_AddIntMacro(module, SF_LOG_FALLBACK);
}
