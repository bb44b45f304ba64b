/* frames.c: the operands of a Python frame that has stopped to report its next instruction.
 *
 * No public interface shows them, so this one file reads CPython's own structs. */
#define Py_BUILD_CORE_MODULE
#include "module.h"

#include <internal/pycore_frame.h>

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>

static PyObject *function_of(_PyInterpreterFrame *frame) {
  return PyStackRef_AsPyObjectBorrow(frame->f_funcobj);
}

static PyObject *slot_of(_PyInterpreterFrame *frame, int slot) {
  _PyStackRef held = frame->localsplus[slot];
  return PyStackRef_IsNull(held) ? NULL : PyStackRef_AsPyObjectBorrow(held);
}

static void replace_slot(_PyInterpreterFrame *frame, int slot, PyObject *value) {
  _PyStackRef old = frame->localsplus[slot];
  frame->localsplus[slot] = PyStackRef_FromPyObjectNew(value);
  PyStackRef_XCLOSE(old);
}
#else
static PyObject *function_of(_PyInterpreterFrame *frame) {
#if PY_VERSION_HEX >= 0x030C0000
  return frame->f_funcobj;
#else
  return (PyObject *)frame->f_func;
#endif
}

static PyObject *slot_of(_PyInterpreterFrame *frame, int slot) { return frame->localsplus[slot]; }

static void replace_slot(_PyInterpreterFrame *frame, int slot, PyObject *value) {
  Py_XSETREF(frame->localsplus[slot], Py_NewRef(value));
}
#endif

/* A frame's slots are its variables and then its stack. These are `count` of one or the other,
 * from `first` on. Returns the slot of the first, or -1 with an exception set. */
static int find_slots(PyFrameObject *frame, bool on_stack, int first, int count) {
  PyCodeObject *code = PyFrame_GetCode(frame);
  int variables = code->co_nlocalsplus, room = on_stack ? code->co_stacksize : variables;
  Py_DECREF(code);
  if (first >= 0 && count >= 0 && count <= room - first)
    return on_stack ? variables + first : first;
  sf_py_fail(SF_ERR_INVALID, "a frame has no %d slots from %d on.", count, first);
  return -1;
}

static PyObject *frame_operands(PyObject *Py_UNUSED(module), PyObject *args) {
  PyFrameObject *frame = NULL;
  PyObject *empty = NULL;
  int first = 0, count = 0;
  if (!PyArg_ParseTuple(args, "O!iiO", &PyFrame_Type, &frame, &first, &count, &empty)) return NULL;
  int slot = find_slots(frame, true, first, count);
  PyObject *operands = slot < 0 ? NULL : PyList_New(count);
  for (int i = 0; operands && i < count; i++) {
    PyObject *operand = slot_of(frame->f_frame, slot + i);
    PyList_SET_ITEM(operands, i, Py_NewRef(operand ? operand : empty));
  }
  return operands;
}

static PyObject *replace_operand(PyObject *Py_UNUSED(module), PyObject *args) {
  PyFrameObject *frame = NULL;
  PyObject *value = NULL;
  int depth = 0;
  if (!PyArg_ParseTuple(args, "O!iO", &PyFrame_Type, &frame, &depth, &value)) return NULL;
  int slot = find_slots(frame, true, depth, 1);
  if (slot < 0) return NULL;
  replace_slot(frame->f_frame, slot, value);
  Py_RETURN_NONE;
}

static PyObject *frame_variable(PyObject *Py_UNUSED(module), PyObject *args) {
  PyFrameObject *frame = NULL;
  int index = 0;
  if (!PyArg_ParseTuple(args, "O!i", &PyFrame_Type, &frame, &index)) return NULL;
  int slot = find_slots(frame, false, index, 1);
  if (slot < 0) return NULL;
  PyObject *value = slot_of(frame->f_frame, slot);
  return Py_NewRef(value ? value : Py_None);
}

static PyObject *frame_function(PyObject *Py_UNUSED(module), PyObject *args) {
  PyFrameObject *frame = NULL;
  if (!PyArg_ParseTuple(args, "O!", &PyFrame_Type, &frame)) return NULL;
  PyObject *function = function_of(frame->f_frame);
  return Py_NewRef(function ? function : Py_None);
}

int sf_py_add_frames(PyObject *module) {
  static PyMethodDef functions[] = {
      {"frame_operands", frame_operands, METH_VARARGS,
       "A run of a frame's stack, which must be in use, with a given object for an empty slot."},
      {"replace_operand", replace_operand, METH_VARARGS,
       "Replaces what a frame's stack holds at a depth that is in use."},
      {"frame_variable", frame_variable, METH_VARARGS,
       "A frame's variable or cell, by the index that instructions give it, or None."},
      {"frame_function", frame_function, METH_VARARGS, "The function that a frame runs."},
      {NULL, NULL, 0, NULL},
  };
  return PyModule_AddFunctions(module, functions);
}
