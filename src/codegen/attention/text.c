#include "codegen/attention/text.h"

#include "embedded.h"

#include "codegen/prelude.h"

static void define_figures(sf_text *text, const sf_score *score, const sf_tiling *tiling,
                           const char *const *names) {
#define SF_KNOB_NAME(name) #name,
  static const char *const knobs[] = {SF_ATTENTION_KNOBS(SF_KNOB_NAME)};
  static const char *const entries[] = {"ATTEND", "SUMMARISE", "MERGE"};
  const char *type = sf_dtype_short_name(tiling->operand_dtype);
  int axes = 0;
  for (int i = 0; i < score->summary_count; i++)
    axes |= score->terms[score->summaries[i]].axes << SF_SCORE_RANK * i;
  sf_text_add(text, "\ntypedef %s sf_operand;\n#define SF_OPERAND %s\n", type, type);
  if (sf_is_half(tiling->operand_dtype))
    sf_text_add(text,
                "#define SF_WIDEN sf_f32_from_%s\n#define SF_ROUND sf_%s_from_f32\n"
                "#define SF_PACK_PAIR sf_pack_%s\n",
                type, type, type);
  sf_text_add(text,
              "#define SF_ROWS %d\n#define SF_KEYS %d\n#define SF_SUMMARIES %d\n"
              "#define SF_SUMMARY_AXES %d\n#define SF_BLIND_GIVES_NAN %d\n#define SF_HAS_FAINT "
              "%d\n#define SF_IS_PAGED %d\n#define SF_HAS_SINK %d\n#define SF_KEEPS_SOME %d\n",
              tiling->rows, tiling->columns, score->summary_count, axes, score->blind_gives_nan,
              score->clear != score->live, score->is_paged, score->sink != 0, score->kept != 0);
  for (int i = 0; i < SF_COUNT(knobs); i++)
    sf_text_add(text, "#define SF_%s %d\n", knobs[i], tiling->knobs[i]);
  for (int i = 0; i < sf_attention_entries(tiling); i++)
    sf_text_add(text, "#define SF_%s %s\n", entries[i], names[i]);
}

const char *sf_attention_source(sf_arena *arena, const sf_machine *machine, const sf_score *score,
                                const sf_class *class, const char *const *names,
                                size_t *out_prelude_length) {
  static const char *const loops[] = {
      [SF_ATTEND_GENERALLY] = sf_embedded_attention_general_cuh,
      [SF_ATTEND_BY_WGMMA] = sf_embedded_attention_wgmma_cuh,
      [SF_ATTEND_IN_CLUSTERS] = sf_embedded_attention_decoding_cuh,
      [SF_ATTEND_ON_CPU] = sf_embedded_attention_cpu_h,
      [SF_ATTEND_BACK_BY_MMA] = sf_embedded_attention_backward_mma_cuh,
      [SF_ATTEND_BACK_BY_WGMMA] = sf_embedded_attention_backward_wgmma_cuh};
  sf_text text = {.arena = arena};
  if (machine->is_cuda) {
    sf_add_cuda_prelude(&text);
    sf_text_add(&text, "%s%s%s%s%s%s", sf_embedded_memory_cuh, sf_embedded_hopper_cuh,
                sf_embedded_copy_engine_h, sf_embedded_wgmma_cuh, sf_embedded_wgmma_twins_h,
                sf_embedded_attention_units_cuh);
    if (score->gradient_count) sf_text_add(&text, "%s", sf_embedded_attention_backward_units_cuh);
    if (class->tiling.loop == SF_ATTEND_BACK_BY_MMA || class->tiling.loop == SF_ATTEND_IN_CLUSTERS)
      sf_text_add(&text, "%s%s%s#define SF_MMA_STEP sf_mma_%s\n", sf_embedded_fragments_cuh,
                  sf_embedded_mma_cuh, sf_embedded_mma_twins_h,
                  sf_dtype_short_name(class->tiling.operand_dtype));
  } else {
    sf_add_cpu_prelude(&text, class->lanes);
    sf_text_add(&text, "#define SF_UNROLL\n");
  }
  sf_text_add(&text, "%s%s", sf_embedded_attention_params_h, sf_embedded_attention_bounds_h);
  if (!machine->is_cuda || score->gradient_count)
    sf_text_add(&text, "%s", sf_embedded_attention_training_h);
  *out_prelude_length = text.length;
  define_figures(&text, score, &class->tiling, names);
  sf_text_add(&text, "#define SF_IS_ON_GPU %d\n", machine->is_cuda);
  if (!machine->is_cuda) sf_text_add(&text, "\n%s", sf_embedded_attention_lines_h);
  sf_add_score_functions(&text, score, class, machine->is_cuda);
  bool is_forward = !score->gradient_count;
  sf_text_add(&text, "\n%s\n", sf_embedded_attention_tiles_h);
  if (!machine->is_cuda)
    sf_text_add(&text, "%s%s", sf_embedded_attention_cpu_rows_h,
                is_forward ? sf_embedded_attention_cpu_decoding_h
                           : sf_embedded_attention_cpu_backward_h);
  if (machine->is_cuda && !is_forward)
    sf_text_add(&text, "%s", sf_embedded_attention_backward_plan_cuh);
  if (machine->is_cuda && is_forward) sf_text_add(&text, "%s\n", sf_embedded_attention_one_row_cuh);
  if (class->tiling.loop == SF_ATTEND_BY_WGMMA || class->tiling.loop == SF_ATTEND_IN_CLUSTERS)
    sf_text_add(&text, "%s\n", sf_embedded_attention_merging_cuh);
  if (class->tiling.loop == SF_ATTEND_BY_WGMMA)
    sf_text_add(&text, "%s\n%s\n%s\n%s\n", sf_embedded_attention_stages_cuh,
                sf_embedded_attention_producer_cuh, sf_embedded_attention_results_cuh,
                sf_embedded_attention_consumer_cuh);
  if (machine->is_cuda || is_forward) sf_text_add(&text, "%s", loops[class->tiling.loop]);
  return text.chars;
}
