/* Loading a bundle where there is a compiler, which can make up for kernels that do not fit. */
#include "codegen/toolchain.h"
#include "compile/compilation.h"
#include "shapefuse/text.h"

sf_status sf_compile_stored(const char *text, const sf_stored_trailer *settings,
                            const sf_machine *machine, sf_program **out_program, sf_error *err) {
  sf_options options = sf_default_options(machine->device);
  options.library = SF_LIBRARY_NONE;
  options.is_deterministic = settings->is_deterministic;
  options.allows_tf32 = settings->allows_tf32;
  sf_graph *graph;
  SF_TRY(sf_graph_parse(text, strlen(text), "the bundle's graph", &graph, err));
  sf_status status = sf_compile_for(graph, &options, machine, out_program, err);
  sf_graph_destroy(graph);
  return status;
}

static sf_status rebuild(const sf_bundle *bundle, const sf_machine *machine,
                         sf_program **out_program, sf_error *err) {
  sf_hasher unused = sf_hasher_start();
  SF_TRY(sf_toolchain_of(machine)->identify(machine, &unused, err));
  return sf_compile_stored(bundle->graph, bundle->trailer, machine, out_program, err);
}

sf_status sf_load(const char *path, const sf_device *device, sf_program **out_program,
                  sf_error *err) {
  return sf_load_bundle(path, device, rebuild, out_program, err);
}
