/* Interning, and what is worked out once for each node: its symbols, range and samples. */
#include "sym/node.h"

enum { MIDDLING_SIZE = 256 };

bool sf_form_value(const sf_sym_node *node, const int64_t *parts, int64_t *out_value) {
  bool overflow = false;
  switch (node->form) {
  case SF_FORM_SUM:
    *out_value = node->value;
    for (int i = 0; i < node->count; i++) {
      int64_t term;
      overflow |= __builtin_mul_overflow(node->parts[i].scale, parts[i], &term);
      overflow |= __builtin_add_overflow(*out_value, term, out_value);
    }
    return !overflow;
  case SF_FORM_PRODUCT:
  case SF_FORM_GROUP:
    *out_value = 1;
    for (int i = 0; i < node->count; i++)
      overflow |= __builtin_mul_overflow(*out_value, parts[i], out_value);
    return !overflow;
  case SF_FORM_SELECT: *out_value = parts[0] ? parts[1] : parts[2]; return true;
  default: return sf_form_apply(node->form, parts[0], parts[1], out_value);
  }
}

/* The points differ in kind, so that most sets of facts hold at some of them. */
static void sample_symbol(const sf_symbol *symbol, sf_sym_node *node) {
  uint64_t random = sf_hash(&node->value, sizeof node->value, 1);
  int64_t typical = symbol->typical ? symbol->typical : MIDDLING_SIZE;
  if (symbol->info.is_backed) typical = symbol->info.hint;
  int64_t least = sf_min(sf_max(node->range.min, 0), INT32_MAX);
  int64_t wishes[SF_SAMPLES] = {
      symbol->typical ? symbol->typical : typical,
      typical,
      0,
      least + 3 + 2 * (int64_t)(random % 47),
      node->range.min < 0 ? -2 - (int64_t)(random >> 8 & 31) : least + 1,
      6720 * (1 + (int64_t)(random >> 16 & 7)),
  };
  for (int i = 0; i < SF_SAMPLES; i++)
    node->samples[i] = sf_min(sf_max(wishes[i], node->range.min), node->range.max);
  if (symbol->info.is_backed) node->samples[SF_HINT_SAMPLE] = symbol->info.hint;
}

static void measure(const sf_env *env, sf_sym_node *node) {
  node->range = sf_range_overlap(node->range, sf_range_of_node(env, node));
  if (node->form == SF_FORM_SYMBOL) {
    sample_symbol(&env->symbols.items[node->value], node);
    return;
  }
  node->overflowed = 0;
  for (int i = 0; i < node->count; i++)
    node->overflowed |= sf_node_of(env, node->parts[i].of)->overflowed;
  int64_t values[SF_MAX_TERMS];
  memset(values, 0, sizeof *values * (size_t)sf_max(node->count, 3));
  for (int sample = 0; sample < SF_SAMPLES; sample++) {
    for (int i = 0; i < node->count; i++)
      values[i] = sf_node_of(env, node->parts[i].of)->samples[sample];
    if (!sf_form_value(node, values, &node->samples[sample])) node->overflowed |= 1U << sample;
  }
}

void sf_form_refresh(sf_env *env, sf_sym first) {
  for (int id = (int)first.id; id < env->nodes.count; id++) measure(env, env->nodes.items[id]);
  env->revision++;
}

/* Writes the union of two rising lists, if `out` is not NULL, and gives its length. */
static int unite(const int *a, int a_count, const int *b, int b_count, int *out) {
  int count = 0;
  for (int i = 0, j = 0; i < a_count || j < b_count; count++) {
    int least = j == b_count || (i < a_count && a[i] < b[j]) ? a[i] : b[j];
    i += i < a_count && a[i] == least;
    j += j < b_count && b[j] == least;
    if (out) out[count] = least;
  }
  return count;
}

static void gather_symbols(sf_env *env, sf_sym_node *node) {
  if (node->form == SF_FORM_SYMBOL) {
    node->symbols = SF_COPY(&env->arena, &(int){(int)node->value}, 1);
    node->symbol_count = 1;
  }
  for (int i = 0; i < node->count; i++) {
    const sf_sym_node *part = sf_node_of(env, node->parts[i].of);
    int count = unite(node->symbols, node->symbol_count, part->symbols, part->symbol_count, NULL);
    if (count == part->symbol_count) {
      node->symbols = part->symbols;
    } else if (count > node->symbol_count) {
      int *both = SF_NEW(&env->arena, int, count);
      unite(node->symbols, node->symbol_count, part->symbols, part->symbol_count, both);
      node->symbols = both;
    }
    node->symbol_count = count;
  }
}

typedef struct {
  int64_t words[2 + 2 * SF_MAX_TERMS];
} node_key;

static size_t write_key(node_key *key, sf_form form, int64_t value, int count,
                        const sf_part *parts) {
  int64_t *at = key->words;
  *at++ = form;
  *at++ = value;
  for (int i = 0; i < count; i++) {
    *at++ = parts[i].scale;
    *at++ = parts[i].of.id;
  }
  return (size_t)(at - key->words) * sizeof *at;
}

sf_sym sf_form_intern(sf_env *env, sf_form form, int64_t value, int count, const sf_part *parts) {
  node_key key;
  size_t key_bytes = write_key(&key, form, value, count, parts);
  const int64_t *known = sf_map_get(&env->interned, &key, key_bytes);
  if (known) return (sf_sym){(uint32_t)*known};

  int depth = 0;
  for (int i = 0; i < count; i++) {
    if (!parts[i].of.id) return SF_NULL_SYM;
    depth = (int)sf_max(depth, sf_node_of(env, parts[i].of)->depth + 1);
  }
  if (depth > SF_MAX_DEPTH) return SF_NULL_SYM;
  sf_sym_node *node = SF_NEW(&env->arena, sf_sym_node, 1);
  *node = (sf_sym_node){.form = form,
                        .count = count,
                        .depth = depth,
                        .value = value,
                        .parts = SF_COPY(&env->arena, parts, count),
                        .range = {SF_NO_MIN, SF_NO_MAX}};
  gather_symbols(env, node);
  measure(env, node);
  int id = SF_PUSH(&env->arena, env->nodes, node);
  sf_map_put(&env->interned, &env->arena, &key, key_bytes, id);
  return (sf_sym){(uint32_t)id};
}

void sf_form_copy_all(sf_env *copy, const sf_env *env) {
  for (int id = 1; id < env->nodes.count; id++) {
    sf_sym_node *node = SF_COPY(&copy->arena, env->nodes.items[id], 1);
    node->parts = SF_COPY(&copy->arena, node->parts, node->count);
    node->symbols = SF_COPY(&copy->arena, node->symbols, node->symbol_count);
    node->text = NULL;
    SF_PUSH(&copy->arena, copy->nodes, node);
    node_key key;
    size_t key_bytes = write_key(&key, node->form, node->value, node->count, node->parts);
    sf_map_put(&copy->interned, &copy->arena, &key, key_bytes, id);
  }
}

bool sf_sym_is_int(const sf_env *env, sf_sym a, int64_t *out_value) {
  if (!sf_sym_exists(env, a)) return false;
  const sf_sym_node *node = sf_node_of(env, a);
  if (node->form != SF_FORM_SUM || node->count) return false;
  if (out_value) *out_value = node->value;
  return true;
}

bool sf_sym_is(const sf_env *env, sf_sym a, int64_t value) {
  int64_t literal;
  return sf_sym_is_int(env, a, &literal) && literal == value;
}

bool sf_sym_is_symbol(const sf_env *env, sf_sym a) {
  return sf_sym_exists(env, a) && sf_node_of(env, a)->form == SF_FORM_SYMBOL;
}

bool sf_sym_is_condition(const sf_env *env, sf_sym a) {
  if (!sf_sym_exists(env, a)) return false;
  sf_form form = sf_node_of(env, a)->form;
  return sf_form_is_comparison(form) || form == SF_FORM_AND || form == SF_FORM_OR;
}

bool sf_sym_hint(const sf_env *env, sf_sym a, int64_t *out_value) {
  if (!sf_sym_exists(env, a)) return false;
  const sf_sym_node *node = sf_node_of(env, a);
  for (int i = 0; i < node->symbol_count; i++)
    if (!env->symbols.items[node->symbols[i]].info.is_backed) return false;
  if (node->overflowed >> SF_HINT_SAMPLE & 1) return false;
  if (out_value) *out_value = node->samples[SF_HINT_SAMPLE];
  return true;
}

int64_t sf_sym_estimate(sf_env *env, sf_sym a) {
  const sf_sym_node *node = sf_node_of(env, a);
  return node->overflowed >> SF_ESTIMATE_SAMPLE & 1 ? INT64_MAX : node->samples[SF_ESTIMATE_SAMPLE];
}

sf_range sf_sym_range(sf_env *env, sf_sym a) { return sf_node_of(env, a)->range; }

int sf_sym_symbol_position(const sf_env *env, sf_sym symbol) {
  return (int)sf_node_of(env, symbol)->value;
}

void sf_sym_each_symbol(const sf_env *env, sf_sym a, void (*visit)(void *context, int position),
                        void *context) {
  const sf_sym_node *node = sf_node_of(env, a);
  for (int i = 0; i < node->symbol_count; i++) visit(context, node->symbols[i]);
}
