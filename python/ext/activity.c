#include "activity.h"

#include "shapefuse/program.h"
#include "shapefuse/system.h"

/* Counts by a product's kind, rank and operands. A reset replaces it. */
static PyObject *library_products;

static int add_one(PyObject *key) {
  PyObject *before = PyDict_GetItem(library_products, key);
  PyObject *after = PyLong_FromLong(before ? PyLong_AsLong(before) + 1 : 1);
  int status = after ? PyDict_SetItem(library_products, key, after) : -1;
  Py_XDECREF(after);
  return status;
}

int sf_py_count_product(PyObject *counted, const sf_product *product, int rank) {
  PyObject *node = PyLong_FromVoidPtr((void *)product);
  int status = node ? 0 : -1;
  if (node && PyDict_GetItem(counted, node) != library_products) {
    PyObject *key =
        Py_BuildValue("siI", sf_op_describe(product->op)->name, rank, product->operands);
    status = key && add_one(key) == 0 ? PyDict_SetItem(counted, node, library_products) : -1;
    Py_XDECREF(key);
  }
  Py_XDECREF(node);
  return status;
}

static PyObject *list_products(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  return PyDict_Copy(library_products);
}

static PyObject *stats(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  sf_stats now = sf_get_stats();
  return Py_BuildValue("{sLsLsLsL}", "builds", (long long)now.builds, "cache_hits",
                       (long long)now.cache_hits, "launches", (long long)now.launches, "replays",
                       (long long)now.replays);
}

static PyObject *reset_stats(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  PyObject *empty = PyDict_New();
  if (!empty) return NULL;
  Py_SETREF(library_products, empty);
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
      {"library_products", list_products, METH_NOARGS, "Counts the products that hosts computed."},
      {"reset_stats", reset_stats, METH_NOARGS, "Sets those counts to zero."},
      {"release_records", release_records, METH_NOARGS,
       "Frees every program's recorded launches. Later calls record again."},
      {"log_line", log_line, METH_VARARGS, "Writes a line if SHAPEFUSE_LOG names its topic."},
      {NULL, NULL, 0, NULL},
  };
  Py_XSETREF(library_products, PyDict_New());
  if (!library_products || PyModule_AddFunctions(module, functions) < 0) return -1;
  return PyModule_AddIntMacro(module, SF_LOG_TRACE) < 0
             ? -1
             : PyModule_AddIntMacro(module, SF_LOG_FALLBACK);
}
