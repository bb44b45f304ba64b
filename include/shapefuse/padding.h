/* padding.h: rounding strides up, so that every row starts aligned. */
#ifndef SHAPEFUSE_PADDING_H
#define SHAPEFUSE_PADDING_H

#include "shapefuse/sym.h"

typedef enum {
  SF_PAD_DYNAMIC_NEVER,
  SF_PAD_DYNAMIC_ALWAYS, /* symbolic strides round up whatever the threshold */
  SF_PAD_DYNAMIC_AUTO    /* the threshold applies to each call's real strides */
} sf_pad_dynamic;

typedef struct {
  bool comprehensive_padding;
  int64_t padding_alignment_bytes;
  int64_t padding_stride_threshold; /* in elements */
  sf_pad_dynamic pad_dynamic_shapes;
  bool pad_outputs;
  bool pad_channels_last;
  bool pad_all_matmuls; /* extends odd matmuls of any dtype and device, not only 16-bit ones on a
                           GPU */
} sf_padding;

/* Inductor's defaults: on, 128 bytes, above 1024 elements, and the rest off. */
SF_API sf_padding sf_default_padding(void);

/* The layout's padded strides, or its own if nothing rounds up. The order of the axes is kept, and
 * so is a stride of 0. `pad_outputs` plays no part. `out_strides` may be `strides`. */
SF_API sf_status sf_padded_strides(sf_env *env, const sf_padding *padding, int rank,
                                   const sf_sym *sizes, const sf_sym *strides, int itemsize,
                                   sf_sym *out_strides, sf_error *err);

#endif
