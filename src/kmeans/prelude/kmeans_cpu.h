/* kmeans_cpu.h: kernels and loads on a CPU, where D is an argument and a team is one thread. */

#define ON_GPU 0
#define LANES 1
#define DIMS ((int)p->dims)
/* Short loops are left whole for the vectoriser. */
#define UNROLL
#define UNROLL_BY_4
#define EVERY _Pragma("GCC unroll 32")
#define exchange_double(value, apart) (value)
#define exchange_integer exchange_double

#define CPU_KERNEL(name, call)                                                                     \
  __attribute__((visibility("default"))) void km_##name(const void *params, i64 first_block,       \
                                                        i64 end_block, void *scratch) {            \
    const km_params own = *(const km_params *)params, *p = &own;                                   \
    i64 end = LESSER(end_block * p->items_per_block, p->items);                                    \
    for (i64 item = first_block * p->items_per_block; item < end; item++) call;                    \
  }

#define EACH_ITEM(name)                                                                            \
  INLINE void name##_item(const km_params *p, i64 item, void *scratch);                            \
  CPU_KERNEL(name, name##_item(p, item, scratch))                                                  \
  INLINE void name##_item(const km_params *p, i64 item, void *scratch)

#define EACH_TEAM(name)                                                                            \
  INLINE void name##_item(const km_params *p, i64 item, int lane);                                 \
  CPU_KERNEL(name, name##_item(p, item, 0))                                                        \
  INLINE void name##_item(const km_params *p, i64 item, int lane)

/* Features past the last are zero. */
INLINE void read_octet(const km_params *p, const element *row, i64 stride, int first, real *out) {
  if (first + 8 <= DIMS) {
    for (int i = 0; i < 8; i++) out[i] = widen(row[(first + i) * stride]);
    return;
  }
  for (int i = 0; i < 8; i++) out[i] = first + i < DIMS ? widen(row[(first + i) * stride]) : 0;
}

#define FEATURE_STRIDE (ALIGNMENT ? 1 : p->feature_stride)

INLINE void read_point(const km_params *p, const element *row, int first, real *out) {
  read_octet(p, row, FEATURE_STRIDE, first, out);
}
INLINE void read_centroid(const km_params *p, const element *row, int first, real *out) {
  read_octet(p, row, 1, first, out);
}
