#include "codegen/tiles/text.h"

#include "embedded.h"

#include "base/scalar.h"
#include "runtime/tiles/tiles.h"

enum { MOST_FILES = 8 };

/* The files of each loop's text. */
static const char *const general_files[MOST_FILES] = {sf_embedded_lines_h,
                                                      sf_embedded_general_loop_h};
static const char *const mma_files[MOST_FILES] = {sf_embedded_mma_cuh, sf_embedded_mma_twins_h,
                                                  sf_embedded_mma_params_h,
                                                  sf_embedded_mma_loop_cuh};
static const char *const skinny_files[MOST_FILES] = {sf_embedded_mma_cuh, sf_embedded_mma_twins_h,
                                                     sf_embedded_skinny_operands_cuh,
                                                     sf_embedded_skinny_loop_cuh};
static const char *const wgmma_files[MOST_FILES] = {
    sf_embedded_copy_engine_h,  sf_embedded_wgmma_cuh, sf_embedded_wgmma_twins_h,
    sf_embedded_wgmma_params_h, sf_embedded_lines_h,   sf_embedded_group_table_cuh,
    sf_embedded_wgmma_loop_cuh};
static const char *const unpacking_files[MOST_FILES] = {
    sf_embedded_copy_engine_h,  sf_embedded_wgmma_cuh,          sf_embedded_wgmma_twins_h,
    sf_embedded_wgmma_params_h, sf_embedded_unpacking_params_h, sf_embedded_unpacking_loop_cuh};
#define SF_CPU_FILES sf_embedded_cpu_blocking_h, sf_embedded_cpu_registers_h
static const char *const dots_files[MOST_FILES] = {SF_CPU_FILES, sf_embedded_dots_loop_h};
static const char *const axpy_files[MOST_FILES] = {SF_CPU_FILES, sf_embedded_axpy_loop_h};
static const char *const packed_files[MOST_FILES] = {SF_CPU_FILES, sf_embedded_window_cursor_h,
                                                     sf_embedded_packed_loop_h};
static const char *const stencil_files[MOST_FILES] = {SF_CPU_FILES, sf_embedded_window_cursor_h,
                                                      sf_embedded_stencil_loop_h};

static void define_types(sf_text *text, const sf_tiling *tiling) {
  const char *operand = sf_dtype_short_name(tiling->operand_dtype);
  const char *result = sf_dtype_short_name(tiling->result_dtype);
  const char *right = sf_dtype_short_name(tiling->right_dtype);
  const char *sum = sf_is_narrow_float(tiling->result_dtype) ? "f32" : result;
  sf_text_add(text, "\ntypedef %s sf_operand;\ntypedef %s sf_result;\ntypedef %s sf_sum;\n",
              operand, result, sum);
  sf_text_add(text, "#define SF_OPERAND_%s\n#define SF_RIGHT_%s\n#define SF_RESULT_%s\n", operand,
              right, result);
  if (sf_is_float(tiling->result_dtype))
    sf_text_add(text, "#define SF_MULTIPLY_ADD sf_fma_%s\n", sum);
  else
    sf_text_add(text, "#define SF_MULTIPLY_ADD(a, b, c) sf_add_%s((a) * (b), c)\n", sum);
  const char *const casts[][3] = {{"WIDEN", sum, operand},
                                  {"WIDEN_RIGHT", sum, right},
                                  {"WIDEN_RESULT", sum, result},
                                  {"ROUND", result, sum}};
  for (int i = 0; i < SF_COUNT(casts); i++)
    if (strcmp(casts[i][1], casts[i][2]) == 0)
      sf_text_add(text, "#define SF_%s(x) (x)\n", casts[i][0]);
    else
      sf_text_add(text, "#define SF_%s(x) sf_%s_from_%s(x)\n", casts[i][0], casts[i][1],
                  casts[i][2]);
}

void sf_add_main_loop(sf_text *text, const sf_tiling *tiling, const char *const *names) {
#define SF_FILES(stem) stem##_files,
  static const char *const *const files[] = {SF_MAIN_LOOPS(SF_FILES)};
  const sf_main_loop *loop = sf_main_loop_of(tiling);
  const struct {
    const char *name;
    int value;
  } figures[] = {{"TILE_ROWS", tiling->rows},
                 {"TILE_COLUMNS", tiling->columns},
                 {"TILE_PITCH", tiling->pitch},
                 {"FINISHERS", tiling->finishers},
                 {"PLANES", sf_planes_of(tiling->combination)},
                 {"COMBINATION", tiling->combination},
                 {"HAS_BIAS", tiling->has_bias},
                 {"HAS_SCALES", sf_is_float8(tiling->operand_dtype)},
                 {"GROUPING", tiling->grouping},
                 {"PROLOGUE_PARTS", tiling->prologue_parts},
                 {"PROLOGUE_LANES", tiling->prologue_lanes}};
  define_types(text, tiling);
  for (int i = 0; i < SF_COUNT(figures); i++)
    sf_text_add(text, "#define SF_%s %d\n", figures[i].name, figures[i].value);
  for (int i = 0; i < SF_MAX_KNOBS && loop->knobs[i]; i++)
    sf_text_add(text, "#define SF_%s %d\n", loop->knobs[i], tiling->knobs[i]);
  for (int i = 0; i < loop->entry_count; i++)
    sf_text_add(text, "#define SF_ENTRY_%d %s\n", i, names[i]);
  sf_text_add(text, "%s", sf_embedded_tile_params_h);
  for (int i = 0; i < MOST_FILES && files[tiling->loop][i]; i++)
    sf_text_add(text, "%s", files[tiling->loop][i]);
}
