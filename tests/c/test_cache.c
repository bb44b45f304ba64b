/* The disk cache, under damage, crowds and want of room. Kernels are built in child processes, so
 * that each starts with nothing in memory. */
#include "base/text.h"
#include "codegen/cache_disk.h"
#include "shapefuse/system.h"
#include "support/kernels.h"
#include "support/sandbox.h"

#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KERNELS = 2 };

static sf_arena arena;
static const char *folder; /* that holds the entries */
static int offset;         /* what the kernels are expected to add */

static void use_new_cache(const char *name) {
  setenv("SHAPEFUSE_CACHE_DIR", temporary_path(name), 1);
  folder = sf_format(&arena, "%s/kernels", temporary_path(name));
}

static void run_kernels(void) {
  const char *sources[KERNELS];
  sf_module *modules[KERNELS];
  sf_error err;
  for (int i = 0; i < KERNELS; i++)
    sources[i] = sf_format(&arena,
                           "#ifndef OFFSET\n#define OFFSET 0\n#endif\n"
                           "__attribute__((visibility(\"default\")))"
                           "void answer(int *const *p) { **p = %d + OFFSET; }",
                           100 * i);
  if (!CHECK_OK(sf_cache_modules(cpu_machine(), KERNELS, sources, modules, &err), err)) return;
  for (int i = 0; i < KERNELS; i++) {
    int value = -1, *params = &value;
    sf_launch launch = {.blocks = 1, .threads = {1}, .params = &params};
    CHECK_OK(sf_launch_function(find_kernel(modules[i], "answer"), &launch, &err), err);
    CHECK(value == 100 * i + offset);
  }
}

static void run_and_count(int builds) {
  run_kernels();
  run_kernels();
  sf_stats counted = sf_get_stats();
  CHECK_THAT(counted.builds == builds && counted.cache_hits == KERNELS - builds,
             "%d builds and %d hits", (int)counted.builds, (int)counted.cache_hits);
}

static void builds_all(void) { run_and_count(KERNELS); }
static void builds_one(void) { run_and_count(1); }
static void builds_none(void) { run_and_count(0); }

static const char *entry(int position) {
  glob_t found;
  if (!CHECK(!glob(sf_format(&arena, "%s/[0-9a-f]*", folder), 0, NULL, &found))) exit(1);
  const char *path = sf_arena_string(&arena, found.gl_pathv[position]);
  globfree(&found);
  return path;
}

static sf_cache_info described(void) {
  sf_cache_info info;
  sf_error err;
  CHECK_OK(sf_cache_describe(&info, &err), err);
  return info;
}

static void check_that_it_heals(bool was_damaged) {
  CHECK(was_damaged);
  CHECK_CHILD(builds_one);
  CHECK_CHILD(builds_none);
}

static bool flip_bit(const char *path, off_t at) {
  int file = open(path, O_RDWR);
  char byte;
  return pread(file, &byte, 1, at) == 1 && pwrite(file, &(char){byte ^ 1}, 1, at) == 1 &&
         !close(file);
}

static void test_damage(void) {
  use_new_cache("damaged");
  CHECK_CHILD(builds_all);
  CHECK_CHILD(builds_none);
  const char *first = entry(0), *second = entry(1), *elsewhere = temporary_path("elsewhere");
  struct stat about;
  CHECK(!stat(folder, &about) && (about.st_mode & 0777) == 0700);
  CHECK(!stat(first, &about) && (about.st_mode & 0777) == 0600);
  const off_t places[] = {0, 31, about.st_size / 2, about.st_size - 1};
  for (int i = 0; i < SF_COUNT(places); i++) {
    check_that_it_heals(!truncate(first, places[i]));
    check_that_it_heals(flip_bit(first, places[i]));
  }
  check_that_it_heals(!truncate(first, about.st_size + 1));
  check_that_it_heals(!unlink(first) && !link(second, first)); /* whole, but another kernel */
  check_that_it_heals(!unlink(first) && !mkfifo(first, 0600));
  check_that_it_heals(!rename(first, elsewhere) && !symlink(elsewhere, first));
  check_that_it_heals(!chmod(first, 0666));
  CHECK(!unlink(first) && !mkdir(first, 0700));
  CHECK_CHILD(builds_one);
}

static void test_folder_that_others_can_write(void) {
  use_new_cache("open");
  CHECK_CHILD(builds_all);
  CHECK(!chmod(folder, 0770));
  CHECK_CHILD(builds_all);
  sf_cache_info info;
  sf_error err;
  CHECK_FAILS(sf_cache_describe(&info, &err), err, SF_ERR_IO, "another user can write");
}

static void test_eight_processes(void) {
  use_new_cache("crowded");
  pid_t children[8];
  for (int i = 0; i < SF_COUNT(children); i++) children[i] = start_child(run_kernels);
  for (int i = 0; i < SF_COUNT(children); i++) CHECK(!finish_child(children[i]));
  CHECK_CHILD(builds_none);
  CHECK(described().entries == KERNELS);
}

/* Root may write anywhere, so it first hands the folders to a user who may not. */
static void builds_all_without_writing(void) {
  enum { NOBODY = 65534 };
  if (!geteuid() && (chown(folder, NOBODY, NOBODY) || setuid(NOBODY)))
    puts("skipped, for want of a second user: a read-only cache");
  else
    builds_all(), CHECK(count_files(folder) == 0);
}

static void test_unusable_folders(void) {
  use_new_cache("read-only");
  CHECK(!mkdir(temporary_path("read-only"), 0755) && !mkdir(folder, 0500));
  CHECK_CHILD(builds_all_without_writing);
  write_text(temporary_path("a file"), "", 0600);
  use_new_cache("a file");
  CHECK_CHILD(builds_all);
}

enum { IMAGE_BYTES = 40000 };

static void put(int number) {
  static char image[IMAGE_BYTES];
  sf_disk disk;
  CHECK(sf_disk_open(&disk, NULL) == SF_OK);
  sf_disk_put(&disk, SF_DISK_BINARY, &(sf_digest){{number, number >> 8}},
              (sf_blob){image, sizeof image});
  sf_disk_close(&disk);
}

static bool has(int number) {
  sf_disk disk;
  sf_blob image = {0};
  CHECK(sf_disk_open(&disk, NULL) == SF_OK);
  bool found = sf_disk_get(&disk, SF_DISK_BINARY, &(sf_digest){{number, number >> 8}}, &image);
  CHECK(!found || image.size == IMAGE_BYTES);
  free(image.data);
  sf_disk_close(&disk);
  return found;
}

/* A write past the limit on a file's size kills the process or, with that signal ignored, fails as
 * it would on a full disk. */
static void dies_in_mid_write(void) {
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  setrlimit(RLIMIT_FSIZE, &(struct rlimit){IMAGE_BYTES / 2, IMAGE_BYTES / 2});
  put(1);
}

static void runs_out_of_room(void) {
  signal(SIGXFSZ, SIG_IGN);
  dies_in_mid_write();
}

static void test_interrupted_writes(void) {
  use_new_cache("interrupted");
  CHECK_CHILD(runs_out_of_room);
  CHECK(!has(1) && described().entries == 0);
  signal(SIGXFSZ, SIG_DFL);
  int status = finish_child(start_child(dies_in_mid_write));
  CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGXFSZ);
  CHECK(!has(1) && described().entries == 1); /* what it left counts, and so is evicted in time */
  put(1);
  CHECK(has(1));
  const char *foreign = sf_format(&arena, "%s/notes.txt", folder);
  write_text(foreign, "", 0600);
  CHECK(sf_cache_clear(NULL) == SF_OK && count_files(folder) == 1 && file_exists(foreign));
}

static void test_size_limit(void) {
  use_new_cache("bounded");
  setenv("SHAPEFUSE_CACHE_MAX_MB", "1", 1);
  for (int number = 0; number < 100; number++) {
    put(number);
    CHECK(has(0) && described().bytes <= 1 << 20);
    usleep(1000); /* file times are coarse */
  }
  CHECK(has(99) && !has(1) && described().bytes > 1 << 19);
  setenv("SHAPEFUSE_CACHE_MAX_MB", "0", 1);
  use_new_cache("off");
  CHECK_CHILD(builds_all);
  CHECK(described().entries == 0);
  unsetenv("SHAPEFUSE_CACHE_MAX_MB");
}

static void test_keys(void) {
  use_new_cache("keyed");
  const char *compiler = temporary_path("compiler");
  write_text(compiler, "#!/bin/sh\nexec cc \"$@\"\n", 0700);
  setenv("SHAPEFUSE_CC", compiler, 1);
  CHECK_CHILD(builds_all);
  setenv("SHAPEFUSE_CFLAGS", "-DOFFSET=5", 1);
  offset = 5;
  CHECK_CHILD(builds_all);
  unsetenv("SHAPEFUSE_CFLAGS");
  offset = 0;
  CHECK_CHILD(builds_none);
  write_text(compiler, "#!/bin/sh\nexec cc -DOFFSET=7 \"$@\"\n", 0700); /* an upgrade in place */
  offset = 7;
  CHECK_CHILD(builds_all);
  CHECK(!unlink(compiler)); /* with no compiler, what the last one built serves */
  CHECK_CHILD(builds_none);
  unsetenv("SHAPEFUSE_CC");
  offset = 0;
}

static void test_paths_are_not_code(void) {
  const char *name = "a b;touch marker;$(touch marker)`touch marker`'\"\n%s%n";
  const char *temporary = temporary_path(name);
  CHECK(!mkdir(temporary, 0700) && !chdir(temporary_path("")));
  setenv("TMPDIR", temporary, 1);
  use_new_cache(sf_format(&arena, "%s cache", name));
  CHECK_CHILD(builds_all);
  CHECK_CHILD(builds_none);
  CHECK(!file_exists("marker") && count_files(temporary) == 0);
}

int main(void) {
  test_damage();
  test_folder_that_others_can_write();
  test_eight_processes();
  test_unusable_folders();
  test_interrupted_writes();
  test_size_limit();
  test_keys();
  test_paths_are_not_code();
  sf_arena_free(&arena);
  return check_status();
}
