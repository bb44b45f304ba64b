/* graph.c: _C.Graph, the graph builders one for one. Values, operators and dtypes are plain ints;
 * shapefuse._builder wraps them. */
#include "graph.h"

#include "products.h"
#include "sym.h"

/* Targets of PyArg_ParseTuple's "O&". Those that hold sizes are given their environment first. */
typedef struct {
  PyObject *env;
  sf_sym sym; /* null for None */
} size_arg;

typedef struct {
  PyObject *env;
  int count;
  const sf_sym *items; /* NULL for None */
  sf_sym storage[SF_MAX_RANK];
} sizes_arg;

typedef struct {
  int count;
  int items[SF_MAX_RANK];
} ints_arg;

static int parse_size(PyObject *object, void *target) {
  size_arg *size = target;
  return object == Py_None || sf_py_to_sym(size->env, object, &size->sym) == 0;
}

/* The items of a list or tuple with one entry for each axis. */
static PyObject **axis_items(PyObject *object, int *out_count) {
  if (!PyList_Check(object) && !PyTuple_Check(object)) {
    sf_py_fail(SF_ERR_INVALID, "a list or tuple was expected, but %R was given.", object);
    return NULL;
  }
  Py_ssize_t count = PySequence_Fast_GET_SIZE(object);
  if (count > SF_MAX_RANK) {
    sf_py_fail(SF_ERR_LIMIT, "a tensor has %zd axes, and the limit is %d. Merge some with reshape.",
               count, SF_MAX_RANK);
    return NULL;
  }
  *out_count = (int)count;
  return count ? PySequence_Fast_ITEMS(object) : (PyObject **)object;
}

static int parse_sizes(PyObject *object, void *target) {
  sizes_arg *sizes = target;
  if (object == Py_None) return 1;
  PyObject **items = axis_items(object, &sizes->count);
  for (int i = 0; items && i < sizes->count; i++) {
    if (sf_py_to_sym(sizes->env, items[i], &sizes->storage[i]) < 0) return 0;
  }
  sizes->items = sizes->storage;
  return items != NULL;
}

static int parse_ints(PyObject *object, void *target) {
  ints_arg *ints = target;
  PyObject **items = axis_items(object, &ints->count);
  for (int i = 0; items && i < ints->count; i++) {
    if (!PyArg_Parse(items[i], "i", &ints->items[i])) return 0;
  }
  return items != NULL;
}

static int parse_value(PyObject *object, void *target) {
  return PyArg_Parse(object, "I", &((sf_value *)target)->id);
}

int sf_py_parse_values(PyObject *list, void *target) {
  sf_py_values *values = target;
  if (!PyList_Check(list)) return sf_py_fail(SF_ERR_INVALID, "a list was expected.") != NULL;
  values->count = (int)PyList_GET_SIZE(list);
  values->items = PyMem_Calloc((size_t)values->count + 1, sizeof *values->items);
  if (!values->items) return PyErr_NoMemory() != NULL;
  for (int i = 0; i < values->count; i++) {
    if (!parse_value(PyList_GET_ITEM(list, i), &values->items[i])) return 0;
  }
  return 1;
}

#define SIZE(name) parse_size, &(name)
#define SIZES(name) parse_sizes, &(name)
#define INTS(name) parse_ints, &(name)
#define VALUE(name) parse_value, &(name)

static bool has_count(int given, int expected, const char *what) {
  if (given != expected)
    sf_py_fail(SF_ERR_SHAPE, "%d %s were given for %d axes. Give one for each axis.", given, what,
               expected);
  return given == expected;
}

static bool strides_fit(const sizes_arg *strides, int rank) {
  return !strides->items || has_count(strides->count, rank, "strides");
}

static int rank_of(const sf_py_graph *self, sf_value x) { return sf_value_rank(self->graph, x); }

/* The number, unless the builder that made it failed. */
static PyObject *checked(sf_py_graph *self, long number) {
  sf_error err;
  return sf_graph_status(self->graph, &err) == SF_OK ? PyLong_FromLong(number) : sf_py_raise(&err);
}

static PyObject *built(sf_py_graph *self, sf_value x) { return checked(self, x.id); }

static PyObject *graph_dtype(sf_py_graph *self, PyObject *args) {
  sf_value x;
  if (!PyArg_ParseTuple(args, "O&", VALUE(x))) return NULL;
  return PyLong_FromLong(sf_value_dtype(self->graph, x));
}

static PyObject *graph_sizes(sf_py_graph *self, PyObject *args) {
  sf_value x;
  if (!PyArg_ParseTuple(args, "O&", VALUE(x))) return NULL;
  return sf_py_size_tuple(self->env, rank_of(self, x), sf_value_sizes(self->graph, x));
}

static PyObject *graph_input(sf_py_graph *self, PyObject *args) {
  const char *name = NULL;
  int dtype = 0;
  sizes_arg sizes = {.env = self->env}, strides = sizes;
  if (!PyArg_ParseTuple(args, "siO&O&", &name, &dtype, SIZES(sizes), SIZES(strides)) ||
      !strides_fit(&strides, sizes.count))
    return NULL;
  return built(self, sf_input(self->graph, name, dtype, sizes.count, sizes.items, strides.items));
}

static PyObject *graph_scalar_input(sf_py_graph *self, PyObject *args) {
  const char *name = NULL;
  int dtype = 0;
  if (!PyArg_ParseTuple(args, "si", &name, &dtype)) return NULL;
  return built(self, sf_scalar_input(self->graph, name, dtype));
}

static PyObject *graph_size_input(sf_py_graph *self, PyObject *args) {
  const char *name = NULL;
  size_arg size = {.env = self->env};
  if (!PyArg_ParseTuple(args, "sO&", &name, SIZE(size))) return NULL;
  sf_size_input(self->graph, name, size.sym);
  return checked(self, 0);
}

static PyObject *graph_real(sf_py_graph *self, PyObject *args) {
  int dtype = 0;
  double value = 0;
  if (!PyArg_ParseTuple(args, "id", &dtype, &value)) return NULL;
  return built(self, sf_real(self->graph, dtype, value));
}

static PyObject *graph_integer(sf_py_graph *self, PyObject *args) {
  int dtype = 0;
  long long value = 0;
  if (!PyArg_ParseTuple(args, "iL", &dtype, &value)) return NULL;
  return built(self, sf_integer(self->graph, dtype, value));
}

static PyObject *from_size(sf_py_graph *self, PyObject *args,
                           sf_value (*build)(sf_graph *, sf_sym)) {
  size_arg size = {.env = self->env};
  return PyArg_ParseTuple(args, "O&", SIZE(size)) ? built(self, build(self->graph, size.sym))
                                                  : NULL;
}

static PyObject *graph_size_value(sf_py_graph *self, PyObject *args) {
  return from_size(self, args, sf_size_value);
}

static PyObject *graph_iota(sf_py_graph *self, PyObject *args) {
  return from_size(self, args, sf_iota);
}

static PyObject *graph_apply(sf_py_graph *self, PyObject *args) {
  int op = 0;
  sf_value x[3];
  if (!PyArg_ParseTuple(args, "iO&|O&O&", &op, VALUE(x[0]), VALUE(x[1]), VALUE(x[2]))) return NULL;
  return built(self, sf_apply(self->graph, op, (int)PyTuple_GET_SIZE(args) - 1, x));
}

static PyObject *convert(sf_py_graph *self, PyObject *args,
                         sf_value (*build)(sf_graph *, sf_value, sf_dtype)) {
  sf_value x;
  int dtype = 0;
  if (!PyArg_ParseTuple(args, "O&i", VALUE(x), &dtype)) return NULL;
  return built(self, build(self->graph, x, dtype));
}

static PyObject *graph_cast(sf_py_graph *self, PyObject *args) {
  return convert(self, args, sf_cast);
}

static PyObject *graph_bitcast(sf_py_graph *self, PyObject *args) {
  return convert(self, args, sf_bitcast);
}

static PyObject *graph_checked(sf_py_graph *self, PyObject *args) {
  sf_value x, condition;
  const char *reason = NULL;
  if (!PyArg_ParseTuple(args, "O&O&s", VALUE(x), VALUE(condition), &reason)) return NULL;
  return built(self, sf_checked(self->graph, x, condition, reason));
}

static PyObject *reduce(sf_py_graph *self, PyObject *args,
                        sf_value (*build)(sf_graph *, sf_op, sf_value, int, const int *)) {
  int op = 0;
  sf_value x;
  ints_arg axes;
  if (!PyArg_ParseTuple(args, "iO&O&", &op, VALUE(x), INTS(axes))) return NULL;
  return built(self, build(self->graph, op, x, axes.count, axes.items));
}

static PyObject *graph_reduce(sf_py_graph *self, PyObject *args) {
  return reduce(self, args, sf_reduce);
}

static PyObject *graph_arg_reduce(sf_py_graph *self, PyObject *args) {
  return reduce(self, args, sf_arg_reduce);
}

static PyObject *graph_scan(sf_py_graph *self, PyObject *args) {
  int op = 0, axis = 0;
  sf_value x;
  if (!PyArg_ParseTuple(args, "iO&i", &op, VALUE(x), &axis)) return NULL;
  return built(self, sf_scan(self->graph, op, x, axis));
}

static PyObject *resize(sf_py_graph *self, PyObject *args,
                        sf_value (*build)(sf_graph *, sf_value, int, const sf_sym *)) {
  sf_value x;
  sizes_arg sizes = {.env = self->env};
  if (!PyArg_ParseTuple(args, "O&O&", VALUE(x), SIZES(sizes))) return NULL;
  return built(self, build(self->graph, x, sizes.count, sizes.items));
}

static PyObject *graph_reshape(sf_py_graph *self, PyObject *args) {
  return resize(self, args, sf_reshape);
}

static PyObject *graph_expand(sf_py_graph *self, PyObject *args) {
  return resize(self, args, sf_expand);
}

static PyObject *graph_permute(sf_py_graph *self, PyObject *args) {
  sf_value x;
  ints_arg order;
  if (!PyArg_ParseTuple(args, "O&O&", VALUE(x), INTS(order)) ||
      !has_count(order.count, rank_of(self, x), "positions"))
    return NULL;
  return built(self, sf_permute(self->graph, x, order.items));
}

static PyObject *cut(sf_py_graph *self, PyObject *args,
                     sf_value (*build)(sf_graph *, sf_value, int, sf_sym, sf_sym, sf_sym)) {
  sf_value x;
  int axis = 0;
  size_arg start = {.env = self->env}, extent = start, step = start;
  if (!PyArg_ParseTuple(args, "O&iO&O&O&", VALUE(x), &axis, SIZE(start), SIZE(extent), SIZE(step)))
    return NULL;
  return built(self, build(self->graph, x, axis, start.sym, extent.sym, step.sym));
}

static PyObject *graph_slice(sf_py_graph *self, PyObject *args) {
  return cut(self, args, sf_slice);
}

static PyObject *graph_narrow(sf_py_graph *self, PyObject *args) {
  return cut(self, args, sf_narrow);
}

static PyObject *graph_pad(sf_py_graph *self, PyObject *args) {
  sf_value x, fill;
  sizes_arg before = {.env = self->env}, after = before;
  if (!PyArg_ParseTuple(args, "O&O&O&O&", VALUE(x), SIZES(before), SIZES(after), VALUE(fill)) ||
      !has_count(before.count, rank_of(self, x), "widths") ||
      !has_count(after.count, rank_of(self, x), "widths"))
    return NULL;
  return built(self, sf_pad(self->graph, x, before.items, after.items, fill));
}

static PyObject *graph_cat(sf_py_graph *self, PyObject *args) {
  sf_py_values parts = {0};
  int axis = 0;
  PyObject *joined = PyArg_ParseTuple(args, "O&i", sf_py_parse_values, &parts, &axis)
                         ? built(self, sf_cat(self->graph, parts.count, parts.items, axis))
                         : NULL;
  PyMem_Free(parts.items);
  return joined;
}

static PyObject *graph_layout(sf_py_graph *self, PyObject *args) {
  sf_value x;
  sizes_arg strides = {.env = self->env};
  if (!PyArg_ParseTuple(args, "O&O&", VALUE(x), SIZES(strides)) ||
      !has_count(strides.count, rank_of(self, x), "strides"))
    return NULL;
  return built(self, sf_layout(self->graph, x, strides.items));
}

static PyObject *graph_strided(sf_py_graph *self, PyObject *args) {
  sf_value x;
  sizes_arg sizes = {.env = self->env}, strides = sizes;
  size_arg offset = {.env = self->env};
  if (!PyArg_ParseTuple(args, "O&O&O&O&", VALUE(x), SIZES(sizes), SIZES(strides), SIZE(offset)) ||
      !has_count(strides.count, sizes.count, "strides"))
    return NULL;
  return built(self,
               sf_strided(self->graph, x, sizes.count, sizes.items, strides.items, offset.sym));
}

/* A subscript is written as the value that holds its indices, or as ~axis. */
static bool decode_subscripts(const ints_arg *codes, int rank, sf_subscript *out) {
  for (int i = 0; i < codes->count; i++) {
    int code = codes->items[i];
    out[i] = code < 0 ? (sf_subscript){.axis = ~code} : (sf_subscript){.index = {(uint32_t)code}};
  }
  return has_count(codes->count, rank, "subscripts");
}

static PyObject *graph_gather(sf_py_graph *self, PyObject *args) {
  sf_value x;
  ints_arg codes;
  sizes_arg sizes = {.env = self->env};
  int wrap = 0;
  sf_subscript subscripts[SF_MAX_RANK];
  if (!PyArg_ParseTuple(args, "O&O&O&p", VALUE(x), INTS(codes), SIZES(sizes), &wrap) ||
      !decode_subscripts(&codes, rank_of(self, x), subscripts))
    return NULL;
  return built(self, sf_gather(self->graph, x, subscripts, sizes.count, sizes.items, wrap));
}

static PyObject *graph_scatter(sf_py_graph *self, PyObject *args) {
  int op = 0, wrap = 0;
  sf_value x, updates;
  ints_arg codes;
  sf_subscript subscripts[SF_MAX_RANK];
  if (!PyArg_ParseTuple(args, "iO&O&O&p", &op, VALUE(x), INTS(codes), VALUE(updates), &wrap) ||
      !decode_subscripts(&codes, rank_of(self, x), subscripts))
    return NULL;
  return built(self, sf_scatter(self->graph, op, x, subscripts, updates, wrap));
}

static PyObject *graph_item(sf_py_graph *self, PyObject *args) {
  sf_value x;
  long long min = SF_NO_MIN, max = SF_NO_MAX;
  if (!PyArg_ParseTuple(args, "O&|LL", VALUE(x), &min, &max)) return NULL;
  sf_sym item = sf_item(self->graph, x, min, max);
  sf_error err;
  return sf_graph_status(self->graph, &err) == SF_OK ? sf_py_from_sym(self->env, item)
                                                     : sf_py_raise(&err);
}

static PyObject *graph_nonzero(sf_py_graph *self, PyObject *args) {
  sf_value x;
  return PyArg_ParseTuple(args, "O&", VALUE(x)) ? built(self, sf_nonzero(self->graph, x)) : NULL;
}

/* The arrays that an sf_call_spec points to. */
typedef struct {
  sf_sym *sizes;
  sizes_arg *layouts; /* sizes, then strides, of each result */
  sf_result_type *types;
  sf_value *results;
} call_arrays;

static PyObject *add_call(sf_py_graph *self, sf_call_spec *spec, const call_arrays *arrays,
                          PyObject *sizes, PyObject *types) {
  for (int i = 0; i < spec->size_count; i++) {
    if (sf_py_to_sym(self->env, PyList_GET_ITEM(sizes, i), &arrays->sizes[i]) < 0) return NULL;
  }
  sizes_arg *layout = arrays->layouts;
  for (int i = 0; i < spec->result_count; i++, layout += 2) {
    int dtype = 0;
    layout[0].env = layout[1].env = self->env;
    if (!PyArg_Parse(PyList_GET_ITEM(types, i), "(iO&O&)", &dtype, SIZES(layout[0]),
                     SIZES(layout[1])) ||
        !strides_fit(&layout[1], layout[0].count))
      return NULL;
    arrays->types[i] = (sf_result_type){dtype, layout[0].count, layout[0].items, layout[1].items};
  }
  spec->sizes = arrays->sizes;
  spec->results = arrays->types;
  sf_call(self->graph, spec, arrays->results);
  sf_error err;
  if (sf_graph_status(self->graph, &err) != SF_OK) return sf_py_raise(&err);
  PyObject *results = PyList_New(spec->result_count);
  for (int i = 0; results && i < spec->result_count; i++)
    sf_py_put(&results, i, built(self, arrays->results[i]));
  return results;
}

static PyObject *graph_call(sf_py_graph *self, PyObject *args) {
  sf_call_spec spec = {0};
  long long token = 0;
  int has_effects = 0, is_barrier = 0;
  sf_py_values operands = {0};
  PyObject *sizes = NULL, *types = NULL;
  if (!PyArg_ParseTuple(args, "sLO&O!O!pp", &spec.name, &token, sf_py_parse_values, &operands,
                        &PyList_Type, &sizes, &PyList_Type, &types, &has_effects, &is_barrier)) {
    PyMem_Free(operands.items);
    return NULL;
  }
  spec.token = token;
  spec.has_effects = has_effects;
  spec.is_barrier = is_barrier;
  spec.operands = operands.items;
  spec.operand_count = operands.count;
  spec.size_count = (int)PyList_GET_SIZE(sizes);
  spec.result_count = (int)PyList_GET_SIZE(types);
  size_t room = (size_t)spec.result_count + 1;
  call_arrays arrays = {PyMem_Calloc((size_t)spec.size_count + 1, sizeof(sf_sym)),
                        PyMem_Calloc(2 * room, sizeof(sizes_arg)),
                        PyMem_Calloc(room, sizeof(sf_result_type)),
                        PyMem_Calloc(room, sizeof(sf_value))};
  PyObject *results = arrays.sizes && arrays.layouts && arrays.types && arrays.results
                          ? add_call(self, &spec, &arrays, sizes, types)
                          : PyErr_NoMemory();
  PyMem_Free(operands.items);
  PyMem_Free(arrays.sizes);
  PyMem_Free(arrays.layouts);
  PyMem_Free(arrays.types);
  PyMem_Free(arrays.results);
  return results;
}

/* `wanted` is a dict from the slots of results to their strides, or None. */
static PyObject *graph_product(sf_py_graph *self, PyObject *args) {
  int op = 0, has_open_strides = 0;
  const char *name = NULL;
  ints_arg ids;
  PyObject *attributes = NULL, *wanted = NULL, *key, *given;
  if (!PyArg_ParseTuple(args, "izO&O!O!p", &op, &name, INTS(ids), &PyDict_Type, &attributes,
                        &PyDict_Type, &wanted, &has_open_strides))
    return NULL;
  if (!sf_product_describe(op)) return sf_py_fail(SF_ERR_INVALID, "%d is not a product.", op);
  sf_product product = {.size = sizeof product, .op = op, .has_open_strides = has_open_strides};
  sf_value operands[SF_MAX_RANK] = {0}, results[SF_MAX_PRODUCT_RESULTS];
  for (int i = 0; i < ids.count; i++) operands[i].id = (uint32_t)ids.items[i];
  sizes_arg layouts[SF_MAX_PRODUCT_RESULTS] = {0};
  const sf_sym *strides[SF_MAX_PRODUCT_RESULTS] = {0};
  for (Py_ssize_t at = 0; PyDict_Next(wanted, &at, &key, &given);) {
    size_t slot = PyLong_AsSize_t(key);
    if (slot >= SF_MAX_PRODUCT_RESULTS) return sf_py_fail(SF_ERR_INVALID, "%R is no result.", key);
    layouts[slot].env = self->env;
    if (!parse_sizes(given, &layouts[slot])) return NULL;
    strides[slot] = layouts[slot].items;
    product.results |= 1U << slot;
  }
  if (sf_py_read_attributes(attributes, &product) < 0) return NULL;
  sf_add_product(self->graph, &product, name, operands, strides, results);
  PyObject *list = PyList_New(SF_MAX_PRODUCT_RESULTS);
  for (int i = 0; list && i < SF_MAX_PRODUCT_RESULTS; i++)
    sf_py_put(&list, i, built(self, results[i]));
  return list;
}

static PyObject *graph_output(sf_py_graph *self, PyObject *args) {
  sf_value x;
  sizes_arg strides = {.env = self->env};
  if (!PyArg_ParseTuple(args, "O&O&", VALUE(x), SIZES(strides)) ||
      !strides_fit(&strides, rank_of(self, x)))
    return NULL;
  return checked(self, sf_output(self->graph, x, strides.items));
}

static PyObject *graph_output_size(sf_py_graph *self, PyObject *args) {
  size_arg size = {.env = self->env};
  if (!PyArg_ParseTuple(args, "O&", SIZE(size))) return NULL;
  return checked(self, sf_output_size(self->graph, size.sym));
}

static PyObject *graph_output_view(sf_py_graph *self, PyObject *args) {
  int of_input = 0, base = 0;
  sizes_arg sizes = {.env = self->env}, strides = sizes;
  size_arg offset = {.env = self->env};
  if (!PyArg_ParseTuple(args, "piO&O&O&", &of_input, &base, SIZES(sizes), SIZES(strides),
                        SIZE(offset)) ||
      !has_count(strides.count, sizes.count, "strides"))
    return NULL;
  return checked(self, sf_output_view(self->graph, of_input, base, sizes.count, sizes.items,
                                      strides.items, offset.sym));
}

static PyObject *graph_output_count(sf_py_graph *self, PyObject *Py_UNUSED(args)) {
  return PyLong_FromLong(sf_graph_output_count(self->graph));
}

static PyObject *graph_update(sf_py_graph *self, PyObject *args) {
  sf_value input, x;
  if (!PyArg_ParseTuple(args, "O&O&", VALUE(input), VALUE(x))) return NULL;
  sf_update(self->graph, input, x);
  return checked(self, 0);
}

static PyObject *graph_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  static char *names[] = {"env", NULL};
  PyObject *env = NULL;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "O", names, &env) || !sf_py_env(env))
    return NULL;
  sf_py_graph *self = (sf_py_graph *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->env = Py_NewRef(env);
  self->graph = sf_graph_create(sf_py_env(env));
  if (self->graph) return (PyObject *)self;
  Py_DECREF(self);
  return PyErr_NoMemory();
}

static void graph_dealloc(PyObject *object) {
  sf_py_graph *self = (sf_py_graph *)object;
  if (self->graph) sf_graph_destroy(self->graph);
  Py_DECREF(self->env);
  Py_TYPE(object)->tp_free(object);
}

#define METHOD(name)                                                                               \
  { #name, SF_PY_METHOD(graph_##name), METH_VARARGS, NULL }

static PyMethodDef methods[] = {
    METHOD(dtype),         METHOD(sizes),        METHOD(input),   METHOD(scalar_input),
    METHOD(size_input),    METHOD(real),         METHOD(integer), METHOD(size_value),
    METHOD(iota),          METHOD(apply),        METHOD(cast),    METHOD(bitcast),
    METHOD(reduce),        METHOD(arg_reduce),   METHOD(scan),    METHOD(reshape),
    METHOD(expand),        METHOD(permute),      METHOD(slice),   METHOD(narrow),
    METHOD(pad),           METHOD(cat),          METHOD(layout),  METHOD(strided),
    METHOD(gather),        METHOD(scatter),      METHOD(item),    METHOD(nonzero),
    METHOD(call),          METHOD(product),      METHOD(output),  METHOD(output_size),
    METHOD(output_view),   METHOD(output_count), METHOD(update),  METHOD(checked),
    {NULL, NULL, 0, NULL},
};

PyTypeObject sf_py_graph_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shapefuse._C.Graph",
    .tp_doc = "A tensor program being built.",
    .tp_basicsize = sizeof(sf_py_graph),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = graph_new,
    .tp_dealloc = graph_dealloc,
    .tp_methods = methods,
};

#define DTYPE_FORMAT(...) "(si)"
#define DTYPE_ROW(id, name, short_name, bytes, kind) , name, bytes
#define OP_FORMAT(...) "s"
#define OP_NAME(id, name, ...) , name

int sf_py_add_graph(PyObject *module) {
  PyObject *dtypes = Py_BuildValue(SF_DTYPES(DTYPE_FORMAT) SF_DTYPES(DTYPE_ROW));
  PyObject *ops = Py_BuildValue(SF_OPS(OP_FORMAT) SF_OPS(OP_NAME));
  bool failed = PyModule_AddObjectRef(module, "DTYPES", dtypes) < 0 ||
                PyModule_AddObjectRef(module, "OPS", ops) < 0 ||
                PyModule_AddIntConstant(module, "MAX_RANK", SF_MAX_RANK) < 0;
  Py_XDECREF(dtypes);
  Py_XDECREF(ops);
  return failed ? -1 : PyModule_AddType(module, &sf_py_graph_type);
}
