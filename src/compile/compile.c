/* The first half of the pipeline, run once for a graph: simplify, plan, assemble. The second half
 * is in variant.c. */
#include "compile/compilation.h"

#include "compile/by_hand.h"
#include "compile/inspect.h"
#include "compile/variant.h"
#include "device/gemm.h"
#include "fuse/attention.h"
#include "fuse/epilogues.h"
#include "fuse/libraries.h"
#include "fuse/long_scans.h"
#include "fuse/ordered_scatters.h"
#include "graph/logits.h"
#include "runtime/tiles/tiles.h"

#include <stdlib.h>

typedef struct {
  const sf_graph *graph;
  sf_sched *sched; /* a user's, or NULL */
  sf_options options;
  const sf_machine *machine;
} request;

static sf_value recast_deterministically(sf_graph *graph, sf_value value) {
  return sf_order_scatter(graph, sf_split_long_scan(graph, value));
}

static void note_product(void *found, const sf_product *product, const char *name, int rank) {
  (void)name, (void)rank;
  *(bool *)found |= product->op != SF_OP_CONVOLUTION && product->op != SF_OP_CONVOLUTION_BACKWARD;
}

/* The system's library is looked for only if the graph multiplies matrices. A user's schedule names
 * values by their sizes, so none of its matmuls is extended. */
static sf_status choose_library(const sf_graph *graph, const sf_options *options, bool is_scheduled,
                                sf_library_choice *out_choice, sf_error *err) {
  *out_choice = (sf_library_choice){.library = options->library,
                                    .is_on_gpu = options->device.kind == SF_DEVICE_CUDA,
                                    .expands_matmuls = is_scheduled,
                                    .padding = is_scheduled ? NULL : &options->padding};
  if (options->library != SF_LIBRARY_SYSTEM) return SF_OK;
  bool multiplies = false;
  const char *file = NULL;
  SF_TRY(sf_each_product(graph, note_product, &multiplies, err));
  if (multiplies) SF_TRY(sf_gemm_open(options->device, &file, err));
  if (!file) out_choice->library = SF_LIBRARY_NONE;
  return SF_OK;
}

static sf_status plan_and_assemble(sf_compilation *self, const request *asked,
                                   bool may_update_early, sf_error *err) {
  const sf_graph *graph = asked->graph;
  sf_sched *sched = asked->sched;
  sf_library_choice choice;
  sf_followed followed = {.lower_product = sf_lower_product, .context = &choice};
  if (sched) SF_TRY(sf_prepare_tensors(sched, &followed, err));
  bool schedules_tensors = followed.count;
  SF_TRY(choose_library(graph, &asked->options, schedules_tensors, &choice, err));
  SF_TRY(sf_allowed_loops(&self->image.main_loops, err));
  choice.generates_odd_rows = !sched && sf_may_use_wgmma(asked->machine, self->image.main_loops);
  choice.machine = asked->machine;
  if (!sched) followed.fuse_product = sf_fuse_attention;
  if (!schedules_tensors && asked->machine->is_cuda)
    followed.recast =
        asked->options.is_deterministic ? recast_deterministically : sf_split_long_scan;
  if (!sched) SF_TRY(sf_chunk_logits(&self->arena, graph, &self->chunked, err));
  if (self->chunked) graph = self->chunked;
  if (!sched)
    SF_TRY(sf_fuse_backward_regions(&self->arena, asked->machine, graph, &self->fused, err));
  SF_TRY(sf_graph_simplified(self->fused ? self->fused : graph, followed, &self->graph, err));
  SF_TRY(sf_inspect_graph(self->graph, err));
  sf_plan_options planning = {&asked->options.padding, may_update_early, schedules_tensors,
                              .favours_epilogues = choice.generates_odd_rows};
  SF_TRY(sf_plan_graph(&self->arena, self->graph, planning, &self->plan, err));
  sf_plan_epilogues(&self->arena, self->graph, asked->machine, !sched, &self->plan);
  SF_TRY(sf_inspect_plan(&self->arena, self->graph, &self->plan, err));
  if (sched)
    SF_TRY(sf_attach_schedules(&self->arena, sched, asked->machine, self->graph->env, &self->plan,
                               err));
  self->image.allows_tf32 = asked->options.allows_tf32;
  return sf_assemble(self, err);
}

static sf_status make_image(const request *asked, bool may_update_early, sf_image **out_image,
                            sf_error *err) {
  sf_compilation *self = sf_heap_alloc(sizeof *self);
  if (!self) return sf_out_of_memory(err);
  *out_image = &self->image;
  sf_status status;
  SF_RESCUED(status, plan_and_assemble(self, asked, may_update_early, err), sf_out_of_memory(err));
  if (status != SF_OK || !self->plan.assumes_disjoint_inputs) return status;
  return make_image(asked, false, &self->image.careful, err);
}

static void destroy(sf_program *program) {
  for (sf_image *image = program->image, *next = NULL; image; image = next) {
    sf_compilation *self = (sf_compilation *)image;
    next = image->careful;
    for (int i = 0; i < image->families.count; i++) sf_free_variants(&image->families.items[i]);
    sf_arena_free(&self->arena);
    sf_graph_destroy(self->graph);
    sf_graph_destroy(self->chunked);
    sf_graph_destroy(self->fused);
    free(self);
  }
  free(program);
}

/* A user's stages may run in any order, so none of them may overwrite an input. */
static sf_status compile(const sf_graph *graph, sf_sched *sched, const sf_options *options,
                         const sf_machine *machine, sf_program **out_program, sf_error *err) {
  request asked = {graph, sched,
                   options ? *options : sf_default_options((sf_device){SF_DEVICE_CPU, 0}), machine};
  SF_TRY(SF_CHECK_SIZE(sf_options, &asked.options, err));
  if (!machine) SF_TRY(sf_machine_open(asked.options.device, &asked.machine, err));
  sf_program *program = sf_heap_alloc(sizeof *program);
  if (!program) return sf_out_of_memory(err);
  *program =
      (sf_program){.machine = asked.machine, .add_variants = sf_add_variants, .destroy = destroy};
  sf_status status = make_image(&asked, !sched, &program->image, err);
  if (status == SF_OK)
    *out_program = program;
  else
    destroy(program);
  return status;
}

sf_status sf_compile(const sf_graph *graph, const sf_options *options, sf_program **out_program,
                     sf_error *err) {
  if (!graph || !out_program)
    return sf_fail(err, SF_ERR_INVALID,
                   "sf_compile got NULL. Pass a graph, and a place for the program.");
  *out_program = NULL;
  SF_TRY(sf_graph_usable(graph, err));
  return compile(graph, NULL, options, NULL, out_program, err);
}

sf_status sf_compile_for(const sf_graph *graph, const sf_options *options,
                         const sf_machine *machine, sf_program **out_program, sf_error *err) {
  return compile(graph, NULL, options, machine, out_program, err);
}

sf_status sf_compile_scheduled(sf_sched *sched, const sf_options *options, sf_program **out_program,
                               sf_error *err) {
  if (!sched || !out_program)
    return sf_fail(err, SF_ERR_INVALID,
                   "sf_compile_scheduled got NULL. Pass a schedule, and a place for the program.");
  *out_program = NULL;
  return compile(sf_scheduled_graph(sched), sched, options, NULL, out_program, err);
}

sf_status sf_require_compiled(const sf_program *program, const char *who, sf_error *err) {
  if (!program) return sf_fail(err, SF_ERR_INVALID, "%s got NULL. Pass a program.", who);
  if (!sf_describe_bundle(program)) return SF_OK;
  return sf_fail(err, SF_ERR_INVALID,
                 "%s needs a program from sf_compile: one from sf_load has only its image.", who);
}
