#include "detours.h"

#include "runtime/generated.h"

#include <stdio.h>

static loop_uses *counts;

void count_loops(loop_uses *where) { counts = where; }

void print_loops(const loop_uses *uses) {
#define LOOP_NAME(stem) #stem,
  static const char *const names[] = {SF_MAIN_LOOPS(LOOP_NAME)};
  static const char *const kinds[USE_KINDS] = {"calls",  "with an epilogue", "reduced",
                                               "paired", "summed",           "with a prologue"};
  for (int is_cuda = 0; is_cuda <= 1; is_cuda++)
    for (int loop = 0; loop < SF_COUNT(names); loop++) {
      const atomic_llong *own = uses->calls[is_cuda][loop];
      if (!*own) continue;
      printf("main loop %s, on a %s:", names[loop], is_cuda ? "GPU" : "CPU");
      for (int kind = 0; kind < USE_KINDS; kind++)
        printf(" %lld %s%s", (long long)own[kind], kinds[kind], kind + 1 < USE_KINDS ? "," : "\n");
    }
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
sf_status __real_sf_run_generated(const sf_running *run, int number, sf_matmul_choice *choice,
                                  sf_error *err);

sf_status __wrap_sf_run_generated(const sf_running *run, int number, sf_matmul_choice *choice,
                                  sf_error *err) {
  /* NOLINTEND(bugprone-reserved-identifier) */
  const sf_tiling *tiling = &choice->class.tiling;
  const bool is_so[USE_KINDS] = {true,
                                 choice->steps > run->image->steps.items[number].prologue_count + 1,
                                 choice->geometry.kernel->reduces,
                                 tiling->combination == SF_PAIRED,
                                 tiling->combination == SF_SUMMED,
                                 tiling->prologue_parts};
  for (int kind = 0; counts && kind < USE_KINDS; kind++)
    counts->calls[run->program->machine->is_cuda][tiling->loop][kind] += is_so[kind];
  return __real_sf_run_generated(run, number, choice, err);
}
