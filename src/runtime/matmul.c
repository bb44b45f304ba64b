/* matmul.c: a matmul by cuBLASLt or CBLAS, whose operands the compiler has made readable. */
#include "base/heap.h"
#include "device/gemm.h"
#include "runtime/call.h"
#include "shapefuse/memory.h"

#include <stdlib.h>

static int64_t batch_of(const sf_tensor *x) { return x->rank == 3 ? x->sizes[0] : 1; }

static sf_matrix as_matrix(const sf_tensor *x) {
  const int64_t *sizes = x->sizes + x->rank - 2, *strides = x->strides + x->rank - 2;
  bool has_rows = (sizes[1] == 1 || strides[1] == 1) && (sizes[0] == 1 || strides[0] >= sizes[1]);
  int inner = has_rows, outer = !has_rows;
  return (sf_matrix){x->data, !has_rows, sizes[outer] == 1 ? sizes[inner] : strides[outer],
                     batch_of(x) == 1 ? 0 : x->strides[0]};
}

static sf_status clear(const sf_host *host, const sf_tensor *x, int64_t count, sf_error *err) {
  sf_tensor zeros = *x;
  zeros.device = (sf_device){SF_DEVICE_CPU, 0};
  zeros.data = sf_heap_alloc((size_t)count * (size_t)sf_dtype_bytes(x->dtype));
  sf_status status = zeros.data ? sf_copy(x, &zeros, host->stream, err) : sf_out_of_memory(err);
  free(zeros.data);
  return status;
}

static sf_status on_gpu(const sf_host *host, sf_device device, const sf_gemm *gemm, sf_error *err) {
  sf_tensor workspace = {.dtype = SF_UINT8,
                         .device = device,
                         .rank = 1,
                         .sizes = {SF_CUBLAS_WORKSPACE_BYTES},
                         .strides = {1}};
  SF_TRY(host->allocate(host->context, &workspace, err));
  sf_status status = sf_cublas_gemm(device, host->stream, gemm, workspace.data, err);
  host->release(host->context, workspace.owner);
  return status;
}

static sf_status multiply(const sf_host *host, const sf_tensor *a, const sf_tensor *b,
                          const sf_tensor *c, sf_error *err) {
  sf_gemm gemm = {.dtype = a->dtype,
                  .result_dtype = c->dtype,
                  .batch = batch_of(c),
                  .m = c->sizes[c->rank - 2],
                  .n = c->sizes[c->rank - 1],
                  .k = a->sizes[a->rank - 1],
                  .a = as_matrix(a),
                  .b = as_matrix(b),
                  .c = as_matrix(c)};
  if (!gemm.batch || !gemm.m || !gemm.n) return SF_OK;
  if (!gemm.k) return clear(host, c, gemm.batch * gemm.m * gemm.n, err);
  if ((gemm.batch | gemm.m | gemm.n | gemm.k | gemm.a.leading | gemm.b.leading) > INT32_MAX)
    return sf_fail(err, SF_ERR_LIMIT,
                   "a matmul has a size or stride of 2^31 or more, which its library cannot take. "
                   "Compile with SF_LIBRARY_NONE.");
  if (c->device.kind == SF_DEVICE_CUDA) return on_gpu(host, c->device, &gemm, err);
  sf_cblas_gemm(&gemm);
  return SF_OK;
}

sf_status sf_run_matmul(const sf_host *host, const sf_tensor *a, const sf_tensor *b,
                        sf_tensor *result, sf_error *err) {
  const char *library;
  SF_TRY(sf_gemm_open(result->device, &library, err));
  if (!library)
    return sf_fail(err, SF_ERR_TOOLCHAIN,
                   "the program was compiled for a matmul library, and none is found. Install one, "
                   "or compile with SF_LIBRARY_NONE.");
  SF_TRY(host->allocate(host->context, result, err));
  sf_status status = multiply(host, a, b, result, err);
  if (status != SF_OK) host->release(host->context, result->owner);
  return status;
}
