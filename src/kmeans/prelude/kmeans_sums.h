/* kmeans_sums.h: how a cluster's sum is kept.
 *
 * Sums are in fixed point, in one or two 64-bit limbs. Integers add in any order to the same bits,
 * on any number of threads or ranks, and a point that leaves a cluster takes away exactly what it
 * brought: so an iteration reads only the points that moved.
 *
 * Where those limbs cannot reach from the largest term down to the smallest, the sums are BANDED:
 * terms are scaled to under 2^BAND_TOP, and each pair of limbs takes the next band of their bits.
 */

#define BANDS (BANDED ? p->bands : 1)
#define BAND_TOP 960
#define BAND_BITS (2 * (int)p->limb_bits)
/* How many bits of the smallest term a sum keeps at least. */
#define KEPT_BITS (ELEMENT_BYTES == 8 ? 40 : ELEMENT_BYTES == 4 ? 24 : 10)

#define WEIGHT_COLUMN (8 * OCTETS)
#define COLUMNS KM_COLUMNS(DIMS)
/* On a GPU, neighbouring lanes hold neighbouring octets and must reach neighbouring words. */
#define COLUMN_OF(d) (ON_GPU ? (d) % 8 * OCTETS + (d) / 8 : (d))

/* Where the limbs of a cluster, numbered through all problems, start among the sums. */
INLINE i64 limbs_at(const km_params *p, i64 cluster, i64 band) {
  return (BANDED ? cluster * p->bands + band : cluster) * LIMBS * COLUMNS;
}

/* A term less what the bands above p->band have taken, in units of this band's high limb. */
INLINE term in_band(const km_params *p, term value) {
  if (!BANDED) return value;
  double units = value * power_of_two((int)p->band * BAND_BITS - BAND_TOP);
  if (GREATER(units, -units) >= 0x1p52) return 0;
  return (term)((units - SF_LIBM(rint)(units)) * power_of_two((int)p->limb_bits));
}

INLINE void add_term(term value, term limb_size, i64 *high, i64 *low) {
  *high += nearest_integer(value);
  if (LIMBS == 2) *low += nearest_integer((value - nearest_whole(value)) * limb_size);
}

INLINE double weight_of(const km_params *p, i64 at) { return WEIGHTED ? p->weights[at] : 1; }
INLINE double summed_weight(const km_params *p, i64 at) {
  return BANDED ? weight_of(p, at) * p->frames[at / p->points].weight_factor : weight_of(p, at);
}
/* What a point's features are multiplied by in its cluster's sum. */
INLINE term factor_of(const km_params *p, i64 at) {
  return (term)(summed_weight(p, at) * (COSINE ? p->inverse_norms[at] : 1));
}
