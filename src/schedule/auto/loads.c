/* Issuing a GPU thread's loads together, early, or only once. */
#include "schedule/auto/auto.h"

/* Whether a load in shared memory looks its place up with this term. */
static bool leads_to_tile(const sf_schedule *s, int term) {
  for (int id = 0; id < s->stages.count; id++) {
    const sf_stage *stage = sf_stage_of(s, id);
    if (stage->kind == SF_STAGE_CACHE && stage->memory == SF_SHARED &&
        sf_term_of(s->kernel, stage->term)->kind == SF_TERM_LOAD && sf_stage_needs(s, id, term))
      return true;
  }
  return false;
}

void sf_batch_loads(sf_schedule *s, const sf_nest *nest, int position, uint32_t roots) {
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    bool streams = s->term_roots[id] & 1U << (s->class->count - 1) && s->term_roots[id] & roots;
    /* A scan's results arrive within the pass, so a load that follows an index may need one. */
    bool may_wait = term->pass || (s->kernel->is_scan && !sf_is_plain_load(term));
    if (term->kind != SF_TERM_LOAD || may_wait || !streams || s->providers[id] >= 0) continue;
    if (!leads_to_tile(s, id)) sf_cache(s, id, SF_LOCAL, nest, position);
  }
}

void sf_stream_loads(sf_schedule *s, const sf_nest *nest, int position) {
  int stage = s->stages.count;
  sf_batch_loads(s, nest, position, ~0U);
  for (; stage < s->stages.count; stage++)
    if (sf_is_plain_load(sf_term_of(s->kernel, sf_stage_of(s, stage)->term))) sf_pipeline(s, stage);
}

static bool is_needed_when_finishing(const sf_schedule *s, int term) {
  for (int id = 0; id < s->stages.count; id++)
    if (sf_stage_of(s, id)->roots == sf_level_roots(s, SF_REDUCED) && sf_stage_needs(s, id, term))
      return true;
  return false;
}

void sf_load_columns_once(sf_schedule *s, const sf_nest *nest) {
  uint32_t rows = sf_level_roots(s, SF_KEPT);
  sf_nest columns = {0};
  for (int i = 0; i < nest->count; i++)
    if (i < sf_leading_blocks(s, nest) || !(sf_axis_of(s, nest->axes[i])->roots & rows))
      columns.axes[columns.count++] = nest->axes[i];
  for (int id = 1; id < s->kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(s->kernel, id);
    if (!sf_is_plain_load(term) || !s->term_roots[id] || s->term_roots[id] & rows ||
        s->providers[id] >= 0 || is_needed_when_finishing(s, id))
      continue;
    sf_cache(s, id, SF_LOCAL, &columns, sf_leading_blocks(s, nest));
  }
}

void sf_load_row_values_first(sf_schedule *s, const sf_nest *nest) {
  uint32_t kept = sf_level_roots(s, SF_KEPT);
  for (int id = 1; id < s->kernel->terms.count; id++) {
    if (!sf_is_plain_load(sf_term_of(s->kernel, id)) || s->term_roots[id] & ~kept) continue;
    int stage = sf_cache_over(s, id, SF_LOCAL, kept);
    sf_transform_like(s, stage, nest);
    sf_compute_at(s, stage, 1);
  }
}

void sf_hold_in(sf_schedule *s, sf_memory memory, const sf_nest *nest, int position) {
  sf_held held;
  sf_find_held(s->kernel, !s->machine->is_cuda, &held);
  for (int i = 0; i < held.count; i++) {
    if (s->providers[held.terms[i]] >= 0) continue;
    sf_cache(s, held.terms[i], memory, nest, position);
  }
}
