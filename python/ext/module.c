/* module.c: the entry point of shapefuse._C. */
#include "module.h"

#include "shapefuse/system.h"

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shapefuse._C",
    .m_doc = "Bindings to the Shapefuse C library.",
    .m_size = -1,
};

static int (*const topics[])(PyObject *module) = {
    sf_py_add_errors,  sf_py_add_explain,  sf_py_add_expr,     sf_py_add_graph,
    sf_py_add_host,    sf_py_add_program,  sf_py_add_padding,  sf_py_add_sym,
    sf_py_add_kmeans,  sf_py_add_jit,      sf_py_add_gradient, sf_py_add_schedule,
    sf_py_add_arrays,  sf_py_add_activity, sf_py_add_capsules, sf_py_add_frames,
    sf_py_add_process, sf_py_add_bundle,
};

PyMODINIT_FUNC PyInit__C(void) {
  PyObject *module = PyModule_Create(&definition);
  for (size_t i = 0; module && i < Py_ARRAY_LENGTH(topics); i++) {
    if (topics[i](module) < 0) Py_CLEAR(module);
  }
  if (module && PyModule_AddStringConstant(module, "VERSION", sf_version()) < 0) Py_CLEAR(module);
  return module;
}
