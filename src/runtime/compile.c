/* The first half of the pipeline, run once for a graph: simplify, plan, assemble. The second half
 * is in variant.c. */
#include "runtime/program.h"

#include <stdlib.h>

sf_options sf_default_options(sf_device device) {
  return (sf_options){.device = device, .padding = sf_default_padding()};
}

static sf_status plan_and_assemble(sf_program *program, bool may_update_early, sf_error *err) {
  SF_TRY(sf_plan_graph(&program->arena, program->graph, &program->options.padding, may_update_early,
                       &program->plan, err));
  return sf_assemble(program, err);
}

static sf_status compile_into(sf_program *program, const sf_graph *graph, bool may_update_early,
                              sf_error *err) {
  SF_TRY(sf_machine_open(program->options.device, &program->machine, err));
  SF_TRY(sf_graph_simplified(graph, &program->graph, err));
  sf_status status;
  SF_RESCUED(status, plan_and_assemble(program, may_update_early, err), sf_out_of_memory(err));
  return status;
}

static sf_status compile(const sf_graph *graph, sf_options options, bool may_update_early,
                         sf_program **out_program, sf_error *err) {
  sf_program *program = sf_heap_alloc(sizeof *program);
  if (!program) return sf_out_of_memory(err);
  program->options = options;
  sf_status status = compile_into(program, graph, may_update_early, err);
  if (status == SF_OK && program->plan.assumes_disjoint_inputs)
    status = compile(graph, options, false, &program->careful, err);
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
  return compile(graph, options ? *options : sf_default_options((sf_device){SF_DEVICE_CPU, 0}),
                 true, out_program, err);
}

void sf_program_destroy(sf_program *program) {
  if (!program) return;
  sf_program_destroy(program->careful);
  for (int i = 0; i < program->families.count; i++) sf_free_variants(program->families.items[i]);
  sf_arena_free(&program->arena);
  if (program->graph) sf_graph_destroy(program->graph);
  free(program);
}
