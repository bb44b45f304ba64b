#include "codegen/prelude.h"

#include "embedded.h"

void sf_add_cuda_prelude(sf_text *text) {
  sf_text_add(text, "%s%s%s%s%s", sf_embedded_types_h, sf_embedded_gpu_cuh, sf_embedded_scalar_h,
              sf_embedded_float8_h, sf_embedded_warp_math_cuh);
}

void sf_add_cpu_prelude(sf_text *text, int lanes) {
  /* Scalar math runs in a vector, and four lanes are a register on every machine. */
  sf_text_add(text, "#define SF_LANES %d\n%s%s%s%s%s%s%s%s%s", lanes > 1 ? lanes : 4,
              sf_embedded_types_h, sf_embedded_host_h, sf_embedded_scalar_h, sf_embedded_float8_h,
              sf_embedded_vector_machine_h, sf_embedded_vector_memory_h, sf_embedded_vector_ops_h,
              sf_embedded_vector_float8_h, sf_embedded_vector_math_h);
}
