/* Asking the main loops in turn. */
#include "runtime/tiles/tiles.h"

#include "base/process.h"
#include "runtime/tiles/wgmma.h"

#define SF_LOOP(stem) &sf_##stem##_loop,
static const sf_main_loop *const loops[] = {SF_MAIN_LOOPS(SF_LOOP)};

const sf_main_loop *sf_main_loop_of(const sf_tiling *tiling) { return loops[tiling->loop]; }

sf_status sf_allowed_loops(uint32_t *out_loops, sf_error *err) {
  const char *setting = sf_setting("SHAPEFUSE_MAIN_LOOPS");
  *out_loops = setting ? 0 : ~0U;
  for (const char *at = setting; at && *at && strcmp(setting, "none") != 0;) {
    size_t length = strcspn(at, ",");
    int loop = 0;
    while (loop < SF_COUNT(loops) &&
           (strlen(loops[loop]->name) != length || strncmp(loops[loop]->name, at, length) != 0))
      loop++;
#define SF_LOOP_NAME(stem) " " #stem
    if (loop == SF_COUNT(loops))
      return sf_fail(
          err, SF_ERR_INVALID,
          "SHAPEFUSE_MAIN_LOOPS is '%s'. Set it to none, or to some of these with commas "
          "between:%s.",
          setting, SF_MAIN_LOOPS(SF_LOOP_NAME));
    *out_loops |= 1U << loop;
    at += length + (at[length] == ',');
  }
  return SF_OK;
}

bool sf_may_use_wgmma(const sf_machine *machine, uint32_t allowed) {
  int loop = 0;
  while (loops[loop] != &sf_wgmma_loop) loop++;
  return sf_wgmma_runs_on(machine) && allowed >> loop & 1;
}

double sf_choose_tiling(const sf_tile_problem *problem, uint32_t allowed, sf_tiling *out_tiling) {
  for (int loop = 0; loop < SF_COUNT(loops); loop++) {
    if (!(allowed >> loop & 1) && loop < SF_COUNT(loops) - 1) continue;
    if (problem->prologue_parts && !loops[loop]->takes_prologues) continue;
    if (problem->has_windows && !loops[loop]->takes_windows) continue;
    if (sf_dtype_bytes(problem->operand_dtype) == 1 && !loops[loop]->takes_bytes) continue;
    if (problem->grouping && !loops[loop]->takes_groups) continue;
    *out_tiling = (sf_tiling){.loop = (uint8_t)loop,
                              .combination = (uint8_t)problem->combination,
                              .operand_dtype = (uint8_t)problem->operand_dtype,
                              .result_dtype = (uint8_t)problem->result_dtype,
                              .right_dtype = (uint8_t)problem->right_dtype,
                              .grouping = (uint8_t)problem->grouping,
                              .has_bias = (uint8_t)problem->has_bias,
                              .prologue_parts = (uint8_t)problem->prologue_parts,
                              .prologue_lanes = (uint8_t)problem->prologue_lanes};
    double time = loops[loop]->choose(problem, out_tiling);
    if (time > 0) return time;
  }
  return 0;
}
