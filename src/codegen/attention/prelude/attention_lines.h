/* attention_lines.h: the arithmetic of attention on a CPU. Vectors run along a tile's rows, so keys
 * and values are read one number at a time, wherever they lie, and a softmax never crosses lanes.
 */

#define SF_VECTORS (SF_ROWS / SF_LANES)
#define LINES (SF_VECTORS > 1 ? 6 : 8) /* whose sums are in registers together */
#ifdef __clang__ /* given a number, it unrolls before inlining has made the count a constant */
#define EACH(i, count) _Pragma("clang loop unroll(full)") for (i32 i = 0; i < (count); i++)
#else
#define EACH(i, count) _Pragma("GCC unroll 16") for (i32 i = 0; i < (count); i++)
#endif

/* One number for each row. */
typedef struct {
  vf32 parts[SF_VECTORS];
} line;

/* One vector of a tile's rows. */
typedef struct {
  vi32 head, query;
  vf32 top, total, row_sum;
  i32 batch;
} sf_rows;

/* A run of keys. Each pointer is to those rows' part of its first line. */
typedef struct {
  i32 first, count;
  const vf32 *products, *second_products, *weights;
} sf_keys;

typedef void sf_keys_function(const sf_attention_call *p, const sf_rows *rows, sf_keys keys,
                              vf32 *to);

typedef struct {
  const f32 *data;
  i64 line_stride, depth_stride;
} factors;

/* Rows to prefetch. Spread through the multiplications, they cost nothing. */
typedef struct {
  i32 done, count, bytes;
  const char *rows[4 * SF_ROWS];
} lookahead;

SF_INLINE void prefetch_some(lookahead *ahead) {
  for (const i32 end = sf_minimum_i32(ahead->done + 4, ahead->count); ahead->done < end;
       ahead->done++)
    for (i32 at = 0; at < ahead->bytes; at += 64)
      __builtin_prefetch(ahead->rows[ahead->done] + at, 0, 2);
}

SF_INLINE void multiply_some(const i32 most, line *to, i32 count, factors from, const line *lines,
                             i32 depth, const line *rescales) {
  vf32 sums[LINES][SF_VECTORS];
  const f32 *starts[LINES];
  EACH(j, most) starts[j] = from.data + sf_minimum_i32(j, count - 1) * from.line_stride;
  EACH(j, most) EACH(v, SF_VECTORS) sums[j][v] = SF_F32(0);
  _Pragma("GCC unroll 2") for (i64 i = 0, at = 0; i < depth; i++, at += from.depth_stride) {
    vf32 own[SF_VECTORS];
    EACH(v, SF_VECTORS) own[v] = lines[i].parts[v];
    EACH(j, most) {
      const vf32 factor = SF_F32(starts[j][at]);
      EACH(v, SF_VECTORS) sums[j][v] = sf_fma_vf32(factor, own[v], sums[j][v]);
    }
  }
  if (rescales) EACH(j, most)
  if (j < count)
    EACH(v, SF_VECTORS) sums[j][v] = sf_fma_vf32(to[j].parts[v], rescales->parts[v], sums[j][v]);
  EACH(j, most) if (j < count) EACH(v, SF_VECTORS) to[j].parts[v] = sums[j][v];
}

/* to[j] = rescales * to[j] + the sum over i of from[j, i] * lines[i], or without `rescales` only
 * that sum. */
SF_OUTLINE void multiply(line *to, i32 count, factors from, const line *lines, i32 depth,
                         const line *rescales, lookahead *ahead) {
  for (; count >= LINES; count -= LINES, to += LINES, from.data += LINES * from.line_stride) {
    prefetch_some(ahead);
    multiply_some(LINES, to, LINES, from, lines, depth, rescales);
  }
  for (; count > 0; count -= 4, to += 4, from.data += 4 * from.line_stride)
    multiply_some(4, to, count, from, lines, depth, rescales);
}

/* e^below, for that at most 0. Weights that would be subnormal are slow to multiply, and become 0.
 */
SF_INLINE vf32 weight_of(vf32 below) {
  const vb8 vanishes = below < -87.0f;
  const sf_exp_parts e = sf_split_exp(sf_zero_where(vanishes, below));
  const vf32 scale = sf_zero_where(vanishes, (vf32)((vu32)e.shifted << 23));
  return SF_STEP(SF_STEP(e.p, e.r, 1), e.r, 1) * scale;
}

/* A NaN may pass this by, and shows in the total of the weights. */
SF_INLINE vf32 raised_top(vf32 top, const vf32 *scores, i32 count) {
  vf32 tops[4] = {top, top, top, top};
  for (i32 i = 0; i < count; i += 4) EACH(j, 4) {
      const vf32 score = scores[sf_minimum_i32(i + j, count - 1) * SF_VECTORS];
      tops[j] = sf_above_vf32(score, tops[j]);
    }
  return sf_above_vf32(sf_above_vf32(tops[0], tops[1]), sf_above_vf32(tops[2], tops[3]));
}

SF_INLINE vf32 sum_of(const vf32 *terms, i32 count) {
  vf32 sums[8] = {0};
  i32 i = 0;
  for (; i + 8 <= count; i += 8) EACH(j, 8) sums[j] += terms[(i + j) * SF_VECTORS];
  EACH(j, 7) if (i + j < count) sums[j] += terms[(i + j) * SF_VECTORS];
  EACH(j, 4) sums[j] += sums[j + 4];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* Turns scores into weights, and gives their total. */
SF_INLINE vf32 weigh_below(vf32 base, vf32 *scores, i32 count) {
  for (i32 i = 0; i < count; i++) scores[i * SF_VECTORS] = weight_of(scores[i * SF_VECTORS] - base);
  return sum_of(scores, count);
}

SF_INLINE void transpose(vf32 *square) {
  EACH(step, __builtin_ctz(SF_LANES)) EACH(i, SF_LANES) {
    const i32 distance = 1 << step;
    const vb8 is_late = (sf_lane_numbers_vi32() & distance) != 0;
    if (i & distance) continue;
    const vf32 early = square[i], late = square[i + distance];
    const vf32 traded = sf_swap_lanes_vf32(sf_select_vf32(is_late, early, late), distance);
    square[i] = sf_select_vf32(is_late, traded, early);
    square[i + distance] = sf_select_vf32(is_late, late, traded);
  }
}

/* Each row of the tile has `width` numbers, `stride` apart. */
SF_OUTLINE void load_lines(line *to, i32 width, f32 *const *rows, i64 stride) {
  i64 i = 0;
  for (; stride == 1 && i + SF_LANES <= width; i += SF_LANES)
    for (i32 v = 0; v < SF_VECTORS; v++) {
      vf32 square[SF_LANES];
      EACH(k, SF_LANES) square[k] = sf_load_vf32(rows[v * SF_LANES + k] + i);
      transpose(square);
      EACH(k, SF_LANES) to[i + k].parts[v] = square[k];
    }
  for (; i < width; i++)
    for (i32 row = 0; row < SF_ROWS; row++) ((f32 *)&to[i])[row] = rows[row][i * stride];
}

/* Rows that repeat one are written again with the same numbers. */
SF_OUTLINE void store_lines(const line *from, i32 width, f32 *const *rows, i64 stride) {
  i64 i = 0;
  for (; stride == 1 && i + SF_LANES <= width; i += SF_LANES)
    for (i32 v = 0; v < SF_VECTORS; v++) {
      vf32 square[SF_LANES];
      EACH(k, SF_LANES) square[k] = from[i + k].parts[v];
      transpose(square);
      EACH(k, SF_LANES) sf_store_vf32(rows[v * SF_LANES + k] + i, square[k]);
    }
  for (; i < width; i++)
    for (i32 row = 0; row < SF_ROWS; row++) rows[row][i * stride] = ((const f32 *)&from[i])[row];
}

/* out[i] = random_bits(seed, starts + first + i), with room for 12 too many. The rows may start at
 * different words of Philox's blocks of four. */
SF_OUTLINE void sf_random_keys(u64 seed, const vi64 *starts, i32 first, i32 count, vu32 *out) {
  const vu64 counters = (vu64)*starts + (u64)first;
  const vu32 low = SF_CONVERT(counters >> 2, vu32), high = SF_CONVERT(counters >> 34, vu32);
  const vu32 word = SF_CONVERT(counters, vu32);
  for (u32 block = 0; 4 * block < count + 3; block += 2) {
    vu32 words[2][4] = {0};
    EACH(i, 2) words[i][0] = low + (block + i), words[i][1] = high + (vu32)(words[i][0] < low) % 2;
    EACH(round, 10) EACH(i, 2) {
      vu32 *own = words[i], a = own[0], c = own[2];
      own[0] = sf_high_product_vu32(c, 0xcd9e8d57) ^ own[1] ^ ((u32)seed + round * 0x9e3779b9);
      own[2] =
          sf_high_product_vu32(a, 0xd2511f53) ^ own[3] ^ ((u32)(seed >> 32) + round * 0xbb67ae85);
      own[1] = c * 0xcd9e8d57, own[3] = a * 0xd2511f53;
    }
    EACH(i, 8) out[4 * block + i] = words[i / 4][i % 4];
  }
  for (i32 step = 1; step <= 2; step++) {
    const vb8 moves = (word & step) != 0;
    for (i32 i = 0; sf_any(moves) && i < count + 4 - 2 * step; i++)
      out[i] ^= (out[i] ^ out[i + step]) & (vu32)moves;
  }
}
