/* padding.h: the padding options, from their names in Python. */
#ifndef SF_PY_PADDING_H
#define SF_PY_PADDING_H

#include "module.h"
#include "shapefuse/padding.h"

/* Applies a dict of padding options, or None, over `padding`. Giving any turns padding on, unless
 * comprehensive_padding is False. Returns 0, or raises and returns -1, as for an unknown name. */
int sf_py_parse_padding(PyObject *options, sf_padding *padding);

#endif
