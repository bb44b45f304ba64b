/* explain.h: collecting the reports of the programs that a thread runs. */
#ifndef SF_PY_EXPLAIN_H
#define SF_PY_EXPLAIN_H

#include "module.h"

#include "shapefuse/program.h"

/* A list while the thread is inside sf.explain, and else NULL. */
extern _Thread_local PyObject *sf_py_reports;

/* Adds the report of a call that is about to run to that list. Returns 0 or -1. */
int sf_py_record_report(sf_program *program, int argument_count, const sf_datum *arguments);

#endif
