/* kmeans_stage.h: gathers a host point into a window. `value` is the size of the window's elements,
 * or 0 for bfloat16. */

#define CONVERT(type, convert)                                                                     \
  for (int d = 0; d < DIMS; d++)                                                                   \
  ((type *)p->out)[item * DIMS + d] = convert(widen(row[d * p->feature_stride]))

EACH_ITEM(stage) {
  const element *row = point_at(p, 0, item);
  if (p->value == (BFLOAT ? 0 : ELEMENT_BYTES) && p->feature_stride == 1)
    SF_LIBM(memcpy)((element *)p->out + item * DIMS, row, sizeof(element) * DIMS);
  else if (p->value == 0)
    CONVERT(bf16, sf_bf16_from_f32);
  else if (p->value == 2)
    CONVERT(f16, sf_f16_from_f32);
  else if (p->value == 4)
    CONVERT(f32, (f32));
  else
    CONVERT(f64, (f64));
}
