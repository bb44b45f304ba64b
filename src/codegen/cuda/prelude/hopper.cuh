/* hopper.cuh: messages between the blocks of a cluster, and launches that overlap. */

#if defined(SF_EMULATED) || __CUDA_ARCH__ < 900

SF_INLINE void sf_open_mailboxes(i32 count) { sf_cluster_arrive(); }
#define SF_SEND(T, ...)                                                                            \
  SF_INLINE void sf_send_##T(T *place, T value, i32 block, i32 mailbox) {                          \
    *(T *)sf_cluster_peer(place, block) = value;                                                   \
  }
SF_INLINE void sf_receive(i32 mailbox, i32 bytes, i32 parity) { sf_cluster_barrier(); }
SF_INLINE void sf_await_earlier_launch(void) {}
SF_INLINE void sf_give_way(i64 first_block) {}
SF_INLINE void sf_follow_earlier_launch(i64 first_block) {}
SF_INLINE void sf_outlast_earlier_launch(i64 first_block) {}

#else

/* A mailbox is an mbarrier that counts the bytes that arrive. A cluster's own barrier would also
 * wait for every store to global memory, and empty the L1 cache. */
SF_INLINE u32 sf_shared_address(const void *p) { return (u32)__cvta_generic_to_shared(p); }
SF_INLINE u32 sf_mailbox(i32 number) { return sf_shared_address(SF_SHARED_MEMORY) + 8 * number; }
SF_INLINE b8 sf_is_first_thread() { return !(SF_THREAD_X | SF_THREAD_Y | SF_THREAD_Z); }

/* Where sizes make a cluster of one block, the launch has none, and may send nothing. */
SF_INLINE b8 sf_is_lone_block() {
  u32 blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks == 1;
}

SF_INLINE u32 sf_in_block(u32 address, i32 block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

SF_INLINE void sf_open_mailboxes(i32 count) {
  if (sf_is_first_thread()) {
    SF_EACH(count) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(sf_mailbox(k)));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  sf_cluster_arrive();
}

#define SF_SEND(T, letter)                                                                         \
  SF_INLINE void sf_send_##T(T *place, T value, i32 block, i32 mailbox) {                          \
    if (sf_is_lone_block()) {                                                                      \
      *place = value;                                                                              \
      return;                                                                                      \
    }                                                                                              \
    asm volatile(                                                                                  \
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b%3 [%0], %1, [%2];" ::"r"(         \
            sf_in_block(sf_shared_address(place), block)),                                         \
        letter(value), "r"(sf_in_block(sf_mailbox(mailbox), block)), "n"(8 * sizeof(T))            \
        : "memory");                                                                               \
  }

SF_INLINE void sf_receive(i32 mailbox, i32 bytes, i32 parity) {
  if (sf_is_lone_block()) {
    sf_barrier();
    return;
  }
  if (sf_is_first_thread())
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(sf_mailbox(mailbox)),
        "r"(bytes)
        : "memory");
  for (u32 has_all = 0; !has_all;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 "
                 "%0, 1, 0, p; }"
                 : "=r"(has_all)
                 : "r"(sf_mailbox(mailbox)), "r"(parity)
                 : "memory");
}

SF_INLINE void sf_await_earlier_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

SF_INLINE void sf_give_way(i64 first_block) {
  if (first_block == -2) asm volatile("griddepcontrol.launch_dependents;");
}

/* Comes before a kernel's first access to global memory. It waits for the launch before, unless it
 * is independent of that, and only then lets the next start: so whatever runs beside this kernel
 * finds all earlier work done. The fence empties the L1 cache, as the wait does. -1 and -2 are
 * target.h's SF_RUNS_BESIDE and SF_GIVES_WAY.
 *
 * Both compilers may move a read-only load above a wait, but neither above a loop. */
SF_INLINE void sf_follow_earlier_launch(i64 first_block) {
  i32 sign = first_block >> 32;
  sf_give_way(first_block);
  do
    asm volatile(
        "{ .reg .pred p; setp.eq.s64 p, %1, -1; @p fence.acq_rel.gpu; @!p griddepcontrol.wait; }"
        : "+r"(sign)
        : "l"(first_block)
        : "memory");
  while (sign < -1);
  asm volatile("griddepcontrol.launch_dependents;");
}

/* Comes last, in one thread of the first block or more, so that launches end in their order. */
SF_INLINE void sf_outlast_earlier_launch(i64 first_block) {
  if (first_block == -1 && SF_BLOCK == 0) asm volatile("griddepcontrol.wait;" ::: "memory");
}

#endif

SF_SEND(i32, "r")
SF_SEND(i64, "l")
SF_SEND(f32, "f")
SF_SEND(f64, "d")
