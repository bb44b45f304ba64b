/* text.h: graphs as .sf text. docs/sf-format.md describes the language. */
#ifndef SHAPEFUSE_TEXT_H
#define SHAPEFUSE_TEXT_H

#include "shapefuse/graph.h"

#define SF_MAX_TEXT_BYTES (256 << 20)

/* Builds a graph in a new environment of its own, which sf_graph_env gives. The text need not end
 * in a NUL. An error shows `source` (which may be NULL), the line, the column and a caret. */
SF_API sf_status sf_graph_parse(const char *text, size_t length, const char *source,
                                sf_graph **out_graph, sf_error *err);
/* The same for a file. */
SF_API sf_status sf_graph_load(const char *path, sf_graph **out_graph, sf_error *err);

/* Text that parses to a graph with the same inputs, outputs, bounds, checks and results. The caller
 * frees it with free(). */
SF_API sf_status sf_graph_print(const sf_graph *graph, char **out_text, sf_error *err);

#endif
