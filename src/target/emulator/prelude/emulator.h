/* emulator.h: comes before a CUDA source when the host's compiler builds it. */
#define SF_EMULATED 1

static const sf_emulated_gpu *sf_gpu;

/* A kernel's thread never changes place, so the compiler may ask once. */
static __attribute__((const, noinline, unused)) const sf_emulated_place *sf_place(void) {
  return sf_gpu->place();
}

#define sf_emulated_fault(why) sf_gpu->fault(why)

/* The emulator writes this in place of a kernel's head. */
#define SF_EMULATED_KERNEL(...) SF_EMULATED_KERNEL_NAMED(__VA_ARGS__)
#define SF_EMULATED_KERNEL_NAMED(max_threads, min_blocks, name, params_type, ...)                  \
  static void sf_body_##name(__VA_ARGS__);                                                         \
  static void sf_run_##name(const sf_emulated_gpu *gpu, const void *data, long long first_block) { \
    __atomic_store_n(&sf_gpu, gpu, __ATOMIC_RELAXED);                                              \
    sf_body_##name(*(params_type *)data, first_block);                                             \
  }                                                                                                \
  __attribute__((visibility("default"))) const sf_emulated_kernel sf_exported_##name __asm__(      \
      #name) = {sf_run_##name, sizeof(params_type), max_threads};                                  \
  static void sf_body_##name(__VA_ARGS__)
