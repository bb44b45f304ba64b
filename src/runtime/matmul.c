/* matmul.c: chooses between a library and a generated kernel, and lays operands out for the
 * library. Both the kernel and those copies are small programs, compiled like any other. */
#include "runtime/matmul.h"

#include "base/heap.h"
#include "base/process.h"
#include "device/gemm.h"
#include "shapefuse/text.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct helper {
  const sf_machine *machine;
  sf_program *program;
  struct helper *next;
  char text[512];
} helper;

static sf_status compile_helper(helper *made, sf_error *err) {
  sf_graph *graph;
  SF_TRY(sf_graph_parse(made->text, strlen(made->text), NULL, &graph, err));
  sf_options options = sf_default_options(made->machine->device);
  sf_status status = sf_compile(graph, &options, &made->program, err);
  sf_graph_destroy(graph);
  return status;
}

/* Helpers live as long as the process. Two threads may both add one, which is harmless. */
static sf_status find_helper(helper *wanted, const helper **out_helper, sf_error *err) {
  static helper *helpers;
  sf_lock();
  const helper *known = helpers;
  sf_unlock();
  while (known && (known->machine != wanted->machine || strcmp(known->text, wanted->text) != 0))
    known = known->next;
  *out_helper = known;
  if (known) return SF_OK;
  helper *added = sf_heap_alloc(sizeof *added);
  if (!added) return sf_out_of_memory(err);
  *added = *wanted;
  sf_status status = compile_helper(added, err);
  if (status != SF_OK) return free(added), status;
  sf_lock();
  added->next = helpers;
  *out_helper = helpers = added;
  sf_unlock();
  return SF_OK;
}

static sf_status run_helper(const sf_host *host, helper *wanted, int count,
                            const sf_datum *arguments, sf_tensor *out_result, sf_error *err) {
  const helper *found;
  sf_datum result;
  SF_TRY(sf_machine_open(arguments[0].tensor.device, &wanted->machine, err));
  SF_TRY(find_helper(wanted, &found, err));
  sf_host own = *host;
  own.finished = NULL; /* it is told of the outer program's arguments alone */
  SF_TRY(sf_run(found->program, &own, count, arguments, &result, err));
  *out_result = result.tensor;
  return SF_OK;
}

static sf_dtype sum_type(sf_dtype dtype) { return sf_is_half(dtype) ? SF_FLOAT32 : dtype; }

static sf_status by_kernel(const sf_host *host, const sf_tensor *a, const sf_tensor *b,
                           sf_tensor *out_product, sf_error *err) {
  const char *own = sf_dtype_short_name(a->dtype), *wide = sf_dtype_short_name(sum_type(a->dtype));
  helper product = {0};
  snprintf(product.text, sizeof product.text,
           "shapefuse 1\n"
           "input a: %s[batch, m, k]\n"
           "input b: %s[batch, k, n]\n"
           "terms = %s(reshape(a, [batch, m, k, 1])) * %s(reshape(b, [batch, 1, k, n]))\n"
           "output c = %s(sum(terms, 2)) strides [m * n, n, 1]\n",
           own, own, wide, wide, own);
  return run_helper(host, &product, 2, (sf_datum[]){{.tensor = *a}, {.tensor = *b}}, out_product,
                    err);
}

static sf_status copy_as(const sf_host *host, const sf_tensor *x, sf_dtype dtype,
                         sf_tensor *out_copy, sf_error *err) {
  helper copy = {0};
  snprintf(copy.text, sizeof copy.text,
           "shapefuse 1\n"
           "input x: %s[batch, m, n]\n"
           "output y = %s(x) strides [m * n, n, 1]\n",
           sf_dtype_short_name(x->dtype), sf_dtype_short_name(dtype));
  return run_helper(host, &copy, 1, &(sf_datum){.tensor = *x}, out_copy, err);
}

/* False if a library cannot read the tensor where it lies. */
static bool as_matrix(const sf_tensor *x, sf_matrix *out_matrix) {
  for (int inner = 2; inner >= 1; inner--) {
    int outer = 3 - inner;
    *out_matrix =
        (sf_matrix){x->data, inner == 1, x->sizes[outer] == 1 ? x->sizes[inner] : x->strides[outer],
                    x->sizes[0] == 1 ? 0 : x->strides[0]};
    if ((x->sizes[inner] == 1 || x->strides[inner] == 1) && out_matrix->batch_stride >= 0 &&
        out_matrix->leading >= x->sizes[inner] && out_matrix->leading <= INT32_MAX)
      return true;
  }
  return false;
}

/* The tensors that one product has borrowed from the host. */
typedef struct {
  const sf_host *host;
  void *owners[4];
  int count;
} loans;

static sf_status lay_out(loans *held, const sf_tensor *x, sf_dtype dtype, sf_matrix *out_matrix,
                         sf_error *err) {
  if (x->dtype == dtype && as_matrix(x, out_matrix)) return SF_OK;
  sf_tensor copy;
  SF_TRY(copy_as(held->host, x, dtype, &copy, err));
  held->owners[held->count++] = copy.owner;
  as_matrix(&copy, out_matrix);
  return SF_OK;
}

static sf_status borrow(loans *held, sf_tensor *tensor, sf_error *err) {
  SF_TRY(held->host->allocate(held->host->context, tensor, err));
  held->owners[held->count++] = tensor->owner;
  return SF_OK;
}

static sf_status by_library(loans *held, const sf_tensor *a, const sf_tensor *b,
                            sf_tensor *out_product, sf_error *err) {
  bool on_gpu = a->device.kind == SF_DEVICE_CUDA, is_done = true;
  sf_gemm gemm = {.dtype = on_gpu ? a->dtype : sum_type(a->dtype),
                  .batch = a->sizes[0],
                  .m = a->sizes[1],
                  .n = b->sizes[2],
                  .k = a->sizes[2]};
  sf_tensor c = {.dtype = gemm.dtype,
                 .device = a->device,
                 .rank = 3,
                 .sizes = {gemm.batch, gemm.m, gemm.n},
                 .strides = {gemm.m * gemm.n, gemm.n, 1}};
  sf_tensor workspace = {.dtype = SF_UINT8,
                         .device = a->device,
                         .rank = 1,
                         .sizes = {SF_CUBLAS_WORKSPACE_BYTES},
                         .strides = {1}};
  SF_TRY(lay_out(held, a, gemm.dtype, &gemm.a, err));
  SF_TRY(lay_out(held, b, gemm.dtype, &gemm.b, err));
  if (on_gpu) SF_TRY(borrow(held, &workspace, err));
  SF_TRY(borrow(held, &c, err));
  as_matrix(&c, &gemm.c);
  if (on_gpu)
    SF_TRY(sf_cublas_gemm(a->device, held->host->stream, &gemm, workspace.data, &is_done, err));
  else
    sf_cblas_gemm(&gemm);
  if (!is_done) return by_kernel(held->host, a, b, out_product, err);
  if (c.dtype != a->dtype) return copy_as(held->host, &c, a->dtype, out_product, err);
  held->count--;
  *out_product = c;
  return SF_OK;
}

static bool suits_a_library(const sf_tensor *x) {
  for (int axis = 0; axis < 3; axis++)
    if (x->sizes[axis] == 0 || x->sizes[axis] > INT32_MAX) return false;
  return true;
}

sf_status sf_run_matmul(const sf_host *host, const sf_tensor *a, const sf_tensor *b,
                        sf_tensor *out_product, sf_error *err) {
  if (a->rank != 3 || b->rank != 3 || a->dtype != b->dtype || !sf_is_float(a->dtype) ||
      a->sizes[0] != b->sizes[0] || a->sizes[2] != b->sizes[1])
    return sf_fail(err, SF_ERR_INVALID,
                   "a call with token %d multiplies float tensors [batch, m, k] and [batch, k, n]. "
                   "Use matmul, or give the call another token.",
                   SF_TOKEN_MATMUL);
  const char *library;
  SF_TRY((a->device.kind == SF_DEVICE_CUDA ? sf_cublas_open : sf_cblas_open)(&library, err));
  if (!library || !suits_a_library(a) || !suits_a_library(b))
    return by_kernel(host, a, b, out_product, err);
  loans held = {.host = host};
  sf_status status = by_library(&held, a, b, out_product, err);
  while (held.count) host->release(host->context, held.owners[--held.count]);
  return status;
}
