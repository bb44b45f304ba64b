#include "sym/flat.h"

#include "sym/forms.h"

bool sf_sym_code_run(const sf_sym_code *code, int64_t *slots, int begin, int end) {
  bool overflow = false;
  const sf_code_step *steps = code->steps.items;
  int first = code->symbol_count;
  for (int slot = begin > first ? begin : first; slot < end; slot++) {
    sf_code_step s = steps[slot - first];
    int64_t value = 0;
    switch (s.op) {
    case SF_CODE_LITERAL: value = s.k; break;
    case SF_CODE_OFFSET: overflow |= __builtin_add_overflow(slots[s.a], s.k, &value); break;
    case SF_CODE_SCALE: overflow |= __builtin_mul_overflow(slots[s.a], s.k, &value); break;
    case SF_CODE_ADD_SCALED:
      overflow |= __builtin_mul_overflow(slots[s.b], s.k, &value);
      overflow |= __builtin_add_overflow(slots[s.a], value, &value);
      break;
    case SF_CODE_MUL: overflow |= __builtin_mul_overflow(slots[s.a], slots[s.b], &value); break;
    case SF_CODE_SHIFT: value = slots[s.a] >> s.k; break;
    case SF_CODE_SHIFT_UP:
      value = (slots[s.a] >> s.k) + ((slots[s.a] & (((int64_t)1 << s.k) - 1)) != 0);
      break;
    case SF_CODE_MASK: value = slots[s.a] & s.k; break;
    case SF_CODE_SELECT: value = slots[s.k] ? slots[s.a] : slots[s.b]; break;
    case SF_CODE_MAX: value = sf_max(slots[s.a], slots[s.b]); break;
    case SF_CODE_APPLY:
      overflow |= !sf_form_apply((sf_form)s.k, slots[s.a], slots[s.b], &value);
      break;
    case SF_CODE_FAIL: overflow = true; break;
    }
    slots[slot] = value;
  }
  return !overflow;
}
