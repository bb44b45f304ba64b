/* random.h: seeded choices that are the same on every machine. */
#ifndef SF_DIFFERENTIAL_RANDOM_H
#define SF_DIFFERENTIAL_RANDOM_H

#include "base/base.h"

typedef struct {
  uint64_t state;
} dice;

/* SplitMix64. */
static inline uint64_t roll(dice *d) {
  uint64_t bits = d->state += 0x9e3779b97f4a7c15U;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
  return bits ^ bits >> 31;
}

static inline int below(dice *d, int count) { return (int)(roll(d) % (uint64_t)count); }
static inline int between(dice *d, int low, int high) { return low + below(d, high - low + 1); }
static inline bool percent(dice *d, int chance) { return below(d, 100) < chance; }
static inline double fraction(dice *d) { return (double)(roll(d) >> 11) * 0x1p-53; }

#define PICK(d, array) ((array)[below(d, SF_COUNT(array))])
#define ONE_OF(d, ...) PICK(d, ((const int[]){__VA_ARGS__}))

static inline void shuffled_axes(dice *d, int rank, int *out_order) {
  for (int i = 0; i < rank; i++) {
    int place = below(d, i + 1);
    out_order[i] = i;
    out_order[i] = out_order[place];
    out_order[place] = i;
  }
}

#endif
