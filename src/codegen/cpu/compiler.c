#include "codegen/cpu/compiler.h"

#include "base/interrupt.h"
#include "base/process.h"
#include "base/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#if defined(__x86_64__)
/* With AVX-512, GCC 12 can misalign an array in the red zone and then fault on it. */
#define FOR_THIS_FAMILY "-mprefer-vector-width=512 -mno-red-zone"
#define FOR_THIS_PROCESSOR "-march=native"
#else
#define FOR_THIS_FAMILY ""
#define FOR_THIS_PROCESSOR "-mcpu=native"
#endif

/* None of these changes a value: there is no contraction and no fast-math. Kernels bring their own
 * vectors, so the loop vectoriser, which in GCC 12 has given wrong sums, is left out. */
static const char options[] =
    FOR_THIS_FAMILY " -std=gnu11 -ffp-contract=off -fwrapv -fno-strict-aliasing -fno-math-errno"
                    " -fno-trapping-math -fno-stack-protector -fno-asynchronous-unwind-tables"
                    " -Werror=implicit-function-declaration -Wno-psabi -fvisibility=hidden"
                    " -fno-tree-vectorize -ftree-slp-vectorize"
                    " -DSF_SIGNED_WRAPS -pipe -fPIC -shared -nostdlib";
static const char libraries[] = "-lm -lgcc";

enum { MOST_WORDS = 128, DEFAULT_SECONDS = 300 };

typedef struct {
  char *words[MOST_WORDS + 1];
  int count;
  char text[4 * PATH_MAX];
  size_t used;
  bool too_long;
} command;

static void add_word(command *line, const char *word, size_t length) {
  line->too_long |= line->count == MOST_WORDS || length >= sizeof line->text - line->used;
  if (line->too_long) return;
  line->words[line->count++] = memcpy(line->text + line->used, word, length);
  line->used += length + 1;
}

/* Splits at spaces; nothing else has a meaning. */
static void add_words(command *line, const char *text) {
  for (size_t length; text && *(text += strspn(text, " ")); text += length) {
    length = strcspn(text, " ");
    add_word(line, text, length);
  }
}

static bool is_program(const char *path) {
  struct stat about;
  return !stat(path, &about) && S_ISREG(about.st_mode) && !access(path, X_OK);
}

static bool locate(const char *name, size_t length, char out_path[PATH_MAX]) {
  if (memchr(name, '/', length))
    return snprintf(out_path, PATH_MAX, "%.*s", (int)length, name) < PATH_MAX &&
           is_program(out_path);
  const char *folders = getenv("PATH");
  if (!folders) folders = "/usr/bin:/bin";
  for (size_t span; *(folders += strspn(folders, ":")); folders += span) {
    span = strcspn(folders, ":");
    if (snprintf(out_path, PATH_MAX, "%.*s/%.*s", (int)span, folders, (int)length, name) <
            PATH_MAX &&
        is_program(out_path))
      return true;
  }
  return false;
}

/* A setting is a path, or else a program and its first arguments, as in "ccache gcc". */
static sf_status find_compiler(char out_path[PATH_MAX], const char **out_rest, sf_error *err) {
  const char *variable = sf_setting("SHAPEFUSE_CC") ? "SHAPEFUSE_CC" : "CC";
  const char *chosen = sf_setting(variable);
  *out_rest = NULL;
  if (chosen) {
    if (locate(chosen, strlen(chosen), out_path)) return SF_OK;
    *out_rest = chosen + strcspn(chosen, " ");
    if (locate(chosen, (size_t)(*out_rest - chosen), out_path)) return SF_OK;
    return sf_fail(err, SF_ERR_TOOLCHAIN,
                   "the C compiler '%s', which %s names, was not found. CPU kernels need one: set "
                   "SHAPEFUSE_CC to the path of gcc or clang, or unset %s.",
                   chosen, variable, variable);
  }
  static const char *const usual[] = {"cc", "gcc", "clang"};
  for (int i = 0; i < SF_COUNT(usual); i++)
    if (locate(usual[i], strlen(usual[i]), out_path)) return SF_OK;
  return sf_fail(err, SF_ERR_TOOLCHAIN,
                 "no C compiler was found: cc, gcc and clang are not on the PATH. CPU kernels need "
                 "one: install gcc or clang, or set SHAPEFUSE_CC to its path.");
}

sf_status sf_find_compiler(char out_path[PATH_MAX], sf_error *err) {
  const char *rest;
  return find_compiler(out_path, &rest, err);
}

static sf_status compose(command *line, const char *level, const char *input, const char *output,
                         sf_error *err) {
  char program[PATH_MAX];
  const char *rest;
  SF_TRY(find_compiler(program, &rest, err));
  add_word(line, program, strlen(program));
  add_words(line, rest);
  add_words(line, level);
  add_words(line, options);
  add_words(line, sf_setting("SHAPEFUSE_CFLAGS"));
  add_word(line, input, strlen(input));
  add_words(line, "-o");
  add_word(line, output, strlen(output));
  add_words(line, libraries);
  if (!line->too_long) return SF_OK;
  return sf_fail(err, SF_ERR_LIMIT,
                 "the C compiler's command has over %d words or %zu bytes. Shorten SHAPEFUSE_CC or "
                 "SHAPEFUSE_CFLAGS.",
                 MOST_WORDS, sizeof line->text);
}

/* A compiler is known by its file, so that a warm start runs no other program. */
static void identify_program(const char *name, sf_hasher *hasher) {
  char path[PATH_MAX];
  struct stat about;
  if (name[0] == '-' || !locate(name, strlen(name), path) || stat(path, &about)) return;
  const int64_t stamp[] = {about.st_size, about.st_mtim.tv_sec, about.st_mtim.tv_nsec};
  sf_hasher_add(hasher, stamp, sizeof stamp);
}

static sf_status identify(const sf_machine *machine, sf_hasher *hasher, sf_error *err) {
  (void)machine;
  command line = {0};
  SF_TRY(compose(&line, "", "", "", err));
  sf_hasher_add(hasher, line.text, line.used);
  identify_program(line.words[0], hasher);
  identify_program(line.words[1], hasher); /* the real one, behind a wrapper */
  return SF_OK;
}

/* A private folder that holds one build's files. */
typedef struct {
  char folder[PATH_MAX - 16], input[PATH_MAX], output[PATH_MAX];
} workspace;

static void remove_entry(void *context, int folder, const char *name) {
  (void)context;
  unlinkat(folder, name, 0);
}

static void remove_workspace(const workspace *work) {
  int folder = open(work->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder >= 0) {
    sf_list_folder(folder, remove_entry, NULL);
    close(folder);
  }
  rmdir(work->folder);
}

/* Returns 0 or an errno. */
static int make_workspace(workspace *work, const char *parent, const char *source) {
  snprintf(work->folder, sizeof work->folder, "%s/shapefuse-XXXXXX", parent);
  if (!mkdtemp(work->folder)) return errno;
  snprintf(work->input, sizeof work->input, "%s/kernel.c", work->folder);
  snprintf(work->output, sizeof work->output, "%s/kernel.so", work->folder);
  int file = open(work->input, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  int failure = file >= 0 && sf_write_file(file, source, strlen(source)) ? 0 : errno;
  if (file >= 0) close(file);
  if (failure) remove_workspace(work);
  return failure;
}

static sf_status read_output(const workspace *work, const char *program, const char *log,
                             sf_blob *out_binary, sf_error *err) {
  int file = open(work->output, O_RDONLY | O_CLOEXEC);
  int failure = file >= 0 && sf_read_file(file, out_binary) ? 0 : errno;
  if (file >= 0) close(file);
  if (!failure) return SF_OK;
  if (failure == ENOMEM) return sf_out_of_memory(err);
  return sf_fail(err, SF_ERR_TOOLCHAIN,
                 "the C compiler %s left no output (%s). Set SHAPEFUSE_CC to a working gcc or "
                 "clang. Its log:\n%s",
                 program, strerror(failure), log);
}

static sf_status compile_in(const workspace *work, const char *level, sf_blob *out_binary,
                            sf_error *err) {
  command line = {0};
  double seconds;
  sf_spawned run;
  SF_TRY(sf_number_setting("SHAPEFUSE_BUILD_TIMEOUT", DEFAULT_SECONDS, &seconds, err));
  SF_TRY(compose(&line, level, work->input, work->output, err));
  sf_spawn(line.words, work->folder, seconds, &run);
  switch (run.outcome) {
  case SF_NOT_STARTED:
    if (run.cause == ENOMEM) return sf_out_of_memory(err);
    return sf_fail(
        err, SF_ERR_TOOLCHAIN,
        "the C compiler %s did not start: %s. Set SHAPEFUSE_CC to a working gcc or clang.",
        line.words[0], strerror(run.cause));
  case SF_TIMED_OUT:
    return sf_fail(err, SF_ERR_TOOLCHAIN,
                   "the C compiler %s was stopped after %g seconds. Raise SHAPEFUSE_BUILD_TIMEOUT "
                   "if it needs longer. Its log:\n%s",
                   line.words[0], seconds, run.log);
  case SF_INTERRUPTED: return sf_interrupted(err);
  case SF_FAILED:
    return sf_fail(err, SF_ERR_TOOLCHAIN,
                   "the C compiler %s failed on a kernel. SHAPEFUSE_CC can name another gcc or "
                   "clang. Its log:\n%s",
                   line.words[0], run.log);
  default: return read_output(work, line.words[0], run.log, out_binary, err);
  }
}

/* A named target is spelled as the compiler spells it. */
static sf_status compile_for(const char *target, const char *level, const char *source,
                             sf_blob *out_binary, sf_error *err) {
  char flags[256];
  snprintf(flags, sizeof flags, "%s %s%s", level, target ? "-march=" : FOR_THIS_PROCESSOR,
           target ? target : "");
  const char *parent = sf_setting("TMPDIR");
  if (!parent) parent = "/tmp";
  workspace work;
  int failure = make_workspace(&work, parent, source);
  if (failure && make_workspace(&work, "/dev/shm", source)) /* memory, for when the disk is full */
    return sf_fail(err, SF_ERR_IO,
                   "cannot write a kernel's source under %s: %s. Set TMPDIR to a folder with room.",
                   parent, strerror(failure));
  sf_status status = compile_in(&work, flags, out_binary, err);
  remove_workspace(&work);
  return status;
}

sf_status sf_compile_c(const char *level, const char *source, sf_blob *out_binary, sf_error *err) {
  return compile_for(NULL, level, source, out_binary, err);
}

#define LEVEL "-O2"

static void describe(sf_hasher *hasher) {
  const char *more = sf_setting("SHAPEFUSE_CFLAGS");
  sf_hasher_add_string(hasher, LEVEL);
  sf_hasher_add_string(hasher, options);
  sf_hasher_add_string(hasher, more ? more : "");
}

static sf_status build(const sf_machine *machine, const char *source, sf_blob *out_binary,
                       sf_error *err) {
  return compile_for(machine->name, LEVEL, source, out_binary, err);
}

const sf_toolchain sf_cpu_toolchain = {describe, identify, build};
