/* Asking the schedulers in turn, and the tests that several of them make. */
#include "kernel/classes/classes.h"

#define SF_CLASSIFIER(id, stem, name) sf_classify_##stem,
static bool (*const classifiers[])(sf_geometry *, sf_class *) = {SF_SCHEDULERS(SF_CLASSIFIER)};

void sf_classify(sf_geometry *geometry, sf_class *out_class) {
  sf_classify_from(0, geometry, out_class);
}

void sf_classify_from(int scheduler, sf_geometry *geometry, sf_class *out_class) {
  sf_collapse(geometry, out_class);
  out_class->scheduler = (uint8_t)scheduler;
  while (!classifiers[out_class->scheduler](geometry, out_class)) out_class->scheduler++;
}

#define SF_SCHEDULER_NAME(id, stem, name) name,
const char *sf_scheduler_name(const sf_class *class) {
  static const char *const names[] = {SF_ALL_SCHEDULERS(SF_SCHEDULER_NAME)};
  return names[class->scheduler];
}

int sf_power_of_two_from(int64_t value) {
  int power = 1;
  while (power < value && power < 1 << 30) power *= 2;
  return power;
}

bool sf_is_worth_threads(const sf_geometry *g) {
  enum { LEAST_ELEMENTS = 1 << 15 };
  return g->workers > 1 && g->outer_size * g->inner_size >= LEAST_ELEMENTS;
}
