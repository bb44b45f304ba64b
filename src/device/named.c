#include "device/named.h"

#include <pthread.h>
#include <stdio.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* A GPU's count of multiprocessors only tunes its kernels, so a common model's stands for all. */
#define GPU(arch, processors, cluster, shared_kb)                                                  \
  {                                                                                                \
    {{SF_DEVICE_CUDA, 0}, true, arch, processors, 16, cluster, (shared_kb) << 10, "sm_" #arch},    \
        NULL                                                                                       \
  }
#define CPU(level, bytes)                                                                          \
  { {.processors = 1, .vector_bytes = (bytes), .max_cluster = 1, .name = (level)}, NULL }

/* A processor that has one level has the later ones too. */
static sf_target targets[] = {
#if defined(__x86_64__)
    CPU("x86-64-v4", 64), CPU("x86-64-v3", 32),  CPU("x86-64-v2", 16),   CPU("x86-64", 16),
#else
    CPU("armv8-a", 16),
#endif
    GPU(75, 40, 1, 64),   GPU(80, 108, 1, 163),  GPU(86, 84, 1, 99),     GPU(87, 16, 1, 163),
    GPU(89, 128, 1, 99),  GPU(90, 132, 16, 227), GPU(100, 148, 16, 227), GPU(120, 170, 8, 99)};

static int best_level; /* this processor's place among the targets */

#if defined(__x86_64__)
#define HAS __builtin_cpu_supports

static bool has_bits(unsigned leaf, unsigned bits) {
  unsigned a, b, c, d;
  return __get_cpuid(leaf, &a, &b, &c, &d) && (c & bits) == bits;
}

static int find_level(void) {
  if (!HAS("sse4.2") || !HAS("ssse3") || !HAS("popcnt") || !has_bits(1, bit_CMPXCHG16B)) return 3;
  if (!HAS("avx2") || !HAS("fma") || !HAS("bmi") || !HAS("bmi2") ||
      !has_bits(1, bit_F16C | bit_MOVBE) || !has_bits(0x80000001, bit_LZCNT))
    return 2;
  return HAS("avx512bw") && HAS("avx512cd") && HAS("avx512dq") && HAS("avx512vl") ? 0 : 1;
}
#else
static int find_level(void) { return 0; }
#endif

static void identify(const sf_target *target, sf_hasher *hasher) {
  sf_hasher_add_string(hasher, target->machine.name);
}

static sf_status load_nothing(const sf_target *target, sf_blob binary, void **out_handle,
                              sf_error *err) {
  (void)binary, (void)err;
  return *out_handle = (void *)target, SF_OK;
}

static sf_status find_nothing(const sf_module *module, sf_function *function, sf_error *err) {
  (void)module, (void)function, (void)err;
  return SF_OK;
}

static void open_targets(void) {
  static const sf_backend absent = {
      .identify = identify, .load = load_nothing, .find = find_nothing};
  static sf_backend present;
  present = *sf_cpu()->backend;
  present.identify = identify;
  best_level = find_level();
  for (int i = 0; i < SF_COUNT(targets); i++)
    targets[i].backend = targets[i].machine.is_cuda || i < best_level ? &absent : &present;
}

static void open_once(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_targets);
}

sf_status sf_open_named_machine(const char *name, const sf_machine **out_machine, sf_error *err) {
  char known[256] = "";
  open_once();
  for (int i = 0; i < SF_COUNT(targets); i++) {
    const sf_machine *machine = &targets[i].machine;
    if (name && !strcmp(machine->name, name)) return *out_machine = machine, SF_OK;
    snprintf(known + strlen(known), sizeof known - strlen(known), "%s%s", i ? ", " : "",
             machine->name);
  }
  return sf_fail(err, SF_ERR_DEVICE, "there is no target '%s'. Name some of %s.", name ? name : "",
                 known);
}

sf_status sf_open_real_machine(sf_device device, const sf_machine **out_machine, sf_error *err) {
  const sf_target *target = sf_cpu();
  if (device.kind != SF_DEVICE_CPU) SF_TRY(sf_open_cuda(device.index, &target, err));
  *out_machine = &target->machine;
  return SF_OK;
}

const char *sf_target_name(const sf_machine *machine, int choice) {
  open_once();
  for (int i = best_level; i < SF_COUNT(targets); i++) {
    const sf_machine *named = &targets[i].machine;
    if (named->arch == machine->arch && !choice--) return named->name;
  }
  return NULL;
}
