/* Choosing what to keep of a row between passes: its loads, or something computed from them. */
#include "kernel/classes/classes.h"

/* Larger kernels keep their loads, which is always right. */
enum { MOST_TERMS = 512 };

typedef struct {
  const sf_kernel *kernel;
  uint8_t passes[MOST_TERMS]; /* bit p: the term is needed in pass p */
  bool is_costly[MOST_TERMS];
} usage;

static bool spans_rows(const sf_kernel *kernel, const sf_term *term) {
  uint32_t kept = sf_level_axes(kernel, SF_KEPT);
  return (term->axes & kernel->reduced) && (!kept || term->axes & kept) && !sf_is_reduction(term);
}

static uint8_t pass_bit(int pass) { return (uint8_t)(1U << sf_min(pass, 7)); }
static int lowest(int bits) { return bits & -bits; }

static void hold(sf_held *held, const sf_kernel *kernel, int term) {
  for (int i = 0; i < held->count; i++)
    if (held->terms[i] == term) return;
  if (held->count == SF_COUNT(held->terms)) return;
  held->terms[held->count++] = term;
  held->bytes += sf_dtype_bytes(sf_term_of(kernel, term)->dtype);
}

static int passes_of_user(const usage *u, int id) {
  const sf_term *term = sf_term_of(u->kernel, id);
  if (sf_is_reduction(term)) return pass_bit(term->pass - 1);
  return term->axes & u->kernel->reduced ? u->passes[id] : 0;
}

static void find_usage(usage *u) {
  const sf_kernel *kernel = u->kernel;
  for (int i = 0; i < kernel->stores.count; i++) {
    const sf_store *store = &kernel->stores.items[i];
    if (store->span == SF_TOP_LEVELS)
      u->passes[store->value] |= pass_bit(sf_term_of(kernel, store->value)->pass);
  }
  for (int id = kernel->terms.count - 1; id > 0; id--)
    for (int i = 0; i < 3; i++)
      u->passes[sf_term_of(kernel, id)->operands[i]] |= (uint8_t)passes_of_user(u, id);
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (!spans_rows(kernel, term) || term->kind != SF_TERM_APPLY) continue;
    u->is_costly[id] = sf_op_describe(term->op)->flags & SF_COSTLY;
    for (int i = 0; i < 3; i++) u->is_costly[id] |= u->is_costly[term->operands[i]];
  }
}

int sf_before_widening(const sf_kernel *kernel, int id) {
  const sf_term *term = sf_term_of(kernel, id), *from = sf_term_of(kernel, term->operands[0]);
  bool widens = term->kind == SF_TERM_APPLY && term->op == SF_OP_CAST &&
                sf_dtype_bytes(from->dtype) <= sf_dtype_bytes(term->dtype);
  return widens ? sf_before_widening(kernel, term->operands[0]) : id;
}

/* The terms at which a later pass branches off what an earlier one has computed. */
static void find_frontier(const usage *u, bool spares_work, sf_held *held) {
  const sf_kernel *kernel = u->kernel;
  for (int id = 1; id < kernel->terms.count; id++) {
    int first = lowest(passes_of_user(u, id));
    for (int i = 0; i < 3 && first > 1; i++) {
      int operand = sf_term_of(kernel, id)->operands[i], its_first = lowest(u->passes[operand]);
      if (!spans_rows(kernel, sf_term_of(kernel, operand)) || its_first >= first) continue;
      if (spares_work ? u->is_costly[operand] : its_first == 1)
        hold(held, kernel, sf_before_widening(kernel, operand));
    }
  }
}

void sf_find_held(const sf_kernel *kernel, bool spares_work, sf_held *out_held) {
  bool is_small = kernel->terms.count <= MOST_TERMS;
  usage u = {.kernel = kernel};
  sf_held loads = {0}, frontier = {0};
  if (is_small) find_usage(&u);
  if (is_small) find_frontier(&u, spares_work, &frontier);
  for (int id = 1; id < kernel->terms.count; id++) {
    const sf_term *term = sf_term_of(kernel, id);
    if (term->kind == SF_TERM_LOAD && !term->pass && spans_rows(kernel, term) &&
        (!is_small || u.passes[id] != lowest(u.passes[id])))
      hold(&loads, kernel, id);
  }
  *out_held = spares_work || (is_small && frontier.bytes < loads.bytes) ? frontier : loads;
}

bool sf_holds_only_loads(const sf_kernel *kernel, const sf_held *held) {
  for (int i = 0; i < held->count; i++)
    if (sf_term_of(kernel, held->terms[i])->kind != SF_TERM_LOAD) return false;
  return true;
}
