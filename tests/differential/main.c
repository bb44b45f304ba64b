#include "base/file.h"
#include "base/process.h"
#include "batch.h"
#include "device/target.h"
#include "export.h"
#include "generator.h"
#include "shrink.h"

#include <fcntl.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static const char usage[] =
    "usage: differential [options] [case.sf ...]\n"
    "Runs the given cases, or else generated ones, and holds every result to its error bound.\n"
    "  --targets LIST   of interpreter, terms, cpu, cuda-emulated and cuda (all that are here)\n"
    "  --products       generate programs about matmuls\n"
    "  --seed N         the first program (0)\n"
    "  --count N        how many programs (100)\n"
    "  --trials N       calls of each, at different sizes and layouts (3); 0 only plans\n"
    "  --elements N     in all of a call's values together, at most (2000000)\n"
    "  --seconds N      start no program after this long\n"
    "  --jobs N         processes (one for each core)\n"
    "  --batch N        programs whose kernels the C compiler gets together (32); 0 for none\n"
    "  --shrink N       seconds for shrinking each failure (60; 0 for given cases)\n"
    "  --failures N     stop after this many (10)\n"
    "  --out FOLDER     also write each failure there, as SEED.sf\n"
    "  --print          print the cases, and run nothing\n"
    "  --export         print the cases with their arguments and bounds as JSON lines\n";

/* Modules stay loaded, so a worker makes way for a new one after this many. */
enum { MODULES_A_WORKER = 5000, MOST_JOBS = 256, SKIPPED = 77 };

static struct {
  long long seed, count, trials, seconds, jobs, shrink, failures, elements, batch;
  unsigned targets;
  bool multiplies;
  const char *folder;
  char **files;
  enum { COMPARES, PRINTS, EXPORTS } mode;
} wanted = {.count = 100,
            .trials = 3,
            .seconds = 1LL << 40,
            .shrink = -1,
            .failures = 10,
            .batch = 32,
            .elements = MOST_ELEMENTS / 3};

/* The cases that a job has taken and not yet run, which outlast a worker that fails. */
typedef struct {
  long long next, end;
  long long current; /* the case that the worker is busy with, or -1 */
} share;

/* Shared among the processes. */
static struct {
  atomic_llong next, failures;
  tally counts;
  time_t start;
  share shares[MOST_JOBS];
} * shared;

static const char *case_text(sf_arena *arena, long long number) {
  if (!wanted.files)
    return generate_case(arena, wanted.seed + number, wanted.multiplies, (int)wanted.trials,
                         wanted.elements);
  sf_blob blob;
  int file = open(wanted.files[number], O_RDONLY);
  if (file < 0 || !sf_read_file(file, &blob)) perror(wanted.files[number]), exit(2);
  const char *text = sf_format(arena, "%.*s", (int)blob.size, blob.data);
  free(blob.data);
  close(file);
  return text;
}

static bool has_work(const share *own) {
  return (own->next < own->end || shared->next < wanted.count) &&
         shared->failures < wanted.failures && time(NULL) - shared->start < wanted.seconds;
}

static void visit(share *own, long long number, bool is_rehearsal) {
  own->current = number;
  start_watchdog();
  sf_arena arena = {0};
  const char *text = case_text(&arena, number);
  finding found;
  if (is_rehearsal)
    rehearse_case(text, wanted.targets);
  else if (compare_case(text, wanted.targets, &shared->counts, &found))
    _exit(1);
  sf_arena_free(&arena);
  own->current = -1;
}

static void take_batch(share *own) {
  long long size = sf_max(wanted.batch, 1);
  own->next = atomic_fetch_add(&shared->next, size);
  own->end = sf_min(own->next + size, wanted.count);
  if (!wanted.batch) return;
  for (long long number = own->next; number < own->end; number++) visit(own, number, true);
  shared->counts.batched += build_batch();
}

/* After a failure, the rest of that batch is built kernel by kernel. */
static void work(int job) {
  share *own = &shared->shares[job];
  while (has_work(own)) {
    sf_stats so_far = sf_get_stats();
    if (own->next < own->end)
      visit(own, own->next++, false);
    else if (so_far.builds + so_far.cache_hits < MODULES_A_WORKER)
      take_batch(own);
    else
      return;
  }
}

static void report(long long number) {
  sf_arena arena = {0};
  const char *name =
      wanted.files ? wanted.files[number] : sf_format(&arena, "seed %lld", wanted.seed + number);
  printf("%s failed\n", name);
  const char *text = case_text(&arena, number);
  finding found = compare_apart(text, wanted.targets, &(tally){0}, true);
  if (found.verdict == AGREES)
    sf_describe_error(&found.detail, SF_OK, "it passed when it was run again, alone");
  else if (found.verdict != MALFORMED && wanted.shrink)
    text = shrink(&arena, text, &found, (int)wanted.shrink);
  for (char *at = found.detail.message; (at = strchr(at, '\n'));) *at = ' ';
  text = sf_format(&arena, "# %s on %s: %s\n%s", name, target_names[found.target],
                   found.detail.message, text);
  printf("\n%s\n", text);
  const char *path = sf_format(&arena, "%s/%lld.sf", wanted.folder, wanted.seed + number);
  if (wanted.folder && sf_make_folders(wanted.folder)) {
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    if (file < 0 || !sf_write_file(file, text, strlen(text))) perror(path);
  }
  sf_arena_free(&arena);
}

/* Forks from a process that has touched neither CUDA nor OpenMP. Returns the child's status. */
static int run_apart(void (*body)(int), int argument) {
  fflush(NULL);
  pid_t child = fork();
  if (!child) body(argument), exit(0);
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) < 0) abort();
  return status;
}

static void supervise(int job) {
  share *own = &shared->shares[job];
  while (has_work(own)) {
    own->current = -1;
    if (!run_apart(work, job)) continue;
    shared->failures++;
    if (own->current >= 0) report(own->current);
  }
}

static void open_gpu(int index) {
  const sf_machine *machine;
  _exit(sf_machine_open((sf_device){SF_DEVICE_CUDA, index}, &machine, NULL) != SF_OK);
}

static bool read_targets(char *list) {
  for (const char *name; (name = strsep(&list, ","));) {
    target named = 0;
    while (named < TARGET_COUNT && strcmp(name, target_names[named]) != 0) named++;
    if (named == TARGET_COUNT) return false;
    wanted.targets |= 1U << named;
  }
  return true;
}

static bool read_options(int count, char **words) {
  long long *const numbers[] = {&wanted.seed,     &wanted.count,    &wanted.trials,
                                &wanted.seconds,  &wanted.jobs,     &wanted.shrink,
                                &wanted.failures, &wanted.elements, &wanted.batch};
  static const struct option options[] = {
      {"seed", 1, 0, 0},      {"count", 1, 0, 1},      {"trials", 1, 0, 2},
      {"seconds", 1, 0, 3},   {"jobs", 1, 0, 4},       {"shrink", 1, 0, 5},
      {"failures", 1, 0, 6},  {"elements", 1, 0, 7},   {"batch", 1, 0, 8},
      {"targets", 1, 0, 't'}, {"out", 1, 0, 'o'},      {"print", 0, 0, 'p'},
      {"export", 0, 0, 'e'},  {"products", 0, 0, 'm'}, {0}};
  for (int option; (option = getopt_long(count, words, "", options, NULL)) >= 0;) {
    char *end = "";
    if (option < SF_COUNT(numbers)) *numbers[option] = strtoll(optarg, &end, 10);
    wanted.multiplies |= option == 'm';
    if (option == 'o') wanted.folder = optarg;
    if (option == 'p' || option == 'e') wanted.mode = option == 'p' ? PRINTS : EXPORTS;
    if (*end || option == '?' || (option == 't' && !read_targets(optarg))) return false;
  }
  if (optind < count) wanted.files = words + optind, wanted.count = count - optind;
  if (wanted.shrink < 0) wanted.shrink = wanted.files ? 0 : 60;
  wanted.jobs = sf_min(wanted.jobs > 0 ? wanted.jobs : sf_core_count(), MOST_JOBS);
  wanted.batch = sf_min(wanted.batch, sf_ceildiv(wanted.count, wanted.jobs));
  return true;
}

static void summarise(void) {
  const tally *counts = &shared->counts;
  double elements = (double)sf_max(counts->exact + counts->bounded + counts->unbounded, 1) / 100;
  for (target where = 0; where < TARGET_COUNT; where++)
    if (wanted.targets >> where & 1) printf("%s ", target_names[where]);
  printf("in %ld s: %lld programs, %lld runs, %lld trials undecided, %lld builds, %lld failures\n",
         (long)(time(NULL) - shared->start), (long long)counts->programs, (long long)counts->runs,
         (long long)counts->undecided, (long long)counts->builds, (long long)shared->failures);
  if (wanted.batch) printf("%lld kernels came in batches\n", (long long)counts->batched);
  printf("elements: %.1f%% held to the bit, %.1f%% to a bound, %.1f%% to none\n",
         (double)counts->exact / elements, (double)counts->bounded / elements,
         (double)counts->unbounded / elements);
  print_loops(&counts->loops);
}

int main(int count, char **words) {
  setenv("SHAPEFUSE_VERIFY", "1", 1);
  if (!read_options(count, words)) return fputs(usage, stderr), 2;
  for (long long number = 0; wanted.mode != COMPARES && number < wanted.count; number++) {
    sf_arena arena = {0};
    if (wanted.mode == PRINTS) puts(case_text(&arena, number));
    if (wanted.mode == EXPORTS) export_case(case_text(&arena, number));
    sf_arena_free(&arena);
  }
  if (wanted.mode != COMPARES) return 0;
  /* An odd count divides work unevenly, and shows more than the machine's own would. */
  setenv("OMP_NUM_THREADS", "3", 0);
  setenv("OMP_WAIT_POLICY", "passive", 0);
  if ((!wanted.targets || wanted.targets >> CUDA) && run_apart(open_gpu, 0)) {
    if (wanted.targets) return puts("skipped: there is no GPU"), SKIPPED;
    wanted.targets = (1U << CUDA) - 1;
  }
  if (!wanted.targets) wanted.targets = (1U << TARGET_COUNT) - 1;
  if (!(wanted.targets & (1U << CPU | 1U << EMULATED))) wanted.batch = 0;
  shared = shared_memory(sizeof *shared);
  shared->start = time(NULL);
  for (int job = 0; job < wanted.jobs; job++)
    if (!fork()) supervise(job), exit(0);
  for (int status; wait(&status) > 0;) shared->failures += status != 0;
  summarise();
  return shared->failures || (wanted.trials && !shared->counts.runs);
}
