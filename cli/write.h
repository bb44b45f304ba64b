/* write.h: tensors as .npy and CSV. */
#ifndef CLI_WRITE_H
#define CLI_WRITE_H

#include "shapefuse/core.h"

#include <stdio.h>

/* For a row-major tensor on the CPU that is not bfloat16. A failure shows in the stream. */
void write_npy(FILE *to, const sf_tensor *tensor);
/* The same for int32, float32 or float64 of rank 1 or 2. */
void write_csv(FILE *to, const sf_tensor *tensor);

#endif
