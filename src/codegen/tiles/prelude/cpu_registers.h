/* cpu_registers.h: what the CPU's main loops share. An sf_register holds SF_WIDTH sums, whatever
 * the lanes of the epilogue's vectors. */

#if SF_PROLOGUE_PARTS
#define SF_RUN (SF_PROLOGUE_PARTS * SF_PROLOGUE_LANES)
#endif
#if !SF_WIDTH /* that of the prologue */
#undef SF_WIDTH
#define SF_WIDTH SF_PROLOGUE_LANES
#endif
#ifdef SF_OPERAND_f64
#define SF_SUM_BYTES 8
typedef i64 sf_lane_number;
#else
#define SF_SUM_BYTES 4
typedef i32 sf_lane_number;
#endif
#define SF_REGISTER_BYTES (SF_WIDTH * SF_SUM_BYTES)
#define SF_PRODUCTS (SF_COMBINATION == SF_SUMMED ? 2 : 1)
#define SF_CACHE_LINE 64
#ifdef __clang__ /* given a number, it unrolls before inlining has made the count a constant */
#define SF_UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define SF_UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#endif

typedef sf_sum sf_register __attribute__((vector_size(SF_REGISTER_BYTES)));
typedef sf_register sf_unaligned __attribute__((aligned(1)));

typedef struct {
  sf_tile_shape shape;
  sf_cpu_blocking blocking;
  sf_finish_params finish;
#if SF_PROLOGUE_PARTS
  sf_unpack_params unpack[SF_PLANES];
#endif
} sf_cpu_params;

#if SF_WIDTH == 2
#define SF_FOR_LANES(f, x) f(0, x), f(1, x)
#elif SF_WIDTH == 4
#define SF_FOR_LANES(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#elif SF_WIDTH == 8
#define SF_FOR_LANES(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#else
#define SF_FOR_LANES(f, x)                                                                         \
  f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x), f(8, x), f(9, x),        \
      f(10, x), f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#endif

/* Lane k is lane `source(k, x)` of a and b laid end to end. */
#ifdef __clang__
#define SF_SHUFFLE(a, b, source, x) __builtin_shufflevector(a, b, SF_FOR_LANES(source, x))
#else
typedef sf_lane_number sf_lane_numbers __attribute__((vector_size(SF_REGISTER_BYTES)));
#define SF_SHUFFLE(a, b, source, x)                                                                \
  __builtin_shuffle(a, b, (sf_lane_numbers){SF_FOR_LANES(source, x)})
#endif

/* Lanes are interleaved within 16 bytes and exchanged between them, as the instructions do it. */
#define SF_NEAR (16 / SF_SUM_BYTES)
#define SF_LOW(k, d)                                                                               \
  (d < SF_NEAR ? k / SF_NEAR * SF_NEAR + k % SF_NEAR / 2 + k % 2 * SF_WIDTH                        \
   : k & d     ? k - d + SF_WIDTH                                                                  \
               : k)
#define SF_HIGH(k, d) (SF_LOW(k, d) + (d < SF_NEAR ? SF_NEAR / 2 : d))

#define SF_REPEATED(k, x) x
SF_INLINE sf_register sf_broadcast(sf_sum x) { return (sf_register){SF_FOR_LANES(SF_REPEATED, x)}; }

SF_INLINE sf_register sf_multiply_add(sf_register a, sf_register b, sf_register c) {
#if SF_X86 >= SF_REGISTER_BYTES && SF_SUM_BYTES == 4
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#elif SF_X86 >= SF_REGISTER_BYTES
  __asm__("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#elif defined(__aarch64__) && SF_SUM_BYTES == 4
  __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
#elif defined(__aarch64__) && SF_WIDTH == 2
  __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
#else
  c += a * b;
#endif
  return c;
}

SF_INLINE sf_register sf_load_operands(const sf_operand *from) {
#if defined(SF_OPERAND_f32) || defined(SF_OPERAND_f64)
  return *(const sf_unaligned *)from;
#else
  typedef u16 halves __attribute__((vector_size(SF_WIDTH * 2), aligned(1)));
  typedef u32 words __attribute__((vector_size(SF_REGISTER_BYTES)));
  const halves *given = (const halves *)from;
  words wide;
#if SF_X86 >= SF_REGISTER_BYTES && defined(SF_OPERAND_f16)
  __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*given));
#elif SF_X86 >= SF_REGISTER_BYTES
  __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*given));
  wide <<= 16;
#elif defined(SF_OPERAND_bf16)
  wide = SF_CONVERT(*given, words) << 16;
#elif defined(__aarch64__)
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(*given));
#else
  for (int k = 0; k < SF_WIDTH; k++) wide[k] = sf_u32_bits_f32(SF_WIDEN((*given)[k]));
#endif
  return (sf_register)wide;
#endif
}

SF_INLINE i64 sf_least(i64 a, i64 b) { return a < b ? a : b; }
SF_INLINE i64 sf_parts_of(i64 whole, i64 part) { return (whole + part - 1) / part; }

SF_INLINE const sf_operand *sf_element(const sf_tile_operand *x, i64 batch, i64 line, i64 depth) {
  return (const sf_operand *)x->data + batch * x->batch_stride + line * x->line_stride +
         depth * x->depth_stride;
}

#if SF_PROLOGUE_PARTS
typedef sf_sum sf_part __attribute__((vector_size(SF_LANES * SF_SUM_BYTES), aligned(1)));

/* Runs the next statement with `segment` and `run` set for each run in a step of the depth. */
#define SF_EACH_RUN(p, plane, first, count)                                                        \
  for (i64 length = p->blocking.segment_runs[plane],                                               \
           segment = first ? first / SF_RUN / length : 0, run = first / SF_RUN - segment * length, \
           end = run + count / SF_RUN;                                                             \
       end > 0; segment++, run = 0, end -= length)                                                 \
    for (const i64 stop = sf_least(end, length); run < stop; run++)

SF_INLINE void sf_unpack_sums(const sf_unpack_params *from, i64 column, i64 segment, i64 run,
                              sf_part *to) {
  sf_operand __attribute__((vector_size(SF_LANES * sizeof(sf_operand)))) parts[SF_PROLOGUE_PARTS];
  sf_unpack_run(from, column, segment, run, parts);
  SF_UNROLLED (part, SF_PROLOGUE_PARTS)
#if defined(SF_OPERAND_bf16)
    to[part] = sf_vf32_from_vbf16(parts[part]);
#elif defined(SF_OPERAND_f16)
    to[part] = sf_vf32_from_vf16(parts[part]);
#else
    to[part] = parts[part];
#endif
}

/* Unpacks SF_OWN_COLUMNS columns into lines `pitch` apart. Each run stays in its parts. */
SF_OUTLINE void sf_unpack_lines(const sf_cpu_params *restrict p, int plane, i64 column, i64 first,
                                i64 count, sf_sum *restrict to, i64 pitch) {
  const sf_unpack_params from = p->unpack[plane];
  const i64 last = p->shape.columns - 1, shift = p->shape.products[plane].first_column;
  SF_EACH_RUN (p, plane, first, count) {
    SF_UNROLLED (j, SF_OWN_COLUMNS)
      sf_unpack_sums(&from, shift + sf_least(column + j, last), segment, run,
                     (sf_part *)(to + j * pitch));
    to += SF_RUN;
  }
}

/* Where the left operand's element must lie to meet its weight. */
SF_INLINE u64 sf_place_of(u64 k) {
  return k / SF_RUN * SF_RUN + k % SF_PROLOGUE_PARTS * SF_PROLOGUE_LANES +
         k % SF_RUN / SF_PROLOGUE_PARTS;
}
#else
SF_INLINE u64 sf_place_of(u64 k) { return k; }
#endif

/* A thread's scratch starts with the tile in sums, which are then narrowed in place. */
#define SF_PLANE_SIZE (SF_TILE_ROWS * SF_TILE_PITCH)

SF_INLINE void sf_round_and_finish(const sf_cpu_params *p, i64 number, i64 rows, char *scratch) {
#if defined(SF_RESULT_bf16) || defined(SF_RESULT_f16)
  for (int plane = 0; plane < SF_PLANES; plane++)
    for (i64 i = plane * SF_PLANE_SIZE; i < plane * SF_PLANE_SIZE + rows * SF_TILE_PITCH;
         i += SF_LANES) {
      const vf32 sums = sf_load_vf32((f32 *)scratch + i);
#ifdef SF_RESULT_bf16
      sf_store_vbf16((bf16 *)scratch + i, sf_vbf16_from_vf32(sums));
#else
      sf_store_vf16((f16 *)scratch + i, sf_vf16_from_vf32(sums));
#endif
    }
#endif
  (void)rows;
  sf_finish_tile(&p->finish, number, 0, scratch);
}

SF_INLINE sf_sum sf_bias_of(const sf_cpu_params *p, int plane, i64 column) {
  if (!(SF_HAS_BIAS >> plane & 1) || column >= p->shape.columns) return 0;
  return SF_WIDEN_RESULT(((const sf_result *)p->shape.products[plane].bias)[column]);
}
