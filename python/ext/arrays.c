/* arrays.c: where arrays lie in memory, for Python to ask. */
#include <stdlib.h>

#include "program.h"
#include "tensor.h"

static PyObject *describe_array(PyObject *Py_UNUSED(module), PyObject *array) {
  sf_tensor tensor;
  if (sf_py_read_tensor(array, false, &tensor) < 0) return NULL;
  return Py_BuildValue(
      "iiNNN", (int)tensor.dtype, tensor.device.kind == SF_DEVICE_CUDA ? tensor.device.index : -1,
      sf_py_int_tuple(tensor.rank, tensor.sizes), sf_py_int_tuple(tensor.rank, tensor.strides),
      PyLong_FromVoidPtr(tensor.data));
}

typedef struct {
  intptr_t first, end;
} extent;

static int read_extent(PyObject *array, Py_ssize_t place, extent *out) {
  sf_tensor own;
  const sf_tensor *tensor = sf_py_recall_tensor(sf_py_just_read, place, array);
  if (!tensor && sf_py_read_tensor(array, false, &own) < 0) return -1;
  if (!tensor) tensor = &own;
  int64_t bytes = sf_dtype_bytes(tensor->dtype);
  *out = (extent){(intptr_t)tensor->data, (intptr_t)tensor->data + bytes};
  for (int axis = 0; axis < tensor->rank; axis++) {
    if (!tensor->sizes[axis]) {
      *out = (extent){0, 0};
      break;
    }
    int64_t reach = (tensor->sizes[axis] - 1) * tensor->strides[axis] * bytes;
    *(reach < 0 ? &out->first : &out->end) += reach;
  }
  return 0;
}

typedef struct {
  extent memory;
  Py_ssize_t place;
} placed_extent;

static int by_first_address(const void *a, const void *b) {
  intptr_t x = ((const placed_extent *)a)->memory.first;
  intptr_t y = ((const placed_extent *)b)->memory.first;
  return (x > y) - (x < y);
}

static PyObject *overlapping_pairs(placed_extent *extents, Py_ssize_t count) {
  qsort(extents, (size_t)count, sizeof *extents, by_first_address);
  PyObject *pairs = PyList_New(0);
  for (Py_ssize_t i = 0; i < count; i++) {
    for (Py_ssize_t k = i + 1;
         pairs && k < count && extents[k].memory.first < extents[i].memory.end; k++)
      sf_py_append(&pairs, Py_BuildValue("nn", extents[i].place, extents[k].place));
  }
  return pairs;
}

static PyObject *overlaps(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *slots = NULL, *places = NULL;
  if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &slots, &PyTuple_Type, &places)) return NULL;
  Py_ssize_t count = PyTuple_GET_SIZE(places), done = 0;
  placed_extent *extents = PyMem_New(placed_extent, (size_t)count + 1);
  if (!extents) return PyErr_NoMemory();
  for (; done < count; done++) {
    extents[done].place = PyLong_AsSsize_t(PyTuple_GET_ITEM(places, done));
    PyObject *array = PyTuple_GetItem(slots, extents[done].place);
    if (!array || read_extent(array, extents[done].place, &extents[done].memory) < 0) break;
  }
  PyObject *pairs = done == count ? overlapping_pairs(extents, count) : NULL;
  PyMem_Free(extents);
  return pairs;
}

int sf_py_add_arrays(PyObject *module) {
  static PyMethodDef functions[] = {
      {"describe_array", describe_array, METH_O,
       "An array's dtype code, CUDA index or -1, sizes, strides and address."},
      {"overlaps", overlaps, METH_VARARGS,
       "The pairs of the given places whose arrays' ranges of addresses meet."},
      {NULL, NULL, 0, NULL},
  };
  return PyModule_AddFunctions(module, functions);
}
