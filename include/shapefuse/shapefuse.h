/* shapefuse.h: the whole public C API. */
#ifndef SHAPEFUSE_H
#define SHAPEFUSE_H

#include "shapefuse/bundle.h"
#include "shapefuse/dlpack.h"
#include "shapefuse/explain.h"
#include "shapefuse/gradient.h"
#include "shapefuse/kmeans.h"
#include "shapefuse/memory.h"
#include "shapefuse/program.h"
#include "shapefuse/schedule.h"
#include "shapefuse/system.h"
#include "shapefuse/text.h"

#endif
