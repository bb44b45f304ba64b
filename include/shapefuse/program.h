/* program.h: compiling a graph and running it. */
#ifndef SHAPEFUSE_PROGRAM_H
#define SHAPEFUSE_PROGRAM_H

#include "shapefuse/padding.h"
#include "shapefuse/products.h"

#include <string.h>

/* One argument or result. */
typedef struct {
  enum { SF_DATUM_TENSOR, SF_DATUM_INTEGER, SF_DATUM_REAL } kind;
  sf_scalar scalar;
  sf_tensor tensor;
} sf_datum;

/* What a run borrows from the program that embeds it. A tensor that `allocate`, `view`, `call` or
 * `product` fills in is given to `release` once, or else returned to the caller as a result. */
typedef struct {
  void *context;
  void *stream; /* the CUstream for all work; NULL is the default stream */

  /* Sets `data` and `owner`; the other fields are given. Memory is aligned to 16 bytes or more.
   * A GPU may read on to the next multiple of 16 bytes. */
  sf_status (*allocate)(void *context, sf_tensor *tensor, sf_error *err);
  void (*release)(void *context, void *owner);
  /* Sets `view->owner` to a handle that shares the memory of `base` and keeps it alive. */
  sf_status (*view)(void *context, const sf_tensor *base, sf_tensor *view, sf_error *err);
  /* Runs an sf_call. An operand's `owner` is that of the tensor it is a window on. Results arrive
   * described, with -1 for what is not yet known, and must leave with those sizes and strides. */
  sf_status (*call)(void *context, int64_t token, int operand_count, const sf_tensor *operands,
                    int size_count, const int64_t *sizes, int result_count, sf_tensor *results,
                    sf_error *err);
  /* Optional: called with true before slow work that needs no callback, and with false after. */
  void (*blocking)(void *context, bool starting);
  /* Optional: the run is done with this tensor argument, and no result is a view of it. */
  void (*finished)(void *context, int argument);
  /* Computes a product, for SF_LIBRARY_HOST. The tensors are those of its filled slots, in order,
   * and are as for `call`. */
  sf_status (*product)(void *context, const sf_product *product, const sf_tensor *operands,
                       sf_tensor *results, sf_error *err);
  size_t size;
} sf_host;

typedef struct {
  sf_device device;
  sf_padding padding;
  bool is_deterministic; /* a GPU's scatters give the same bits in every run, at a cost */
  bool allows_tf32;      /* a generated float32 matmul may round its operands to 11 bits */
  sf_library library;    /* what computes the products for which no generated kernel is faster */
  size_t size;
} sf_options;

/* The defaults for a device. */
static inline sf_options sf_default_options(sf_device device) {
  sf_options options;
  memset(&options, 0, sizeof options);
  options.device = device;
  options.padding = sf_default_padding();
  options.size = sizeof options;
  return options;
}

/* A program owns copies of all it needs, and may run on many threads at once. */
typedef struct sf_program sf_program;

/* Plans the graph. No kernel is built until a run needs it. */
SF_API sf_status sf_compile(const sf_graph *graph, const sf_options *options,
                            sf_program **out_program, sf_error *err);
SF_API void sf_program_destroy(sf_program *program);
/* Builds the variants that the bounds and checks allow, so that no later run builds anything. A run
 * that fits none of them, as with an unusual layout or alignment, takes a slower general one. */
SF_API sf_status sf_precompile(sf_program *program, sf_error *err);

/* `results` has room for every output. With a NULL `host`, tensors come from the library's own
 * allocator and go back through sf_release. A failed run returns no results and leaks nothing. */
SF_API sf_status sf_run(sf_program *program, const sf_host *host, int argument_count,
                        const sf_datum *arguments, sf_datum *results, sf_error *err);
SF_API void sf_release(sf_tensor *tensor);
/* Frees what every program has recorded of its launches on a GPU. Later runs record again. */
SF_API void sf_release_records(void);

/* The same on the reference interpreter: one primitive at a time, on the CPU, slowly. It
 * leaves products to a host that has a `product` function. */
SF_API sf_status sf_interpret(const sf_graph *graph, const sf_host *host, int argument_count,
                              const sf_datum *arguments, sf_datum *results, sf_error *err);

#endif
