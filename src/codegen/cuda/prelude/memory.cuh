/* memory.cuh: vectors in memory. They travel as arrays of 32-bit words; `size` is an element's
 * bytes, and `live` has a bit for each lane that counts. Sizes and lanes are always literals. */

#define SF_EACH(count) SF_UNROLL for (int k = 0; k < (count); k++)
#define SF_LANES_BELOW(end, lanes)                                                                 \
  (~sf_ones_from((end) < 0                       ? 0                                               \
                 : sizeof(end) > 4 && (end) > 32 ? 32                                              \
                                                 : (i32)(end)) &                                   \
   ((1 << (lanes)) - 1))

#ifdef SF_EMULATED

#define SF_KEEP_LOOP

SF_INLINE void sf_copy_aligned(void *to, const void *from, const void *aligned, int bytes) {
  if ((u64)aligned % bytes) sf_emulated_fault("a misaligned address");
  __builtin_memcpy(to, from, bytes);
}
SF_INLINE const char *sf_as_computed(const char *p) { return p; }
SF_INLINE void sf_fetch(u32 *w, const void *p, int bytes, b8 is_live) {
  /* What a dead lane holds must never matter. */
  SF_EACH((bytes + 3) / 4) w[k] = is_live ? 0 : 0x7fff7fff;
  if (is_live) sf_copy_aligned(w, p, p, bytes);
}
SF_INLINE void sf_put(void *p, const u32 *w, int bytes) { sf_copy_aligned(p, w, p, bytes); }
SF_INLINE void sf_get_shared(u32 *w, const void *p, int bytes) { sf_copy_aligned(w, p, p, bytes); }
#define sf_put_shared sf_put
#define sf_prefetch(p, is_live) ((void)0)
#define sf_issue_loads() ((void)0)
#define sf_kept_bits(bits) (bits)
#define sf_count_bits __builtin_popcount
#define sf_widen_once_bf16 sf_f32_from_bf16
SF_INLINE i32 sf_ones_from(i32 bit) { return bit < 32 ? ~0U << bit : 0; }

SF_INLINE u32 sf_pick_halves(u32 a, u32 b, b8 is_high) {
  return is_high ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16;
}

SF_INLINE u32 sf_funnel(u32 low, u32 high, u32 bits) {
  return ((u64)high << 32 | low) >> bits % 32;
}

#else

#define SF_KEEP_LOOP _Pragma("unroll 1")

/* The instruction takes any count, so it needs no clamp: see sf_guarded_maximum. */
SF_INLINE i32 sf_ones_from(i32 bit) {
  asm("shl.b32 %0, -1, %0;" : "+r"(bit));
  return bit;
}

/* Keeps the compiler from regrouping the sums that lead to an address. */
SF_INLINE const char *sf_as_computed(const char *p) {
  asm("" : "+l"(p));
  return p;
}

/* Predicated by hand: a branch would keep a thread's loads from being issued together. */
#define SF_FETCH(type, registers, address, is_live, ...)                                           \
  asm("{ .reg .pred p; setp.ne.u32 p, %" #is_live ", 0; @p ld.global.nc." type " " registers       \
      ", [%" #address "]; }"                                                                       \
      : __VA_ARGS__                                                                                \
      : "l"(p), "r"(flag))

/* A load that is not live must leave zeros. If its register is undefined, ptxas takes it to have
 * happened: it relies on the upper bits of a narrow one, and uses it for a live one of the same
 * address. */
SF_INLINE void sf_fetch(u32 *w, const void *p, int bytes, u32 flag) {
  SF_EACH((bytes + 3) / 4) w[k] = 0;
  if (bytes == 1) SF_FETCH("u8", "%0", 1, 2, "+r"(w[0]));
  if (bytes == 2) SF_FETCH("u16", "%0", 1, 2, "+r"(w[0]));
  if (bytes == 4) SF_FETCH("u32", "%0", 1, 2, "+r"(w[0]));
  if (bytes == 8) SF_FETCH("v2.u32", "{%0, %1}", 2, 3, "+r"(w[0]), "+r"(w[1]));
  if (bytes == 16)
    SF_FETCH("v4.u32", "{%0, %1, %2, %3}", 4, 5, "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]));
}

/* This signals no event, but ptxas moves nothing across it. To spare registers, it would otherwise
 * wait for one load before it issues the next. */
SF_INLINE void sf_issue_loads() { asm volatile("pmevent.mask 0;"); }

SF_INLINE void sf_prefetch(const void *p, u32 is_live) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(p),
               "r"(is_live));
}

SF_INLINE void sf_put_shared(void *p, const u32 *w, int bytes) {
  if (bytes == 2) *(u16 *)p = w[0];
  if (bytes == 4) *(u32 *)p = w[0];
  if (bytes == 8) *(uint2 *)p = uint2{w[0], w[1]};
  if (bytes == 16) *(uint4 *)p = uint4{w[0], w[1], w[2], w[3]};
}

/* The compiler would split this, to share code with the stores of a ragged edge. */
SF_INLINE void sf_put(void *p, const u32 *w, int bytes) {
  if (bytes == 8) asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(p), "r"(w[0]), "r"(w[1]));
  if (bytes == 16)
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(p), "r"(w[0]), "r"(w[1]),
                 "r"(w[2]), "r"(w[3]));
  if (bytes < 8) sf_put_shared(p, w, bytes);
}

SF_INLINE void sf_get_shared(u32 *w, const void *p, int bytes) {
  if (bytes == 2) w[0] = *(const u16 *)p;
  if (bytes == 4) w[0] = *(const u32 *)p;
  if (bytes == 8) {
    uint2 all = *(const uint2 *)p;
    w[0] = all.x, w[1] = all.y;
  }
  if (bytes == 16) {
    uint4 all = *(const uint4 *)p;
    w[0] = all.x, w[1] = all.y, w[2] = all.z, w[3] = all.w;
  }
}

/* Otherwise a choice between two of these becomes a choice, and then a widening, in every lane. */
SF_INLINE f32 sf_widen_once_bf16(bf16 x) {
  f32 wide = sf_f32_from_bf16(x);
  asm("" : "+f"(wide));
  return wide;
}

/* Otherwise they are made again from their conditions, wherever they are used. */
SF_INLINE u32 sf_kept_bits(u32 bits) {
  asm("" : "+r"(bits));
  return bits;
}

#define sf_count_bits __popc
#define sf_funnel __funnelshift_r
#define sf_pick_halves(a, b, is_high) __byte_perm(a, b, (is_high) ? 0x7632 : 0x5410)

#endif

#if defined(SF_EMULATED) || __CUDA_ARCH__ < 800
SF_INLINE void sf_stage(void *shared, const void *p) {
  u32 w[4];
  sf_fetch(w, p, 16, 1);
  sf_put_shared(shared, w, 16);
}
SF_INLINE void sf_wait_for_staged(void) {}
#else
SF_INLINE void sf_stage(void *shared, const void *p) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(shared)),
      "l"(p));
}
SF_INLINE void sf_wait_for_staged(void) { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

#define SF_EACH_PIECE(bytes) SF_EACH(((bytes) + 15) / 16)
#define SF_PIECE(bytes) ((bytes) < 16 ? (bytes) : 16)

/* An aligned vector with one live lane lies in mapped memory, so all of it may be read. */
SF_INLINE void sf_load_aligned(u32 *w, const void *p, int size, int lanes, i32 live) {
  SF_EACH_PIECE(size * lanes)
  sf_fetch(w + 4 * k, (const char *)p + 16 * k, SF_PIECE(size * lanes),
           (live >> 16 / size * k & ((1 << 16 / size) - 1)) != 0);
}

/* Reads the aligned 8-byte pieces around the vector, and shifts it out of them. `phase` equals
 * `offset` modulo the lanes; what follows from it is shared by all the vectors of a row. */
SF_INLINE void sf_load_shifted(u32 *w, const char *base, i64 offset, u32 phase, int size, int lanes,
                               i32 live) {
  const u32 skipped = size < 8 ? ((u32)(u64)base + phase * size) % 8 : 0, words = size * lanes / 4;
  const char *p = sf_as_computed(base - skipped) + offset * size;
  u32 around[18] = {0};
  SF_EACH(words / 2 + (size < 8)) {
    const i32 held = ((1 << 8 / size) - 1) << 8 / size * k >> skipped / size;
    /* The first case says nothing new, but folds where all lanes live or die together. */
    sf_fetch(around + 2 * k, p + 8 * k, 8,
             live == (1 << lanes) - 1 ? k < words / 2 || skipped : (live & held) != 0);
  }
  SF_EACH(words + 1) around[k] = skipped & 4 ? around[k + 1] : around[k];
  SF_EACH(words) w[k] = size < 4 ? sf_funnel(around[k], around[k + 1], 8 * skipped) : around[k];
}

SF_INLINE void sf_load_shared(u32 *w, const void *p, int size, int lanes, i32 live) {
  SF_EACH((size * lanes + 3) / 4) w[k] = 0;
  if (live) SF_EACH_PIECE(size * lanes)
  sf_get_shared(w + 4 * k, (const char *)p + 16 * k, SF_PIECE(size * lanes));
}

SF_INLINE void sf_store_aligned(void *p, const u32 *w, int bytes) {
  SF_EACH_PIECE(bytes) sf_put((char *)p + 16 * k, w + 4 * k, SF_PIECE(bytes));
}

SF_INLINE void sf_store_shared(void *p, const u32 *w, int bytes) {
  SF_EACH_PIECE(bytes) sf_put_shared((char *)p + 16 * k, w + 4 * k, SF_PIECE(bytes));
}

/* `U` holds a T's bits. Packing fills words that start as zeros. */
#define SF_ELEMENT(T, U, from_bits, to_bits)                                                       \
  SF_INLINE T sf_unpack_##T(const u32 *w, int k) {                                                 \
    if (sizeof(T) == 8) return from_bits((U)((u64)w[2 * k + 1] << 32 | w[2 * k]));                 \
    return from_bits((U)(w[k * sizeof(T) / 4] >> k * sizeof(T) % 4 * 8));                          \
  }                                                                                                \
  SF_INLINE void sf_pack_in_##T(u32 *w, int k, T value) {                                          \
    w[k * sizeof(T) / 4] |= (u32)(U)to_bits(value) << k * sizeof(T) % 4 * 8;                       \
    if (sizeof(T) == 8) w[2 * k + 1] = (u64)(U)to_bits(value) >> 32;                               \
  }                                                                                                \
  SF_INLINE T sf_read_##T(const T *p, b8 is_live) {                                                \
    u32 w[2];                                                                                      \
    sf_fetch(w, p, sizeof(T), is_live);                                                            \
    return sf_unpack_##T(w, 0);                                                                    \
  }
SF_ELEMENT(b8, u8, , )
SF_ELEMENT(u8, u8, , )
SF_ELEMENT(i8, u8, , )
SF_ELEMENT(i16, u16, , )
SF_ELEMENT(f16, u16, , )
SF_ELEMENT(bf16, u16, , )
SF_ELEMENT(i32, u32, , )
SF_ELEMENT(i64, u64, , )
SF_ELEMENT(f32, u32, sf_f32_bits_u32, sf_u32_bits_f32)
SF_ELEMENT(f64, u64, sf_f64_bits_u64, sf_u64_bits_f64)

SF_INLINE u32 sf_twice(u16 half) { return half * 0x10001U; }
SF_INLINE u32 sf_blend(b8 low, b8 high, u32 a, u32 b) {
  u32 bits = sf_kept_bits((low ? 0xffff : 0) | (high ? 0xffff0000 : 0));
  return (a & bits) | (b & ~bits);
}
/* The same for pair k of a set of lanes, with no predicate. */
SF_INLINE u32 sf_blend_set(u32 set, int k, u32 a, u32 b) {
  u32 bits = (set * 0x8001 >> 2 * k & 0x10001) * 0xffff;
  return (a & bits) | (b & ~bits);
}
SF_INLINE u32 sf_swap_halves(const u32 *pairs, int k, int distance) {
  u32 pair = pairs[k ^ distance / 2];
  return distance % 2 ? pair << 16 | pair >> 16 : pair;
}
SF_INLINE f32 sf_widen_bf16(const u32 *pairs, int k) {
  return k % 2 ? sf_high_bf16(pairs[k / 2]) : sf_low_bf16(pairs[k / 2]);
}
