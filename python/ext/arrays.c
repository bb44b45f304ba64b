/* arrays.c: where arrays lie in memory, for Python to ask and for a call that writes to them. */
#include <stddef.h>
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

static int read_extent(PyObject *array, Py_ssize_t place, const sf_py_read_tensors *read,
                       extent *out) {
  sf_tensor own;
  const sf_tensor *tensor = sf_py_recall_tensor(read, place, array);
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
    if (!array ||
        read_extent(array, extents[done].place, sf_py_just_read, &extents[done].memory) < 0)
      break;
  }
  PyObject *pairs = done == count ? overlapping_pairs(extents, count) : NULL;
  PyMem_Free(extents);
  return pairs;
}

typedef struct {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject *run, *run_carefully, *note_updates, *assemble; /* the last two may be None */
  Py_ssize_t written_count, count, *places;                /* the written ones come first */
  Py_ssize_t argument_count;                               /* the fewest that a call may have */
  int *numbers; /* of each of those arguments among the places, or -1 */
} updater;

/* Among disjoint extents in order. */
static bool meets_any(const placed_extent *sorted, Py_ssize_t count, extent own) {
  for (; count > 1; count -= count / 2)
    sorted += sorted[count / 2].memory.first < own.end ? count / 2 : 0;
  return count && sorted->memory.first < own.end && own.first < sorted->memory.end;
}

/* 1 if a written array's range of addresses meets another's, 0 if not, -1 on an exception. */
static int find_meeting(const updater *self, PyObject *const *arrays,
                        const sf_py_read_tensors *read, placed_extent *written) {
  Py_ssize_t count = self->written_count;
  for (Py_ssize_t i = 0; i < count; i++)
    if (read_extent(arrays[self->places[i]], self->places[i], read, &written[i].memory) < 0)
      return -1;
  qsort(written, (size_t)count, sizeof *written, by_first_address);
  for (Py_ssize_t i = 1; i < count; i++)
    if (written[i].memory.first < written[i - 1].memory.end) return 1;
  for (Py_ssize_t i = count; i < self->count; i++) {
    extent own;
    if (read_extent(arrays[self->places[i]], self->places[i], read, &own) < 0) return -1;
    if (meets_any(written, count, own)) return 1;
  }
  return 0;
}

static bool note_updates(const updater *self, PyObject *const *arrays) {
  if (self->note_updates == Py_None) return true;
  PyObject *written = PyTuple_New(self->written_count);
  for (Py_ssize_t i = 0; written && i < self->written_count; i++)
    PyTuple_SET_ITEM(written, i, Py_NewRef(arrays[self->places[i]]));
  PyObject *answer = written ? PyObject_CallOneArg(self->note_updates, written) : NULL;
  Py_XDECREF(written);
  Py_XDECREF(answer);
  return answer;
}

static PyObject *run_update(const updater *self, PyObject *const *arrays, size_t flags,
                            PyObject *keywords, const sf_py_read_tensors *read) {
  placed_extent *written = PyMem_New(placed_extent, (size_t)self->written_count + 1);
  if (!written) return PyErr_NoMemory();
  int meets = self->count > 1 ? find_meeting(self, arrays, read, written) : 0;
  PyMem_Free(written);
  if (meets < 0) return NULL;
  sf_py_just_read = meets ? NULL : read;
  PyObject *result =
      PyObject_Vectorcall(meets ? self->run_carefully : self->run, arrays, flags, keywords);
  sf_py_just_read = NULL;
  return result;
}

static PyObject *read_and_update(const updater *self, PyObject *const *arrays, size_t flags,
                                 PyObject *keywords) {
  sf_py_read_tensors read = {self->argument_count, self->numbers,
                             PyMem_New(sf_tensor, (size_t)self->count + 1), false};
  if (!read.tensors) return PyErr_NoMemory();
  int status = 0;
  for (Py_ssize_t i = 0; status == 0 && i < self->count; i++)
    status = sf_py_read_tensor(arrays[self->places[i]], false, &read.tensors[i]);
  PyObject *result = status == 0 ? run_update(self, arrays, flags, keywords, &read) : NULL;
  PyMem_Free(read.tensors);
  return result;
}

static PyObject *updater_call(PyObject *object, PyObject *const *arrays, size_t flags,
                              PyObject *keywords) {
  const updater *self = (updater *)object;
  if (PyVectorcall_NARGS(flags) < self->argument_count)
    return sf_py_fail(SF_ERR_INVALID, "a call has no argument %zd.", self->argument_count - 1);
  PyObject *result = sf_py_just_read ? run_update(self, arrays, flags, keywords, sf_py_just_read)
                                     : read_and_update(self, arrays, flags, keywords);
  if (result && !note_updates(self, arrays)) Py_CLEAR(result);
  if (result && self->assemble != Py_None)
    Py_SETREF(result, PyObject_CallOneArg(self->assemble, result));
  return result;
}

static void number_arguments(updater *self) {
  for (Py_ssize_t i = 0; i < self->count; i++)
    self->argument_count = Py_MAX(self->argument_count, self->places[i] + 1);
  self->numbers = PyMem_New(int, (size_t)self->argument_count + 1);
  if (!self->numbers) {
    PyErr_NoMemory();
    return;
  }
  for (Py_ssize_t i = 0; i < self->argument_count; i++) self->numbers[i] = -1;
  for (Py_ssize_t i = 0; i < self->count; i++) self->numbers[self->places[i]] = (int)i;
}

static PyObject *updater_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
  updater given = {.note_updates = Py_None, .assemble = Py_None};
  PyObject *written = NULL, *read = NULL;
  if (!PyArg_ParseTuple(args, "OOO!O!|OO", &given.run, &given.run_carefully, &PyList_Type, &written,
                        &PyList_Type, &read, &given.note_updates, &given.assemble))
    return NULL;
  updater *self = (updater *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->vectorcall = updater_call;
  self->run = Py_NewRef(given.run);
  self->run_carefully = Py_NewRef(given.run_carefully);
  self->note_updates = Py_NewRef(given.note_updates);
  self->assemble = Py_NewRef(given.assemble);
  self->written_count = PyList_GET_SIZE(written);
  self->count = self->written_count + PyList_GET_SIZE(read);
  self->places = PyMem_New(Py_ssize_t, (size_t)self->count + 1);
  if (!self->places) PyErr_NoMemory();
  for (Py_ssize_t i = 0; self->places && i < self->count && !PyErr_Occurred(); i++)
    self->places[i] = (Py_ssize_t)PyLong_AsSize_t(
        i < self->written_count ? PyList_GET_ITEM(written, i)
                                : PyList_GET_ITEM(read, i - self->written_count));
  if (self->places && !PyErr_Occurred()) number_arguments(self);
  if (PyErr_Occurred()) Py_CLEAR(self);
  return (PyObject *)self;
}

static int updater_traverse(PyObject *object, visitproc visit, void *arg) {
  updater *self = (updater *)object;
  Py_VISIT(self->run);
  Py_VISIT(self->run_carefully);
  Py_VISIT(self->note_updates);
  Py_VISIT(self->assemble);
  return 0;
}

static void updater_dealloc(PyObject *object) {
  updater *self = (updater *)object;
  PyObject_GC_UnTrack(object);
  Py_DECREF(self->run);
  Py_DECREF(self->run_carefully);
  Py_DECREF(self->note_updates);
  Py_DECREF(self->assemble);
  PyMem_Free(self->places);
  PyMem_Free(self->numbers);
  Py_TYPE(object)->tp_free(object);
}

static PyTypeObject updater_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shapefuse._C.Updater",
    .tp_doc = "Updater(run, run_carefully, written, read, note_updates=None, assemble=None) calls\n"
              "run_carefully if the addresses of an argument that is written meet another's.",
    .tp_basicsize = sizeof(updater),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(updater, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = updater_new,
    .tp_traverse = updater_traverse,
    .tp_dealloc = updater_dealloc,
};

int sf_py_add_arrays(PyObject *module) {
  static PyMethodDef functions[] = {
      {"describe_array", describe_array, METH_O,
       "An array's dtype code, CUDA index or -1, sizes, strides and address."},
      {"overlaps", overlaps, METH_VARARGS,
       "The pairs of the given places whose arrays' ranges of addresses meet."},
      {NULL, NULL, 0, NULL},
  };
  if (PyModule_AddFunctions(module, functions) < 0) return -1;
  return PyModule_AddType(module, &updater_type);
}
