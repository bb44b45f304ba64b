/* The first half of the pipeline, run once for a graph: simplify, plan, assemble. The second half
 * is in variant.c. */
#include "runtime/program.h"

#include "compile/inspect.h"
#include "device/gemm.h"
#include "fuse/libraries.h"
#include "fuse/long_scans.h"
#include "fuse/ordered_scatters.h"

#include <stdlib.h>

sf_options sf_default_options(sf_device device) {
  return (sf_options){.device = device, .padding = sf_default_padding()};
}

/* The program's own copy of a user's schedule, and the values in it that name graph nodes. */
static sf_status copy_schedule(sf_program *program, sf_sched *sched, sf_blueprint **out_blueprint,
                               sf_followed *out_followed, sf_error *err) {
  sf_blueprint *all = *out_blueprint = SF_NEW(&program->arena, sf_blueprint, 1);
  sf_catch_up(sched);
  SF_TRY(sf_resolve(sched, &program->arena, all, err));
  out_followed->values = SF_NEW(&program->arena, sf_value *, all->tensors.count);
  for (; out_followed->count < all->tensors.count; out_followed->count++)
    out_followed->values[out_followed->count] = &sf_tensor_of(all, out_followed->count)->value;
  return SF_OK;
}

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
  *out_choice = (sf_library_choice){options->library, options->device.kind == SF_DEVICE_CUDA,
                                    is_scheduled ? NULL : &options->padding};
  if (options->library != SF_LIBRARY_SYSTEM) return SF_OK;
  bool multiplies = false;
  const char *file = NULL;
  SF_TRY(sf_each_product(graph, note_product, &multiplies, err));
  if (multiplies) SF_TRY(sf_gemm_open(options->device, &file, err));
  if (!file) out_choice->library = SF_LIBRARY_NONE;
  return SF_OK;
}

static sf_status plan_and_assemble(sf_program *program, const sf_graph *graph, sf_sched *sched,
                                   bool may_update_early, sf_error *err) {
  sf_blueprint *blueprint = NULL;
  sf_library_choice choice;
  SF_TRY(choose_library(graph, &program->options, sched, &choice, err));
  sf_followed followed = {.lower_product = sf_lower_product, .context = &choice};
  if (sched) SF_TRY(copy_schedule(program, sched, &blueprint, &followed, err));
  if (!sched && program->machine->is_cuda)
    followed.recast =
        program->options.is_deterministic ? recast_deterministically : sf_split_long_scan;
  SF_TRY(sf_graph_simplified(graph, followed, &program->graph, err));
  SF_TRY(sf_inspect_graph(program->graph, err));
  SF_TRY(sf_plan_graph(&program->arena, program->graph, &program->options.padding, may_update_early,
                       blueprint, &program->plan, err));
  SF_TRY(sf_inspect_plan(&program->arena, program->graph, &program->plan, err));
  for (int i = 0; i < program->plan.steps.count; i++) {
    const sf_group *group = program->plan.steps.items[i].group;
    if (group && group->kernel.directions)
      SF_TRY(sf_state_assumptions(&program->arena, program->machine, &group->kernel, err));
  }
  return sf_assemble(program, err);
}

static sf_status compile_into(sf_program *program, const sf_graph *graph, sf_sched *sched,
                              bool may_update_early, sf_error *err) {
  SF_TRY(sf_machine_open(program->options.device, &program->machine, err));
  sf_status status;
  SF_RESCUED(status, plan_and_assemble(program, graph, sched, may_update_early, err),
             sf_out_of_memory(err));
  return status;
}

static sf_status compile(const sf_graph *graph, sf_sched *sched, sf_options options,
                         bool may_update_early, sf_program **out_program, sf_error *err) {
  sf_program *program = sf_heap_alloc(sizeof *program);
  if (!program) return sf_out_of_memory(err);
  program->options = options;
  sf_status status = compile_into(program, graph, sched, may_update_early, err);
  if (status == SF_OK && program->plan.assumes_disjoint_inputs)
    status = compile(graph, sched, options, false, &program->careful, err);
  if (status == SF_OK)
    *out_program = program;
  else
    sf_program_destroy(program);
  return status;
}

sf_status sf_compile(const sf_graph *graph, const sf_options *options, sf_program **out_program,
                     sf_error *err) {
  if (!graph || !out_program)
    return sf_fail(err, SF_ERR_INVALID,
                   "sf_compile got NULL. Pass a graph, and a place for the program.");
  *out_program = NULL;
  SF_TRY(sf_graph_usable(graph, err));
  return compile(graph, NULL,
                 options ? *options : sf_default_options((sf_device){SF_DEVICE_CPU, 0}), true,
                 out_program, err);
}

/* A user's stages may run in any order, so none of them may overwrite an input. */
sf_status sf_compile_scheduled(sf_sched *sched, const sf_options *options, sf_program **out_program,
                               sf_error *err) {
  if (!sched || !out_program)
    return sf_fail(err, SF_ERR_INVALID,
                   "sf_compile_scheduled got NULL. Pass a schedule, and a place for the program.");
  *out_program = NULL;
  return compile(sched->graph, sched,
                 options ? *options : sf_default_options((sf_device){SF_DEVICE_CPU, 0}), false,
                 out_program, err);
}

void sf_program_destroy(sf_program *program) {
  if (!program) return;
  sf_program_destroy(program->careful);
  for (int i = 0; i < program->families.count; i++) sf_free_variants(program->families.items[i]);
  sf_arena_free(&program->arena);
  if (program->graph) sf_graph_destroy(program->graph);
  free(program);
}
