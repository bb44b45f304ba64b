/* capsules.c: a DLPack capsule, restated in the plain form that every importer can take. */
#include "capsules.h"

#include "dlpack.h"
#include "shapefuse/dlpack.h"

static const char versioned[] = "dltensor_versioned", unversioned[] = "dltensor";

static void release_capsule(void *Py_UNUSED(context), void *capsule) {
  if (!Py_IsInitialized()) return;
  PyGILState_STATE state = PyGILState_Ensure();
  Py_DECREF((PyObject *)capsule);
  PyGILState_Release(state);
}

/* An importer renames the capsule when it takes the tensor over. */
static void delete_unless_taken(PyObject *capsule) {
  if (!PyCapsule_IsValid(capsule, versioned)) return;
  struct DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, versioned);
  managed->deleter(managed);
}

static const dl_tensor *tensor_in(PyObject *capsule, uint64_t *out_flags) {
  if (PyCapsule_IsValid(capsule, unversioned)) return PyCapsule_GetPointer(capsule, unversioned);
  const struct DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, versioned);
  if (managed && managed->major == DL_MAJOR_VERSION) {
    *out_flags = managed->flags;
    return &managed->tensor;
  }
  sf_py_fail(SF_ERR_INVALID, "an array's __dlpack__ gave no capsule of DLPack 0 or 1.");
  return NULL;
}

/* Turns negative strides round, and lists the axes that now run backwards. */
static PyObject *reverse_axes(sf_tensor *tensor) {
  bool is_empty = false;
  for (int axis = 0; axis < tensor->rank; axis++) is_empty |= !tensor->sizes[axis];
  int64_t bytes = sf_dtype_bytes(tensor->dtype);
  if (!is_empty && (uintptr_t)tensor->data % (uintptr_t)bytes)
    return sf_py_fail(SF_ERR_INVALID,
                      "an array's elements are not aligned to their size. Pass a copy of it.");
  PyObject *axes = PyList_New(0);
  for (int axis = 0; axes && axis < tensor->rank; axis++) {
    /* Some versions of CuPy divide a negative stride in bytes as if it had no sign. */
    tensor->strides[axis] = (int64_t)((uint64_t)tensor->strides[axis] * (uint64_t)bytes) / bytes;
    if (tensor->strides[axis] >= 0) continue;
    tensor->strides[axis] = -tensor->strides[axis];
    if (is_empty || tensor->sizes[axis] == 1) continue;
    tensor->data = (char *)tensor->data - (tensor->sizes[axis] - 1) * tensor->strides[axis] * bytes;
    sf_py_append(&axes, PyLong_FromLong(axis));
  }
  return axes;
}

int sf_py_read_capsule(PyObject *capsule, sf_tensor *out, bool *out_is_read_only) {
  uint64_t flags = 0;
  const dl_tensor *source = tensor_in(capsule, &flags);
  sf_error err;
  if (!source) return -1;
  *out_is_read_only = flags & (DL_READ_ONLY | DL_COPIED);
  return sf_from_dlpack(source, out, &err) == SF_OK ? 0 : (sf_py_raise(&err), -1);
}

PyObject *sf_py_make_capsule(sf_tensor *tensor, const sf_host *host) {
  struct DLManagedTensorVersioned *managed = NULL;
  sf_error err;
  if (sf_to_dlpack(tensor, host, &managed, &err) != SF_OK) return sf_py_raise(&err);
  PyObject *capsule = PyCapsule_New(managed, versioned, delete_unless_taken);
  if (!capsule) managed->deleter(managed);
  return capsule;
}

static PyObject *plain_capsule(PyObject *Py_UNUSED(module), PyObject *capsule) {
  sf_tensor tensor;
  bool is_read_only;
  PyObject *axes =
      sf_py_read_capsule(capsule, &tensor, &is_read_only) < 0 ? NULL : reverse_axes(&tensor);
  if (!axes) return NULL;
  tensor.owner = Py_NewRef(capsule);
  PyObject *plain = sf_py_make_capsule(&tensor, &(sf_host){.release = release_capsule});
  Py_XDECREF((PyObject *)tensor.owner); /* unless it was handed over */
  return Py_BuildValue("NNO", plain, axes, is_read_only ? Py_True : Py_False);
}

int sf_py_add_capsules(PyObject *module) {
  static PyMethodDef functions[] = {
      {"plain_capsule", plain_capsule, METH_O,
       "A DLPack capsule of the same memory with no offset and no negative stride, the axes that "
       "it reverses, and whether a write would be wrong or lost."},
      {NULL, NULL, 0, NULL},
  };
  return PyModule_AddFunctions(module, functions);
}
