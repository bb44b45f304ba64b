/* explain.c: reports, as capsules that shapefuse._explain reads and renders. */
#include "explain.h"

#include <stdlib.h>
#include <string.h>

#include "program.h"
#include "shapefuse/explain.h"

static const char capsule_name[] = "shapefuse.report";

_Thread_local PyObject *sf_py_reports;

static sf_report *report_in(PyObject *capsule) {
  return PyCapsule_GetPointer(capsule, capsule_name);
}

static void destroy_capsule(PyObject *capsule) { sf_report_destroy(report_in(capsule)); }

int sf_py_record_report(sf_program *program, int argument_count, const sf_datum *arguments) {
  sf_report *report;
  sf_error err;
  if (!program) {
    sf_py_fail(SF_ERR_INVALID,
               "the interpreter has no kernels to explain. Unset SHAPEFUSE_TARGET.");
    return -1;
  }
  if (sf_explain(program, argument_count, arguments, &report, &err) != SF_OK) {
    sf_py_raise(&err);
    return -1;
  }
  PyObject *capsule = PyCapsule_New(report, capsule_name, destroy_capsule);
  if (!capsule) sf_report_destroy(report);
  int status = capsule ? PyList_Append(sf_py_reports, capsule) : -1;
  Py_XDECREF(capsule);
  return status;
}

static PyObject *record_reports(PyObject *Py_UNUSED(module), PyObject *list) {
  if (list != Py_None && !PyList_Check(list))
    return sf_py_fail(SF_ERR_INVALID, "reports go into a list, not a %s.", Py_TYPE(list)->tp_name);
  PyObject *previous = sf_py_reports ? sf_py_reports : Py_NewRef(Py_None);
  sf_py_reports = list == Py_None ? NULL : Py_NewRef(list);
  return previous;
}

static PyObject *record_report(sf_program *program, int count, const sf_datum *arguments) {
  if (sf_py_reports && sf_py_record_report(program, count, arguments) < 0) return NULL;
  Py_RETURN_NONE;
}

static PyObject *report_without_running(PyObject *Py_UNUSED(module), PyObject *args) {
  return sf_py_program_inspect(args, record_report);
}

static PyObject *figure(int64_t value) {
  return value == SF_UNKNOWN ? Py_NewRef(Py_None) : PyLong_FromLongLong(value);
}

static PyObject *describe_sizes(const sf_report *report) {
  PyObject *sizes = PyList_New(0);
  for (int i = 0; sizes && i < report->symbol_count; i++)
    sf_py_append(&sizes,
                 Py_BuildValue("(sN)", report->symbols[i].name, figure(report->symbols[i].value)));
  return sizes;
}

static PyObject *describe_step(const sf_report *report, const sf_report_step *step) {
  PyObject *names = PyList_New(0), *kernels = PyList_New(0);
  for (int i = 0; names && i < step->node_count; i++)
    sf_py_append(&names, PyUnicode_FromString(report->nodes[step->nodes[i]].name));
  for (int i = 0; names && kernels && i < step->kernel_count; i++) {
    const sf_report_kernel *kernel = &step->kernels[i];
    sf_py_append(&kernels,
                 Py_BuildValue("(sssNsiNNs)", kernel->name, kernel->variant, kernel->source,
                               figure(kernel->grid), kernel->grid_expression, kernel->threads,
                               figure(kernel->bytes_read), figure(kernel->bytes_written),
                               kernel->schedule));
  }
  return Py_BuildValue("(iNzNz)", step->kind, names, step->unfused, kernels, step->choice);
}

static PyObject *report_steps(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *capsule, *fallbacks;
  if (!PyArg_ParseTuple(args, "OO", &capsule, &fallbacks)) return NULL;
  sf_report *report = report_in(capsule);
  PyObject *steps = report ? PyList_New(0) : NULL;
  for (int i = 0; steps && i < report->step_count; i++) {
    sf_report_step *step = &report->steps[i];
    if (step->kind == SF_STEP_CALL && step->node_count) {
      PyObject *name = PyUnicode_FromString(report->nodes[step->nodes[step->node_count - 1]].name);
      if (name && PySequence_Contains(fallbacks, name) > 0) step->kind = SF_STEP_FALLBACK;
      Py_XDECREF(name);
    }
    sf_py_append(&steps, PyErr_Occurred() ? NULL : describe_step(report, step));
  }
  return steps ? Py_BuildValue("(NN)", describe_sizes(report), steps) : NULL;
}

static PyObject *render(const sf_explanation *explanation, bool as_page, bool with_sources) {
  char *text;
  sf_error err;
  sf_status status = as_page ? sf_explanation_html(explanation, &text, &err)
                             : sf_explanation_text(explanation, with_sources, &text, &err);
  if (status != SF_OK) return sf_py_raise(&err);
  PyObject *result = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
  free(text);
  return result;
}

static PyObject *render_reports(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *capsules, *lines;
  sf_explanation whole;
  int as_page, with_sources;
  if (!PyArg_ParseTuple(args, "sO!O!pp", &whole.title, &PyTuple_Type, &capsules, &PyTuple_Type,
                        &lines, &as_page, &with_sources))
    return NULL;
  whole.report_count = (int)PyTuple_GET_SIZE(capsules);
  whole.note_count = (int)PyTuple_GET_SIZE(lines);
  const sf_report **reports = PyMem_Calloc((size_t)whole.report_count + 1, sizeof *reports);
  const char **notes = PyMem_Calloc((size_t)whole.note_count + 1, sizeof *notes);
  bool is_read = (reports && notes) || PyErr_NoMemory();
  for (int i = 0; is_read && reports && i < whole.report_count; i++)
    is_read = (reports[i] = report_in(PyTuple_GET_ITEM(capsules, i)));
  for (int i = 0; is_read && notes && i < whole.note_count; i++)
    is_read = (notes[i] = PyUnicode_AsUTF8(PyTuple_GET_ITEM(lines, i)));
  whole.reports = reports;
  whole.notes = notes;
  PyObject *result = is_read ? render(&whole, as_page, with_sources) : NULL;
  PyMem_Free(reports);
  PyMem_Free(notes);
  return result;
}

int sf_py_add_explain(PyObject *module) {
  static PyMethodDef functions[] = {
      {"record_reports", record_reports, METH_O,
       "Sets the list that this thread's runs report to, or None. Returns the one before."},
      {"report_without_running", report_without_running, METH_VARARGS,
       "Records the report that a program would for a list of arguments."},
      {"report_steps", report_steps, METH_VARARGS,
       "Marks a report's calls of these names as fallbacks, and lists its sizes and steps."},
      {"render_reports", render_reports, METH_VARARGS, "Reports as text or as an HTML page."},
      {NULL, NULL, 0, NULL},
  };
  return PyModule_AddFunctions(module, functions);
}
