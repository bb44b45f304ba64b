/* sym.c: ShapeEnv, which holds symbols and the facts about them. */
#include "expr.h"

static PyTypeObject env_type;

sf_env *sf_py_env(PyObject *env) {
  if (Py_IS_TYPE(env, &env_type)) return ((sf_py_shape_env *)env)->env;
  PyErr_Format(PyExc_TypeError, "expected a ShapeEnv, got %R", env);
  return NULL;
}

PyObject *sf_py_new_env(void) {
  sf_py_shape_env *self = PyObject_New(sf_py_shape_env, &env_type);
  if (!self) return NULL;
  self->env = sf_env_create();
  if (self->env) return (PyObject *)self;
  Py_DECREF(self);
  return sf_py_fail(SF_ERR_MEMORY, "out of host memory");
}

static PyObject *create(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *kwargs) {
  static char *names[] = {NULL};
  return PyArg_ParseTupleAndKeywords(args, kwargs, ":ShapeEnv", names) ? sf_py_new_env() : NULL;
}

static void destroy(sf_py_shape_env *self) {
  sf_env_release(self->env);
  PyObject_Free(self);
}

/* Leaves the default in `out` for a missing argument, and takes None as `open`. */
static int read_bound(PyObject *value, int64_t open, int64_t *out) {
  if (value == Py_None) *out = open;
  return !value || value == Py_None ? 0 : sf_py_int64(value, out);
}

static PyObject *symbol(PyObject *self, PyObject *args, PyObject *kwargs) {
  static char *names[] = {"name", "min", "max", "hint", NULL};
  const char *name = NULL;
  PyObject *low = NULL, *high = NULL, *given_hint = Py_None;
  int64_t min = 0, max = SF_NO_MAX, hint;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|zOOO:symbol", names, &name, &low, &high,
                                   &given_hint) ||
      read_bound(low, SF_NO_MIN, &min) < 0 || read_bound(high, SF_NO_MAX, &max) < 0 ||
      read_bound(given_hint, 0, &hint) < 0)
    return NULL;
  return sf_py_expr(
      self, sf_sym_symbol(sf_py_env(self), name, min, max, given_hint == Py_None ? NULL : &hint));
}

static PyObject *narrow(PyObject *self, PyObject *args, PyObject *kwargs) {
  static char *names[] = {"symbol", "min", "max", NULL};
  PyObject *given, *low = NULL, *high = NULL;
  int64_t min = SF_NO_MIN, max = SF_NO_MAX;
  sf_sym target;
  sf_error err;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|OO:narrow", names, &given, &low, &high) ||
      sf_py_to_sym(self, given, &target) < 0 || read_bound(low, SF_NO_MIN, &min) < 0 ||
      read_bound(high, SF_NO_MAX, &max) < 0)
    return NULL;
  return sf_py_none_or_raise(sf_sym_narrow(sf_py_env(self), target, min, max, &err), &err);
}

static PyObject *suggest(PyObject *self, PyObject *args) {
  PyObject *given;
  long long typical;
  sf_sym target;
  sf_error err;
  if (!PyArg_ParseTuple(args, "OL:suggest", &given, &typical) ||
      sf_py_to_sym(self, given, &target) < 0)
    return NULL;
  return sf_py_none_or_raise(sf_sym_suggest(sf_py_env(self), target, typical, &err), &err);
}

static PyObject *check(PyObject *self, PyObject *args, PyObject *kwargs) {
  static char *names[] = {"condition", "reason", NULL};
  PyObject *given;
  const char *reason = NULL;
  sf_sym condition;
  sf_error err;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|z:check", names, &given, &reason) ||
      sf_py_to_sym(self, given, &condition) < 0)
    return NULL;
  return sf_py_none_or_raise(sf_env_check(sf_py_env(self), condition, reason, &err), &err);
}

static PyObject *decide(PyObject *self, PyObject *given) {
  sf_sym condition;
  if (sf_py_to_sym(self, given, &condition) < 0) return NULL;
  sf_truth truth = sf_sym_decide(sf_py_env(self), condition);
  return truth == SF_UNPROVED ? Py_NewRef(Py_None) : PyBool_FromLong(truth == SF_TRUE);
}

static PyObject *guard(PyObject *self, PyObject *given) {
  sf_sym condition;
  if (sf_py_to_sym(self, given, &condition) < 0) return NULL;
  int answer = sf_py_guard(self, condition);
  return answer < 0 ? NULL : PyBool_FromLong(answer);
}

static int read_symbol(PyObject *self, PyObject *key, sf_sym *out) {
  if (!PyUnicode_Check(key)) return sf_py_to_sym(self, key, out);
  const char *name = PyUnicode_AsUTF8(key);
  if (!name) return -1;
  *out = sf_sym_find(sf_py_env(self), name);
  if (!out->id) sf_py_fail(SF_ERR_INVALID, "this ShapeEnv has no symbol named %R", key);
  return out->id ? 0 : -1;
}

static PyObject *evaluate_at(PyObject *self, sf_sym a, PyObject *items, sf_sym *symbols,
                             int64_t *values) {
  int count = (int)PyList_GET_SIZE(items);
  for (int i = 0; i < count; i++) {
    PyObject *key, *value;
    if (!PyArg_Parse(PyList_GET_ITEM(items, i), "(OO)", &key, &value) ||
        read_symbol(self, key, &symbols[i]) < 0 || sf_py_int64(value, &values[i]) < 0)
      return NULL;
  }
  sf_env *env = sf_py_env(self);
  int64_t result;
  sf_error err;
  if (sf_sym_evaluate(env, a, count, symbols, values, &result, &err) != SF_OK)
    return sf_py_raise(&err);
  return sf_sym_is_condition(env, a) ? PyBool_FromLong(result) : PyLong_FromLongLong(result);
}

static PyObject *evaluate(PyObject *self, PyObject *args, PyObject *kwargs) {
  static char *names[] = {"expression", "values", NULL};
  PyObject *given, *mapping;
  sf_sym a;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OO:evaluate", names, &given, &mapping) ||
      sf_py_to_sym(self, given, &a) < 0)
    return NULL;
  if (!PyObject_HasAttrString(mapping, "items"))
    return PyErr_Format(PyExc_TypeError, "values must map symbols to ints, got %R", mapping);
  PyObject *items = PyMapping_Items(mapping);
  if (!items) return NULL;
  sf_sym *symbols = PyMem_New(sf_sym, PyList_GET_SIZE(items));
  int64_t *values = PyMem_New(int64_t, PyList_GET_SIZE(items));
  PyObject *result =
      symbols && values ? evaluate_at(self, a, items, symbols, values) : PyErr_NoMemory();
  PyMem_Free(symbols);
  PyMem_Free(values);
  Py_DECREF(items);
  return result;
}

static PyMethodDef env_methods[] = {
    {"symbol", SF_PY_METHOD(symbol), METH_VARARGS | METH_KEYWORDS,
     "symbol($self, name=None, min=0, max=None, hint=None)\n--\n\n"
     "A new symbol. Bounds are inclusive, None being open. Without a hint it is unbacked."},
    {"narrow", SF_PY_METHOD(narrow), METH_VARARGS | METH_KEYWORDS,
     "narrow($self, symbol, min=None, max=None)\n--\n\nTightens a symbol's declared bounds."},
    {"suggest", suggest, METH_VARARGS,
     "suggest($self, symbol, typical, /)\n--\n\n"
     "Names a typical value, which steers tuning and never decides a condition."},
    {"check", SF_PY_METHOD(check), METH_VARARGS | METH_KEYWORDS,
     "check($self, condition, reason=None)\n--\n\n"
     "Makes a condition a fact and a run-time assertion. Raises if it is provably false."},
    {"decide", decide, METH_O,
     "decide($self, condition, /)\n--\n\nTrue or False if proved, otherwise None."},
    {"guard", guard, METH_O,
     "guard($self, condition, /)\n--\n\n"
     "The proved answer, or else the answer at the hints, which becomes a fact and a guard."},
    {"evaluate", SF_PY_METHOD(evaluate), METH_VARARGS | METH_KEYWORDS,
     "evaluate($self, expression, values)\n--\n\n"
     "The value of an expression, given a mapping from symbols or their names to ints."},
    {0},
};

static PyTypeObject env_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "shapefuse.ShapeEnv",
    .tp_doc = "ShapeEnv()\n--\n\nSymbols for sizes, and what is known about them.",
    .tp_basicsize = sizeof(sf_py_shape_env),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_methods = env_methods,
};

int sf_py_add_sym(PyObject *module) { return PyModule_AddType(module, &env_type); }
