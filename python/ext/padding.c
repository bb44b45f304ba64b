/* padding.c: the padding options by name, and padded_strides. */
#include "padding.h"

#include "expr.h"

static bool is_named(PyObject *name, const char *wanted) {
  return PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, wanted) == 0;
}

static int refuse(PyObject *name, PyObject *value, const char *wanted) {
  sf_py_fail(SF_ERR_INVALID, "option %R is %R: pass %s", name, value, wanted);
  return -1;
}

static int read_flag(PyObject *name, PyObject *value, bool *out) {
  if (!PyBool_Check(value)) return refuse(name, value, "True or False");
  *out = value == Py_True;
  return 0;
}

static int read_count(PyObject *name, PyObject *value, int64_t least, int64_t *out) {
  const char *wanted = least ? "an int above 0" : "an int of 0 or more";
  if (!PyIndex_Check(value) || PyBool_Check(value)) return refuse(name, value, wanted);
  if (sf_py_int64(value, out) < 0) return -1;
  return *out < least ? refuse(name, value, wanted) : 0;
}

static int read_dynamic(PyObject *name, PyObject *value, sf_pad_dynamic *out) {
  if (is_named(value, "auto"))
    *out = SF_PAD_DYNAMIC_AUTO;
  else if (PyBool_Check(value))
    *out = value == Py_True ? SF_PAD_DYNAMIC_ALWAYS : SF_PAD_DYNAMIC_NEVER;
  else
    return refuse(name, value, "True, False or 'auto'");
  return 0;
}

static int set_option(sf_padding *padding, PyObject *name, PyObject *value) {
  if (is_named(name, "comprehensive_padding"))
    return read_flag(name, value, &padding->comprehensive_padding);
  if (is_named(name, "padding_alignment_bytes"))
    return read_count(name, value, 1, &padding->padding_alignment_bytes);
  if (is_named(name, "padding_stride_threshold"))
    return read_count(name, value, 0, &padding->padding_stride_threshold);
  if (is_named(name, "pad_dynamic_shapes"))
    return read_dynamic(name, value, &padding->pad_dynamic_shapes);
  if (is_named(name, "pad_outputs")) return read_flag(name, value, &padding->pad_outputs);
  if (is_named(name, "pad_channels_last"))
    return read_flag(name, value, &padding->pad_channels_last);
  sf_py_fail(SF_ERR_INVALID,
             "unknown option %R: the padding options are comprehensive_padding, "
             "padding_alignment_bytes, padding_stride_threshold, pad_dynamic_shapes, pad_outputs "
             "and pad_channels_last",
             name);
  return -1;
}

int sf_py_parse_padding(PyObject *options, sf_padding *padding) {
  if (!options || options == Py_None) return 0;
  if (!PyDict_Check(options)) {
    PyErr_Format(PyExc_TypeError, "options must be a dict, got %R", options);
    return -1;
  }
  if (PyDict_GET_SIZE(options)) padding->comprehensive_padding = padding->pad_all_matmuls = true;
  PyObject *name, *value;
  for (Py_ssize_t at = 0; PyDict_Next(options, &at, &name, &value);)
    if (set_option(padding, name, value) < 0) return -1;
  return 0;
}

static PyObject *find_env(PyObject *sizes, PyObject *strides) {
  PyObject *env = NULL;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(sizes) && !env; i++) {
    env = sf_py_env_of(PyTuple_GET_ITEM(sizes, i));
    if (!env) env = sf_py_env_of(PyTuple_GET_ITEM(strides, i));
  }
  return env ? Py_NewRef(env) : sf_py_new_env();
}

static PyObject *pad_in(PyObject *env, PyObject *given_sizes, PyObject *given_strides, int itemsize,
                        const sf_padding *padding) {
  int rank = (int)PyTuple_GET_SIZE(given_sizes);
  sf_sym sizes[SF_MAX_RANK], strides[SF_MAX_RANK];
  for (int i = 0; i < rank; i++) {
    if (sf_py_to_sym(env, PyTuple_GET_ITEM(given_sizes, i), &sizes[i]) < 0 ||
        sf_py_to_sym(env, PyTuple_GET_ITEM(given_strides, i), &strides[i]) < 0)
      return NULL;
  }
  sf_error err;
  if (sf_padded_strides(sf_py_env(env), padding, rank, sizes, strides, itemsize, strides, &err) !=
      SF_OK)
    return sf_py_raise(&err);
  return sf_py_size_tuple(env, rank, strides);
}

static PyObject *pad_tuples(PyObject *sizes, PyObject *strides, int itemsize,
                            const sf_padding *padding) {
  Py_ssize_t rank = PyTuple_GET_SIZE(sizes);
  if (rank != PyTuple_GET_SIZE(strides))
    return sf_py_fail(SF_ERR_SHAPE, "sizes %R and strides %R differ in length", sizes, strides);
  if (rank > SF_MAX_RANK)
    return sf_py_fail(SF_ERR_LIMIT, "rank %zd is above the limit of %d", rank, SF_MAX_RANK);
  PyObject *env = find_env(sizes, strides);
  PyObject *result = env ? pad_in(env, sizes, strides, itemsize, padding) : NULL;
  Py_XDECREF(env);
  return result;
}

static PyObject *padded_strides(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *sizes, *strides, *options;
  int itemsize;
  if (!PyArg_ParseTuple(args, "O!O!iO:padded_strides", &PyTuple_Type, &sizes, &PyTuple_Type,
                        &strides, &itemsize, &options))
    return NULL;
  sf_padding padding = sf_default_padding();
  if (sf_py_parse_padding(options, &padding) < 0) return NULL;
  return pad_tuples(sizes, strides, itemsize, &padding);
}

static PyMethodDef functions[] = {{"padded_strides", padded_strides, METH_VARARGS, NULL}, {0}};

int sf_py_add_padding(PyObject *module) { return PyModule_AddFunctions(module, functions); }
