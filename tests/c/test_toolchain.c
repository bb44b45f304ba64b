/* A compiler that is missing, fails or hangs, and settings that make no sense. Each gives an error
 * with its cause and its remedy, and leaves the program able to run once that is mended. */
#include "base/text.h"
#include "device/target.h"
#include "support/programs.h"
#include "support/sandbox.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static sf_arena arena;
static sf_error err;

static sf_program *compiled(void) {
  sf_graph *graph = graph_of("input x: f32[n]; output y = x + x");
  sf_options options = sf_default_options((sf_device){SF_DEVICE_CPU, 0});
  sf_program *program = NULL;
  if (!CHECK_OK(sf_compile(graph, &options, &program, &err), err)) exit(1);
  sf_graph_destroy(graph);
  return program;
}

static sf_status run(sf_program *program) {
  float x[3] = {1, 2, 3};
  sf_datum argument = TENSOR(x, SF_FLOAT32, 3), result;
  SF_TRY(sf_run(program, NULL, 1, &argument, &result, &err));
  CHECK(element_value(&result.tensor, 2) == 6);
  sf_release(&result.tensor);
  return SF_OK;
}

/* Runs with one variable changed. */
static void expect(sf_program *program, const char *variable, const char *value, sf_status status,
                   const char *cause, const char *remedy) {
  const char *old = getenv(variable) ? sf_arena_string(&arena, getenv(variable)) : NULL;
  setenv(variable, value, 1);
  CHECK_FAILS(run(program), err, status, cause);
  CHECK_THAT(strstr(err.message, remedy), "\"%s\" is not in \"%s\"", remedy, err.message);
  CHECK(!(old ? setenv(variable, old, 1) : unsetenv(variable)));
}

static const char *script(const char *name, const char *body) {
  write_text(temporary_path(name), sf_format(&arena, "#!/bin/sh\n%s\n", body), 0700);
  return temporary_path(name);
}

static void test_broken_compilers(sf_program *program) {
  const char *const compilers[][2] = {
      {"no-such-compiler", "'no-such-compiler', which SHAPEFUSE_CC names, was not found"},
      {script("fails", "echo 'kernel.c:1: out of cheese' >&2; exit 1"), "out of cheese"},
      {script("crashes", "echo 'internal error'; kill -KILL $$"), "internal error"},
      {script("floods", "yes error | head -c 1000000; exit 1"), "error\nerror\n"},
      {script("idles", "echo 'nothing to do'"), "left no output"}};
  for (int i = 0; i < SF_COUNT(compilers); i++)
    expect(program, "SHAPEFUSE_CC", compilers[i][0], SF_ERR_TOOLCHAIN, compilers[i][1],
           "SHAPEFUSE_CC");
  write_text(temporary_path("no program"), "\x01\x02", 0700);
  expect(program, "SHAPEFUSE_CC", temporary_path("no program"), SF_ERR_TOOLCHAIN, "C compiler",
         "SHAPEFUSE_CC");
  expect(program, "SHAPEFUSE_CC", script("scribbles", "echo garbage > \"$TMPDIR/kernel.so\""),
         SF_ERR_TOOLCHAIN, "cannot load a built kernel", "builds for this machine");
  expect(program, "PATH", temporary_path(""), SF_ERR_TOOLCHAIN, "no C compiler was found",
         "install gcc or clang");
  expect(program, "SHAPEFUSE_CFLAGS", "--no-such-option", SF_ERR_TOOLCHAIN, "--no-such-option",
         "SHAPEFUSE_CC");
}

/* The compiler's own child holds a pipe open, whose end shows that it was stopped as well. */
static void test_hanging_compiler(sf_program *program) {
  const char *pipe_path = temporary_path("pipe");
  CHECK(!mkfifo(pipe_path, 0600));
  struct pollfd watched = {.fd = open(pipe_path, O_RDONLY | O_NONBLOCK | O_CLOEXEC)};
  const char *body = sf_format(&arena, "exec 3>%s; echo thinking; sleep 100 & wait", pipe_path);
  setenv("SHAPEFUSE_BUILD_TIMEOUT", "2", 1);
  expect(program, "SHAPEFUSE_CC", script("hangs", body), SF_ERR_TOOLCHAIN, "thinking",
         "after 2 seconds. Raise SHAPEFUSE_BUILD_TIMEOUT");
  unsetenv("SHAPEFUSE_BUILD_TIMEOUT");
  CHECK(poll(&watched, 1, 20000) == 1 && watched.revents & POLLHUP);
  close(watched.fd);
}

static bool is_third_ask(void) {
  static int asks;
  return ++asks == 3;
}

static void test_interrupted_build(sf_program *program) {
  sf_set_interrupt_check(is_third_ask);
  expect(program, "SHAPEFUSE_CC", script("dawdles", "exec sleep 1000"), SF_ERR_INTERRUPTED, "build",
         "interrupted");
  sf_set_interrupt_check(NULL);
}

static void test_missing_nvrtc(void) {
  setenv("SHAPEFUSE_TARGET", "cuda-emulated", 1);
  setenv("SHAPEFUSE_CHECK_ARCHS", "90", 1);
  sf_program *program = compiled();
  expect(program, "SHAPEFUSE_NVRTC", temporary_path("libnvrtc.so"), SF_ERR_TOOLCHAIN,
         "NVRTC, which builds GPU kernels", "the path of libnvrtc.so");
  expect(program, "SHAPEFUSE_NVRTC", "libm.so.6", SF_ERR_TOOLCHAIN, "lacks nvrtcVersion",
         "Set SHAPEFUSE_NVRTC");
  expect(program, "SHAPEFUSE_CHECK_ARCHS", "sm_90", SF_ERR_INVALID, "'sm_90'", "such as 80,90");
  sf_program_destroy(program);
  unsetenv("SHAPEFUSE_CHECK_ARCHS");
  const sf_machine *machine;
  setenv("SHAPEFUSE_TARGET", "gpu", 1);
  CHECK_FAILS(sf_machine_open((sf_device){SF_DEVICE_CPU, 0}, &machine, &err), err, SF_ERR_INVALID,
              "SHAPEFUSE_TARGET is 'gpu'");
  unsetenv("SHAPEFUSE_TARGET");
  CHECK_FAILS(sf_machine_open((sf_device){SF_DEVICE_CUDA, 999}, &machine, &err), err, SF_ERR_DEVICE,
              "");
}

/* A second process finds the kernel by its class. Nothing could have built it. */
static void runs_without_a_compiler(void) {
  setenv("PATH", temporary_path(""), 1);
  sf_program *program = compiled();
  sf_reset_stats();
  CHECK_OK(run(program), err);
  CHECK(sf_get_stats().cache_hits == 1 && count_files(temporary_path("cache/kernels")) == 3);
  sf_program_destroy(program);
}

int main(void) {
  const char *temporary = temporary_path("temporary");
  CHECK(!mkdir(temporary, 0700));
  setenv("TMPDIR", temporary, 1);
  setenv("SHAPEFUSE_CACHE_DIR", temporary_path("cache"), 1);
  unsetenv("CC");
  unsetenv("SHAPEFUSE_CC");
  sf_program *program = compiled();
  test_broken_compilers(program);
  test_hanging_compiler(program);
  test_interrupted_build(program);
  expect(program, "SHAPEFUSE_BUILD_TIMEOUT", "soon", SF_ERR_INVALID, "'soon'", "a number");
  expect(program, "SHAPEFUSE_CACHE_MAX_MB", "-1", SF_ERR_INVALID, "'-1'", "a number");
  test_missing_nvrtc();
  signal(SIGCHLD, SIG_IGN); /* as some servers do; the compiler's status is then lost */
  CHECK_OK(run(program), err);
  CHECK(count_files(temporary) == 0);
  signal(SIGCHLD, SIG_DFL);
  CHECK_CHILD(runs_without_a_compiler);
  sf_program_destroy(program);
  sf_arena_free(&arena);
  return check_status();
}
