/* system.c: `shapefuse doctor` and `shapefuse cache`. */
#include "shapefuse/system.h"
#include "command.h"

#include <string.h>

sf_status doctor_command(const request *asked, sf_error *err) {
  (void)asked;
  bool usable[SF_PART_COUNT];
  printf("shapefuse %s\n", sf_version());
  for (sf_part part = 0; part < SF_PART_COUNT; part++) {
    sf_diagnosis found;
    sf_diagnose(part, &found);
    usable[part] = found.usable;
    printf("%-7s  %-12s  %s\n", found.usable ? "ok" : "missing", found.name, found.detail);
  }
  bool on_cpu = usable[SF_PART_COMPILER], on_gpu = usable[SF_PART_DRIVER] && usable[SF_PART_NVRTC];
  if (!on_cpu && !on_gpu) return fail(err, SF_ERR_TOOLCHAIN, "no kernel can be built here");
  printf("Programs run on %s.\n", !on_gpu ? "the CPU" : on_cpu ? "the CPU and the GPU" : "the GPU");
  return SF_OK;
}

sf_status cache_command(const request *asked, sf_error *err) {
  sf_cache_info cache;
  TRY(sf_cache_describe(&cache, err));
  if (!strcmp(*asked->operands, "clear")) {
    TRY(sf_cache_clear(err));
    printf("removed %" PRId64 " kernels from %s\n", cache.entries, cache.folder);
  } else {
    printf("folder   %s\nkernels  %" PRId64 "\nsize     %.1f MiB of at most %.0f MiB\n",
           cache.folder, cache.entries, (double)cache.bytes / (1 << 20),
           (double)cache.limit_bytes / (1 << 20));
  }
  return SF_OK;
}
