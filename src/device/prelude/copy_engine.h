/* copy_engine.h: arrays that Hopper's copy engine reads. Both the host and kernels compile this. */
#ifndef SF_COPY_ENGINE_H
#define SF_COPY_ENGINE_H

/* It is copied to shared memory in boxes, whose rows are 128 swizzled bytes along axis 0. What lies
 * beyond its edges reads as zero. The address and the strides are multiples of 16. */
typedef struct {
  const char *data;
  long long sizes[3];
  long long stride_bytes[2]; /* of axes 1 and 2; axis 0 is contiguous */
  int element_bytes;         /* 1, 2, or 4 for float32 that is rounded to TF32 on its way */
  int box_rows;              /* along axis 1 */
  /* An array with an `outer_size` has a fourth axis, and boxes that are several planes deep. */
  long long outer_size, outer_stride_bytes;
  int box_planes;
  int is_streamed; /* it is read once, and memory's speed is the bound */
  int is_written;  /* from shared memory, in float32 that is not rounded */
} sf_boxed_array;

/* One of those, in the device's own form. */
typedef struct __attribute__((aligned(64))) {
  unsigned long long words[16];
} sf_tensor_map;

#endif
