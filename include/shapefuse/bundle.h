/* bundle.h: a program and its weights in one file, which libshapefuse_rt runs with no compiler.
 *
 * A bundle holds machine code. Trust it as you would a shared library. */
#ifndef SHAPEFUSE_BUNDLE_H
#define SHAPEFUSE_BUNDLE_H

#include "shapefuse/program.h"

/* The value of the tensor input with this name: row-major, on any device. */
typedef struct {
  const char *name;
  sf_tensor tensor;
} sf_weight;

/* Builds the program's variants as sf_precompile does, and writes them with its image and these
 * weights. The file is replaced whole or not at all. */
SF_API sf_status sf_export(sf_program *program, int weight_count, const sf_weight *weights,
                           const char *path, sf_error *err);

/* A program for sf_run, whose arguments are the inputs that are not weights, in their order. With a
 * NULL `device`, it runs on the first of the kind that it was compiled for. */
SF_API sf_status sf_load(const char *path, const sf_device *device, sf_program **out_program,
                         sf_error *err);

#endif
