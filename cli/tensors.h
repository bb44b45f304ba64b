/* tensors.h: moving and converting the tensors that the commands hold.
 *
 * A tensor's `owner` is NULL while it lies in a loaded file. Each function that replaces a tensor
 * releases the old one, and leaves a tensor that sf_release accepts even when it fails. */
#ifndef CLI_TENSORS_H
#define CLI_TENSORS_H

#include "read/fail.h"
#include "shapefuse/shapefuse.h"

int64_t element_count(const sf_tensor *tensor);
/* An element of float16, float32 or float64 on the CPU, `offset` elements from the first. */
double real_at(const sf_tensor *tensor, int64_t offset);
/* Such as "float32[3, 4]". Valid until the next call. */
const char *type_text(const sf_tensor *tensor);

/* The least size that rounds to infinity in a float type. */
double overflow_threshold(sf_dtype dtype);
/* Fails unless `dtype` holds every element of a tensor on the CPU. A float type may round. */
sf_status check_fit(const sf_tensor *tensor, sf_dtype dtype, sf_error *err);

void set_row_major(sf_tensor *tensor);
/* Gives the tensor this dtype and these strides, or with NULL row-major ones, where it is. */
sf_status convert(sf_tensor *tensor, sf_dtype dtype, const int64_t *strides, sf_error *err);
/* Makes it row-major, on the device. */
sf_status move_to(sf_tensor *tensor, sf_device device, sf_error *err);
/* Makes it ready for write_npy: bfloat16, which NumPy lacks, becomes float32. */
sf_status prepare_to_save(sf_tensor *tensor, sf_error *err);

#endif
