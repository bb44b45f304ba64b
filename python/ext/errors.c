/* errors.c: sf.Error and its subclasses, one for each kind of status. */
#include "module.h"

#include <stdarg.h>
#include <string.h>

static PyObject *base_class;
static PyObject *classes[SF_ERR_DOMAIN + 1];

PyObject *sf_py_fail(sf_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  PyErr_FormatV(classes[status] ? classes[status] : base_class, format, arguments);
  va_end(arguments);
  return NULL;
}

PyObject *sf_py_raise(const sf_error *err) {
  return PyErr_Occurred() ? NULL : sf_py_fail(err->status, "%s", err->message);
}

PyObject *sf_py_none_or_raise(sf_status status, const sf_error *err) {
  return status == SF_OK ? Py_NewRef(Py_None) : sf_py_raise(err);
}

int sf_py_add_errors(PyObject *module) {
  /* A second base lets code that expects Python's own exception catch ours too. */
  const struct {
    sf_status status;
    const char *name;
    PyObject *also;
    const char *doc;
  } kinds[] = {
      {SF_ERR_MEMORY, "shapefuse.OutOfMemoryError", NULL, "An allocation failed."},
      {SF_ERR_INVALID, "shapefuse.ArgumentError", PyExc_ValueError,
       "A malformed program or argument."},
      {SF_ERR_SHAPE, "shapefuse.ShapeError", NULL,
       "A wrong rank, size or stride, or a failed check."},
      {SF_ERR_DTYPE, "shapefuse.DTypeError", PyExc_TypeError, "A wrong element type."},
      {SF_ERR_DEVICE, "shapefuse.DeviceError", NULL, "A wrong, missing or failing device."},
      {SF_ERR_GUARD, "shapefuse.GuardError", NULL,
       "The call is valid, but this program assumed other sizes."},
      {SF_ERR_INDEX, "shapefuse.OutOfRangeError", PyExc_IndexError,
       "A gather or scatter index out of range."},
      {SF_ERR_DOMAIN, "shapefuse.DomainError", PyExc_ValueError,
       "A value that its operator does not take."},
      {SF_ERR_SCHEDULE, "shapefuse.ScheduleError", NULL, "An illegal schedule."},
      {SF_ERR_TOOLCHAIN, "shapefuse.ToolchainError", NULL,
       "The C compiler or NVRTC is missing or failed."},
      {SF_ERR_LIMIT, "shapefuse.LimitError", NULL, "A stated limit was passed."},
  };
  base_class = PyErr_NewExceptionWithDoc("shapefuse.Error", "The base of Shapefuse's errors.",
                                         PyExc_RuntimeError, NULL);
  if (PyModule_AddObjectRef(module, "Error", base_class) < 0) return -1;
  for (size_t i = 0; i < Py_ARRAY_LENGTH(kinds); i++) {
    PyObject *bases = PyTuple_Pack(kinds[i].also ? 2 : 1, base_class, kinds[i].also);
    if (!bases) return -1;
    PyObject *type = PyErr_NewExceptionWithDoc(kinds[i].name, kinds[i].doc, bases, NULL);
    Py_DECREF(bases);
    classes[kinds[i].status] = type;
    if (PyModule_AddObjectRef(module, strchr(kinds[i].name, '.') + 1, type) < 0) return -1;
  }
  return 0;
}
