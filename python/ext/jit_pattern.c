/* jit_pattern.c: matching a call, and the state that its function reads, against a trace. */
#include "jit.h"

#include "tensor.h"

/* These two are in step with _jit/core/pattern.py. */
typedef enum {
  ARGUMENT,
  ROOT,
  ITEM,
  ELEMENT,
  ATTRIBUTE,
  CALL,
  GLOBAL,
  MEMBER,
  DICT,
  CELL,
  CONTEXT,
  ANY_ITEM /* of a list of strings, the first that is a key */
} fetch_kind;
typedef enum {
  ANY,
  IDENTICAL,
  EQUAL,
  TYPE,
  LENGTH,
  KEYS,
  SAME_AS,
  ARRAY,
  CODE,
  ABSENT,
  TRUE
} test_kind;

/* Bounds are inclusive. Axes of one `group` from 0 up have one size in a call. */
typedef struct {
  long long min, max;
  int group;
} axis_test;

enum { MAX_GROUPS = 64, NO_GROUP = -1, MARK_HINT_FIELD = 3 };

typedef struct {
  PyObject *types, *marks;
  int dtype, cuda_index, rank;
  int is_dense;
  int place; /* among the pattern's arrays */
  int inner_first[SF_MAX_RANK];
  axis_test axes[SF_MAX_RANK];
} array_test;

struct sf_py_step {
  fetch_kind fetch;
  test_kind test;
  Py_ssize_t parent; /* a slot; for a call, how many slots it takes */
  uint64_t version;  /* of the dict that it last looked in, or 0 */
  PyObject *item;    /* what that holds for the key while it keeps the version; may be NULL */
  Py_ssize_t place;  /* the key, where that is a position */
  PyObject *holder;  /* the globals or the class that has the key */
  PyObject *key, *expected;
  PyObject *globals; /* of a function with the code that is expected */
  PyTypeObject *type;
  Py_ssize_t number; /* a length, or a slot */
  array_test *array;
  bool is_batched;
};

/* What the arrays tested so far have shown. */
typedef struct {
  sf_tensor *tensors;
  uint64_t known_groups;
  int64_t group_sizes[MAX_GROUPS];
} findings;

static PyObject *cell_contents(PyObject *function, Py_ssize_t place) {
  PyObject *cells = PyFunction_GetClosure(function);
  PyObject *cell = cells ? PyTuple_GetItem(cells, place) : NULL;
  return cell ? PyCell_Get(cell) : NULL;
}

static PyObject *context_value(PyObject *variable) {
  PyObject *value = NULL;
  return PyContextVar_Get(variable, NULL, &value) < 0 ? NULL : value;
}

static PyObject *first_item(PyObject *dict, PyObject *keys) {
  PyObject *item = NULL;
  for (Py_ssize_t i = 0; !item && i < PyList_GET_SIZE(keys); i++)
    item = PyDict_GetItem(dict, PyList_GET_ITEM(keys, i));
  return item;
}

/* Up to Python 3.12, each change to a dict gives it a version that no dict has had. */
static PyObject *item_of(PyObject *dict, sf_py_step *step) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  uint64_t version = PyDict_Check(dict) ? ((PyDictObject *)dict)->ma_version_tag : 0;
#pragma GCC diagnostic pop
#else
  uint64_t version = 0;
#endif
  if (!version || version != step->version) {
    bool is_any = step->fetch == ANY_ITEM;
    step->item = is_any ? first_item(dict, step->key) : PyDict_GetItemWithError(dict, step->key);
    step->version = (is_any || PyUnicode_CheckExact(step->key)) && !PyErr_Occurred() ? version : 0;
  }
  return Py_XNewRef(step->item);
}

/* A new reference, or NULL. */
static PyObject *fetch(sf_py_step *step, PyObject *const *slots, PyObject *const *arguments) {
  switch (step->fetch) {
  case ARGUMENT: return Py_NewRef(arguments[step->place]);
  case ROOT: return Py_NewRef(step->key);
  case ANY_ITEM:
  case ITEM: return item_of(slots[step->parent], step);
  case ELEMENT: return PySequence_GetItem(slots[step->parent], step->place);
  case ATTRIBUTE: return PyObject_GetAttr(slots[step->parent], step->key);
  case CALL: return PyObject_Vectorcall(step->key, slots, (size_t)step->parent, NULL);
  case GLOBAL: return item_of(step->holder, step);
  case MEMBER: return Py_XNewRef(_PyType_Lookup((PyTypeObject *)step->holder, step->key));
  case DICT: return PyObject_GenericGetDict(slots[step->parent], NULL);
  case CONTEXT: return context_value(step->key);
  case CELL: return cell_contents(slots[step->parent], step->place);
  }
  return NULL;
}

static int is_equal(PyObject *a, PyObject *b);

/* For two lists or two tuples. */
static int have_equal_items(PyObject *a, PyObject *b) {
  int same = Py_SIZE(a) == Py_SIZE(b);
  for (Py_ssize_t i = 0; same > 0 && i < Py_SIZE(a) && i < Py_SIZE(b); i++)
    same = is_equal(PySequence_Fast_GET_ITEM(a, i), PySequence_Fast_GET_ITEM(b, i));
  return same;
}

/* Types must agree, and floats compare by their bits, so that NaN is itself and -0 is not 0. */
static int is_equal(PyObject *a, PyObject *b) {
  if (a == b) return 1;
  if (Py_TYPE(a) != Py_TYPE(b)) return 0;
  if (PyTuple_Check(a) || PyList_Check(a)) return have_equal_items(a, b);
  if (!PyFloat_Check(a)) return PyObject_RichCompareBool(a, b, Py_EQ);
  union {
    double real;
    uint64_t bits;
  } x = {PyFloat_AS_DOUBLE(a)}, y = {PyFloat_AS_DOUBLE(b)};
  return x.bits == y.bits;
}

/* An OrderedDict keeps an order of its own. */
static int has_ordered_keys(PyObject *dict, PyObject *keys) {
  PyObject *iterator = PyODict_Type.tp_iter(dict);
  PyObject *found = iterator ? PySequence_Tuple(iterator) : NULL;
  int same = found ? have_equal_items(found, keys) : -1;
  Py_XDECREF(iterator);
  Py_XDECREF(found);
  return same;
}

static int has_keys(PyObject *dict, PyObject *keys) {
  if (PyDict_GET_SIZE(dict) != PyTuple_GET_SIZE(keys)) return 0;
  if (PyTuple_GET_SIZE(keys) > 1 && PyODict_Check(dict)) return has_ordered_keys(dict, keys);
  Py_ssize_t position = 0, count = 0;
  PyObject *key = NULL;
  int same = 1;
  while (same > 0 && count < PyTuple_GET_SIZE(keys) && PyDict_Next(dict, &position, &key, NULL))
    same = is_equal(key, PyTuple_GET_ITEM(keys, count++));
  return same;
}

/* A typical size steers tuning alone, so it is no reason to trace again. */
static int same_mark(PyObject *a, PyObject *b) {
  int same = 1;
  for (Py_ssize_t i = 0; same > 0 && i < PyTuple_GET_SIZE(a); i++) {
    if (i != MARK_HINT_FIELD) same = is_equal(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i));
  }
  return same;
}

/* Whether the trace was made with every mark that the array has. */
static int honours_marks(const array_test *test, PyObject *marked, PyObject *array) {
  if (!PyDict_GET_SIZE(marked)) return 1;
  PyObject *id = PyLong_FromVoidPtr(array);
  if (!id) return -1;
  PyObject *marks = PyDict_GetItem(marked, id), *axis = NULL, *mark = NULL;
  Py_DECREF(id);
  Py_ssize_t position = 0;
  int honoured = 1;
  while (honoured > 0 && marks && PyDict_Next(marks, &position, &axis, &mark)) {
    PyObject *traced = PyDict_GetItem(test->marks, axis);
    honoured = traced ? same_mark(mark, traced) : 0;
  }
  return honoured;
}

static bool sizes_fit(const array_test *test, const sf_tensor *tensor, findings *found) {
  for (int axis = 0; axis < test->rank; axis++) {
    axis_test wanted = test->axes[axis];
    int64_t size = tensor->sizes[axis];
    if (size < wanted.min || size > wanted.max) return false;
    if (wanted.group == NO_GROUP) continue;
    if (found->known_groups >> wanted.group & 1 && found->group_sizes[wanted.group] != size)
      return false;
    found->known_groups |= (uint64_t)1 << wanted.group;
    found->group_sizes[wanted.group] = size;
  }
  return true;
}

/* A trace for any strides leaves dense arrays to a trace of their own, unless an axis of size 0 or
 * 1 may be all that makes them dense. */
static bool layout_fits(const array_test *test, const sf_tensor *tensor) {
  bool is_dense = true, has_unit = false;
  int64_t next = 1;
  for (int i = 0; i < test->rank; i++) {
    int axis = test->inner_first[i];
    if (tensor->sizes[axis] == 0) return true;
    has_unit |= tensor->sizes[axis] == 1;
    is_dense &= tensor->sizes[axis] == 1 || tensor->strides[axis] == next;
    next *= tensor->sizes[axis];
  }
  return test->is_dense ? is_dense : !is_dense || has_unit;
}

static bool is_among(PyTypeObject *type, PyObject *types) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(types); i++) {
    if (PyTuple_GET_ITEM(types, i) == (PyObject *)type) return true;
  }
  return false;
}

static int is_array(const array_test *test, PyObject *object, PyObject *marked, findings *found) {
  if (!is_among(Py_TYPE(object), test->types)) return 0;
  sf_tensor *tensor = &found->tensors[test->place];
  if (sf_py_read_tensor(object, false, tensor) < 0) return -1;
  int cuda_index = tensor->device.kind == SF_DEVICE_CUDA ? tensor->device.index : -1;
  if ((int)tensor->dtype != test->dtype || tensor->rank != test->rank ||
      cuda_index != test->cuda_index || !sizes_fit(test, tensor, found) ||
      !layout_fits(test, tensor))
    return 0;
  return honours_marks(test, marked, object);
}

static int passes(const sf_py_pattern *pattern, const sf_py_step *step, PyObject *object,
                  PyObject *const *slots, findings *found) {
  switch (step->test) {
  case ANY: return 1;
  case IDENTICAL: return object == step->expected;
  case EQUAL: return is_equal(object, step->expected);
  case TYPE: return Py_TYPE(object) == step->type;
  case LENGTH: return Py_TYPE(object) == step->type && PyObject_Length(object) == step->number;
  case KEYS: return Py_TYPE(object) == step->type ? has_keys(object, step->expected) : 0;
  case SAME_AS: return object == slots[step->number];
  case ARRAY: return is_array(step->array, object, pattern->marked, found);
  case CODE:
    return PyFunction_Check(object) && PyFunction_GET_CODE(object) == step->expected &&
           PyFunction_GET_GLOBALS(object) == step->globals;
  case ABSENT: return 0;
  case TRUE: return PyObject_IsTrue(object);
  }
  return 0;
}

static int same_keywords(PyObject *given, PyObject *wanted) {
  return given ? PyObject_RichCompareBool(given, wanted, Py_EQ) : !PyTuple_GET_SIZE(wanted);
}

static inline int take_step(const sf_py_pattern *pattern, Py_ssize_t slot, PyObject **slots,
                            PyObject *const *arguments, findings *found) {
  sf_py_step *step = &pattern->steps[slot];
  PyObject *object = slots[slot] = fetch(step, slots, arguments);
  if (object) return passes(pattern, step, object, slots, found);
  if (step->test != ABSENT) return 0;
  if (step->fetch == ATTRIBUTE && PyErr_ExceptionMatches(PyExc_AttributeError)) PyErr_Clear();
  slots[slot] = Py_NewRef(Py_None);
  return step->version || !PyErr_Occurred();
}

static int run_batch_test(const sf_py_pattern *pattern, sf_py_read_tensors *read) {
  PyObject *arrays = PyTuple_New(pattern->array_count);
  if (!arrays) return 0;
  for (int i = 0; i < pattern->array_count; i++)
    PyTuple_SET_ITEM(arrays, i, Py_NewRef(read->tensors[i].owner));
  PyObject *answer = PyObject_Call(pattern->batch_test, arrays, NULL);
  Py_DECREF(arrays);
  read->are_plain = answer == Py_True;
  Py_XDECREF(answer);
  return answer != NULL;
}

int sf_py_pattern_match(sf_py_pattern *pattern, PyObject **slots, sf_py_read_tensors *out_read,
                        PyObject *const *arguments, Py_ssize_t positional_count,
                        PyObject *keywords) {
  int matches = positional_count == pattern->positional_count
                    ? same_keywords(keywords, pattern->keywords)
                    : 0;
  findings found;
  found.tensors = out_read->tensors;
  found.known_groups = 0;
  Py_ssize_t filled = 0, slot = -1;
  while (matches > 0 && filled < pattern->step_count) {
    slot = filled++;
    if (pattern->steps[slot].is_batched)
      slots[slot] = Py_NewRef(Py_None);
    else
      matches = take_step(pattern, slot, slots, arguments, &found);
  }
  if (matches > 0 && pattern->batch_test) matches = run_batch_test(pattern, out_read);
  for (Py_ssize_t i = 0; matches > 0 && pattern->batch_test && !out_read->are_plain && i < filled;
       i++) {
    if (!pattern->steps[i].is_batched) continue;
    Py_DECREF(slots[slot = i]);
    matches = take_step(pattern, slot, slots, arguments, &found);
  }
  if (matches > 0) return 1;
  pattern->failed_step = slot;
  Py_CLEAR(pattern->failed_guard);
  while (filled > 0) Py_XDECREF(slots[--filled]);
  /* What cannot be fetched or read is another kind of call, whose own trace says what is wrong. */
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return -1;
  PyErr_Clear();
  return 0;
}

static bool parse_array(PyObject *description, array_test *test) {
  PyObject *axes = NULL;
  if (!PyArg_ParseTuple(description, "O!O!iipO!", &PyTuple_Type, &test->types, &PyDict_Type,
                        &test->marks, &test->dtype, &test->cuda_index, &test->is_dense,
                        &PyTuple_Type, &axes) ||
      PyTuple_GET_SIZE(axes) > SF_MAX_RANK)
    return false;
  test->rank = (int)PyTuple_GET_SIZE(axes);
  for (int i = 0; i < test->rank; i++) {
    axis_test parsed;
    int axis = 0;
    if (!PyArg_Parse(PyTuple_GET_ITEM(axes, i), "(iLLi)", &axis, &parsed.min, &parsed.max,
                     &parsed.group) ||
        axis < 0 || axis >= test->rank || parsed.group < NO_GROUP || parsed.group >= MAX_GROUPS)
      return false;
    test->inner_first[i] = axis;
    test->axes[axis] = parsed;
  }
  return true;
}

static bool parse_test(sf_py_step *step, Py_ssize_t slot) {
  PyObject *given = step->expected;
  switch (step->test) {
  case ANY:
  case IDENTICAL:
  case ABSENT:
  case TRUE:
  case EQUAL: return true;
  case CODE: return PyArg_Parse(given, "(OO)", &step->expected, &step->globals);
  case TYPE: return PyArg_Parse(given, "O!", &PyType_Type, &step->type);
  case LENGTH: return PyArg_Parse(given, "(O!n)", &PyType_Type, &step->type, &step->number);
  case KEYS:
    return PyArg_Parse(given, "(O!O!)", &PyType_Type, &step->type, &PyTuple_Type,
                       &step->expected) &&
           PyType_IsSubtype(step->type, &PyDict_Type);
  case SAME_AS:
    return PyArg_Parse(given, "n", &step->number) && step->number >= 0 && step->number < slot;
  case ARRAY:
    step->array = PyMem_Calloc(1, sizeof *step->array);
    return step->array && parse_array(given, step->array);
  }
  return false;
}

static bool parse_fetch(sf_py_step *step, Py_ssize_t slot, Py_ssize_t argument_count) {
  bool has_parent = step->parent >= 0 && step->parent < slot;
  switch (step->fetch) {
  case ARGUMENT:
    return PyArg_Parse(step->key, "n", &step->place) && step->place >= 0 &&
           step->place < argument_count;
  case CONTEXT:
  case ROOT: return true;
  case CALL: return step->parent >= 0 && step->parent <= slot;
  case GLOBAL: return PyArg_Parse(step->key, "(O!O)", &PyDict_Type, &step->holder, &step->key);
  case MEMBER: return PyArg_Parse(step->key, "(O!U)", &PyType_Type, &step->holder, &step->key);
  case CELL:
  case ELEMENT: return has_parent && PyArg_Parse(step->key, "n", &step->place);
  case ANY_ITEM: return has_parent && PyList_Check(step->key);
  case ITEM:
  case DICT:
  case ATTRIBUTE: return has_parent;
  }
  return false;
}

static bool parse_steps(sf_py_pattern *self) {
  Py_ssize_t argument_count = self->positional_count + PyTuple_GET_SIZE(self->keywords);
  for (Py_ssize_t slot = 0; slot < self->step_count; slot++) {
    sf_py_step *step = &self->steps[slot];
    PyObject *given = PyTuple_GET_ITEM(self->description, slot);
    if (PyTuple_Check(given) &&
        PyArg_ParseTuple(given, "inOiO", &step->fetch, &step->parent, &step->key, &step->test,
                         &step->expected) &&
        parse_fetch(step, slot, argument_count) && parse_test(step, slot)) {
      self->array_places[slot] = step->array ? step->array->place = self->array_count++ : -1;
      continue;
    }
    PyErr_Clear();
    sf_py_fail(SF_ERR_INVALID, "step %zd of a pattern is malformed.", slot);
    return false;
  }
  return true;
}

static bool mark_batched(sf_py_pattern *self, PyObject *slots) {
  for (Py_ssize_t i = 0; self->batch_test && i < PyTuple_GET_SIZE(slots); i++) {
    Py_ssize_t slot = PyLong_AsSsize_t(PyTuple_GET_ITEM(slots, i));
    if (slot < 0 || slot >= self->step_count) {
      sf_py_fail(SF_ERR_INVALID, "a pattern has no step %zd to leave to its batch test.", slot);
      return false;
    }
    self->steps[slot].is_batched = true;
  }
  return true;
}

static PyObject *pattern_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  static char *names[] = {"positional_count", "keywords",      "steps", "marked", "run",
                          "batch_test",       "batched_slots", NULL};
  sf_py_pattern given;
  PyObject *batched = NULL;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "nO!O!O!OOO!", names, &given.positional_count,
                                   &PyTuple_Type, &given.keywords, &PyTuple_Type,
                                   &given.description, &PyDict_Type, &given.marked, &given.run,
                                   &given.batch_test, &PyTuple_Type, &batched))
    return NULL;
  sf_py_pattern *self = (sf_py_pattern *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->positional_count = given.positional_count;
  self->keywords = Py_NewRef(given.keywords);
  self->description = Py_NewRef(given.description);
  self->marked = Py_NewRef(given.marked);
  self->run = Py_NewRef(given.run);
  self->batch_test = given.batch_test == Py_None ? NULL : Py_NewRef(given.batch_test);
  self->steps = PyMem_Calloc((size_t)PyTuple_GET_SIZE(given.description) + 1, sizeof *self->steps);
  self->step_count = self->steps ? PyTuple_GET_SIZE(given.description) : 0;
  self->array_places = PyMem_Calloc((size_t)self->step_count + 1, sizeof *self->array_places);
  if (!self->steps || !self->array_places) PyErr_NoMemory();
  if (!self->steps || !self->array_places || !parse_steps(self) || !mark_batched(self, batched))
    Py_CLEAR(self);
  return (PyObject *)self;
}

static int pattern_traverse(PyObject *object, visitproc visit, void *arg) {
  sf_py_pattern *self = (sf_py_pattern *)object;
  Py_VISIT(self->description);
  Py_VISIT(self->marked);
  Py_VISIT(self->run);
  Py_VISIT(self->batch_test);
  return 0;
}

static void pattern_dealloc(PyObject *object) {
  sf_py_pattern *self = (sf_py_pattern *)object;
  PyObject_GC_UnTrack(object);
  for (Py_ssize_t i = 0; i < self->step_count; i++) PyMem_Free(self->steps[i].array);
  PyMem_Free(self->steps);
  PyMem_Free(self->array_places);
  Py_DECREF(self->keywords);
  Py_DECREF(self->description);
  Py_DECREF(self->marked);
  Py_DECREF(self->run);
  Py_XDECREF(self->batch_test);
  Py_XDECREF(self->failed_guard);
  Py_TYPE(object)->tp_free(object);
}

static PyObject *pattern_refusal(PyObject *object, PyObject *Py_UNUSED(arguments)) {
  sf_py_pattern *self = (sf_py_pattern *)object;
  return self->failed_guard ? Py_NewRef(self->failed_guard) : PyLong_FromSsize_t(self->failed_step);
}

static PyMethodDef pattern_methods[] = {
    {"refusal", pattern_refusal, METH_NOARGS,
     "The guard's message, or the step, that last failed."},
    {NULL, NULL, 0, NULL},
};

PyTypeObject sf_py_pattern_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shapefuse._C.Pattern",
    .tp_doc = "The calls that one trace serves, and what runs them.",
    .tp_basicsize = sizeof(sf_py_pattern),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = pattern_new,
    .tp_traverse = pattern_traverse,
    .tp_dealloc = pattern_dealloc,
    .tp_methods = pattern_methods,
};
