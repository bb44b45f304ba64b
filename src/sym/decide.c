/* Questions about expressions. Ranges, memory of past answers and samples settle most of them; the
 * prover gets the rest, with the facts that bear on them. */
#include "sym/prover/prove.h"

enum { MAX_FACTS = 32, MAX_SYMBOLS = 64 };

typedef struct {
  int count;
  sf_sym conditions[1 + MAX_FACTS]; /* the first place is kept for the question */
  unsigned samples;                 /* those at which every fact holds */
} facts;

static bool contains(const int *positions, int count, int position) {
  for (int i = 0; i < count; i++)
    if (positions[i] == position) return true;
  return false;
}

static unsigned samples_where(const sf_sym_node *condition, bool value) {
  unsigned samples = 0;
  for (int i = 0; i < SF_SAMPLES; i++) samples |= (unsigned)(!condition->samples[i] != value) << i;
  return samples & ~condition->overflowed;
}

typedef struct {
  int count, asked; /* the first `asked` are in the question itself */
  int positions[MAX_SYMBOLS];
} symbol_set;

static void add_symbols(symbol_set *set, const sf_sym_node *node) {
  for (int i = 0; i < node->symbol_count && set->count < MAX_SYMBOLS; i++)
    if (!contains(set->positions, set->count, node->symbols[i]))
      set->positions[set->count++] = node->symbols[i];
}

/* A fact may serve if it touches one of the first `reach` symbols. A late symbol outside the
 * question rules it out, since the answer could be acted on before the fact is tested. */
static bool may_serve(const sf_env *env, const sf_sym_node *fact, const symbol_set *set, int reach,
                      bool only_inside) {
  bool touches = false;
  for (int i = 0; i < fact->symbol_count; i++) {
    int position = fact->symbols[i];
    if ((only_inside || env->symbols.items[position].is_late) &&
        !contains(set->positions, set->asked, position))
      return false;
    touches = touches || contains(set->positions, reach, position);
  }
  return touches;
}

static bool has_fact(const facts *found, sf_sym fact) {
  for (int i = 1; i < found->count; i++)
    if (sf_sym_same(found->conditions[i], fact)) return true;
  return false;
}

static void take_facts(const sf_env *env, symbol_set *set, bool only_inside, facts *found) {
  int reach = set->count;
  for (int i = env->conditions.count - 1; i >= 0 && found->count <= MAX_FACTS; i--) {
    sf_sym fact = env->conditions.items[i].condition;
    const sf_sym_node *node = sf_node_of(env, fact);
    if (!may_serve(env, node, set, reach, only_inside) || has_fact(found, fact)) continue;
    found->conditions[found->count++] = fact;
    found->samples &= samples_where(node, true);
    add_symbols(set, node);
  }
}

/* The facts connected to two expressions through shared symbols, nearest first. */
static void gather(const sf_env *env, sf_sym a, sf_sym b, bool only_inside, facts *found) {
  found->count = 1;
  found->samples = (1U << SF_SAMPLES) - 1;
  symbol_set set = {0};
  add_symbols(&set, sf_node_of(env, a));
  add_symbols(&set, sf_node_of(env, b));
  set.asked = set.count;
  take_facts(env, &set, true, found);
  for (int reach = 0; !only_inside && reach < set.count;) {
    reach = set.count;
    take_facts(env, &set, false, found);
  }
}

static bool search(sf_env *env, sf_sym condition, bool only_inside) {
  facts found;
  gather(env, condition, SF_NULL_SYM, only_inside, &found);
  if (has_fact(&found, condition)) return true;
  unsigned against = samples_where(sf_node_of(env, condition), false);
  if (found.samples & against) return false;
  found.conditions[0] = sf_form_not(env, condition);
  /* If no sample speaks against it, it may need no fact, and facts only widen the search. */
  if (found.count > 1 && !against && sf_sym_refute(env, 1, found.conditions)) return true;
  return sf_sym_refute(env, found.count, found.conditions);
}

bool sf_sym_is_implied(sf_env *env, sf_sym condition) {
  return sf_node_of(env, condition)->range.min == 1 || search(env, condition, true);
}

static bool is_current(const sf_env *env, int64_t revision, bool is_proof) {
  return is_proof ? revision >= env->proofs_from : revision == env->revision;
}

bool sf_sym_proves(sf_env *env, sf_sym condition) {
  condition = sf_form_condition(env, condition);
  if (!condition.id) return false;
  sf_sym_node *node = sf_node_of(env, condition);
  if (node->range.min == node->range.max) return node->range.min == 1;
  if (!is_current(env, node->decided_at, node->is_proved)) {
    node->is_proved = search(env, condition, false);
    node->decided_at = env->revision;
  }
  return node->is_proved;
}

static sf_truth decide(sf_env *env, sf_sym condition) {
  if (sf_sym_proves(env, condition)) return SF_TRUE;
  return sf_sym_proves(env, sf_form_not(env, condition)) ? SF_FALSE : SF_UNPROVED;
}

sf_truth sf_sym_decide(sf_env *env, sf_sym condition) {
  if (!sf_sym_exists(env, condition)) return SF_UNPROVED;
  sf_truth truth;
  SF_RESCUED(truth, decide(env, condition), SF_UNPROVED);
  return truth;
}

/* A question about a pair. It maps to the revision and the answer's id, or 0 for no answer. */
typedef struct {
  uint32_t is_quotient, a, b;
} pair_key;

static bool recall(const sf_env *env, pair_key key, sf_sym *out_answer) {
  const int64_t *known = sf_map_get(&env->pairs, &key, sizeof key);
  if (!known || !is_current(env, *known >> 32, (uint32_t)*known != 0)) return false;
  out_answer->id = (uint32_t)*known;
  return true;
}

static void remember(sf_env *env, pair_key key, sf_sym answer) {
  sf_map_put(&env->pairs, &env->arena, &key, sizeof key, (int64_t)env->revision << 32 | answer.id);
}

bool sf_sym_equal(sf_env *env, sf_sym a, sf_sym b) {
  if (!a.id || !b.id) return false;
  if (sf_sym_same(a, b)) return true;
  sf_range both = sf_range_overlap(sf_node_of(env, a)->range, sf_node_of(env, b)->range);
  if (both.min > both.max) return false;
  pair_key key = {false, a.id, b.id};
  sf_sym answer;
  if (!recall(env, key, &answer)) {
    answer = sf_sym_proves(env, sf_form_eq(env, a, b)) ? a : SF_NULL_SYM;
    remember(env, key, answer);
  }
  return answer.id != 0;
}

static bool is_atom(const sf_env *env, sf_sym a) {
  return sf_node_of(env, a)->form != SF_FORM_SUM && sf_node_of(env, a)->form != SF_FORM_PRODUCT;
}

/* Reads a fact as "atom equals replacement", where the replacement shows more factors. */
static bool as_rule(sf_env *env, sf_sym fact, sf_sym *out_atom, sf_sym *out_replacement) {
  const sf_sym_node *node = sf_node_of(env, fact);
  if (node->form != SF_FORM_EQ) return false;
  sf_sym left = node->parts[0].of, right = node->parts[1].of;
  const sf_sym_node *remainder = sf_node_of(env, left);
  if (remainder->form == SF_FORM_MOD && sf_sym_is(env, right, 0)) {
    left = remainder->parts[0].of;
    sf_sym divisor = remainder->parts[1].of;
    *out_atom = left;
    *out_replacement = sf_form_mul(env, divisor, sf_form_div(env, left, divisor));
  } else {
    *out_atom = is_atom(env, right) ? right : left;
    *out_replacement = is_atom(env, right) ? left : right;
  }
  return is_atom(env, *out_atom);
}

static sf_sym divide_rewritten(sf_env *env, sf_sym a, sf_sym b, const facts *found) {
  /* Twice, since one rule may bring in the atom of another. */
  for (int turn = 0; turn < 2 * (found->count - 1); turn++) {
    sf_sym atom, replacement;
    if (!as_rule(env, found->conditions[1 + turn % (found->count - 1)], &atom, &replacement))
      continue;
    a = sf_form_replace(env, a, atom, replacement);
    b = sf_form_replace(env, b, atom, replacement);
    sf_sym quotient = sf_form_divide_exactly(env, a, b);
    if (quotient.id) return quotient;
  }
  return SF_NULL_SYM;
}

static sf_sym find_quotient(sf_env *env, sf_sym a, sf_sym b) {
  sf_sym quotient = sf_form_divide_exactly(env, a, b);
  if (quotient.id) return quotient;
  facts found;
  gather(env, a, b, false, &found);
  const sf_sym_node *dividend = sf_node_of(env, a), *divisor = sf_node_of(env, b);
  SF_EACH_BIT (i, found.samples & ~dividend->overflowed & ~divisor->overflowed) {
    int64_t rest;
    sf_form_apply(SF_FORM_MOD, dividend->samples[i], divisor->samples[i], &rest);
    if (rest) return SF_NULL_SYM;
  }
  if (sf_sym_equal(env, a, b)) return sf_form_int(env, 1);
  quotient = divide_rewritten(env, a, b, &found);
  if (quotient.id) return quotient;
  quotient = sf_form_div(env, a, b);
  sf_sym likely = sf_form_int(env, sf_sym_estimate(env, quotient));
  if (sf_sym_equal(env, a, sf_form_mul(env, likely, b))) return likely;
  return sf_sym_equal(env, sf_form_mod(env, a, b), sf_form_int(env, 0)) ? quotient : SF_NULL_SYM;
}

bool sf_sym_quotient(sf_env *env, sf_sym a, sf_sym b, sf_sym *out_quotient) {
  if (!a.id || !b.id) return false;
  pair_key key = {true, a.id, b.id};
  sf_sym quotient;
  if (!recall(env, key, &quotient)) {
    quotient = sf_sym_same(a, b) ? sf_form_int(env, 1) : find_quotient(env, a, b);
    remember(env, key, quotient);
  }
  if (quotient.id && out_quotient) *out_quotient = quotient;
  return quotient.id != 0;
}
