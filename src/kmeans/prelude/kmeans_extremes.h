/* kmeans_extremes.h: reading what the survey found. */

#define NO_KEY (-0x7fffffffffffffffLL - 1)

/* Integers that order as the doubles do. */
INLINE i64 key_of(double value) {
  i64 bits = bits_of(value);
  return bits < 0 ? bits ^ 0x7fffffffffffffffLL : bits;
}
INLINE double value_of(i64 key) {
  return key == NO_KEY ? -INFINITE : double_of(key < 0 ? key ^ 0x7fffffffffffffffLL : key);
}

INLINE double heaviest_of(const km_extremes *found) {
  return WEIGHTED ? value_of(found->heaviest) : 1;
}
/* The least weight above zero, or infinity. */
INLINE double lightest_of(const km_extremes *found) {
  return WEIGHTED ? -value_of(found->lightest) : 1;
}
/* The least size above zero that a sum must keep, or infinity. For float16 it is the least normal
 * number, which spares the survey the search. */
INLINE double smallest_of(const km_extremes *found) {
  return COSINE ? 1 : IS_FLOAT16 ? 0x1p-14 : -value_of(found->smallest);
}
