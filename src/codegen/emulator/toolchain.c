/* CUDA source, built by the host's compiler for the emulator. */
#include "base/process.h"
#include "base/text.h"
#include "codegen/cpu/compiler.h"
#include "codegen/cuda/nvrtc.h"
#include "embedded.h"

#include <ctype.h>
#include <stdlib.h>

/* Builds in half the time of -O1. With -O0, large launches would lose more than that. */
#define LEVEL "-Og"

enum { MOST_CHECKED_ARCHS = 16 };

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

static void describe(sf_hasher *hasher) {
  const char *archs = sf_setting("SHAPEFUSE_CHECK_ARCHS");
  sf_hasher_add_string(hasher, archs ? archs : "");
  sf_hasher_add_string(hasher, LEVEL);
  for (int i = 0; i < SF_COUNT(preamble); i++) sf_hasher_add_string(hasher, preamble[i]);
  sf_cpu_toolchain.describe(hasher);
}

static sf_status identify(const sf_machine *machine, sf_hasher *hasher, sf_error *err) {
  checks wanted;
  SF_TRY(read_checks(&wanted, err));
  for (int i = 0; i < wanted.count; i++) sf_nvrtc_identify(wanted.nvrtc, wanted.archs[i], hasher);
  return sf_cpu_toolchain.identify(machine, hasher, err);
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

static sf_status build_for_host(sf_arena *arena, const char *source, sf_blob *out_binary,
                                sf_error *err) {
  sf_status status;
  SF_RESCUED(status, sf_compile_c(LEVEL, translate(arena, source), out_binary, err),
             sf_out_of_memory(err));
  return status;
}

static sf_status build(const sf_machine *machine, const char *source, sf_blob *out_binary,
                       sf_error *err) {
  (void)machine;
  checks wanted;
  SF_TRY(read_checks(&wanted, err));
  for (int i = 0; i < wanted.count; i++) {
    sf_blob unused;
    SF_TRY(sf_nvrtc_build(wanted.nvrtc, wanted.archs[i], source, &unused, err));
    free(unused.data);
  }
  sf_arena arena = {0};
  sf_status status = build_for_host(&arena, source, out_binary, err);
  sf_arena_free(&arena);
  return status;
}

const sf_toolchain sf_emulator_toolchain = {describe, identify, build};
