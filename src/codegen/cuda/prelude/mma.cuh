/* mma.cuh: what feeds mma.sync, and its form for TF32. A place is an offset in shared memory. */
#ifndef SF_EMULATED

SF_INLINE u32 sf_shared_address(u32 place) {
  return (u32)__cvta_generic_to_shared(SF_SHARED_MEMORY) + place;
}

/* Reads `bytes`, from 0 to 16, and fills the piece with zeros. */
SF_INLINE void sf_copy_piece(u32 place, const char *from, i32 bytes) {
  asm volatile(
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(sf_shared_address(place)),
      "l"(from), "r"(bytes));
}

SF_INLINE void sf_end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
#define SF_AWAIT_COPIES(pending_groups)                                                            \
  asm volatile("cp.async.wait_group %0;" ::"n"(pending_groups) : "memory")

#define SF_LOAD_MATRICES(form)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"          \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])                                    \
               : "r"(sf_shared_address(place)))

/* Four matrices of 8 by 8 halves. Each lane gives the place of one row. */
SF_INLINE void sf_load_matrices(u32 *w, u32 place, b8 transposes) {
  if (transposes)
    SF_LOAD_MATRICES(".trans");
  else
    SF_LOAD_MATRICES("");
}

SF_INLINE u32 sf_round_to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(sf_f32_bits_u32(bits)));
  return bits;
}

SF_INLINE void sf_mma_tf32(f32 *sums, const u32 *a, const u32 *b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, "
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#endif
