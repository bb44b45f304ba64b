/* kmeans_sums.h: how a cluster's sum is kept.
 *
 * Sums are in fixed point, in one or two 64-bit limbs. Integers add in any order to the same bits,
 * on any number of threads or ranks, and a point that leaves a cluster takes away exactly what it
 * brought: so an iteration reads only the points that moved. */

#define WEIGHT_COLUMN (8 * OCTETS)
#define COLUMNS KM_COLUMNS(DIMS)
/* On a GPU, neighbouring lanes hold neighbouring octets and must reach neighbouring words. */
#define COLUMN_OF(d) (ON_GPU ? (d) % 8 * OCTETS + (d) / 8 : (d))

INLINE void add_term(term value, term limb_size, i64 *high, i64 *low) {
  *high += nearest_integer(value);
  if (LIMBS == 2) *low += nearest_integer((value - nearest_whole(value)) * limb_size);
}

INLINE double weight_of(const km_params *p, i64 at) { return WEIGHTED ? p->weights[at] : 1; }
/* What a point's features are multiplied by in its cluster's sum. */
INLINE term factor_of(const km_params *p, i64 at) {
  return (term)(weight_of(p, at) * (COSINE ? p->inverse_norms[at] : 1));
}
