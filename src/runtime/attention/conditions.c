/* Parting a mask into its conditions on indices and those on data. */
#include "runtime/attention/attention.h"

static bool is_summarised(const sf_score *score, int id) {
  return memchr(score->summaries, id, (size_t)score->summary_count);
}

/* It leaves the list at most `room` long. */
static void part(const sf_score *score, int id, bool is_negated, int room, sf_conditions *found) {
  const sf_score_term *term = &score->terms[id];
  bool has_parts =
      term->kind == SF_SCORE_APPLY && term->axes & SF_ALONG_TILE && !is_summarised(score, id);
  if (has_parts && term->op == SF_OP_NOT) {
    part(score, term->operands[0], !is_negated, room, found);
  } else if (has_parts && term->op == (is_negated ? SF_OP_OR : SF_OP_AND) &&
             room > found->count + 1) {
    part(score, term->operands[0], is_negated, room - 1, found);
    part(score, term->operands[1], is_negated, room, found);
  } else {
    found->items[found->count].term = id;
    found->items[found->count++].is_negated = is_negated;
  }
}

sf_conditions sf_conditions_of(const sf_score *score) {
  sf_conditions found = {.is_separable = score->summary_count};
  bool uses_summary[SF_MAX_SCORE_TERMS] = {0}, uses_query[SF_MAX_SCORE_TERMS] = {0};
  for (int id = 1; id < score->count && score->summary_count; id++) {
    const sf_score_term *term = &score->terms[id];
    if (is_summarised(score, id)) {
      uses_summary[id] = true;
      found.is_separable &= (term->axes & SF_ALONG_TILE) != SF_ALONG_TILE;
      continue;
    }
    uses_query[id] = term->kind != SF_SCORE_APPLY && term->axes & SF_ALONG_QUERIES;
    for (int i = 0; i < 3; i++) {
      uses_summary[id] |= uses_summary[term->operands[i]];
      uses_query[id] |= uses_query[term->operands[i]];
    }
  }
  part(score, score->live, false, SF_COUNT(found.items), &found);
  for (int i = 0; i < found.count; i++) {
    found.items[i].is_on_data = uses_summary[found.items[i].term];
    found.is_separable &= !found.items[i].is_on_data || !uses_query[found.items[i].term];
  }
  return found;
}
