/* The cuda-emulated target: CUDA source, built by the host's compiler and held to CUDA's limits. */
#include "base/process.h"
#include "base/text.h"
#include "embedded.h"
#include "target/cpu/compiler.h"
#include "target/cuda/nvrtc.h"
#include "target/emulator/grid.h"

#include <ctype.h>
#include <pthread.h>
#include <stdlib.h>

/* Builds in half the time of -O1. With -O0, large launches would lose more than that. */
#define LEVEL "-Og"

enum {
  MOST_BLOCK_THREADS = 1024,
  MOST_BLOCK_DEPTH = 64,
  MOST_PARAMS_BYTES = 4096,
  FEW_PROCESSORS = 4,
  MOST_PROCESSORS = 1024,
  MOST_CHECKED_ARCHS = 16
};

static const char *const preamble[] = {sf_embedded_types_h, sf_embedded_host_h,
                                       sf_embedded_emulator_link_h, sf_embedded_emulator_h,
                                       "#line 1\n"};

/* The GPUs that SHAPEFUSE_CHECK_ARCHS asks every source to be built for as well. */
typedef struct {
  const sf_nvrtc *nvrtc;
  int archs[MOST_CHECKED_ARCHS], count;
} checks;

static sf_status read_checks(checks *wanted, sf_error *err) {
  const char *setting = sf_setting("SHAPEFUSE_CHECK_ARCHS");
  *wanted = (checks){0};
  if (!setting) return SF_OK;
  for (const char *at = setting; *at;) {
    char *end;
    long arch = strtol(at, &end, 10);
    if (arch < 10 || arch > 999 || (*end && *end != ',') || wanted->count == MOST_CHECKED_ARCHS)
      return sf_fail(err, SF_ERR_INVALID,
                     "SHAPEFUSE_CHECK_ARCHS is '%s'. Set it to a list such as 80,90, or unset it.",
                     setting);
    wanted->archs[wanted->count++] = (int)arch;
    at = end + (*end == ',');
  }
  return sf_nvrtc_open(0, &wanted->nvrtc, err);
}

static sf_status identify(const sf_target *target, sf_hasher *hasher, sf_error *err) {
  (void)target;
  checks wanted;
  SF_TRY(read_checks(&wanted, err));
  for (int i = 0; i < wanted.count; i++) sf_nvrtc_identify(wanted.nvrtc, wanted.archs[i], hasher);
  for (int i = 0; i < SF_COUNT(preamble); i++) sf_hasher_add_string(hasher, preamble[i]);
  return sf_identify_compiler(LEVEL, hasher, err);
}

typedef struct {
  const char *start, *end;
} span;

#define SPAN(text) (int)((text).end - (text).start), (text).start

static const char *skip_blanks(const char *at) { return at + strspn(at, " \n\\"); }

/* Reads what lies between the parenthesis at `at` and its partner. */
static bool read_parenthesised(const char *at, span *inside) {
  if (*at != '(') return false;
  inside->start = ++at;
  for (int depth = 1; *at; at++) {
    depth += (*at == '(') - (*at == ')');
    if (!depth) return inside->end = at, true;
  }
  return false;
}

typedef struct {
  span bounds, name, parameters, params_type;
} kernel_head;

/* Reads "(bounds) void name(type p, ...)". */
static bool read_head(const char *at, kernel_head *head) {
  if (!read_parenthesised(at, &head->bounds)) return false;
  at = skip_blanks(head->bounds.end + 1);
  if (strncmp(at, "void", strlen("void")) != 0) return false;
  head->name.start = skip_blanks(at + strlen("void"));
  head->name.end = head->name.start + strcspn(head->name.start, "(");
  if (!read_parenthesised(head->name.end, &head->parameters)) return false;
  at = head->parameters.start + strcspn(head->parameters.start, ",)");
  while (isalnum((unsigned char)at[-1]) || at[-1] == '_') at--;
  head->params_type = (span){head->parameters.start, at};
  return true;
}

/* C cannot call a function whose parameter's type it does not know, so each kernel's head becomes a
 * macro that also defines a way in. */
static const char *translate(sf_arena *arena, const char *source) {
  static const char marker[] = "SF_KERNEL";
  sf_text text = {.arena = arena};
  for (int i = 0; i < SF_COUNT(preamble); i++) sf_text_add(&text, "%s", preamble[i]);
  for (const char *at = source; (at = strstr(at, marker)); at += strlen(marker)) {
    kernel_head head;
    if (at < source || !read_head(at + strlen(marker), &head)) continue;
    sf_text_add(&text, "%.*sSF_EMULATED_KERNEL(%.*s, %.*s, %.*s, %.*s)", (int)(at - source), source,
                SPAN(head.bounds), SPAN(head.name), SPAN(head.params_type), SPAN(head.parameters));
    source = head.parameters.end + 1;
  }
  sf_text_add(&text, "%s", source);
  return text.chars;
}

static sf_status build_for_host(sf_arena *arena, const char *source, sf_blob *out_image,
                                sf_error *err) {
  sf_status status;
  SF_RESCUED(status, sf_compile_c(LEVEL, translate(arena, source), out_image, err),
             sf_out_of_memory(err));
  return status;
}

static sf_status build(const sf_target *target, const char *source, sf_blob *out_image,
                       sf_error *err) {
  (void)target;
  checks wanted;
  SF_TRY(read_checks(&wanted, err));
  for (int i = 0; i < wanted.count; i++) {
    sf_blob unused;
    SF_TRY(sf_nvrtc_build(wanted.nvrtc, wanted.archs[i], source, &unused, err));
    free(unused.data);
  }
  sf_arena arena = {0};
  sf_status status = build_for_host(&arena, source, out_image, err);
  sf_arena_free(&arena);
  return status;
}

static sf_status check_limit(const char *what, int64_t value, int64_t least, int64_t most,
                             sf_error *err) {
  if (value >= least && value <= most) return SF_OK;
  return sf_fail(err, SF_ERR_DEVICE,
                 "a GPU would refuse %" PRId64 " %s: it takes %" PRId64 " to %" PRId64, value, what,
                 least, most);
}

/* Checks a block's and a cluster's shape, and writes 1 for each size that is left at 0. */
static sf_status complete_shape(const sf_function *function, sf_launch *launch, sf_error *err) {
  const sf_machine *machine = &function->target->machine;
  const sf_emulated_kernel *kernel = function->handle;
  int *threads = launch->threads;
  threads[1] += !threads[1], threads[2] += !threads[2], launch->cluster += !launch->cluster;
  SF_TRY(check_limit("threads along x", threads[0], 1, MOST_BLOCK_THREADS, err));
  SF_TRY(check_limit("threads along y", threads[1], 1, MOST_BLOCK_THREADS, err));
  SF_TRY(check_limit("threads along z", threads[2], 1, MOST_BLOCK_DEPTH, err));
  SF_TRY(check_limit("threads in a block of this kernel", threads[0] * threads[1] * threads[2], 1,
                     sf_min(kernel->max_threads, MOST_BLOCK_THREADS), err));
  SF_TRY(check_limit("blocks in a cluster", launch->cluster, 1, machine->max_cluster, err));
  return check_limit("bytes of shared memory", (int64_t)launch->shared_bytes, 0,
                     machine->shared_per_block, err);
}

static sf_status launch_kernel(const sf_function *function, const sf_launch *launch,
                               int64_t first_block, int64_t blocks, sf_error *err) {
  const sf_emulated_kernel *kernel = function->handle;
  sf_launch part = *launch;
  part.blocks = blocks;
  SF_TRY(complete_shape(function, &part, err));
  SF_TRY(check_limit("blocks beyond the last whole cluster", blocks % part.cluster, 0, 0, err));
  SF_TRY(check_limit("bytes of parameters for this kernel", (int64_t)part.params_bytes,
                     (int64_t)kernel->params_bytes, MOST_PARAMS_BYTES, err));
  return sf_run_grid(kernel, &part, first_block, err);
}

static sf_target emulator;

/* An H100, but by default with so few multiprocessors that small tests fill it. */
static void open_emulator(void) {
  static const sf_backend backend = {identify, build, sf_load_native, sf_find_native,
                                     launch_kernel};
  const char *processors = sf_setting("SHAPEFUSE_EMULATED_PROCESSORS");
  long count = processors ? strtol(processors, NULL, 10) : FEW_PROCESSORS;
  emulator = (sf_target){{.is_cuda = true,
                          .arch = 90,
                          .processors = (int)sf_min(sf_max(count, 1), MOST_PROCESSORS),
                          .vector_bytes = 16,
                          .max_cluster = SF_MOST_EMULATED_CLUSTER,
                          .shared_per_block = 227 << 10},
                         &backend};
}

const sf_target *sf_emulator(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_emulator);
  return &emulator;
}
