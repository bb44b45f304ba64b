/* gradient.c: shapefuse/gradient.h for _C.Graph. Values are ints, and lists hold them. */
#include <stdio.h>
#include <stdlib.h>

#include "graph.h"
#include "shapefuse/gradient.h"

/* With `kept`, a value that is not kept is listed as 0. */
static PyObject *list_of(int count, const sf_value *values, const bool *kept) {
  PyObject *list = PyList_New(count);
  for (int i = 0; list && i < count; i++)
    sf_py_put(&list, i, PyLong_FromUnsignedLong(!kept || kept[i] ? values[i].id : 0));
  return list;
}

static PyObject *detach(PyObject *Py_UNUSED(module), PyObject *args) {
  sf_py_graph *graph = NULL;
  sf_value x, path;
  if (!PyArg_ParseTuple(args, "O!II", &sf_py_graph_type, &graph, &x.id, &path.id)) return NULL;
  sf_error err;
  x = path.id ? sf_redirect_gradient(graph->graph, x, path) : sf_detach(graph->graph, x);
  return sf_graph_status(graph->graph, &err) == SF_OK ? PyLong_FromUnsignedLong(x.id)
                                                      : sf_py_raise(&err);
}

static sf_status differentiate_call(void *rule, int64_t token, int operand_count,
                                    const sf_value *operands, const bool *wanted, int result_count,
                                    const sf_value *result_gradients, sf_value *out_gradients,
                                    sf_error *err) {
  PyObject *returned =
      PyObject_CallFunction(rule, "LNN", (long long)token, list_of(operand_count, operands, wanted),
                            list_of(result_count, result_gradients, NULL));
  sf_py_values gradients = {0};
  bool valid =
      returned && sf_py_parse_values(returned, &gradients) && gradients.count == operand_count;
  for (int i = 0; valid && i < operand_count; i++) out_gradients[i] = gradients.items[i];
  PyMem_Free(gradients.items);
  Py_XDECREF(returned);
  if (valid) return SF_OK;
  (void)snprintf(err->message, sizeof err->message, "a rule must give one value for each operand");
  return err->status = SF_ERR_HOST;
}

static PyObject *gradient_values(sf_graph *graph, sf_py_values ys, sf_py_values seeds,
                                 sf_py_values are_given, sf_py_values xs, PyObject *rule) {
  if (seeds.count != ys.count || (are_given.count && are_given.count != ys.count))
    return sf_py_fail(SF_ERR_INVALID, "give one seed for each value.");
  sf_value *found = PyMem_Calloc((size_t)xs.count + 1, sizeof *found);
  if (!found) return PyErr_NoMemory();
  sf_error err;
  sf_status status = sf_optional_gradients(
      graph, ys.count, ys.items, seeds.items, are_given.count ? are_given.items : NULL, xs.count,
      xs.items, &(sf_call_rule){rule, differentiate_call}, found, &err);
  PyObject *result = status == SF_OK ? list_of(xs.count, found, NULL) : sf_py_raise(&err);
  PyMem_Free(found);
  return result;
}

static PyObject *gradients(PyObject *Py_UNUSED(module), PyObject *args) {
  sf_py_graph *graph = NULL;
  PyObject *rule = NULL;
  sf_py_values ys = {0}, seeds = {0}, are_given = {0}, xs = {0};
  bool parsed = PyArg_ParseTuple(args, "O!O&O&O&O&O", &sf_py_graph_type, &graph, sf_py_parse_values,
                                 &ys, sf_py_parse_values, &seeds, sf_py_parse_values, &are_given,
                                 sf_py_parse_values, &xs, &rule);
  PyObject *result = parsed ? gradient_values(graph->graph, ys, seeds, are_given, xs, rule) : NULL;
  PyMem_Free(ys.items);
  PyMem_Free(seeds.items);
  PyMem_Free(are_given.items);
  PyMem_Free(xs.items);
  return result;
}

/* Takes the graph over. */
static PyObject *wrap_graph(PyObject *env, sf_graph *graph) {
  sf_py_graph *wrapper = (sf_py_graph *)sf_py_graph_type.tp_alloc(&sf_py_graph_type, 0);
  if (!wrapper) {
    sf_graph_destroy(graph);
    return NULL;
  }
  wrapper->env = Py_NewRef(env);
  wrapper->graph = graph;
  return (PyObject *)wrapper;
}

static PyObject *list_sources(const sf_passes *passes) {
  sf_port port;
  PyObject *list = PyList_New(sf_graph_input_count(passes->backward));
  for (int i = 0; list && sf_graph_input(passes->backward, i, &port); i++)
    sf_py_put(&list, i,
              Py_BuildValue("NiN", PyBool_FromLong(passes->sources[i].is_result),
                            passes->sources[i].position,
                            PyBool_FromLong(port.kind == SF_PORT_TENSOR)));
  return list;
}

static PyObject *fewest_recomputed_rows(PyObject *Py_UNUSED(module), PyObject *args) {
  long long columns, depth;
  if (!PyArg_ParseTuple(args, "LL:fewest_recomputed_rows", &columns, &depth)) return NULL;
  return PyLong_FromLongLong(sf_fewest_recomputed_rows(columns, depth));
}

static PyObject *generates_attention(PyObject *Py_UNUSED(module), PyObject *args) {
  int cuda_index, dtype;
  long long width;
  if (!PyArg_ParseTuple(args, "iiL:generates_attention", &cuda_index, &dtype, &width)) return NULL;
  return PyBool_FromLong(
      sf_generates_attention(sf_py_device_at(cuda_index), (sf_dtype)dtype, width));
}

static PyObject *split_passes(PyObject *Py_UNUSED(module), PyObject *args) {
  sf_py_graph *graph = NULL;
  const bool *stays = NULL;
  Py_ssize_t count = 0;
  int input_count = 0, cuda_index = -1;
  if (!PyArg_ParseTuple(args, "O!iiy#", &sf_py_graph_type, &graph, &cuda_index, &input_count,
                        &stays, &count))
    return NULL;
  int output_count = (int)count - input_count;
  sf_passes passes;
  sf_error err;
  if (sf_split_passes_keeping(graph->graph, sf_py_device_at(cuda_index), input_count, output_count,
                              stays, &passes, &err) != SF_OK)
    return sf_py_raise(&err);
  PyObject *sources = list_sources(&passes);
  free(passes.sources);
  return Py_BuildValue("NNN", wrap_graph(graph->env, passes.forward),
                       wrap_graph(graph->env, passes.backward), sources);
}

int sf_py_add_gradient(PyObject *module) {
  static PyMethodDef functions[] = {
      {"detach", detach, METH_VARARGS, "sf_redirect_gradient, or sf_detach for a path of 0."},
      {"gradients", gradients, METH_VARARGS, "sf_optional_gradients."},
      {"fewest_recomputed_rows", fewest_recomputed_rows, METH_VARARGS,
       "sf_fewest_recomputed_rows."},
      {"generates_attention", generates_attention, METH_VARARGS, "sf_generates_attention."},
      {"split_passes", split_passes, METH_VARARGS, "sf_split_passes_keeping."},
      {NULL, NULL, 0, NULL},
  };
  return PyModule_AddFunctions(module, functions);
}
