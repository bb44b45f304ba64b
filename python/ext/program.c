/* program.c: _C.Program, a compiled graph that Python calls straight into. */
#include "program.h"

#include <stdlib.h>
#include <string.h>

#include "explain.h"
#include "graph.h"
#include "host.h"
#include "padding.h"
#include "schedule.h"
#include "tensor.h"

/* Where a graph's argument, or something returned, comes from. In step with _builder.py. */
typedef struct {
  enum { FROM_CALLER, FROM_CAPTURED, FROM_RESULTS } pool;
  int index;
  enum { AS_TENSOR, AS_UPDATED_TENSOR, AS_NUMBER, AS_PLAIN_TENSOR } use;
} source;

typedef struct {
  PyObject_HEAD vectorcallfunc vectorcall;
  sf_program *program; /* NULL on the interpreter, which needs the graph instead */
  sf_py_graph *graph;
  sf_py_framework *framework;
  PyObject *calls, *products, *captured, *counted;
  source *inputs, *returns;
  int parameter_count, input_count, result_count, return_count;
  bool returns_one;
} program_object;

/* What one run holds. `objects` has a reference or NULL for each input, and then each result. */
typedef struct {
  sf_py_host host; /* first, so that callbacks find the rest from their context */
  sf_datum *data;
  PyObject **objects;
  const sf_py_read_tensors *read;
} run_state;

enum { DATA_ON_STACK = 16 };

_Thread_local const sf_py_read_tensors *sf_py_just_read;

static int read_number(PyObject *object, sf_datum *out) {
  /* A tensor or NumPy scalar stands for its one element. */
  bool plain = PyLong_Check(object) || PyFloat_Check(object);
  PyObject *number = plain ? Py_NewRef(object) : PyObject_CallMethod(object, "item", NULL);
  if (number && PyFloat_Check(number)) {
    out->kind = SF_DATUM_REAL;
    out->scalar.real = PyFloat_AS_DOUBLE(number);
  } else if (number) {
    out->kind = SF_DATUM_INTEGER;
    out->scalar.integer = PyLong_AsLongLong(number);
  }
  Py_XDECREF(number);
  if (!PyErr_Occurred()) return 0;
  PyErr_Clear();
  sf_py_fail(SF_ERR_DTYPE, "%R was given for a number. Pass a float, or an int within 64 bits.",
             object);
  return -1;
}

/* Copies only the axes that it has. */
static void copy_tensor(const sf_tensor *known, sf_tensor *out) {
  memcpy(out, known, offsetof(sf_tensor, sizes));
  for (int axis = 0; axis < known->rank; axis++) {
    out->sizes[axis] = known->sizes[axis];
    out->strides[axis] = known->strides[axis];
  }
}

/* May replace `*object` by a tensor whose memory holds its values. */
static int read_tensor(PyObject **object, source from, const sf_py_read_tensors *read,
                       sf_datum *out) {
  out->kind = SF_DATUM_TENSOR;
  bool updated = from.use == AS_UPDATED_TENSOR;
  const sf_tensor *known = updated && PyObject_CheckBuffer(*object)
                               ? NULL
                               : sf_py_recall_tensor(read, from.index, *object);
  if (known) copy_tensor(known, &out->tensor);
  if (!known && sf_py_read_tensor(*object, updated, &out->tensor) < 0) return -1;
  bool is_plain = from.use == AS_PLAIN_TENSOR || (known && read->are_plain);
  int negated = is_plain ? 0 : sf_py_is_negated(*object);
  if (negated <= 0) return negated;
  if (updated) {
    sf_py_fail(SF_ERR_INVALID, "a lazily negated tensor cannot be updated in place. Call "
                               "resolve_neg() on it first.");
    return -1;
  }
  Py_SETREF(*object, PyObject_CallMethod(*object, "resolve_neg", NULL));
  return *object ? sf_py_read_tensor(*object, false, &out->tensor) : -1;
}

static PyObject *given(const program_object *self, PyObject *const *arguments, source from) {
  /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): NULL only when there is no argument */
  return from.pool == FROM_CALLER ? arguments[from.index]
                                  : PyTuple_GET_ITEM(self->captured, from.index);
}

static int read_inputs(const program_object *self, PyObject *const *arguments, run_state *run) {
  for (int i = 0; i < self->input_count; i++) {
    source from = self->inputs[i];
    run->objects[i] = Py_NewRef(given(self, arguments, from));
    int status = from.use == AS_NUMBER
                     ? read_number(run->objects[i], &run->data[i])
                     : read_tensor(&run->objects[i], from, run->read, &run->data[i]);
    if (status < 0) return -1;
  }
  return 0;
}

/* Frees a saved activation in mid-run, if the caller has let go of it. */
static void finished(void *context, int argument) {
  Py_CLEAR(((run_state *)context)->objects[argument]);
}

static int execute(const program_object *self, run_state *run) {
  if (sf_py_host_init(&run->host, self->framework, self->calls, self->products, self->counted) < 0)
    return -1;
  run->host.host.finished = finished;
  sf_error err;
  int count = self->input_count;
  sf_datum *results = run->data + count;
  if (sf_py_reports && sf_py_record_report(self->program, count, run->data) < 0) return -1;
  sf_status status =
      self->program
          ? sf_run(self->program, &run->host.host, count, run->data, results, &err)
          : sf_interpret(self->graph->graph, &run->host.host, count, run->data, results, &err);
  if (status != SF_OK) {
    sf_py_raise(&err);
    return -1;
  }
  bool complete = true;
  for (int i = 0; i < self->result_count; i++) {
    PyObject *object = results[i].kind == SF_DATUM_TENSOR
                           ? results[i].tensor.owner
                           : PyLong_FromLongLong(results[i].scalar.integer);
    run->objects[count + i] = object;
    complete = complete && object;
  }
  return complete ? 0 : -1;
}

/* Fills the places of `returned` that hold results, or else those that do not. */
static void fill_returns(const program_object *self, PyObject *const *arguments,
                         PyObject *const *results, PyObject **returned) {
  for (int i = 0; i < self->return_count; i++) {
    source from = self->returns[i];
    if ((from.pool == FROM_RESULTS) == (results != NULL))
      returned[i] = Py_NewRef(results ? results[from.index] : given(self, arguments, from));
  }
}

/* `box`, if given, is the list that holds the arguments. It is emptied before the run, so that
 * they can be freed as soon as the run is done with them. */
static PyObject *run_program(const program_object *self, PyObject *const *arguments,
                             Py_ssize_t count, PyObject *box, const sf_py_read_tensors *read) {
  if (count != self->parameter_count)
    return sf_py_fail(SF_ERR_INVALID, "the program takes %d arguments, but %zd were given.",
                      self->parameter_count, count);
  sf_datum data[DATA_ON_STACK];
  PyObject *objects[DATA_ON_STACK] = {0};
  run_state run = {.data = data, .objects = objects, .read = read};
  size_t total = (size_t)self->input_count + (size_t)self->result_count;
  if (total > DATA_ON_STACK) {
    run.data = PyMem_Malloc(total * sizeof(sf_datum));
    run.objects = PyMem_Calloc(total, sizeof(PyObject *));
  }
  if (!run.data || !run.objects) PyErr_NoMemory();
  PyObject *returned = run.data && run.objects ? PyTuple_New(self->return_count) : NULL;
  if (returned) {
    PyObject **places = PySequence_Fast_ITEMS(returned);
    fill_returns(self, arguments, NULL, places);
    if (read_inputs(self, arguments, &run) == 0 &&
        (!box || PyList_SetSlice(box, 0, count, NULL) == 0) && execute(self, &run) == 0)
      fill_returns(self, NULL, run.objects + self->input_count, places);
    else
      Py_CLEAR(returned);
    for (size_t i = 0; i < total; i++) Py_XDECREF(run.objects[i]);
  }
  if (total > DATA_ON_STACK) {
    PyMem_Free(run.data);
    PyMem_Free(run.objects);
  }
  if (returned && self->returns_one) Py_SETREF(returned, Py_NewRef(PyTuple_GET_ITEM(returned, 0)));
  return returned;
}

PyObject *sf_py_program_run(PyObject *program, PyObject *const *arguments, Py_ssize_t count,
                            const sf_py_read_tensors *read) {
  return run_program((program_object *)program, arguments, count, NULL, read);
}

PyObject *sf_py_program_inspect(PyObject *args,
                                PyObject *(*look)(sf_program *, int, const sf_datum *)) {
  program_object *self = NULL;
  PyObject *list = NULL, *seen = NULL;
  if (!PyArg_ParseTuple(args, "O!O!", &sf_py_program_type, &self, &PyList_Type, &list)) return NULL;
  if (!self->program || PyList_GET_SIZE(list) != self->parameter_count)
    return sf_py_fail(SF_ERR_INVALID, "kernels are shown for a program's own arguments, and not on "
                                      "the interpreter. Unset SHAPEFUSE_TARGET.");
  run_state run = {.data = PyMem_Calloc((size_t)self->input_count + 1, sizeof(sf_datum)),
                   .objects = PyMem_Calloc((size_t)self->input_count + 1, sizeof(PyObject *))};
  if (!run.data || !run.objects)
    PyErr_NoMemory();
  else if (read_inputs(self, PySequence_Fast_ITEMS(list), &run) == 0)
    seen = look(self->program, self->input_count, run.data);
  for (int i = 0; run.objects && i < self->input_count; i++) Py_XDECREF(run.objects[i]);
  PyMem_Free(run.data);
  PyMem_Free(run.objects);
  return seen;
}

static const sf_py_read_tensors *take_read(void) {
  const sf_py_read_tensors *read = sf_py_just_read;
  sf_py_just_read = NULL;
  return read;
}

static PyObject *program_call(PyObject *self, PyObject *const *arguments, size_t flags,
                              PyObject *keywords) {
  if (keywords && PyTuple_GET_SIZE(keywords))
    return sf_py_fail(SF_ERR_INVALID, "a program takes no keywords. Pass arguments by position.");
  return sf_py_program_run(self, arguments, PyVectorcall_NARGS(flags), take_read());
}

static PyObject *program_consume(program_object *self, PyObject *box) {
  if (!PyList_Check(box))
    return sf_py_fail(SF_ERR_INVALID, "consume takes a list, not a %s.", Py_TYPE(box)->tp_name);
  return run_program(self, PySequence_Fast_ITEMS(box), PyList_GET_SIZE(box), box, take_read());
}

/* `pools` is how many of the pools, from the first, the sources may name. */
static source *parse_sources(const program_object *self, PyObject *list, int pools,
                             int *out_count) {
  const Py_ssize_t limits[] = {self->parameter_count, PyTuple_GET_SIZE(self->captured),
                               self->result_count};
  *out_count = (int)PyList_GET_SIZE(list);
  source *sources = PyMem_Calloc((size_t)*out_count + 1, sizeof *sources);
  if (!sources) return (source *)PyErr_NoMemory();
  for (int i = 0; i < *out_count; i++) {
    int pool = 0, index = 0, use = 0;
    PyObject *entry = PyList_GET_ITEM(list, i);
    if (PyArg_Parse(entry, "(iii)", &pool, &index, &use) && pool >= 0 && pool < pools &&
        index >= 0 && index < limits[pool]) {
      sources[i] = (source){pool, index, use};
      continue;
    }
    PyMem_Free(sources);
    return (source *)sf_py_fail(SF_ERR_INVALID, "%R names no argument or result.", entry);
  }
  return sources;
}

static int compile(program_object *self, sf_py_graph *graph, PyObject *options,
                   bool is_deterministic, bool allows_tf32) {
  const char *target = getenv("SHAPEFUSE_TARGET");
  bool is_reference = PyDict_GetItemString(options, "reference") == Py_True;
  if (is_reference || (target && strcmp(target, "interpreter") == 0)) {
    self->graph = (sf_py_graph *)Py_NewRef(graph);
    return 0;
  }
  sf_options chosen = sf_default_options(self->framework->device);
  chosen.is_deterministic = is_deterministic;
  chosen.allows_tf32 = allows_tf32;
  chosen.library = self->products == Py_None ? SF_LIBRARY_NONE : SF_LIBRARY_HOST;
  sf_sched *sched = sf_py_sched(PyDict_GetItemString(options, "schedule"));
  if (!sched && sf_py_parse_padding(options, &chosen.padding) < 0) return -1;
  sf_error err;
  sf_status status = sched ? sf_compile_scheduled(sched, &chosen, &self->program, &err)
                           : sf_compile(graph->graph, &chosen, &self->program, &err);
  if (status == SF_OK) return 0;
  sf_py_raise(&err);
  return -1;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  static char *names[] = {"graph",      "framework",   "options", "calls",       "captured",
                          "parameters", "inputs",      "returns", "returns_one", "deterministic",
                          "products",   "allows_tf32", NULL};
  sf_py_graph *graph = NULL;
  PyObject *framework = NULL, *options = NULL, *calls = NULL, *captured = NULL;
  PyObject *inputs = NULL, *returns = NULL, *products = NULL;
  int parameters = 0, returns_one = 0, is_deterministic = 0, allows_tf32 = 0;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!O!O!O!O!iO!O!ppOp", names, &sf_py_graph_type,
                                   &graph, &sf_py_framework_type, &framework, &PyDict_Type,
                                   &options, &PyTuple_Type, &calls, &PyTuple_Type, &captured,
                                   &parameters, &PyList_Type, &inputs, &PyList_Type, &returns,
                                   &returns_one, &is_deterministic, &products, &allows_tf32))
    return NULL;
  program_object *self = (program_object *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->vectorcall = program_call;
  self->framework = (sf_py_framework *)Py_NewRef(framework);
  self->calls = Py_NewRef(calls);
  self->products = Py_NewRef(products);
  self->captured = Py_NewRef(captured);
  self->parameter_count = parameters;
  self->result_count = sf_graph_output_count(graph->graph);
  self->counted = PyDict_New();
  if (self->counted)
    self->inputs = parse_sources(self, inputs, FROM_CAPTURED + 1, &self->input_count);
  if (self->inputs)
    self->returns = parse_sources(self, returns, FROM_RESULTS + 1, &self->return_count);
  self->returns_one = returns_one && self->return_count == 1;
  if (!self->returns || compile(self, graph, options, is_deterministic, allows_tf32) < 0)
    Py_CLEAR(self);
  return (PyObject *)self;
}

static int program_traverse(PyObject *object, visitproc visit, void *arg) {
  program_object *self = (program_object *)object;
  Py_VISIT(self->calls);
  Py_VISIT(self->products);
  Py_VISIT(self->captured);
  return 0;
}

static void program_dealloc(PyObject *object) {
  program_object *self = (program_object *)object;
  PyObject_GC_UnTrack(object);
  if (self->program) sf_program_destroy(self->program);
  Py_XDECREF(self->graph);
  Py_DECREF(self->framework);
  Py_DECREF(self->calls);
  Py_DECREF(self->products);
  Py_DECREF(self->captured);
  Py_XDECREF(self->counted);
  PyMem_Free(self->inputs);
  PyMem_Free(self->returns);
  Py_TYPE(object)->tp_free(object);
}

static PyObject *program_precompile(program_object *self, PyObject *Py_UNUSED(args)) {
  if (!self->program) Py_RETURN_NONE;
  sf_error err;
  PyThreadState *suspended = PyEval_SaveThread();
  sf_status status = sf_precompile(self->program, &err);
  PyEval_RestoreThread(suspended);
  return sf_py_none_or_raise(status, &err);
}

static PyMethodDef program_methods[] = {
    {"precompile", SF_PY_METHOD(program_precompile), METH_NOARGS, "Builds its kernels now."},
    {"consume", SF_PY_METHOD(program_consume), METH_O,
     "Runs the program on a list of arguments, which it empties."},
    {NULL, NULL, 0, NULL},
};

PyTypeObject sf_py_program_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shapefuse._C.Program",
    .tp_doc = "A compiled graph.",
    .tp_basicsize = sizeof(program_object),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(program_object, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = program_new,
    .tp_traverse = program_traverse,
    .tp_dealloc = program_dealloc,
    .tp_methods = program_methods,
};

int sf_py_add_program(PyObject *module) { return PyModule_AddType(module, &sf_py_program_type); }
