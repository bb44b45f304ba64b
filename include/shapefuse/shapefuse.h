/* shapefuse.h: the whole public C API. */
#ifndef SHAPEFUSE_H
#define SHAPEFUSE_H

#include "shapefuse/program.h"

#endif
