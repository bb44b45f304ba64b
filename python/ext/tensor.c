/* tensor.c: reading tensors through DLPack's exchange table, and arrays as buffers. */
#include "tensor.h"

#include <string.h>

#include "dlpack.h"
#include "shapefuse/dlpack.h"

/* The class whose table was last looked up. A process seldom has two such libraries. */
static struct {
  PyTypeObject *type;
  const dl_exchange *table;
  PyObject *is_neg; /* NULL if the class has no lazy negation */
} known;

/* NULL, with no exception, if the type has no table that we can use. */
static const dl_exchange *exchange_of(PyTypeObject *type) {
  if (known.type && PyType_IsSubtype(type, known.type)) return known.table;
  PyObject *capsule = PyObject_GetAttrString((PyObject *)type, "__dlpack_c_exchange_api__");
  const dl_exchange *table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  Py_XDECREF(capsule);
  if (!table || table->major != DL_MAJOR_VERSION || !table->describe) {
    PyErr_Clear();
    return NULL;
  }
  Py_XSETREF(known.type, (PyTypeObject *)Py_NewRef(type));
  Py_XSETREF(known.is_neg, PyObject_GetAttrString((PyObject *)type, "is_neg"));
  PyErr_Clear();
  known.table = table;
  return table;
}

static int refuse_dtype(PyObject *object) {
  PyObject *dtype = PyObject_GetAttrString(object, "dtype");
  PyErr_Clear();
  sf_py_fail(SF_ERR_DTYPE,
             "an array has dtype %S, which Shapefuse does not compute in. Convert it to bool, "
             "uint8, a signed integer or a 16-, 32- or 64-bit float in native byte order.",
             dtype ? dtype : Py_None);
  Py_XDECREF(dtype);
  return -1;
}

static int set_rank(sf_tensor *out, int rank) {
  out->rank = rank;
  if (rank <= SF_MAX_RANK) return 0;
  sf_py_fail(SF_ERR_LIMIT, "an array has %d axes, and the limit is %d. Merge some with reshape.",
             rank, SF_MAX_RANK);
  return -1;
}

static int read_exchanged(const dl_exchange *table, PyObject *object, sf_tensor *out) {
  dl_tensor source;
  sf_error err;
  if (table->describe(object, &source) < 0) {
    PyErr_Clear();
    sf_py_fail(SF_ERR_DEVICE,
               "a %s is not in ordinary memory on the CPU or a CUDA device. Move it to one of "
               "them, as a dense tensor.",
               Py_TYPE(object)->tp_name);
    return -1;
  }
  sf_status status = sf_from_dlpack(&source, out, &err);
  out->owner = object;
  if (status == SF_OK) return 0;
  if (status == SF_ERR_DTYPE) return refuse_dtype(object);
  sf_py_raise(&err);
  return -1;
}

/* For a format of the struct module. SF_DTYPE_COUNT if there is no such dtype. */
static sf_dtype dtype_of_format(const char *format, Py_ssize_t bytes) {
  if (!format) format = "B";
  if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>')) format++;
  if (!format[0] || format[1]) return SF_DTYPE_COUNT;
  switch (*format) {
  case '?': return SF_BOOL;
  case 'B': return SF_UINT8;
  case 'b': return SF_INT8;
  case 'h': return SF_INT16;
  case 'i':
  case 'l':
  case 'q': return bytes == 4 ? SF_INT32 : SF_INT64;
  case 'e': return SF_FLOAT16;
  case 'f': return SF_FLOAT32;
  case 'd': return SF_FLOAT64;
  default: return SF_DTYPE_COUNT;
  }
}

static int describe_buffer(const Py_buffer *buffer, bool for_writing, sf_tensor *out) {
  if (set_rank(out, buffer->ndim) < 0) return -1;
  out->dtype = dtype_of_format(buffer->format, buffer->itemsize);
  if (out->dtype == SF_DTYPE_COUNT) return refuse_dtype(out->owner);
  out->device = (sf_device){SF_DEVICE_CPU, 0};
  out->data = buffer->buf;
  int shift = __builtin_ctzll((unsigned long long)buffer->itemsize);
  uintptr_t address_bits = (uintptr_t)buffer->buf;
  for (int axis = 0; axis < buffer->ndim; axis++) {
    out->sizes[axis] = buffer->shape[axis];
    out->strides[axis] = buffer->strides[axis] >> shift;
    if (buffer->shape[axis] > 1) address_bits |= (uintptr_t)buffer->strides[axis];
  }
  const char *fault = NULL;
  if (buffer->len && address_bits & (uintptr_t)(buffer->itemsize - 1))
    fault = "an array's elements are not aligned to their size";
  if (for_writing && buffer->readonly) fault = "an array that is updated in place is read-only";
  if (!fault) return 0;
  sf_py_fail(SF_ERR_INVALID, "%s. Pass a copy of it.", fault);
  return -1;
}

int sf_py_read_tensor(PyObject *object, bool for_writing, sf_tensor *out) {
  out->owner = object;
  if (PyObject_CheckBuffer(object)) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_RECORDS_RO) < 0) {
      PyErr_Clear();
      return refuse_dtype(object);
    }
    int status = describe_buffer(&buffer, for_writing, out);
    PyBuffer_Release(&buffer);
    return status;
  }
  const dl_exchange *table = exchange_of(Py_TYPE(object));
  if (table) return read_exchanged(table, object, out);
  sf_py_fail(SF_ERR_DTYPE,
             "a tensor was expected, but a %s was given. Pass a NumPy array, or a tensor of "
             "PyTorch 2.11 or later.",
             Py_TYPE(object)->tp_name);
  return -1;
}

int sf_py_is_negated(PyObject *object) {
  if (!known.is_neg || !PyObject_TypeCheck(object, known.type)) return 0;
  PyObject *answer = PyObject_Vectorcall(known.is_neg, &object, 1, NULL);
  if (!answer) return -1;
  int negated = answer == Py_True;
  Py_DECREF(answer);
  return negated;
}

int sf_py_current_stream(PyTypeObject *tensor_type, sf_device device, void **out_stream) {
  *out_stream = NULL;
  const dl_exchange *table = device.kind == SF_DEVICE_CUDA ? exchange_of(tensor_type) : NULL;
  return table ? table->current_stream(DL_CUDA, device.index, out_stream) : 0;
}

PyObject *sf_py_int_tuple(int count, const int64_t *values) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) sf_py_put(&tuple, i, PyLong_FromLongLong(values[i]));
  return tuple;
}
