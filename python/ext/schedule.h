/* schedule.h: _C.Schedule, as the extension's other files see it. */
#ifndef SF_PY_SCHEDULE_H
#define SF_PY_SCHEDULE_H

#include "module.h"

#include "shapefuse/schedule.h"

/* Borrowed from a Schedule. NULL, with nothing raised, for NULL and for any other object. */
sf_sched *sf_py_sched(PyObject *object);

#endif
