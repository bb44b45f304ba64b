/* kmeans.c: the k-means API. The calls run without the interpreter's lock. */
#include "tensor.h"

#include <string.h>

#include "shapefuse/kmeans.h"

enum { MOST_TENSORS = 6 };

/* One call. The first argument of each is a tuple: see `Data` in shapefuse/kmeans/_engine.py. */
typedef struct {
  sf_kmeans_data data;
  sf_host host;
  sf_tensor tensors[MOST_TENSORS];
  int tensor_count;
  PyObject *allocate, *progress, *all_reduce;
  PyThreadState *suspended;
  sf_error err;
} call;

static void suspend(call *self) { self->suspended = PyEval_SaveThread(); }
static void resume(call *self) { PyEval_RestoreThread(self->suspended); }

static sf_status allocate(void *context, sf_tensor *tensor, sf_error *err) {
  (void)err;
  call *self = context;
  resume(self);
  PyObject *block = PyObject_CallFunction(self->allocate, "L", (long long)tensor->sizes[0]);
  if (block && sf_py_read_tensor(block, true, tensor) < 0) Py_CLEAR(block);
  suspend(self);
  return block ? SF_OK : SF_ERR_HOST;
}

static void release(void *context, void *owner) {
  resume(context);
  Py_DECREF((PyObject *)owner);
  suspend(context);
}

static bool progress(void *context, const sf_kmeans_progress *now) {
  call *self = context;
  resume(self);
  if (PyErr_CheckSignals() == 0 && self->progress != Py_None && now->step > 0)
    Py_XDECREF(PyObject_CallFunction(self->progress, "LLd", (long long)now->step,
                                     (long long)now->moved, now->shift));
  bool going_on = !PyErr_Occurred();
  suspend(self);
  return going_on;
}

static sf_status all_reduce(void *context, void *owner, int64_t *values, int64_t count,
                            bool maximum, sf_error *err) {
  (void)err;
  call *self = context;
  resume(self);
  sf_tensor block;
  if (sf_py_read_tensor(owner, true, &block) == 0)
    Py_XDECREF(PyObject_CallFunction(self->all_reduce, "OnLi", owner,
                                     (Py_ssize_t)((char *)values - (char *)block.data),
                                     (long long)count, (int)maximum));
  bool failed = PyErr_Occurred() != NULL;
  suspend(self);
  return failed ? SF_ERR_HOST : SF_OK;
}

/* NULL for None, and after any failure. */
static const sf_tensor *tensor_of(call *self, PyObject *object, bool for_writing) {
  if (object == Py_None || PyErr_Occurred()) return NULL;
  sf_tensor *tensor = &self->tensors[self->tensor_count++];
  return sf_py_read_tensor(object, for_writing, tensor) < 0 ? NULL : tensor;
}

/* Reads the data and the centroids, whose library gives the stream. */
static const sf_tensor *open_call(call *self, PyObject *data, PyObject *centroids, bool writes) {
  memset(self, 0, sizeof *self);
  if (sf_py_adopt_thread_count() < 0) return NULL;
  PyObject *points, *weights;
  int metric;
  long long window_points, resident_bytes;
  if (!PyArg_ParseTuple(data, "OOiOLLOOii", &points, &weights, &metric, &self->allocate,
                        &window_points, &resident_bytes, &self->progress, &self->all_reduce,
                        &self->data.rank, &self->data.ranks))
    return NULL;
  self->host = (sf_host){.context = self, .allocate = allocate, .release = release};
  self->data.points = tensor_of(self, points, false);
  self->data.weights = tensor_of(self, weights, false);
  self->data.metric = (sf_kmeans_metric)metric;
  self->data.host = &self->host;
  self->data.window_points = window_points;
  self->data.resident_bytes = resident_bytes;
  self->data.context = self;
  self->data.progress = progress;
  self->data.report_every_step = self->progress != Py_None;
  self->data.all_reduce = self->all_reduce == Py_None ? NULL : all_reduce;
  const sf_tensor *tensor = tensor_of(self, centroids, writes);
  if (tensor) sf_py_current_stream(Py_TYPE(centroids), tensor->device, &self->host.stream);
  return tensor;
}

/* Callers of scikit-learn and flash-kmeans expect a ValueError for a wrong shape. */
static PyObject *refuse(sf_error *err) {
  if (err->status == SF_ERR_SHAPE) err->status = SF_ERR_INVALID;
  return sf_py_raise(err);
}

/* Runs a library call unless reading the arguments failed, and returns NULL if either did. */
#define RUN(self, library_call)                                                                    \
  do {                                                                                             \
    if (PyErr_Occurred()) return NULL;                                                             \
    suspend(&(self));                                                                              \
    sf_status status = (library_call);                                                             \
    resume(&(self));                                                                               \
    if (status != SF_OK) return refuse(&(self).err);                                               \
  } while (0)

static PyObject *fit(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *data, *start, *centroids, *labels;
  int sklearn;
  long long limit;
  double tolerance, inertia = 0;
  if (!PyArg_ParseTuple(arguments, "OOOOLdp", &data, &start, &centroids, &labels, &limit,
                        &tolerance, &sklearn))
    return NULL;
  call self;
  const sf_tensor *found = open_call(&self, data, centroids, true);
  const sf_tensor *from = tensor_of(&self, start, false), *out = tensor_of(&self, labels, true);
  sf_kmeans_stop stop = {sklearn ? SF_KMEANS_SKLEARN : SF_KMEANS_FLASH, limit, tolerance};
  int64_t iterations = 0;
  RUN(self, sf_kmeans_fit(&self.data, &stop, from, found, out, &iterations,
                          sklearn ? &inertia : NULL, &self.err));
  return Py_BuildValue("Ld", (long long)iterations, inertia);
}

static PyObject *assign(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *data, *centroids, *labels;
  int measuring;
  if (!PyArg_ParseTuple(arguments, "OOOp", &data, &centroids, &labels, &measuring)) return NULL;
  call self;
  const sf_tensor *given = open_call(&self, data, centroids, false);
  const sf_tensor *out = tensor_of(&self, labels, true);
  double inertia = 0;
  RUN(self, sf_kmeans_assign(&self.data, given, out, measuring ? &inertia : NULL, &self.err));
  return PyFloat_FromDouble(inertia);
}

static PyObject *update(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *data, *labels, *start, *centroids, *sums;
  if (!PyArg_ParseTuple(arguments, "OOOOO", &data, &labels, &start, &centroids, &sums)) return NULL;
  call self;
  const sf_tensor *found = open_call(&self, data, centroids, true);
  const sf_tensor *given = tensor_of(&self, labels, false), *from = tensor_of(&self, start, false);
  const sf_tensor *out = tensor_of(&self, sums, true);
  RUN(self, sf_kmeans_update(&self.data, given, from, found, out, &self.err));
  Py_RETURN_NONE;
}

static PyObject *distances(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *data, *centroids, *result;
  if (!PyArg_ParseTuple(arguments, "OOO", &data, &centroids, &result)) return NULL;
  call self;
  const sf_tensor *given = open_call(&self, data, centroids, false);
  const sf_tensor *out = tensor_of(&self, result, true);
  RUN(self, sf_kmeans_distances(&self.data, given, out, &self.err));
  Py_RETURN_NONE;
}

static PyObject *seed(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *data, *centroids;
  unsigned long long number;
  if (!PyArg_ParseTuple(arguments, "OKO", &data, &number, &centroids)) return NULL;
  call self;
  const sf_tensor *found = open_call(&self, data, centroids, true);
  RUN(self, sf_kmeans_seed(&self.data, number, found, &self.err));
  Py_RETURN_NONE;
}

int sf_py_add_kmeans(PyObject *module) {
  static PyMethodDef functions[] = {
      {"kmeans_fit", fit, METH_VARARGS, NULL},
      {"kmeans_assign", assign, METH_VARARGS, NULL},
      {"kmeans_update", update, METH_VARARGS, NULL},
      {"kmeans_distances", distances, METH_VARARGS, NULL},
      {"kmeans_seed", seed, METH_VARARGS, NULL},
      {NULL, NULL, 0, NULL},
  };
  return PyModule_AddFunctions(module, functions);
}
