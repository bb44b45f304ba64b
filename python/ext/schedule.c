/* schedule.c: _C.Schedule, shapefuse/schedule.h one for one. Tensors and types are plain ints. */
#include "schedule.h"

#include <stdlib.h>

#include "graph.h"
#include "sym.h"

typedef struct {
  PyObject_HEAD sf_py_graph *graph;
  sf_sched *sched;
} schedule_object;

static PyTypeObject schedule_type;

sf_sched *sf_py_sched(PyObject *object) {
  return object && Py_IS_TYPE(object, &schedule_type) ? ((schedule_object *)object)->sched : NULL;
}

/* Lists of ints arrive as bytes, such as array("i") makes. */
typedef struct {
  const int *items;
  Py_ssize_t bytes;
} int_list;

#define INTS(name) &(name).items, &(name).bytes

static int count_of(int_list list) { return (int)(list.bytes / (Py_ssize_t)sizeof(int)); }

static sf_selection selection_of(int_list list) {
  return (sf_selection){count_of(list), (const sf_sched_tensor *)list.items};
}

static PyObject *made(sf_status status, const sf_sched_tensor *tensor, const sf_error *err) {
  return status == SF_OK ? PyLong_FromLong(tensor->id) : sf_py_raise(err);
}

static PyObject *taken_text(sf_status status, char *const *text, const sf_error *err) {
  if (status != SF_OK) return sf_py_raise(err);
  PyObject *result = PyUnicode_FromString(*text);
  free(*text);
  return result;
}

static PyObject *schedule_add(schedule_object *self, PyObject *args) {
  const char *name = NULL;
  sf_value x;
  sf_sched_tensor tensor;
  sf_error err;
  if (!PyArg_ParseTuple(args, "sI", &name, &x.id)) return NULL;
  if (sf_sched_add(self->sched, name, &x, &tensor, &err) != SF_OK) return sf_py_raise(&err);
  return Py_BuildValue("II", tensor.id, x.id);
}

static PyObject *schedule_tensor_count(schedule_object *self, PyObject *Py_UNUSED(args)) {
  int count = 0;
  sf_error err;
  return sf_sched_tensor_count(self->sched, &count, &err) == SF_OK ? PyLong_FromLong(count)
                                                                   : sf_py_raise(&err);
}

static PyObject *loop_list(const schedule_object *self, int count, const sf_loop_info *loops) {
  PyObject *list = PyList_New(count);
  for (int i = 0; list && i < count; i++)
    sf_py_put(&list, i,
              Py_BuildValue("INiii", loops[i].id, sf_py_from_sym(self->graph->env, loops[i].extent),
                            loops[i].type, loops[i].is_reduction, loops[i].is_broadcast));
  return list;
}

static PyObject *schedule_describe(schedule_object *self, PyObject *args) {
  sf_sched_tensor tensor;
  sf_sched_info info;
  sf_error err;
  if (!PyArg_ParseTuple(args, "I", &tensor.id)) return NULL;
  if (sf_sched_describe(self->sched, tensor, &info, &err) != SF_OK) return sf_py_raise(&err);
  return Py_BuildValue("siiNN", info.name, info.memory, info.inlined_loops,
                       loop_list(self, info.axis_count, info.axes),
                       loop_list(self, info.loop_count, info.loops));
}

static PyObject *schedule_split(schedule_object *self, PyObject *args) {
  sf_sched_tensor tensor;
  int loop = 0, is_inner = 0;
  long long factor = 0;
  sf_error err;
  if (!PyArg_ParseTuple(args, "IiLp", &tensor.id, &loop, &factor, &is_inner)) return NULL;
  return sf_py_none_or_raise(sf_sched_split(self->sched, tensor, loop, factor, is_inner, &err),
                             &err);
}

static PyObject *schedule_merge(schedule_object *self, PyObject *args) {
  sf_sched_tensor tensor;
  int outer = 0, inner = 0;
  sf_error err;
  if (!PyArg_ParseTuple(args, "Iii", &tensor.id, &outer, &inner)) return NULL;
  return sf_py_none_or_raise(sf_sched_merge(self->sched, tensor, outer, inner, &err), &err);
}

static PyObject *schedule_reorder(schedule_object *self, PyObject *args) {
  sf_sched_tensor tensor;
  int_list from, to;
  sf_error err;
  if (!PyArg_ParseTuple(args, "Iy#y#", &tensor.id, INTS(from), INTS(to))) return NULL;
  int count = Py_MIN(count_of(from), count_of(to));
  return sf_py_none_or_raise(
      sf_sched_reorder(self->sched, tensor, count, from.items, to.items, &err), &err);
}

static PyObject *schedule_parallelize(schedule_object *self, PyObject *args) {
  sf_sched_tensor tensor;
  int loop = 0, type = 0;
  sf_error err;
  if (!PyArg_ParseTuple(args, "Iii", &tensor.id, &loop, &type)) return NULL;
  return sf_py_none_or_raise(sf_sched_parallelize(self->sched, tensor, loop, type, &err), &err);
}

static PyObject *schedule_set_memory(schedule_object *self, PyObject *args) {
  sf_sched_tensor tensor;
  int memory = 0;
  sf_error err;
  if (!PyArg_ParseTuple(args, "Ii", &tensor.id, &memory)) return NULL;
  return sf_py_none_or_raise(sf_sched_set_memory(self->sched, tensor, memory, &err), &err);
}

static PyObject *schedule_rfactor(schedule_object *self, PyObject *args) {
  sf_sched_tensor tensor;
  int_list loops;
  const char *name = NULL;
  sf_error err;
  if (!PyArg_ParseTuple(args, "Iy#s", &tensor.id, INTS(loops), &name)) return NULL;
  return made(
      sf_sched_rfactor(self->sched, tensor, count_of(loops), loops.items, name, &tensor, &err),
      &tensor, &err);
}

static PyObject *schedule_cache_after(schedule_object *self, PyObject *args) {
  sf_sched_tensor tensor;
  const char *name = NULL;
  sf_error err;
  if (!PyArg_ParseTuple(args, "Is", &tensor.id, &name)) return NULL;
  return made(sf_sched_cache_after(self->sched, tensor, name, &tensor, &err), &tensor, &err);
}

static PyObject *schedule_cache_before(schedule_object *self, PyObject *args) {
  sf_sched_tensor tensor;
  const char *name = NULL;
  sf_error err;
  if (!PyArg_ParseTuple(args, "Is", &tensor.id, &name)) return NULL;
  return made(sf_sched_cache_before(self->sched, tensor, name, &tensor, &err), &tensor, &err);
}

static PyObject *schedule_transform_like(schedule_object *self, PyObject *args) {
  sf_sched_tensor reference;
  int_list selected;
  sf_error err;
  if (!PyArg_ParseTuple(args, "Iy#", &reference.id, INTS(selected))) return NULL;
  return sf_py_none_or_raise(
      sf_sched_transform_like(self->sched, reference, selection_of(selected), &err), &err);
}

static PyObject *schedule_parallelize_like(schedule_object *self, PyObject *args) {
  sf_sched_tensor reference;
  int position = 0;
  unsigned types = 0;
  int_list selected;
  sf_error err;
  if (!PyArg_ParseTuple(args, "Iiy#I", &reference.id, &position, INTS(selected), &types))
    return NULL;
  return sf_py_none_or_raise(sf_sched_parallelize_like(self->sched, reference, position,
                                                       selection_of(selected), types, &err),
                             &err);
}

static PyObject *schedule_inline_at(schedule_object *self, PyObject *args) {
  sf_sched_tensor reference;
  int position = 0, is_best_effort = 0;
  int_list selected;
  sf_error err;
  if (!PyArg_ParseTuple(args, "Iipy#", &reference.id, &position, &is_best_effort, INTS(selected)))
    return NULL;
  return sf_py_none_or_raise(sf_sched_inline_at(self->sched, reference, position, is_best_effort,
                                                selection_of(selected), &err),
                             &err);
}

static PyObject *schedule_inline_most(schedule_object *self, PyObject *args) {
  int_list selected;
  sf_error err;
  if (!PyArg_ParseTuple(args, "y#", INTS(selected))) return NULL;
  return sf_py_none_or_raise(sf_sched_inline_most(self->sched, selection_of(selected), &err), &err);
}

static PyObject *schedule_compute_at(schedule_object *self, PyObject *args) {
  sf_sched_tensor tensor, consumer;
  int position = 0;
  sf_error err;
  if (!PyArg_ParseTuple(args, "IIi", &tensor.id, &consumer.id, &position)) return NULL;
  return sf_py_none_or_raise(sf_sched_compute_at(self->sched, tensor, consumer, position, &err),
                             &err);
}

static PyObject *schedule_read(schedule_object *self, PyObject *args) {
  const char *text = NULL;
  sf_error err;
  if (!PyArg_ParseTuple(args, "s", &text)) return NULL;
  return sf_py_none_or_raise(sf_sched_read(self->sched, text, &err), &err);
}

static PyObject *schedule_text(schedule_object *self, PyObject *Py_UNUSED(args)) {
  char *text = NULL;
  sf_error err;
  return taken_text(sf_sched_text(self->sched, &text, &err), &text, &err);
}

static PyObject *schedule_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  static char *names[] = {"graph", NULL};
  sf_py_graph *graph = NULL;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!", names, &sf_py_graph_type, &graph))
    return NULL;
  schedule_object *self = (schedule_object *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->graph = (sf_py_graph *)Py_NewRef(graph);
  self->sched = sf_sched_create(graph->graph);
  if (self->sched) return (PyObject *)self;
  Py_DECREF(self);
  return PyErr_NoMemory();
}

static void schedule_dealloc(PyObject *object) {
  schedule_object *self = (schedule_object *)object;
  sf_sched_destroy(self->sched);
  Py_DECREF(self->graph);
  Py_TYPE(object)->tp_free(object);
}

#define METHOD(name)                                                                               \
  { #name, SF_PY_METHOD(schedule_##name), METH_VARARGS, NULL }

static PyMethodDef methods[] = {
    METHOD(add),       METHOD(tensor_count), METHOD(describe),      METHOD(split),
    METHOD(merge),     METHOD(reorder),      METHOD(parallelize),   METHOD(set_memory),
    METHOD(rfactor),   METHOD(cache_after),  METHOD(cache_before),  METHOD(transform_like),
    METHOD(inline_at), METHOD(inline_most),  METHOD(compute_at),    METHOD(parallelize_like),
    METHOD(read),      METHOD(text),         {NULL, NULL, 0, NULL},
};

static PyTypeObject schedule_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shapefuse._C.Schedule",
    .tp_doc = "A user's schedule for a graph.",
    .tp_basicsize = sizeof(schedule_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = schedule_new,
    .tp_dealloc = schedule_dealloc,
    .tp_methods = methods,
};

int sf_py_add_schedule(PyObject *module) { return PyModule_AddType(module, &schedule_type); }
