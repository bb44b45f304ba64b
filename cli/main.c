/* main.c: the `shapefuse` command. It exits with 0, 1 for a failure, or 2 for a wrong usage. */
#include "files.h"
#include "options.h"
#include "shapefuse/system.h"

#include <errno.h>
#include <string.h>

enum { FAILED = 1, MISUSED = 2 };

typedef struct {
  const char *name, *operands, *summary;
  audience options;
  sf_status (*run)(const request *asked, sf_error *err);
} command;

static const command commands[] = {
    {"run", "PROGRAM.sf|BUNDLE [INPUT=FILE]... [NAME=NUMBER]...",
     "Run a program, and save its outputs as .npy files", FOR_RUN, run_command},
    {"explain", "PROGRAM.sf|BUNDLE [SIZE=NUMBER]... [INPUT=FILE]...",
     "Show a program's kernels, and what was fused and why", FOR_EXPLAIN, explain_command},
    {"bench", "PROGRAM.sf|BUNDLE [SIZE=NUMBER]... [INPUT=FILE]...",
     "Time a program, beside a plain copy of as many bytes", FOR_BENCH, bench_command},
    {"kmeans", "DATA -k K", "Cluster the rows of a .npy, .fvecs or CSV file", FOR_KMEANS,
     kmeans_command},
    {"doctor", "", "Say what this machine has, and what is missing", FOR_OTHERS, doctor_command},
    {"cache", "info|clear", "Show or empty the folder of built kernels", FOR_OTHERS, cache_command},
};

static void print_overview(FILE *to) {
  fprintf(to, "Usage: shapefuse COMMAND [ARGUMENT]...\n\n"
              "Compile a tensor program once, and run it at any size.\n\n");
  for (int i = 0; i < COUNT(commands); i++)
    fprintf(to, "  %-8s %s\n", commands[i].name, commands[i].summary);
  fprintf(to, "\n'shapefuse COMMAND --help' describes a command. 'shapefuse --version' gives the "
              "version.\n");
}

static void print_help(const command *of) {
  printf("Usage: shapefuse %s %s%s[OPTION]...\n\n%s.\n\n", of->name, of->operands,
         *of->operands ? " " : "", of->summary);
  print_options(of->options);
}

static sf_status check_operands(const command *of, const request *asked, sf_error *err) {
  bool takes_program = of->options & (FOR_RUN | FOR_EXPLAIN | FOR_BENCH);
  int least = *of->operands != '\0';
  if (asked->operand_count < least) return fail(err, SF_ERR_INVALID, "expected %s", of->operands);
  for (int i = least; i < asked->operand_count; i++)
    if (!takes_program || !strchr(asked->operands[i], '='))
      return fail(err, SF_ERR_INVALID, "unexpected argument '%s'%s", asked->operands[i],
                  takes_program ? ". Write NAME=FILE or NAME=NUMBER" : "");
  if (of->run == kmeans_command && !asked->clusters)
    return fail(err, SF_ERR_INVALID, "give the number of clusters with -k");
  if (of->run == cache_command && strcmp(*asked->operands, "info") != 0 &&
      strcmp(*asked->operands, "clear") != 0)
    return fail(err, SF_ERR_INVALID, "expected info or clear, not '%s'", *asked->operands);
  return SF_OK;
}

static sf_status protect_inputs(const request *asked, sf_error *err) {
  for (int i = 0; i < asked->operand_count; i++)
    TRY(protect_file(i ? strchr(asked->operands[i], '=') + 1 : asked->operands[0], err));
  return asked->start_file ? protect_file(asked->start_file, err) : SF_OK;
}

static int perform(const command *chosen, int count, char **words) {
  request asked;
  bool wants_help;
  sf_error err;
  if (read_options(chosen->options, count, words, &asked, &wants_help, &err) != SF_OK ||
      (!wants_help && check_operands(chosen, &asked, &err) != SF_OK)) {
    fprintf(stderr, "shapefuse %s: %s\nTry 'shapefuse %s --help'.\n", chosen->name, err.message,
            chosen->name);
    return MISUSED;
  }
  if (wants_help) return print_help(chosen), 0;
  if (protect_inputs(&asked, &err) == SF_OK && chosen->run(&asked, &err) == SF_OK) return 0;
  fflush(stdout);
  fprintf(stderr, "shapefuse: %s\n", err.message);
  return FAILED;
}

static int dispatch(int count, char **words) {
  if (!count) return print_overview(stderr), MISUSED;
  if (!strcmp(*words, "--version")) return printf("shapefuse %s\n", sf_version()), 0;
  bool wants_help = !strcmp(*words, "--help") || !strcmp(*words, "-h") || !strcmp(*words, "help");
  if (wants_help && count == 1) return print_overview(stdout), 0;
  for (const command *each = commands; each < commands + COUNT(commands); each++) {
    if (strcmp(words[wants_help], each->name) != 0) continue;
    return wants_help ? (print_help(each), 0) : perform(each, count, words);
  }
  fprintf(stderr, "shapefuse: unknown command '%s'\nTry 'shapefuse --help'.\n", words[wants_help]);
  return MISUSED;
}

int main(int count, char **words) {
  int status = dispatch(count - 1, words + 1);
  if (!fflush(stdout) && !ferror(stdout)) return status;
  fprintf(stderr, "shapefuse: cannot write the output: %s\n", strerror(errno));
  return FAILED;
}
