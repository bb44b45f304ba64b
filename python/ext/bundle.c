/* bundle.c: _C.export_bundle, and _C.Bundle, a loaded program. */
#include "shapefuse/bundle.h"

#include <stdlib.h>

#include "capsules.h"
#include "graph.h"
#include "shapefuse/memory.h"
#include "shapefuse/text.h"
#include "tensor.h"

/* The caller frees the weights, after a failure too. */
static int read_case(PyObject *pair, sf_case *out) {
  sf_py_graph *graph;
  PyObject *list;
  if (!PyArg_Parse(pair, "(O!O!)", &sf_py_graph_type, &graph, &PyList_Type, &list)) return -1;
  sf_weight *weights = PyMem_Calloc((size_t)PyList_GET_SIZE(list) + 1, sizeof *weights);
  if (!weights) return PyErr_NoMemory(), -1;
  *out = (sf_case){graph->graph, (int)PyList_GET_SIZE(list), weights};
  for (int i = 0; i < out->weight_count; i++) {
    int position;
    PyObject *array;
    sf_port port = {0};
    if (!PyArg_Parse(PyList_GET_ITEM(list, i), "(iO)", &position, &array) ||
        sf_py_read_tensor(array, false, &weights[i].tensor) < 0)
      return -1;
    sf_graph_input(out->graph, position, &port);
    weights[i].name = port.name;
  }
  return 0;
}

static int read_cases(PyObject *list, sf_case *out) {
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++)
    if (read_case(PyList_GET_ITEM(list, i), &out[i]) < 0) return -1;
  return 0;
}

static int read_names(PyObject *list, const char **out) {
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++)
    if (!PyArg_Parse(PyList_GET_ITEM(list, i), "s", &out[i])) return -1;
  return 0;
}

static PyObject *export_bundle(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *cases, *targets, *done = NULL;
  const char *path, *notes;
  int cuda_index, is_deterministic, allows_tf32;
  if (!PyArg_ParseTuple(args, "yO!O!ipps", &path, &PyList_Type, &cases, &PyList_Type, &targets,
                        &cuda_index, &is_deterministic, &allows_tf32, &notes))
    return NULL;
  int count = (int)PyList_GET_SIZE(cases);
  sf_case *read = PyMem_Calloc((size_t)count + 1, sizeof *read);
  const char **names = PyMem_Calloc((size_t)PyList_GET_SIZE(targets) + 1, sizeof *names);
  if (!read || !names) {
    PyErr_NoMemory();
  } else if (read_cases(cases, read) == 0 && read_names(targets, names) == 0) {
    sf_export_options options = {.target_count = (int)PyList_GET_SIZE(targets),
                                 .targets = names,
                                 .device = sf_py_device_at(cuda_index),
                                 .is_deterministic = is_deterministic,
                                 .allows_tf32 = allows_tf32,
                                 .notes = notes};
    sf_error err;
    PyThreadState *suspended = PyEval_SaveThread();
    sf_status status = sf_export(count, read, &options, path, &err);
    PyEval_RestoreThread(suspended);
    done = sf_py_none_or_raise(status, &err);
  }
  for (int i = 0; read && i < count; i++) PyMem_Free((void *)read[i].weights);
  PyMem_Free(read);
  PyMem_Free((void *)names);
  return done;
}

static PyObject *name_output(PyObject *Py_UNUSED(module), PyObject *args) {
  sf_py_graph *graph;
  int position;
  const char *name;
  if (!PyArg_ParseTuple(args, "O!is", &sf_py_graph_type, &graph, &position, &name)) return NULL;
  sf_name_output(graph->graph, position, name);
  Py_RETURN_NONE;
}

static PyObject *graph_text(PyObject *Py_UNUSED(module), PyObject *args) {
  sf_py_graph *graph;
  char *text;
  sf_error err;
  if (!PyArg_ParseTuple(args, "O!", &sf_py_graph_type, &graph)) return NULL;
  if (sf_graph_print(graph->graph, &text, &err) != SF_OK) return sf_py_raise(&err);
  PyObject *made = PyUnicode_FromString(text);
  free(text);
  return made;
}

typedef struct {
  PyObject_HEAD sf_program *program;
  const sf_bundle_info *info;
} bundle_object;

static PyObject *bundle_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
  const char *path;
  int cuda_index = -1;
  if (!PyArg_ParseTuple(args, "y|i", &path, &cuda_index)) return NULL;
  bundle_object *self = (bundle_object *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  sf_device device = sf_py_device_at(cuda_index);
  const sf_device *asked = PyTuple_GET_SIZE(args) > 1 ? &device : NULL;
  sf_error err;
  PyThreadState *suspended = PyEval_SaveThread();
  sf_status status = sf_load(path, asked, &self->program, &err);
  PyEval_RestoreThread(suspended);
  self->info = sf_describe_bundle(self->program);
  if (status == SF_OK) return (PyObject *)self;
  Py_DECREF(self);
  return sf_py_raise(&err);
}

static void bundle_dealloc(PyObject *self) {
  sf_program_destroy(((bundle_object *)self)->program);
  Py_TYPE(self)->tp_free(self);
}

static PyObject *bundle_describe(bundle_object *self, PyObject *Py_UNUSED(args)) {
  const sf_bundle_info *info = self->info;
  return Py_BuildValue("sziO", info->notes, info->target,
                       info->device.kind == SF_DEVICE_CUDA ? info->device.index : -1,
                       info->has_state ? Py_True : Py_False);
}

static PyObject *bundle_reset(bundle_object *self, PyObject *stream) {
  sf_error err;
  void *handle = PyLong_AsVoidPtr(stream);
  if (PyErr_Occurred()) return NULL;
  return sf_py_none_or_raise(sf_reset_state(self->program, handle, &err), &err);
}

/* One run. The arguments come first in `data`, and then the results. */
typedef struct {
  const bundle_object *bundle;
  void *stream;
  bool returns_to_cpu, waits;
  sf_datum *data;
  sf_tensor *updated; /* for each argument: the caller's tensor, if the program writes to it */
} run_state;

static int read_argument(PyObject *object, bool is_updated, sf_datum *out) {
  if (PyFloat_Check(object)) {
    *out = (sf_datum){.kind = SF_DATUM_REAL, .scalar.real = PyFloat_AS_DOUBLE(object)};
    return 0;
  }
  if (PyLong_Check(object)) {
    *out = (sf_datum){.kind = SF_DATUM_INTEGER, .scalar.integer = PyLong_AsLongLong(object)};
    return PyErr_Occurred() ? -1 : 0;
  }
  bool is_read_only = false;
  int status = PyCapsule_CheckExact(object)
                   ? sf_py_read_capsule(object, &out->tensor, &is_read_only)
                   : sf_py_read_tensor(object, is_updated, &out->tensor);
  out->tensor.owner = NULL;
  if (status < 0 || !is_updated || !is_read_only) return status;
  sf_py_fail(SF_ERR_INVALID, "an array that is updated in place is read-only. Pass a copy of it.");
  return -1;
}

/* Replaces a tensor that is on another kind of device by a copy. */
static sf_status move(sf_tensor *tensor, sf_device device, void *stream, sf_error *err) {
  if (tensor->device.kind == device.kind) return SF_OK;
  sf_tensor from = *tensor;
  tensor->device = device;
  tensor->owner = NULL;
  sf_status status = sf_allocate(tensor, stream, err);
  if (status == SF_OK) status = sf_copy(tensor, &from, stream, err);
  sf_release(&from);
  return status;
}

static sf_status wait_for(sf_device device, void *stream, sf_error *err) {
  sf_tensor marker = {.dtype = SF_UINT8, .device = device};
  sf_status status = sf_allocate(&marker, stream, err);
  if (status == SF_OK) status = move(&marker, sf_py_device_at(-1), stream, err);
  sf_release(&marker);
  return status;
}

static sf_status execute(const run_state *run, sf_error *err) {
  const sf_bundle_info *info = run->bundle->info;
  sf_datum *data = run->data, *results = data + info->argument_count;
  sf_host host = sf_stream_host(run->stream);
  sf_status status = SF_OK;
  for (int i = 0; i < info->argument_count && status == SF_OK; i++)
    if (data[i].kind == SF_DATUM_TENSOR)
      status = move(&data[i].tensor, info->device, run->stream, err);
  if (status == SF_OK)
    status = sf_run(run->bundle->program, &host, info->argument_count, data, results, err);
  for (int i = 0; i < info->argument_count && status == SF_OK; i++)
    if (run->updated[i].data && data[i].tensor.owner)
      status = sf_copy(&run->updated[i], &data[i].tensor, run->stream, err);
  for (int i = 0; i < info->result_count && run->returns_to_cpu && status == SF_OK; i++)
    if (results[i].kind == SF_DATUM_TENSOR)
      status = move(&results[i].tensor, sf_py_device_at(-1), run->stream, err);
  return status == SF_OK && run->waits ? wait_for(info->device, run->stream, err) : status;
}

static PyObject *make_result(sf_datum *result) {
  if (result->kind != SF_DATUM_TENSOR) return PyLong_FromLongLong(result->scalar.integer);
  sf_tensor *tensor = &result->tensor;
  PyObject *capsule = sf_py_make_capsule(tensor, NULL);
  if (!capsule) return NULL;
  return Py_BuildValue("NNiiNN", capsule, PyLong_FromVoidPtr(tensor->data),
                       tensor->device.kind == SF_DEVICE_CUDA ? tensor->device.index : -1,
                       (int)tensor->dtype, sf_py_int_tuple(tensor->rank, tensor->sizes),
                       sf_py_int_tuple(tensor->rank, tensor->strides));
}

static PyObject *read_and_run(const run_state *run, PyObject *arguments, const char *are_updated) {
  const sf_bundle_info *info = run->bundle->info;
  for (int i = 0; i < info->argument_count; i++) {
    if (read_argument(PyList_GET_ITEM(arguments, i), are_updated[i], &run->data[i]) < 0)
      return NULL;
    if (are_updated[i]) run->updated[i] = run->data[i].tensor;
  }
  if (sf_py_adopt_thread_count() < 0) return NULL;
  sf_error err;
  PyThreadState *suspended = PyEval_SaveThread();
  sf_status status = execute(run, &err);
  PyEval_RestoreThread(suspended);
  PyObject *results = status == SF_OK ? PyList_New(info->result_count) : sf_py_raise(&err);
  for (int i = 0; results && i < info->result_count; i++)
    sf_py_put(&results, i, make_result(&run->data[info->argument_count + i]));
  return results;
}

static PyObject *bundle_run(bundle_object *self, PyObject *args) {
  PyObject *arguments, *stream;
  const char *are_updated;
  Py_ssize_t flag_count, count = self->info->argument_count;
  int returns_to_cpu, waits;
  if (!PyArg_ParseTuple(args, "O!y#O!pp", &PyList_Type, &arguments, &are_updated, &flag_count,
                        &PyLong_Type, &stream, &returns_to_cpu, &waits))
    return NULL;
  if (PyList_GET_SIZE(arguments) != count || flag_count != count)
    return sf_py_fail(SF_ERR_INVALID, "the bundle takes %zd arguments.", count);
  size_t total = (size_t)count + (size_t)self->info->result_count;
  run_state run = {self,
                   PyLong_AsVoidPtr(stream),
                   returns_to_cpu,
                   waits,
                   PyMem_Calloc(total + 1, sizeof(sf_datum)),
                   PyMem_Calloc((size_t)count + 1, sizeof(sf_tensor))};
  PyObject *results =
      run.data && run.updated ? read_and_run(&run, arguments, are_updated) : PyErr_NoMemory();
  for (size_t i = 0; run.data && i < total; i++) sf_release(&run.data[i].tensor);
  PyMem_Free(run.data);
  PyMem_Free(run.updated);
  return results;
}

static PyObject *bundle_ports(bundle_object *self, PyObject *Py_UNUSED(args)) {
  const sf_bundle_info *info = self->info;
  PyObject *list = PyList_New(info->argument_count);
  for (int i = 0; list && i < info->argument_count; i++)
    sf_py_put(&list, i,
              Py_BuildValue("sO", info->arguments[i].name,
                            info->arguments[i].is_updated ? Py_True : Py_False));
  return Py_BuildValue("Ni", list, info->result_count);
}

static PyMethodDef bundle_methods[] = {
    {"describe", SF_PY_METHOD(bundle_describe), METH_NOARGS, NULL},
    {"ports", SF_PY_METHOD(bundle_ports), METH_NOARGS, NULL},
    {"reset", SF_PY_METHOD(bundle_reset), METH_O, NULL},
    {"run", SF_PY_METHOD(bundle_run), METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject bundle_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shapefuse._C.Bundle",
    .tp_doc = "A loaded bundle. See _C.pyi.",
    .tp_basicsize = sizeof(bundle_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = bundle_new,
    .tp_dealloc = bundle_dealloc,
    .tp_methods = bundle_methods,
};

int sf_py_add_bundle(PyObject *module) {
  static PyMethodDef functions[] = {
      {"export_bundle", export_bundle, METH_VARARGS, "Writes a graph as a bundle."},
      {"name_output", name_output, METH_VARARGS, "Names the output at a position."},
      {"graph_text", graph_text, METH_VARARGS, "A graph as .sf text."},
      {NULL, NULL, 0, NULL},
  };
  return PyModule_AddType(module, &bundle_type) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
