/* bundle.h: a program and its weights in one file, which libshapefuse_rt runs with no compiler.
 *
 * A bundle holds machine code. Trust it as you would a shared library. */
#ifndef SHAPEFUSE_BUNDLE_H
#define SHAPEFUSE_BUNDLE_H

#include "shapefuse/program.h"

/* The value of the tensor input with this name: on any device, with no negative stride. One that
 * the graph updates is state, and this is its first value. */
typedef struct {
  const char *name;
  sf_tensor tensor;
} sf_weight;

/* A graph and its weights. The cases of a bundle take the same arguments and give the same results,
 * and a call runs the first whose guards its arguments meet. Weights that describe the same memory
 * are stored once, and as state they are shared. */
typedef struct {
  const sf_graph *graph;
  int weight_count;
  const sf_weight *weights;
} sf_case;

/* Zeros are the defaults. */
typedef struct {
  int target_count;           /* 0 for this machine's `device` */
  const char *const *targets; /* such as "x86-64-v3" or "sm_90", which need not be present */
  sf_device device;
  bool is_deterministic, allows_tf32; /* as in sf_options */
  const char *notes;                  /* any text, for whoever loads the bundle */
  size_t size;
} sf_export_options;

/* Writes the cases, and for each target the kernels that serve every size. The file is
 * replaced whole or not at all. `options` may be NULL. Not in libshapefuse_rt. */
SF_API sf_status sf_export(int case_count, const sf_case *cases, const sf_export_options *options,
                           const char *path, sf_error *err);

/* A program for sf_run, whose arguments are the inputs that are not weights, in their order. With a
 * NULL `device`, it runs on the first GPU if the bundle has kernels for that, and else on the CPU.
 *
 * Where the kernels are another release's or for another model of the device, libshapefuse builds
 * again from the graph, and libshapefuse_rt fails. */
SF_API sf_status sf_load(const char *path, const sf_device *device, sf_program **out_program,
                         sf_error *err);

typedef struct {
  const char *name;
  int position; /* among the graph's inputs */
  bool is_updated;
} sf_bundle_argument;

/* It lives as long as its program. */
typedef struct {
  const char *graph; /* the first case's, as .sf text */
  const char *notes;
  const char *target; /* whose kernels run; NULL if they are built again */
  sf_device device;
  int argument_count, result_count;
  const sf_bundle_argument *arguments;
  bool has_state; /* then it must not run on two threads at once */
} sf_bundle_info;

/* NULL unless the program is from sf_load. */
SF_API const sf_bundle_info *sf_describe_bundle(const sf_program *program);

/* Gives a loaded program's state its first values again, after the stream's earlier work. */
SF_API sf_status sf_reset_state(sf_program *program, void *stream, sf_error *err);

/* Whether the file starts as a bundle does. It may still be damaged. */
SF_API bool sf_is_bundle(const char *path);

#endif
