/* attention_general.cuh: attention at any width and strides. A warp takes 256 columns of a row. */

SF_KERNEL(128, 1)
void SF_ATTEND(const SF_GRID_CONSTANT sf_attention_call call, const i64 first_block) {
  const sf_attention_call *p = &call;
  const i32 parts = sf_maximum_i32(p->value_width + 255, 256) / 256;
  const i64 warp = (first_block + SF_BLOCK) * 4 + SF_THREAD_X / 32, row = warp / parts;
  const i32 query = row % p->queries, head = row / p->queries % p->heads;
  const i32 batch = row / p->queries / p->heads;
  if (batch < p->batch) sf_attend_to_row(p, batch, head, query, warp % parts * 256, 8);
}
