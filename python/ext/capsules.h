/* capsules.h: tensors from and to DLPack's capsules. */
#ifndef SF_PY_CAPSULES_H
#define SF_PY_CAPSULES_H

#include "module.h"

#include "shapefuse/program.h"

/* The memory stays the capsule's. Returns 0, or -1 with an exception set. */
int sf_py_read_capsule(PyObject *capsule, sf_tensor *out, bool *out_is_read_only);
/* Hands the tensor over, as sf_to_dlpack does. */
PyObject *sf_py_make_capsule(sf_tensor *tensor, const sf_host *host);

#endif
