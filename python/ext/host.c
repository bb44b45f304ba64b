/* host.c: allocation, views and library calls through a Python array library.
 *
 * A callback that fails leaves its Python exception pending, for sf_py_raise to keep. */
#include "host.h"

#include <stdio.h>
#include <string.h>

#include "activity.h"
#include "products.h"
#include "tensor.h"

enum { MOST_PRODUCT_ARGUMENTS = 32 };

static sf_status callback_failed(sf_error *err) {
  if (err) {
    err->status = SF_ERR_HOST;
    (void)snprintf(err->message, sizeof err->message, "a Python callback raised an exception");
  }
  return SF_ERR_HOST;
}

/* Calls a function on new references, any of which may be NULL, and drops them. */
static PyObject *call_and_drop(PyObject *function, int count, PyObject **arguments) {
  bool complete = true;
  for (int i = 0; i < count; i++) complete = complete && arguments[i];
  PyObject *result = complete ? PyObject_Vectorcall(function, arguments, count, NULL) : NULL;
  for (int i = 0; i < count; i++) Py_XDECREF(arguments[i]);
  return result;
}

static bool is_empty(const sf_tensor *tensor) {
  for (int axis = 0; axis < tensor->rank; axis++) {
    if (tensor->sizes[axis] == 0) return true;
  }
  return false;
}

static bool same_values(int count, const int64_t *a, const int64_t *b) {
  return memcmp(a, b, (size_t)count * sizeof *a) == 0;
}

static bool is_row_major(const sf_tensor *tensor) {
  int64_t inner = 1;
  for (int axis = tensor->rank - 1; axis >= 0; inner *= tensor->sizes[axis--]) {
    if (tensor->strides[axis] != inner) return false;
  }
  return true;
}

/* The tuple last made for sizes, or for strides: tensors of one shape often come in a row. */
typedef struct {
  PyObject *tuple;
  int64_t values[SF_MAX_RANK];
} last_tuple;

static PyObject *tuple_again(last_tuple *last, int count, const int64_t *values) {
  if (last->tuple && PyTuple_GET_SIZE(last->tuple) == count &&
      same_values(count, last->values, values))
    return Py_NewRef(last->tuple);
  PyObject *tuple = sf_py_int_tuple(count, values);
  memcpy(last->values, values, (size_t)count * sizeof *values);
  Py_XSETREF(last->tuple, Py_XNewRef(tuple));
  return tuple;
}

static int find_data(const sf_py_framework *framework, PyObject *object, void **out_data) {
  if (!framework->address) {
    sf_tensor made;
    if (sf_py_read_tensor(object, true, &made) < 0) return -1;
    *out_data = made.data;
    return 0;
  }
  PyObject *address = PyObject_Vectorcall(framework->address, &object, 1, NULL);
  *out_data = address ? PyLong_AsVoidPtr(address) : NULL;
  Py_XDECREF(address);
  return !*out_data && PyErr_Occurred() ? -1 : 0;
}

static PyObject *new_tensor(const sf_py_framework *framework, const sf_tensor *tensor) {
  static last_tuple last_sizes, last_strides;
  PyObject *sizes = tuple_again(&last_sizes, tensor->rank, tensor->sizes);
  PyObject *dtype = Py_NewRef(PyTuple_GET_ITEM(framework->dtypes, tensor->dtype));
  if (framework->allocate_row_major && dtype != Py_None && is_row_major(tensor))
    return call_and_drop(framework->allocate_row_major, 2, (PyObject *[]){sizes, dtype});
  PyObject *strides = tuple_again(&last_strides, tensor->rank, tensor->strides);
  return call_and_drop(framework->allocate, 3, (PyObject *[]){sizes, strides, dtype});
}

static sf_status allocate(void *context, sf_tensor *tensor, sf_error *err) {
  const sf_py_framework *framework = ((sf_py_host *)context)->framework;
  PyObject *object = new_tensor(framework, tensor);
  if (!object || find_data(framework, object, &tensor->data) < 0) {
    Py_XDECREF(object);
    return callback_failed(err);
  }
  tensor->owner = object;
  return SF_OK;
}

static void release(void *context, void *owner) {
  (void)context;
  Py_XDECREF((PyObject *)owner);
}

/* A Python tensor for a window on the memory of `owner`: with `reuse`, the owner itself if it is
 * that window. */
static PyObject *window_on(const sf_py_framework *framework, PyObject *owner,
                           const sf_tensor *window, bool reuse) {
  sf_tensor base;
  if (sf_py_read_tensor(owner, false, &base) < 0) return NULL;
  int rank = window->rank;
  int64_t offset = is_empty(window) ? 0 : (char *)window->data - (char *)base.data;
  bool same_dtype = base.dtype == window->dtype;
  if (reuse && same_dtype && offset == 0 && base.rank == rank &&
      same_values(rank, base.sizes, window->sizes) &&
      same_values(rank, base.strides, window->strides))
    return Py_NewRef(owner);
  PyObject *arguments[] = {
      Py_NewRef(owner), sf_py_int_tuple(rank, window->sizes),
      sf_py_int_tuple(rank, window->strides),
      PyLong_FromLongLong(same_dtype ? offset / sf_dtype_bytes(base.dtype) : offset),
      same_dtype ? NULL : Py_NewRef(PyTuple_GET_ITEM(framework->dtypes, window->dtype))};
  return same_dtype ? call_and_drop(framework->view, 4, arguments)
                    : call_and_drop(framework->view_as, 5, arguments);
}

static sf_status view(void *context, const sf_tensor *base, sf_tensor *window, sf_error *err) {
  window->owner = window_on(((sf_py_host *)context)->framework, base->owner, window, false);
  return window->owner ? SF_OK : callback_failed(err);
}

/* Fills in the sizes that are not yet known, and tells whether the rest are as described. */
static bool settle_sizes(sf_tensor *described, const sf_tensor *got, sf_device device) {
  if (got->dtype != described->dtype || got->rank != described->rank ||
      got->device.kind != device.kind || got->device.index != device.index)
    return false;
  for (int axis = 0; axis < got->rank; axis++) {
    if (described->sizes[axis] < 0) described->sizes[axis] = got->sizes[axis];
  }
  return same_values(got->rank, described->sizes, got->sizes);
}

/* The same for strides, which matter only along axes that have a second element. */
static bool settle_strides(sf_tensor *described, const sf_tensor *got) {
  bool same = true;
  for (int axis = 0; axis < got->rank; axis++) {
    if (described->strides[axis] < 0) described->strides[axis] = got->strides[axis];
    same = same && (got->sizes[axis] == 1 || described->strides[axis] == got->strides[axis]);
  }
  return same || is_empty(got);
}

/* Makes `object` the described result, by way of a copy if the library chose other strides. */
static int take_result(sf_py_host *host, PyObject *function, PyObject *object, sf_tensor *result) {
  sf_tensor got;
  if (sf_py_read_tensor(object, false, &got) < 0) return -1;
  if (!settle_sizes(result, &got, host->framework->device)) {
    PyObject *sizes = sf_py_int_tuple(got.rank, got.sizes);
    if (sizes)
      sf_py_fail(SF_ERR_SHAPE,
                 "%R returned a tensor of dtype %s and shape %S, which is not the dtype, shape or "
                 "device that it was traced with. Correct the operator's fake implementation.",
                 function, sf_dtype_name(got.dtype), sizes);
    Py_XDECREF(sizes);
    return -1;
  }
  if (settle_strides(result, &got)) {
    result->data = got.data;
    result->owner = Py_NewRef(object);
    return 0;
  }
  if (allocate(host, result, NULL) != SF_OK) return -1;
  PyObject *copied =
      PyObject_CallFunctionObjArgs(host->framework->copy, result->owner, object, NULL);
  if (!copied) release(host, result->owner);
  Py_XDECREF(copied);
  return copied ? 0 : -1;
}

/* A function returns one tensor, or a tuple or list of them. */
static int take_results(sf_py_host *host, PyObject *function, PyObject *returned, int count,
                        sf_tensor *results) {
  bool several = PyTuple_Check(returned) || PyList_Check(returned);
  Py_ssize_t given = several ? PySequence_Fast_GET_SIZE(returned) : 1;
  if (given < count) {
    sf_py_fail(SF_ERR_INVALID, "%R returned %zd results instead of %d.", function, given, count);
    return -1;
  }
  for (int i = 0; i < count; i++) {
    PyObject *object = several ? PySequence_Fast_GET_ITEM(returned, i) : returned;
    if (take_result(host, function, object, &results[i]) == 0) continue;
    while (i-- > 0) release(host, results[i].owner);
    return -1;
  }
  return 0;
}

/* Drops what the function returned, which is NULL if it failed. */
static sf_status finish_call(sf_py_host *host, PyObject *function, PyObject *returned, int count,
                             sf_tensor *results, sf_error *err) {
  int status = returned ? take_results(host, function, returned, count, results) : -1;
  Py_XDECREF(returned);
  return status < 0 ? callback_failed(err) : SF_OK;
}

static sf_status call(void *context, int64_t token, int operand_count, const sf_tensor *operands,
                      int size_count, const int64_t *sizes, int result_count, sf_tensor *results,
                      sf_error *err) {
  sf_py_host *host = context;
  PyObject *function = PyTuple_GetItem(host->calls, (Py_ssize_t)token);
  PyObject *arguments = function ? PyTuple_New(operand_count + size_count) : NULL;
  for (int i = 0; arguments && i < operand_count + size_count; i++)
    sf_py_put(&arguments, i,
              i < operand_count ? window_on(host->framework, operands[i].owner, &operands[i], true)
                                : PyLong_FromLongLong(sizes[i - operand_count]));
  PyObject *returned = arguments ? PyObject_Call(function, arguments, NULL) : NULL;
  Py_XDECREF(arguments);
  return finish_call(host, function, returned, result_count, results, err);
}

/* The function takes an operand or None for each slot, the attributes, a sort's count, and the
 * results' bits. */
static sf_status product(void *context, const sf_product *product, const sf_tensor *operands,
                         sf_tensor *results, sf_error *err) {
  sf_py_host *host = context;
  const sf_product_info *info = sf_product_describe(product->op);
  PyObject *function = PyTuple_GetItem(host->products, product->op - SF_OP_MATMUL);
  if (!function || sf_py_count_product(host->counted, product, operands->rank) < 0)
    return callback_failed(err);
  PyObject *arguments[MOST_PRODUCT_ARGUMENTS];
  int count = 0;
  for (; info->operands[count] && !PyErr_Occurred(); count++) {
    int at = sf_slot_position(product->operands, count);
    arguments[count] = at < 0 ? Py_NewRef(Py_None)
                              : window_on(host->framework, operands[at].owner, &operands[at], true);
  }
  for (const sf_attribute_info *each = info->attributes; each->name; each++)
    arguments[count++] = sf_py_attribute(product, each, operands->rank);
  if (product->op == SF_OP_SORT) arguments[count++] = PyLong_FromLongLong(results->sizes[1]);
  arguments[count++] = PyLong_FromLong(product->results);
  return finish_call(host, function, call_and_drop(function, count, arguments),
                     __builtin_popcount(product->results), results, err);
}

static void blocking(void *context, bool starting) {
  sf_py_host *host = context;
  if (starting)
    host->suspended = PyEval_SaveThread();
  else
    PyEval_RestoreThread(host->suspended);
}

int sf_py_host_init(sf_py_host *host, const sf_py_framework *framework, PyObject *calls,
                    PyObject *products, PyObject *counted) {
  *host = (sf_py_host){.host = {.context = host,
                                .allocate = allocate,
                                .release = release,
                                .view = view,
                                .call = call,
                                .blocking = blocking,
                                .product = products == Py_None ? NULL : product},
                       .framework = framework,
                       .calls = calls,
                       .products = products,
                       .counted = counted};
  if (framework->device.kind == SF_DEVICE_CPU && sf_py_adopt_thread_count() < 0) return -1;
  return sf_py_current_stream(framework->tensor_type, framework->device, &host->host.stream);
}

static PyObject *framework_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  static char *names[] = {"cuda_index", "tensor_type", "dtypes", "allocate",
                          "view",       "view_as",     "copy",   "allocate_row_major",
                          "address",    NULL};
  int index = 0;
  sf_py_framework given = {.allocate_row_major = NULL};
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "iO!O!OOOO|OO", names, &index, &PyType_Type,
                                   &given.tensor_type, &PyTuple_Type, &given.dtypes,
                                   &given.allocate, &given.view, &given.view_as, &given.copy,
                                   &given.allocate_row_major, &given.address))
    return NULL;
  if (PyTuple_GET_SIZE(given.dtypes) != SF_DTYPE_COUNT)
    return sf_py_fail(SF_ERR_INVALID, "dtypes must have %d entries.", (int)SF_DTYPE_COUNT);
  sf_py_framework *self = (sf_py_framework *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->device = index < 0 ? (sf_device){SF_DEVICE_CPU, 0} : (sf_device){SF_DEVICE_CUDA, index};
  self->tensor_type = (PyTypeObject *)Py_NewRef(given.tensor_type);
  self->dtypes = Py_NewRef(given.dtypes);
  self->allocate = Py_NewRef(given.allocate);
  self->view = Py_NewRef(given.view);
  self->view_as = Py_NewRef(given.view_as);
  self->copy = Py_NewRef(given.copy);
  self->allocate_row_major = Py_XNewRef(given.allocate_row_major);
  self->address = Py_XNewRef(given.address);
  return (PyObject *)self;
}

static void framework_dealloc(PyObject *object) {
  sf_py_framework *self = (sf_py_framework *)object;
  Py_DECREF(self->tensor_type);
  Py_DECREF(self->dtypes);
  Py_DECREF(self->allocate);
  Py_DECREF(self->view);
  Py_DECREF(self->view_as);
  Py_DECREF(self->copy);
  Py_XDECREF(self->allocate_row_major);
  Py_XDECREF(self->address);
  Py_TYPE(object)->tp_free(object);
}

PyTypeObject sf_py_framework_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shapefuse._C.Framework",
    .tp_doc = "How one array library makes tensors on one device.",
    .tp_basicsize = sizeof(sf_py_framework),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = framework_new,
    .tp_dealloc = framework_dealloc,
};

int sf_py_add_host(PyObject *module) { return PyModule_AddType(module, &sf_py_framework_type); }
