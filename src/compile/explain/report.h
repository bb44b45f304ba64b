/* report.h: putting a report together. All but the first run under an SF_RESCUED, and copy the
 * strings that they are given. */
#ifndef SF_REPORT_H
#define SF_REPORT_H

#include "base/machine.h"
#include "graph/graph.h"
#include "shapefuse/explain.h"

/* Empty; NULL when out of memory. Free it with sf_report_destroy, whatever happens later. */
sf_report *sf_report_create(void);

/* Comes first, and adds the nodes, symbols and conditions. `slots` starts with the values of the
 * symbols that the arguments bind. Printing changes the graph's environment, which must live
 * until the report is complete. */
void sf_report_add_graph(sf_report *report, const sf_graph *graph, const sf_machine *machine,
                         const int64_t *slots);

/* `nodes` may be in any order, with repeats, inputs and constants. `unfused` may be NULL. */
void sf_report_add_step(sf_report *report, sf_step_kind kind, int count, const sf_value *nodes,
                        const char *unfused);
/* Says why the last step, which has a matmul, is as it is. */
void sf_report_add_choice(sf_report *report, const char *choice);
/* Adds a launch to the last step. */
void sf_report_add_kernel(sf_report *report, sf_report_kernel kernel);

/* Says that a node is stored with these padded strides. */
void sf_report_add_padding(sf_report *report, sf_value node, const sf_sym *strides);

/* An expression's value in this call, or SF_UNKNOWN if it depends on data. */
int64_t sf_report_value(const sf_report *report, sf_sym size);

#endif
