/* kmeans_gpu.cuh: kernels, lanes and loads on a GPU, or on its emulator. */

#define ON_GPU 1
#define LANES 32
#define THREAD (SF_THREAD_X & 1023) /* so that the compiler divides it by shifting */
#define sync_block sf_barrier
#define UNROLL SF_UNROLL
#ifdef SF_EMULATED
#define UNROLL_BY_4
#define NO_UNROLL
#define ASSUME(fact)
#else
#define UNROLL_BY_4 _Pragma("unroll 4")
#define NO_UNROLL _Pragma("unroll 1")
#define ASSUME __builtin_assume
#endif

#define EACH_BLOCK(name, threads, blocks)                                                          \
  INLINE void name##_block(const km_params *p, i64 block);                                         \
  SF_KERNEL(threads, blocks) void km_##name(const km_params p, const i64 first_block) {            \
    name##_block(&p, first_block + SF_BLOCK);                                                      \
  }                                                                                                \
  INLINE void name##_block(const km_params *p, i64 block)

#define EACH_ITEM(name)                                                                            \
  INLINE void name##_item(const km_params *p, i64 item);                                           \
  EACH_BLOCK(name, KM_THREADS, 1) {                                                                \
    i64 item = block * KM_THREADS + THREAD;                                                        \
    if (item < p->items) name##_item(p, item);                                                     \
  }                                                                                                \
  INLINE void name##_item(const km_params *p, i64 item)

#define EACH_TEAM(name)                                                                            \
  INLINE void name##_item(const km_params *p, i64 item, int lane);                                 \
  EACH_BLOCK(name, KM_THREADS, 1) {                                                                \
    i64 item = block * (KM_THREADS / 32) + THREAD / 32;                                            \
    if (item < p->items) name##_item(p, item, THREAD % 32);                                        \
  }                                                                                                \
  INLINE void name##_item(const km_params *p, i64 item, int lane)

/* Values from the lane whose number differs by `apart`, bit for bit. */
INLINE u32 exchange_word(u32 value, int apart) { return (u32)SF_SHUFFLE_XOR(value, apart); }
INLINE i64 exchange_integer(i64 value, int apart) { return (i64)SF_SHUFFLE_XOR((u64)value, apart); }
INLINE double exchange_double(double value, int apart) {
  return double_of(exchange_integer(bits_of(value), apart));
}
INLINE real exchange(real value, int apart) {
  if (sizeof(real) == 8) return (real)exchange_double(value, apart);
  return sf_f32_bits_u32(exchange_word(sf_u32_bits_f32((float)value), apart));
}

/* A pair is two 16-bit values in a word: bfloat16 for such data, and otherwise float16. */
INLINE float pair_at(u32 pair, int which) {
  u16 half = (u16)(which ? pair >> 16 : pair);
  return BFLOAT ? sf_f32_from_bf16(half) : sf_f32_from_f16(half);
}

/* Eight neighbouring features, as stored. */
typedef union __attribute__((aligned(16))) {
  u32 words[2 * ELEMENT_BYTES];
  element elements[8];
} octet;

INLINE real octet_at(const octet *values, int i) {
  return ELEMENT_BYTES == 2 ? pair_at(values->words[i / 2], i % 2) : widen(values->elements[i]);
}

typedef struct __attribute__((aligned(16))) {
  u32 words[4];
} four_words;
typedef struct __attribute__((aligned(8))) {
  u32 words[2];
} two_words;

/* `alignment` divides every row's address and length in bytes; 0 allows any stride. Features past
 * the last are zero. */
INLINE octet load_octet(const element *row, i64 stride, int first, int alignment) {
  octet out = {{0}};
  ASSUME(__isGlobal(row));
  if (alignment == 0) {
    UNROLL
    for (int i = 0; i < 8; i++)
      if (first + i < DIMS) out.elements[i] = row[(first + i) * stride];
    return out;
  }
  UNROLL
  for (int word = 0; word < 2 * ELEMENT_BYTES; word += alignment / 4) {
    const u32 *from = (const u32 *)(row + first) + word;
    if (first + word * 4 / ELEMENT_BYTES >= DIMS) continue;
    if (alignment == 16) {
      four_words piece = *(const four_words *)from;
      UNROLL
      for (int i = 0; i < 4; i++) out.words[word + i] = piece.words[i];
    } else if (alignment == 8) {
      two_words piece = *(const two_words *)from;
      UNROLL
      for (int i = 0; i < 2; i++) out.words[word + i] = piece.words[i];
    } else {
      out.words[word] = *from;
    }
  }
  return out;
}

INLINE octet load_point(const km_params *p, const element *row, int first) {
  return load_octet(row, p->feature_stride, first, ALIGNMENT);
}
INLINE octet load_centroid(const element *row, int first) {
  return load_octet(row, 1, first, CENTROID_ALIGNMENT);
}

INLINE void read_point(const km_params *p, const element *row, int first, real *out) {
  octet values = load_point(p, row, first);
  UNROLL
  for (int i = 0; i < 8; i++) out[i] = octet_at(&values, i);
}
INLINE void read_centroid(const km_params *p, const element *row, int first, real *out) {
  octet values = load_centroid(row, first);
  UNROLL
  for (int i = 0; i < 8; i++) out[i] = octet_at(&values, i);
}
