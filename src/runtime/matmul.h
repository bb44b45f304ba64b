/* matmul.h: the matrix product for programs that bring none. */
#ifndef SF_MATMUL_H
#define SF_MATMUL_H

#include "shapefuse/program.h"

/* a[batch, m, k] b[batch, k, n], with any strides, as a row-major tensor from the host. */
sf_status sf_run_matmul(const sf_host *host, const sf_tensor *a, const sf_tensor *b,
                        sf_tensor *out_product, sf_error *err);

#endif
