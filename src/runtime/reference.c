/* reference.c: the interpreter's public entry, here because its default host is a target's. */
#include "device/target.h"
#include "graph/interpret.h"

sf_status sf_interpret(const sf_graph *graph, const sf_host *host, int argument_count,
                       const sf_datum *arguments, sf_datum *results, sf_error *err) {
  return sf_interpret_graph(graph, host ? host : sf_default_host(), argument_count, arguments,
                            results, err);
}
