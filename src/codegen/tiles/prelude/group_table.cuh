/* group_table.cuh: laying a grouped matmul's jobs out on the device. */

/* For a whole warp. The groups divide `length`, and a job has `height` rows. */
SF_INLINE void sf_fill_group_table(sf_group_table *table, const sf_tile_groups groups, i32 length,
                                   i32 height) {
  const i32 lane = SF_THREAD_X & 31;
  if (lane == 0) table->starts[0] = table->first_job_rows[0] = 0;
  u32 reached = 0, job_rows = 0;
  SF_KEEP_LOOP
  for (i32 group = lane; group - lane <= groups.count; group += 32) {
    u32 start = reached, end = (u32)sf_group_end(groups, group, reached, length);
    reached = end;
    SF_EACH(5) {
      const u32 other = sf_shuffle_xor_u32(reached, 1 << k);
      if (lane >> k & 1 && other > start) start = other;
      if (other > reached) reached = other;
    }
    if (start > end) end = start;
    u32 total = (end - start + height - 1) / height, with_own = job_rows + total;
    SF_EACH(5) {
      const u32 other = sf_shuffle_xor_u32(total, 1 << k);
      if (lane >> k & 1) with_own += other;
      total += other;
    }
    job_rows += total;
    if (group > groups.count) continue;
    table->starts[group + 1] = end;
    table->first_job_rows[group + 1] = with_own;
  }
}
