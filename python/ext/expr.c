/* expr.c: Expr, a size expression with Python's operators, and the functions that build one. */
#include "expr.h"

typedef struct {
  PyObject ob_base;
  PyObject *env;
  sf_sym sym;
} expr;

typedef sf_sym (*builder)(sf_env *env, sf_sym a, sf_sym b);

static PyTypeObject expr_type;

static expr *as_expr(PyObject *object) {
  return Py_IS_TYPE(object, &expr_type) ? (expr *)object : NULL;
}
static sf_env *inner(PyObject *env) { return ((sf_py_shape_env *)env)->env; }

PyObject *sf_py_env_of(PyObject *expression) {
  return as_expr(expression) ? as_expr(expression)->env : NULL;
}

static PyObject *raise_status(PyObject *env) {
  sf_error err;
  if (sf_env_status(inner(env), &err) != SF_OK) return sf_py_raise(&err);
  return sf_py_fail(SF_ERR_INTERNAL, "a size expression is missing");
}

PyObject *sf_py_expr(PyObject *env, sf_sym a) {
  if (!a.id) return raise_status(env);
  expr *result = PyObject_New(expr, &expr_type);
  if (!result) return NULL;
  result->env = Py_NewRef(env);
  result->sym = a;
  return (PyObject *)result;
}

PyObject *sf_py_from_sym(PyObject *env, sf_sym a) {
  int64_t value;
  return sf_sym_is_int(inner(env), a, &value) ? PyLong_FromLongLong(value) : sf_py_expr(env, a);
}

PyObject *sf_py_size_tuple(PyObject *env, int count, const sf_sym *sizes) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) sf_py_put(&tuple, i, sf_py_from_sym(env, sizes[i]));
  return tuple;
}

int sf_py_int64(PyObject *value, int64_t *out) {
  int overflow;
  *out = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow) sf_py_fail(SF_ERR_LIMIT, "%R does not fit in 64 bits, as every size must", value);
  return *out == -1 && PyErr_Occurred() ? -1 : 0;
}

int sf_py_to_sym(PyObject *env, PyObject *value, sf_sym *out) {
  const expr *given = as_expr(value);
  int64_t literal;
  if (given && given->env == env) {
    *out = given->sym;
    return 0;
  }
  if (given && !sf_sym_is_int(inner(given->env), given->sym, NULL)) {
    sf_py_fail(SF_ERR_INVALID, "%R belongs to another ShapeEnv: use the symbols of one", value);
    return -1;
  }
  if (!PyIndex_Check(value)) {
    PyErr_Format(PyExc_TypeError, "expected an int or a size expression, got %R", value);
    return -1;
  }
  if (sf_py_int64(value, &literal) < 0) return -1;
  *out = sf_sym_int(inner(env), literal);
  if (!out->id) raise_status(env);
  return out->id ? 0 : -1;
}

int sf_py_guard(PyObject *env, sf_sym condition) {
  sf_error err;
  bool answer;
  if (!condition.id)
    raise_status(env);
  else if (sf_env_guard(inner(env), condition, &answer, &err) != SF_OK)
    sf_py_raise(&err);
  else
    return answer;
  return -1;
}

/* Arrays and tensors have __index__ too, and must be left to their own reflected operators. */
static bool is_operand(PyObject *value) {
  return PyLong_Check(value) || (PyIndex_Check(value) && !PyObject_HasAttrString(value, "__len__"));
}

static PyObject *binary(builder build, PyObject *left, PyObject *right) {
  PyObject *env = sf_py_env_of(as_expr(left) ? left : right);
  if (!(as_expr(left) || is_operand(left)) || !(as_expr(right) || is_operand(right)))
    Py_RETURN_NOTIMPLEMENTED;
  sf_sym a, b;
  if (sf_py_to_sym(env, left, &a) < 0 || sf_py_to_sym(env, right, &b) < 0) return NULL;
  return sf_py_expr(env, build(inner(env), a, b));
}

static PyObject *add(PyObject *a, PyObject *b) { return binary(sf_sym_add, a, b); }
static PyObject *subtract(PyObject *a, PyObject *b) { return binary(sf_sym_sub, a, b); }
static PyObject *multiply(PyObject *a, PyObject *b) { return binary(sf_sym_mul, a, b); }
static PyObject *floor_divide(PyObject *a, PyObject *b) { return binary(sf_sym_div, a, b); }
static PyObject *modulo(PyObject *a, PyObject *b) { return binary(sf_sym_mod, a, b); }

static PyObject *divide_and_modulo(PyObject *a, PyObject *b) {
  PyObject *quotient = floor_divide(a, b);
  if (!quotient || quotient == Py_NotImplemented) return quotient;
  return Py_BuildValue("NN", quotient, modulo(a, b));
}

/* On other integers &, | and ~ would be taken for bitwise operators, which they are not. */
static bool require_condition(PyObject *value) {
  const expr *given = as_expr(value);
  if (PyBool_Check(value)) return true;
  int64_t literal = -1;
  if (given) sf_sym_is_int(inner(given->env), given->sym, &literal);
  if (literal == 0 || literal == 1 || (given && sf_sym_is_condition(inner(given->env), given->sym)))
    return true;
  PyErr_Format(PyExc_TypeError,
               "&, | and ~ combine conditions, but %R is none: write (a > 0) & (b > 0), with the "
               "parentheses",
               value);
  return false;
}

static PyObject *connect(builder build, PyObject *a, PyObject *b) {
  if (!(as_expr(a) || is_operand(a)) || !(as_expr(b) || is_operand(b))) Py_RETURN_NOTIMPLEMENTED;
  return require_condition(a) && require_condition(b) ? binary(build, a, b) : NULL;
}

static PyObject *both(PyObject *a, PyObject *b) { return connect(sf_sym_and, a, b); }
static PyObject *either(PyObject *a, PyObject *b) { return connect(sf_sym_or, a, b); }

static PyObject *invert(expr *self) {
  if (!require_condition((PyObject *)self)) return NULL;
  return sf_py_expr(self->env, sf_sym_not(inner(self->env), self->sym));
}

static sf_sym negated(sf_env *env, sf_sym a) { return sf_sym_sub(env, sf_sym_int(env, 0), a); }

static PyObject *negative(expr *self) {
  return sf_py_expr(self->env, negated(inner(self->env), self->sym));
}

static PyObject *positive(PyObject *self) { return Py_NewRef(self); }

static PyObject *absolute(expr *self) {
  sf_env *env = inner(self->env);
  return sf_py_expr(self->env, sf_sym_max(env, self->sym, negated(env, self->sym)));
}

static PyObject *power(PyObject *base, PyObject *exponent, PyObject *modulus) {
  const expr *self = as_expr(base);
  int64_t count;
  if (!self || !PyLong_Check(exponent) || modulus != Py_None) Py_RETURN_NOTIMPLEMENTED;
  if (sf_py_int64(exponent, &count) < 0) return NULL;
  if (count < 0) return sf_py_fail(SF_ERR_INVALID, "%R ** %R is no integer", base, exponent);
  sf_env *env = inner(self->env);
  sf_sym result = sf_sym_int(env, 1);
  for (sf_sym square = self->sym; count; count >>= 1) {
    if (count & 1) result = sf_sym_mul(env, result, square);
    if (count > 1) square = sf_sym_mul(env, square, square);
  }
  return sf_py_expr(self->env, result);
}

static PyObject *compare(PyObject *a, PyObject *b, int operation) {
  switch (operation) {
  case Py_EQ: return binary(sf_sym_eq, a, b);
  case Py_NE: return binary(sf_sym_ne, a, b);
  case Py_LT: return binary(sf_sym_lt, a, b);
  case Py_LE: return binary(sf_sym_le, a, b);
  case Py_GT: return binary(sf_sym_lt, b, a);
  default: return binary(sf_sym_le, b, a);
  }
}

static int truth(expr *self) { return sf_py_guard(self->env, self->sym); }

static PyObject *to_int(expr *self) {
  sf_env *env = inner(self->env);
  int64_t value;
  if (!sf_sym_hint(env, self->sym, &value))
    return sf_py_fail(SF_ERR_SHAPE,
                      "%R has no fixed value, since it depends on an unbacked symbol: keep it as "
                      "an expression",
                      self);
  if (sf_py_guard(self->env, sf_sym_eq(env, self->sym, sf_sym_int(env, value))) < 0) return NULL;
  return PyLong_FromLongLong(value);
}

/* Distinct expressions hash apart, so that a dict never compares them, which would add a guard. */
static Py_hash_t hash(expr *self) {
  PyObject *plain = sf_py_from_sym(self->env, self->sym);
  if (!plain) return -1;
  uint64_t mixed = ((uintptr_t)self->env + ((uint64_t)self->sym.id << 40)) * 0x9e3779b97f4a7c15U;
  Py_hash_t result = as_expr(plain) ? (Py_hash_t)(mixed >> 1) : PyObject_Hash(plain);
  Py_DECREF(plain);
  return result;
}

static PyObject *text(expr *self) {
  return PyUnicode_FromString(sf_sym_text(inner(self->env), self->sym));
}

static void destroy(expr *self) {
  Py_DECREF(self->env);
  PyObject_Free(self);
}

static PyObject *get_env(expr *self, void *Py_UNUSED(closure)) { return Py_NewRef(self->env); }

static PyObject *get_hint(expr *self, void *Py_UNUSED(closure)) {
  int64_t value;
  if (!sf_sym_hint(inner(self->env), self->sym, &value)) Py_RETURN_NONE;
  return PyLong_FromLongLong(value);
}

static PyObject *get_literal(expr *self, void *Py_UNUSED(closure)) {
  int64_t value;
  if (!sf_sym_is_int(inner(self->env), self->sym, &value)) Py_RETURN_NONE;
  return PyLong_FromLongLong(value);
}

static PyObject *is_same(expr *self, PyObject *other) {
  const expr *given = as_expr(other);
  return PyBool_FromLong(given && given->env == self->env && given->sym.id == self->sym.id);
}

static PyObject *copy(PyObject *self, PyObject *Py_UNUSED(memo)) { return Py_NewRef(self); }

static PyNumberMethods expr_numbers = {
    .nb_add = add,
    .nb_subtract = subtract,
    .nb_multiply = multiply,
    .nb_floor_divide = floor_divide,
    .nb_remainder = modulo,
    .nb_divmod = divide_and_modulo,
    .nb_power = power,
    .nb_and = both,
    .nb_or = either,
    .nb_invert = (unaryfunc)invert,
    .nb_negative = (unaryfunc)negative,
    .nb_positive = positive,
    .nb_absolute = (unaryfunc)absolute,
    .nb_bool = (inquiry)truth,
    .nb_int = (unaryfunc)to_int,
    .nb_index = (unaryfunc)to_int,
};

static PyGetSetDef expr_attributes[] = {
    {"env", (getter)get_env, NULL, "The ShapeEnv that owns this expression.", NULL},
    {"hint", (getter)get_hint, NULL, "The value at the hints, or None if it is unbacked.", NULL},
    {"literal", (getter)get_literal, NULL, "The value if no symbol is left, or None.", NULL},
    {0},
};

static PyMethodDef expr_methods[] = {
    {"is_same", SF_PY_METHOD(is_same), METH_O,
     "is_same($self, other, /)\n--\n\nWhether both have one normal form. Adds no guard."},
    {"__copy__", copy, METH_NOARGS, NULL},
    {"__deepcopy__", copy, METH_O, NULL},
    {0},
};

static PyTypeObject expr_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "shapefuse.Expr",
    .tp_doc = "An integer expression or a condition over the symbols of a ShapeEnv.\n\n"
              "bool() and int() follow the hints and add a guard.",
    .tp_basicsize = sizeof(expr),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = (destructor)destroy,
    .tp_repr = (reprfunc)text,
    .tp_hash = (hashfunc)hash,
    .tp_richcompare = compare,
    .tp_as_number = &expr_numbers,
    .tp_getset = expr_attributes,
    .tp_methods = expr_methods,
};

static PyObject *combine(PyObject *env, builder build, PyObject *const *operands,
                         Py_ssize_t count) {
  sf_sym parts[3] = {0};
  for (Py_ssize_t i = 0; i < count; i++) {
    if (sf_py_to_sym(env, operands[i], &parts[build ? i > 0 : i]) < 0) return NULL;
    if (build && i) parts[0] = build(inner(env), parts[0], parts[1]);
  }
  return sf_py_expr(env,
                    build ? parts[0] : sf_sym_select(inner(env), parts[0], parts[1], parts[2]));
}

/* Folds the operands with `build`, or selects among them if it is NULL. Ints give an int. */
static PyObject *call(builder build, PyObject *const *operands, Py_ssize_t count) {
  for (Py_ssize_t i = 0; i < count; i++)
    if (as_expr(operands[i])) return combine(sf_py_env_of(operands[i]), build, operands, count);
  PyObject *env = sf_py_new_env();
  PyObject *literal = env ? combine(env, build, operands, count) : NULL;
  PyObject *result = literal ? PyNumber_Long(literal) : NULL;
  Py_XDECREF(literal);
  Py_XDECREF(env);
  return result;
}

static PyObject *wrong_count(const char *name, const char *wanted, Py_ssize_t count) {
  return PyErr_Format(PyExc_TypeError, "%s takes %s arguments, got %zd", name, wanted, count);
}

static PyObject *sym_min(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
  return count < 2 ? wrong_count("sym_min", "2 or more", count) : call(sf_sym_min, args, count);
}

static PyObject *sym_max(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
  return count < 2 ? wrong_count("sym_max", "2 or more", count) : call(sf_sym_max, args, count);
}

static PyObject *ceildiv(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
  return count != 2 ? wrong_count("ceildiv", "2", count) : call(sf_sym_ceildiv, args, count);
}

static PyObject *cancel(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
  return count != 2 ? wrong_count("cancel", "2", count) : call(sf_sym_cancel, args, count);
}

static PyObject *sym_select(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
  return count != 3 ? wrong_count("sym_select", "3", count) : call(NULL, args, count);
}

static PyMethodDef functions[] = {
    {"sym_min", SF_PY_METHOD(sym_min), METH_FASTCALL,
     "sym_min(a, b, /, *more)\n--\n\nThe least of ints or size expressions, without a guard."},
    {"sym_max", SF_PY_METHOD(sym_max), METH_FASTCALL,
     "sym_max(a, b, /, *more)\n--\n\nThe greatest of ints or size expressions, without a guard."},
    {"ceildiv", SF_PY_METHOD(ceildiv), METH_FASTCALL,
     "ceildiv(a, b, /)\n--\n\na / b rounded up, for ints or size expressions."},
    {"cancel", SF_PY_METHOD(cancel), METH_FASTCALL,
     "cancel(a, b, /)\n--\n\na // b, but common factors cancel even if they may be 0."},
    {"sym_select", SF_PY_METHOD(sym_select), METH_FASTCALL,
     "sym_select(condition, if_true, if_false, /)\n--\n\nOne of two sizes, without a guard."},
    {0},
};

int sf_py_add_expr(PyObject *module) {
  return PyModule_AddType(module, &expr_type) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
