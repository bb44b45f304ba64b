/* emulator.h: comes before a CUDA source when the host's compiler builds it. */
#define SF_EMULATED 1

static const sf_emulated_gpu *sf_gpu;

/* A kernel's thread never changes place, so the compiler may ask once. */
static __attribute__((const, noinline, unused)) const sf_emulated_place *sf_place(void) {
  return sf_gpu->place();
}

#define sf_emulated_fault(why) sf_gpu->fault(why)

static __attribute__((unused)) void *sf_enqueue(sf_emulated_queue *queue, unsigned bytes) {
  if ((queue->count + 1) * bytes > sizeof queue->entries)
    sf_emulated_fault("more asynchronous work than any wait takes up");
  return (char *)queue->entries + queue->count++ * bytes;
}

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

/* The twins of what gpu.cuh has. */
#define SF_UNROLL
#define SF_BLOCK (sf_place()->block)
#define SF_THREAD_X (sf_place()->x)
#define SF_THREAD_Y (sf_place()->y)
#define SF_THREAD_Z (sf_place()->z)
#define SF_SHARED_MEMORY (sf_place()->shared)
#define SF_SHUFFLE_XOR(value, lane_mask) sf_gpu->shuffle(value, sf_place()->lane ^ (lane_mask))
#define sf_barrier sf_gpu->barrier
#define sf_cluster_arrive sf_gpu->cluster_arrive
#define sf_cluster_wait sf_gpu->cluster_wait
#define sf_cluster_barrier() (sf_cluster_arrive(), sf_cluster_wait())
#define sf_cluster_peer sf_gpu->cluster_peer

#define sf_fast_exp2_f32 sf_exp2_f32
#define sf_fast_reciprocal_f32 sf_reciprocal_f32
#define sf_fast_rsqrt_f32 sf_rsqrt_f32
#define sf_fast_sqrt_f32 sf_sqrt_f32
#define sf_fast_tanh_f32 sf_tanh_f32
#define sf_fast_div_f32 sf_div_f32
