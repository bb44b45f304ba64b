/* jit.c: _C.Dispatcher, the steady call of an sf.jit function. */
#include "jit.h"

#include <stddef.h>

typedef struct {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject *patterns; /* a tuple, replaced whole, so that a call in progress keeps its own */
} dispatcher;

enum { SLOTS_ON_STACK = 64, ARRAYS_ON_STACK = 8 };

static PyObject *guard_error;
/* Set while this thread traces. A jitted function that it calls must join that trace. */
static _Thread_local bool is_tracing;

static void note_failed_guard(sf_py_pattern *pattern) {
  PyObject *type = NULL, *error = NULL, *traceback = NULL;
  PyErr_Fetch(&type, &error, &traceback);
  Py_XSETREF(pattern->failed_guard, PyObject_Str(error));
  Py_XDECREF(type);
  Py_XDECREF(error);
  Py_XDECREF(traceback);
}

static PyObject *run_in_python(const sf_py_pattern *pattern, PyObject *const *slots,
                               const sf_py_read_tensors *read) {
  sf_py_just_read = read;
  PyObject *result = PyObject_Vectorcall(pattern->run, slots, (size_t)pattern->step_count, NULL);
  sf_py_just_read = NULL;
  return result;
}

/* NULL with no exception if the trace does not serve the call. */
static PyObject *try_pattern(sf_py_pattern *pattern, PyObject *const *arguments, Py_ssize_t count,
                             PyObject *keywords) {
  PyObject *on_stack[SLOTS_ON_STACK];
  size_t slot_count = (size_t)pattern->step_count;
  PyObject **slots = slot_count > SLOTS_ON_STACK ? PyMem_New(PyObject *, slot_count) : on_stack;
  sf_tensor few[ARRAYS_ON_STACK];
  sf_py_read_tensors read = {pattern->step_count, pattern->array_places,
                             pattern->array_count > ARRAYS_ON_STACK
                                 ? PyMem_New(sf_tensor, (size_t)pattern->array_count)
                                 : few,
                             false};
  PyObject *result = NULL;
  if (!slots || !read.tensors) {
    PyErr_NoMemory();
  } else if (sf_py_pattern_match(pattern, slots, &read, arguments, count, keywords) > 0) {
    result = Py_IS_TYPE(pattern->run, &sf_py_program_type)
                 ? sf_py_program_run(pattern->run, slots, pattern->step_count, &read)
                 : run_in_python(pattern, slots, &read);
    if (!result && PyErr_ExceptionMatches(guard_error)) note_failed_guard(pattern);
    for (size_t i = 0; i < slot_count; i++) Py_DECREF(slots[i]);
  }
  if (slots != on_stack) PyMem_Free(slots);
  if (read.tensors != few) PyMem_Free(read.tensors);
  return result;
}

static PyObject *try_patterns(const dispatcher *self, PyObject *const *arguments, Py_ssize_t count,
                              PyObject *keywords) {
  PyObject *patterns = Py_XNewRef(self->patterns), *result = NULL;
  for (Py_ssize_t i = 0; patterns && i < PyTuple_GET_SIZE(patterns); i++) {
    result =
        try_pattern((sf_py_pattern *)PyTuple_GET_ITEM(patterns, i), arguments, count, keywords);
    if (result || PyErr_Occurred()) break;
  }
  Py_XDECREF(patterns);
  return result;
}

static PyObject *dispatch(PyObject *self, PyObject *const *arguments, size_t flags,
                          PyObject *keywords) {
  if (!is_tracing) {
    PyObject *result =
        try_patterns((dispatcher *)self, arguments, PyVectorcall_NARGS(flags), keywords);
    if (result || PyErr_Occurred()) return result;
  }
  PyObject *slow_path = PyObject_GetAttrString(self, is_tracing ? "_function" : "_trace_and_run");
  PyObject *result = slow_path ? PyObject_Vectorcall(slow_path, arguments, flags, keywords) : NULL;
  Py_XDECREF(slow_path);
  return result;
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                                PyObject *Py_UNUSED(keywords)) {
  /* Before Python 3.12, a subclass does not inherit this flag. */
  if (type->tp_call == PyVectorcall_Call) type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  dispatcher *self = (dispatcher *)type->tp_alloc(type, 0);
  if (self) self->vectorcall = dispatch;
  return (PyObject *)self;
}

static PyObject *get_patterns(PyObject *object, void *Py_UNUSED(closure)) {
  PyObject *patterns = ((dispatcher *)object)->patterns;
  return patterns ? Py_NewRef(patterns) : PyTuple_New(0);
}

static int set_patterns(PyObject *object, PyObject *patterns, void *Py_UNUSED(closure)) {
  bool valid = patterns && PyTuple_Check(patterns);
  for (Py_ssize_t i = 0; valid && i < PyTuple_GET_SIZE(patterns); i++)
    valid = Py_IS_TYPE(PyTuple_GET_ITEM(patterns, i), &sf_py_pattern_type);
  if (valid)
    Py_XSETREF(((dispatcher *)object)->patterns, Py_NewRef(patterns));
  else
    sf_py_fail(SF_ERR_INVALID, "a tuple of patterns was expected.");
  return valid ? 0 : -1;
}

static int dispatcher_traverse(PyObject *object, visitproc visit, void *arg) {
  Py_VISIT(((dispatcher *)object)->patterns);
  return 0;
}

static int dispatcher_clear(PyObject *object) {
  Py_CLEAR(((dispatcher *)object)->patterns);
  return 0;
}

static void dispatcher_dealloc(PyObject *object) {
  PyObject_GC_UnTrack(object);
  dispatcher_clear(object);
  Py_TYPE(object)->tp_free(object);
}

static PyGetSetDef dispatcher_attributes[] = {
    {"_patterns", get_patterns, set_patterns, "The traces, in the order in which to try them.",
     NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

static PyTypeObject dispatcher_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shapefuse._C.Dispatcher",
    .tp_doc = "Runs the first trace that serves a call, or else the subclass's _trace_and_run.",
    .tp_basicsize = sizeof(dispatcher),
    .tp_flags =
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(dispatcher, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = dispatcher_new,
    .tp_traverse = dispatcher_traverse,
    .tp_clear = dispatcher_clear,
    .tp_dealloc = dispatcher_dealloc,
    .tp_getset = dispatcher_attributes,
};

static PyObject *set_tracing(PyObject *Py_UNUSED(module), PyObject *value) {
  is_tracing = value == Py_True;
  Py_RETURN_NONE;
}

int sf_py_add_jit(PyObject *module) {
  static PyMethodDef functions[] = {
      {"set_tracing", set_tracing, METH_O, "Says whether this thread is tracing."},
      {NULL, NULL, 0, NULL},
  };
  guard_error = PyObject_GetAttrString(module, "GuardError");
  if (!guard_error || PyModule_AddFunctions(module, functions) < 0 ||
      PyModule_AddType(module, &sf_py_pattern_type) < 0)
    return -1;
  return PyModule_AddType(module, &dispatcher_type);
}
