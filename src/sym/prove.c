#include "sym/prove.h"

bool sf_sym_refute(sf_env *env, int count, const sf_sym *conditions) {
  sf_sym opposite = sf_form_not(env, conditions[0]);
  for (int i = 1; i < count; i++)
    if (sf_sym_same(conditions[i], opposite)) return true;
  return false;
}
