/* source.h: the source text of a module of k-means kernels. */
#ifndef SF_KMEANS_SOURCE_H
#define SF_KMEANS_SOURCE_H

#include "base/text.h"
#include "kmeans/kernels.h"

typedef enum { KM_CORE, KM_ASSIGN, KM_ONCHIP, KM_MEASURE, KM_RANGE, KM_STAGE } km_module;

const char *sf_km_source(sf_arena *arena, const km_kernels *kernels, km_module module);

#endif
