#include "codegen/sorting/text.h"

#include "embedded.h"

#include "codegen/prelude.h"

/* The bits of a float's infinity; 0 for an integer. */
static uint64_t infinity_of(sf_dtype dtype) {
  switch (dtype) {
  case SF_FLOAT16: return 0x7c00;
  case SF_BFLOAT16: return 0x7f80;
  case SF_FLOAT32: return 0x7f800000;
  case SF_FLOAT64: return UINT64_C(0x7ff) << 52;
  default: return 0;
  }
}

const char *sf_sort_source(sf_arena *arena, const sf_machine *machine, const sf_class *class,
                           const char *const *names, size_t *out_prelude_length) {
  sf_dtype dtype = class->tiling.operand_dtype;
  sf_text text = {.arena = arena};
  if (machine->is_cuda) {
    sf_add_cuda_prelude(&text);
    sf_text_add(&text, "%s%s", sf_embedded_memory_cuh, sf_embedded_hopper_cuh);
  } else {
    sf_add_cpu_prelude(&text, machine->vector_bytes / 4);
  }
  sf_text_add(&text, "%s", sf_embedded_sort_params_h);
  *out_prelude_length = text.length;
  int bits = 8 * sf_dtype_bytes(dtype);
  sf_text_add(&text,
              "\ntypedef u%d sf_element;\n#define SF_BITS %d\n#define SF_INFINITY_BITS 0x%" PRIx64
              "\n#define SF_IS_SIGNED %d\n"
              "#define SF_SORT_PIECES %s\n#define SF_MERGE_PIECES %s\n\n%s\n%s",
              bits, bits, infinity_of(dtype), dtype != SF_BOOL && dtype != SF_UINT8,
              names[SF_SORT_PIECES], names[SF_MERGE_PIECES], sf_embedded_sort_items_h,
              machine->is_cuda ? sf_embedded_sort_gpu_cuh : sf_embedded_sort_cpu_h);
  return text.chars;
}
