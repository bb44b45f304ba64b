/* A module is a class's figures as macros, followed by the embedded files that use them. */
#include "kmeans/source.h"

#include "embedded.h"
#include "shapefuse/kmeans.h"

static void define(sf_text *text, const char *name, int value) {
  sf_text_add(text, "#define %s %d\n", name, value);
}

static void include(sf_text *text, const char *file) { sf_text_add(text, "%s", file); }

static void add_foundation(sf_text *text, const km_kernels *kernels) {
  const km_class *class = &kernels->class;
  bool gpu = kernels->machine->is_cuda, cosine = class->metric == SF_KMEANS_COSINE;
  include(text, sf_embedded_types_h);
  include(text, gpu ? sf_embedded_gpu_cuh : sf_embedded_host_h);
  sf_text_add(text, "typedef %s element;\ntypedef %s real;\ntypedef %s term;\n",
              sf_dtype_short_name(class->dtype), class->in_double ? "f64" : "f32",
              !gpu || class->in_double || class->weighted || class->banded || cosine ? "f64"
                                                                                     : "f32");
  if (gpu) define(text, "DIMS", class->dims);
  define(text, "ELEMENT_BYTES", sf_dtype_bytes(class->dtype));
  define(text, "BFLOAT", class->dtype == SF_BFLOAT16);
  define(text, "ALIGNMENT", class->alignment);
  define(text, "CENTROID_ALIGNMENT", class->centroid_alignment);
  define(text, "SPHERICAL", class->metric != SF_KMEANS_EUCLIDEAN);
  include(text, sf_embedded_kmeans_params_h);
  include(text, sf_embedded_kmeans_types_h);
  include(text, gpu ? sf_embedded_kmeans_gpu_cuh : sf_embedded_kmeans_cpu_h);
  include(text, sf_embedded_kmeans_common_h);
}

static void add_sums(sf_text *text, const km_kernels *kernels) {
  define(text, "COSINE", kernels->class.metric == SF_KMEANS_COSINE);
  define(text, "WEIGHTED", kernels->class.weighted);
  define(text, "BANDED", kernels->class.banded);
  define(text, "LIMBS", kernels->geometry.limbs);
  include(text, sf_embedded_kmeans_sums_h);
}

/* The instruction names each accumulator, which no macro of C could spell out. */
static void add_wgmma(sf_text *text, int tile) {
  int count = tile / 2;
  sf_text_add(text,
              "#define WGMMA(OPERAND) \"{ .reg .pred adding; setp.ne.b32 adding, %%%d, 0; "
              "wgmma.mma_async.sync.aligned.m64n%dk16.f32.\" OPERAND \".\" OPERAND \" {%%0",
              count + 5, tile);
  for (int i = 1; i < count; i++) sf_text_add(text, ", %%%d", i);
  sf_text_add(text, "}, {%%%d, %%%d, %%%d, %%%d}, %%%d, adding, 1, 1, 0; }\"\n", count, count + 1,
              count + 2, count + 3, count + 4);
  sf_text_add(text, "#define WGMMA_ACCUMULATORS(d) \"+f\"(d[0])");
  for (int i = 1; i < count; i++) sf_text_add(text, ", \"+f\"(d[%d])", i);
  sf_text_add(text, "\n%s", sf_embedded_kmeans_wgmma_cuh);
}

static void add_assign(sf_text *text, const km_kernels *kernels) {
  const km_geometry *geometry = &kernels->geometry;
  if (geometry->method == KM_PLAIN) {
    include(text, sf_embedded_kmeans_plain_cuh);
    return;
  }
  define(text, "TILE", geometry->tile);
  if (geometry->method == KM_VECTOR) {
    int real_bytes = kernels->class.in_double ? 8 : 4;
    define(text, "REAL_BYTES", real_bytes);
    define(text, "SF_LANES", kernels->machine->vector_bytes / real_bytes);
    include(text, sf_embedded_scalar_h);
    include(text, sf_embedded_vector_machine_h);
    include(text, sf_embedded_kmeans_cpu_assign_h);
    include(text, sf_embedded_kmeans_cpu_bounds_h);
    return;
  }
  sf_text_add(text, "#define OPERAND \"%s\"\n",
              kernels->class.dtype == SF_BFLOAT16 ? "bf16" : "f16");
  define(text, "CENTRED", kernels->class.centred);
  define(text, "CHUNK", geometry->chunk);
  define(text, "WARPGROUPS", geometry->warpgroups);
  define(text, "STAGES", geometry->stages);
  define(text, "SLOTS", geometry->slots);
  include(text, sf_embedded_kmeans_packed_cuh);
  include(text, sf_embedded_kmeans_points_cuh);
  if (geometry->method == KM_WGMMA)
    add_wgmma(text, geometry->tile);
  else
    include(text, sf_embedded_kmeans_mma_cuh);
  include(text, sf_embedded_kmeans_tensor_cuh);
}

const char *sf_km_source(sf_arena *arena, const km_kernels *kernels, km_module module) {
  sf_text text = {.arena = arena};
  add_foundation(&text, kernels);
  switch (module) {
  case KM_CORE:
    add_sums(&text, kernels);
    include(&text, sf_embedded_kmeans_extremes_h);
    include(&text, sf_embedded_kmeans_survey_h);
    include(&text, sf_embedded_kmeans_update_h);
    include(&text, kernels->machine->is_cuda ? sf_embedded_kmeans_sort_cuh
                                             : sf_embedded_kmeans_cpu_sums_h);
    break;
  case KM_ASSIGN: add_assign(&text, kernels); break;
  case KM_ONCHIP:
    define(&text, "COSINE", kernels->class.metric == SF_KMEANS_COSINE);
    define(&text, "SPLIT", kernels->geometry.split);
    define(&text, "ONCHIP_THREADS", kernels->geometry.onchip_threads);
    include(&text, sf_embedded_kmeans_onchip_cuh);
    break;
  case KM_MEASURE:
    add_sums(&text, kernels);
    include(&text, sf_embedded_kmeans_measure_h);
    include(&text, sf_embedded_kmeans_seed_h);
    break;
  case KM_RANGE:
    add_sums(&text, kernels);
    include(&text, sf_embedded_kmeans_extremes_h);
    include(&text, sf_embedded_kmeans_range_h);
    break;
  case KM_STAGE: include(&text, sf_embedded_kmeans_stage_h); break;
  }
  return sf_text_string(&text);
}
