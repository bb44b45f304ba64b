/* A score function as source. Halves are held in float32, and small int64 values in int32. */
#include "codegen/attention/text.h"

#include <math.h>
#include <stdlib.h>

#define SAY(w, ...) sf_format((w)->text->arena, __VA_ARGS__)
#define POINT "i32 batch, i32 head, i32 query, i32 key"

enum { NO_STEP = 2, MOST_ROW_LOADS = 3 };

typedef struct {
  sf_text *text;
  const sf_score *score;
  bool is_cuda;
  int thread_axis;  /* along which a thread of a loop on wgmma has many scores, or 0 */
  const char *kind; /* "v" while vectors are written, and otherwise "" */
  double reach[SF_MAX_SCORE_TERMS];  /* of an integer: a bound on its magnitude */
  bool is_exact[SF_MAX_SCORE_TERMS]; /* a small error in it may be a large one in the score */
  const char *if_known[SF_MAX_SCORE_TERMS]; /* a choice that comes before the value */
} writer;

static const sf_score_term *term_of(const writer *w, int id) { return &w->score->terms[id]; }

static double reach_of(const writer *w, const sf_score_term *term, bool is_wide) {
  if (term->dtype != SF_INT64)
    return term->dtype == SF_BOOL     ? 1
           : sf_is_float(term->dtype) ? INFINITY
                                      : ldexp(1, 8 * sf_dtype_bytes(term->dtype));
  if (term->kind == SF_SCORE_CONSTANT) return fabs((double)term->constant.integer);
  if (term->is_on_host) return is_wide ? INFINITY : SF_SMALL_INTEGER;
  if (term->kind == SF_SCORE_INDEX) return SF_SMALL_INTEGER;
  if (term->kind == SF_SCORE_RANDOM) return UINT32_MAX >> term->ref;
  if (term->kind != SF_SCORE_APPLY) return INFINITY;
  double a = w->reach[term->operands[0]], b = w->reach[term->operands[1]];
  switch (term->op) {
  case SF_OP_ADD:
  case SF_OP_SUB: return a + b;
  case SF_OP_MUL: return fmax(a, 1) * fmax(b, 1);
  case SF_OP_SELECT: return fmax(b, w->reach[term->operands[2]]);
  case SF_OP_CAST:
  case SF_OP_NEG:
  case SF_OP_ABS:
  case SF_OP_MINIMUM:
  case SF_OP_MAXIMUM:
  case SF_OP_FLOOR_DIV:
  case SF_OP_MOD: return fmax(a, b);
  default: return INFINITY;
  }
}

static bool is_smooth(const sf_score_term *term) {
  sf_op op = term->op;
  return sf_is_float(term->dtype) && term->dtype != SF_FLOAT16 &&
         (op == SF_OP_ADD || op == SF_OP_SUB || op == SF_OP_MUL || op == SF_OP_DIV ||
          op == SF_OP_NEG || op == SF_OP_TANH || op == SF_OP_CAST || op == SF_OP_SELECT);
}

static void analyse(writer *w, bool is_wide) {
  for (int id = 1; id < w->score->count; id++) w->reach[id] = reach_of(w, term_of(w, id), is_wide);
  for (int id = w->score->count - 1; id > 0; id--)
    for (int i = 0; i < 3; i++)
      w->is_exact[term_of(w, id)->operands[i]] |= w->is_exact[id] || !is_smooth(term_of(w, id));
}

static sf_dtype held_type(const writer *w, int id) {
  sf_dtype dtype = term_of(w, id)->dtype;
  return sf_is_half(dtype)                               ? SF_FLOAT32
         : dtype == SF_INT64 && w->reach[id] < INT32_MAX ? SF_INT32
                                                         : dtype;
}

static const char *type_name(const writer *w, sf_dtype dtype) {
  return SAY(w, "%s%s", w->kind, sf_dtype_short_name(dtype));
}

static const char *converted(const writer *w, const char *x, sf_dtype from, sf_dtype to) {
  return from == to ? x : SAY(w, "sf_%s_from_%s(%s)", type_name(w, to), type_name(w, from), x);
}

static const char *as(const writer *w, int id, sf_dtype dtype) {
  return converted(w, SAY(w, "t%d", id), held_type(w, id), dtype);
}

static const char *spread(const writer *w, const char *x, sf_dtype dtype) {
  return *w->kind ? SAY(w, "sf_splat_%s(%s)", type_name(w, dtype), x) : x;
}

static const char *from_host(const writer *w, int id) {
  const sf_score_term *term = term_of(w, id);
  sf_dtype dtype = held_type(w, id);
  int bits = 8 * sf_dtype_bytes(dtype);
  uint64_t word = 0;
  if (term->kind != SF_SCORE_CONSTANT)
    return SAY(
        w, "p->numbers[%d].%s",
        (int)((const uint8_t *)memchr(w->score->numbers, id, SF_MAX_NUMBERS) - w->score->numbers),
        !sf_is_float(dtype)   ? "integer"
        : dtype == SF_FLOAT64 ? "wide"
                              : "real");
  if (!sf_is_float(dtype)) return SAY(w, "(i64)0x%" PRIx64 "ULL", (uint64_t)term->constant.integer);
  sf_scalar_store(&word, dtype, term->constant);
  return SAY(w, "sf_f%d_bits_u%d(0x%" PRIx64 "U)", bits, bits, word);
}

static const char *loaded(const writer *w, const sf_score_term *term, sf_dtype held) {
  const char *type = sf_dtype_short_name(term->dtype), *lane = *w->kind ? "[k]" : "";
  const char *place = SAY(w,
                          "(const %s *)p->operands[%d].data + sf_offset_in(p, %d, %d, "
                          "SF_CONTIGUOUS_KEYS, batch, head%s, query%s, key)",
                          type, term->ref, term->ref, term->axes, lane, lane);
  const char *x = SAY(w, "*(%s)", place);
  if (term->dtype == SF_BOOL) x = SAY(w, "(%s != 0)", x);
  if (*w->kind && term->axes & (SF_ALONG_HEADS | SF_ALONG_QUERIES))
    x = SAY(w, "({ v%s lanes; SF_EACH_LANE lanes[k] = %s%s; lanes; })", type,
            term->dtype == SF_BOOL ? "-" : "", x);
  else if (*w->kind)
    x = SAY(w, "({ const i32 k = 0; %s; })", spread(w, x, term->dtype));
  return converted(w, x, term->dtype, held);
}

/* A product that may be fused into the sum that uses it, or NULL. */
static const sf_score_term *factors_of(const writer *w, int id) {
  const sf_score_term *term = term_of(w, id);
  bool fuses = w->is_cuda && term->op == SF_OP_MUL && term->dtype == SF_FLOAT32 &&
               !term->is_on_host && !w->is_exact[id];
  return fuses ? term : NULL;
}

/* Truth values that pass through the prelude's functions would be kept in bytes, not predicates. */
static const char *infix_of(const sf_score_term *term) {
  if (term->dtype != SF_BOOL) return NULL;
  switch (term->op) {
  case SF_OP_AND: return "&&";
  case SF_OP_OR: return "||";
  case SF_OP_EQ: return "==";
  case SF_OP_NE: return "!=";
  case SF_OP_LT: return "<";
  case SF_OP_LE: return "<=";
  default: return NULL;
  }
}

/* What a 32-bit integer gains from each place along the thread's axis to the next: 0, 1 or -1; or
 * else NO_STEP. */
static int step_of(const writer *w, int id) {
  const sf_score_term *term = term_of(w, id);
  if (!(term->axes & w->thread_axis)) return 0;
  if (term->dtype != SF_INT64 || held_type(w, id) != SF_INT32) return NO_STEP;
  if (term->kind == SF_SCORE_INDEX) return 1;
  if (term->kind != SF_SCORE_APPLY || (term->op != SF_OP_ADD && term->op != SF_OP_SUB))
    return NO_STEP;
  int a = step_of(w, term->operands[0]), b = step_of(w, term->operands[1]);
  return a && b ? NO_STEP : a ? a : term->op == SF_OP_SUB && b != NO_STEP ? -b : b;
}

/* A thread's places differ by constants in these bits, so the rest of a term that steps with them
 * is worked out only once. */
static const char *constant_part(const writer *w, int step) {
  return SAY(w, "%d * (%s)", step,
             w->thread_axis == SF_ALONG_KEYS ? "key & (SF_KEYS - 7)" : "query & (SF_ROWS - 7)");
}

static bool has_step(const writer *w, int id) { return abs(step_of(w, id)) == 1; }

/* A distance as a float, or NULL. Below 2^24 the result is the same. */
static const char *converted_distance(const writer *w, int id) {
  const sf_score_term *term = term_of(w, id);
  if (term->kind == SF_SCORE_APPLY && term->op == SF_OP_ABS) {
    const char *x = converted_distance(w, term->operands[0]);
    return x ? SAY(w, "sf_abs_f32(%s)", x) : NULL;
  }
  if (!has_step(w, id)) return NULL;
  const char *part = constant_part(w, step_of(w, id));
  return SAY(w, "(f32)(t%d - %s) + (f32)(%s)", id, part, part);
}

/* A row's slope times a distance in one instruction, or NULL. */
static const char *sloped_distance(const writer *w, int id) {
  const sf_score_term *term = term_of(w, id);
  if (term->op != SF_OP_MUL || w->is_exact[id] || held_type(w, id) != SF_FLOAT32 ||
      term->dtype == SF_FLOAT16)
    return NULL;
  for (int side = 0; side < 2; side++) {
    int slope = term->operands[side], distance = term_of(w, term->operands[!side])->operands[0];
    if (term_of(w, slope)->axes & w->thread_axis || term_of(w, slope)->has_product ||
        term_of(w, term->operands[!side])->op != SF_OP_CAST || !has_step(w, distance))
      continue;
    const char *part = constant_part(w, step_of(w, distance));
    return SAY(w, "sf_fma_f32(t%d, (f32)(%s), t%d * (f32)(t%d - %s))", slope, part, slope, distance,
               part);
  }
  return NULL;
}

/* A comparison of positions as one of a row's number with a constant, or NULL. */
static const char *compared_distance(const writer *w, const sf_score_term *term) {
  int a = term->operands[0], b = term->operands[1], step = step_of(w, a) - step_of(w, b);
  if (!(sf_op_describe(term->op)->flags & SF_COMPARES) || step_of(w, a) == NO_STEP ||
      step_of(w, b) == NO_STEP || abs(step) != 1 ||
      w->reach[a] + w->reach[b] + SF_SMALL_INTEGER >= INT32_MAX)
    return NULL;
  const char *part = constant_part(w, step);
  return SAY(w, "sf_sub_i32(sf_sub_i32(t%d, t%d), %s) %s -(%s)", a, b, part, infix_of(term), part);
}

/* What an operator computes in. */
static sf_dtype working_type(const writer *w, int id) {
  const sf_score_term *term = term_of(w, id);
  const sf_op_info *info = sf_op_describe(term->op);
  for (int i = term->op == SF_OP_SELECT; i < info->operands; i++)
    if (held_type(w, term->operands[i]) == SF_INT64) return SF_INT64;
  return held_type(w, info->flags & SF_COMPARES ? term->operands[0] : id);
}

/* These err by less than rounding the product to 16 bits does. */
static bool is_fast(const writer *w, int id) {
  const sf_score_term *term = term_of(w, id);
  if (!w->score->has_rounded_product || w->is_exact[id] || held_type(w, id) != SF_FLOAT32)
    return false;
  return term->op == SF_OP_DIV || term->op == SF_OP_EXP || term->op == SF_OP_SIGMOID ||
         (term->op == SF_OP_TANH && term->has_product);
}

/* A GPU's loops are unrolled for up to 128 scores, and so many sines would take long to build. */
static bool is_outlined(const writer *w, int id) {
  const sf_score_term *term = term_of(w, id);
  if (!w->is_cuda || term->kind != SF_SCORE_APPLY || term->is_on_host ||
      !(sf_op_describe(term->op)->flags & SF_COSTLY))
    return false;
  switch (term->op) {
  case SF_OP_RECIPROCAL:
  case SF_OP_SQRT:
  case SF_OP_RSQRT:
  case SF_OP_EXP:
  case SF_OP_EXP2:
  case SF_OP_LOG:
  case SF_OP_LOG2:
  case SF_OP_SIGMOID:
  case SF_OP_TANH: return term->dtype == SF_FLOAT64;
  case SF_OP_FLOOR_DIV:
  case SF_OP_MOD:
  case SF_OP_REM:
    return sf_is_float(term->dtype) || term_of(w, term->operands[1])->kind != SF_SCORE_CONSTANT;
  default: return true;
  }
}

static void add_outlined_terms(const writer *w) {
  for (int id = 1; id < w->score->count; id++) {
    if (!is_outlined(w, id)) continue;
    const sf_op_info *info = sf_op_describe(term_of(w, id)->op);
    const char *type = type_name(w, working_type(w, id));
    sf_text_add(w->text, "\nSF_OUTLINE %s sf_term_%d(%s a%s) { return sf_%s_%s(a%s); }\n", type, id,
                type, info->operands > 1 ? SAY(w, ", %s b", type) : "", info->name, type,
                info->operands > 1 ? ", b" : "");
  }
}

static const char *applied(const writer *w, int id) {
  const sf_score_term *term = term_of(w, id);
  const sf_op_info *info = sf_op_describe(term->op);
  const char *distance =
      term->op == SF_OP_CAST && !w->is_exact[id] && held_type(w, id) == SF_FLOAT32
          ? converted_distance(w, term->operands[0])
          : NULL;
  if (distance || (distance = sloped_distance(w, id))) return distance;
  if (term->op == SF_OP_CAST) return as(w, term->operands[0], held_type(w, id));
  int first = term->op == SF_OP_SELECT;
  sf_dtype dtype = working_type(w, id);
  const uint8_t *from = term->operands;
  if (infix_of(term) && compared_distance(w, term)) return compared_distance(w, term);
  if (!*w->kind && infix_of(term)) return SAY(w, "t%d %s t%d", from[0], infix_of(term), from[1]);
  if (!*w->kind && term->op == SF_OP_NOT && dtype == SF_BOOL) return SAY(w, "!t%d", from[0]);
  for (int side = 0; side < 2 && (term->op == SF_OP_ADD || term->op == SF_OP_SUB); side++) {
    const sf_score_term *product = factors_of(w, from[side]);
    bool subtracts = term->op == SF_OP_SUB;
    if (product && !sloped_distance(w, from[side]))
      return SAY(w, "sf_fma_f32(%st%d, t%d, %st%d)", subtracts && side ? "-" : "",
                 product->operands[0], product->operands[1], subtracts && !side ? "-" : "",
                 from[!side]);
  }
  const char *list = as(w, term->operands[0], first ? SF_BOOL : dtype);
  for (int i = 1; i < info->operands; i++)
    list = SAY(w, "%s, %s", list, as(w, term->operands[i], dtype));
  if (is_outlined(w, id)) return SAY(w, "sf_term_%d(%s)", id, list);
  return SAY(w, "sf_%s%s_%s(%s)", is_fast(w, id) ? "fast_" : "", info->name, type_name(w, dtype),
             list);
}

static const char *value_of(const writer *w, int id) {
  const sf_score_term *term = term_of(w, id);
  sf_dtype held = held_type(w, id);
  if (term->is_on_host) return spread(w, from_host(w, id), held);
  switch (term->kind) {
  case SF_SCORE_PRODUCT: return *w->kind ? "keys.products[at]" : "product";
  case SF_SCORE_SECOND_PRODUCT: return *w->kind ? "keys.second_products[at]" : "second_product";
  case SF_SCORE_WEIGHT: return *w->kind ? "keys.weights[at]" : "weight";
  case SF_SCORE_TOP: return "rows->top";
  case SF_SCORE_TOTAL: return "rows->total";
  case SF_SCORE_ROW_SUM: return *w->kind ? "rows->row_sum" : "row_sum";
  case SF_SCORE_INDEX:
    return term->axes == SF_ALONG_QUERIES ? "query"
           : term->axes == SF_ALONG_HEADS
               ? "head"
               : spread(w, term->axes == SF_ALONG_KEYS ? "key" : "batch", held);
  case SF_SCORE_OPERAND: return loaded(w, term, held);
  case SF_SCORE_RANDOM:
    return *w->kind ? SAY(w, "(vi32)(bits%d[key - keys.first] >> %d)", id, term->ref)
                    : SAY(w, "sf_random_bits_i64(t%d, (i64)t%d + key) >> %d", term->operands[0],
                          term->operands[1], term->ref);
  default: break;
  }
  const char *x = applied(w, id);
  if (!sf_is_half(term->dtype) || (term->dtype == SF_BFLOAT16 && !w->is_exact[id])) return x;
  return converted(w, converted(w, x, held, term->dtype), term->dtype, held);
}

/* The terms that `root` needs, of those whose axes within `mask` are `axes`. */
static void define_terms(const writer *w, int root, int mask, int axes) {
  bool is_needed[SF_MAX_SCORE_TERMS] = {0};
  is_needed[root] = true;
  sf_mark_needed(w->score, is_needed);
  for (int id = 1; id <= root; id++)
    if (is_needed[id] && (term_of(w, id)->axes & mask) == axes)
      sf_text_add(w->text, "  const %s t%d = %s%s;\n",
                  !*w->kind && held_type(w, id) == SF_BOOL ? "sf_truth"
                                                           : type_name(w, held_type(w, id)),
                  id, w->if_known[id] ? w->if_known[id] : "", value_of(w, id));
}

static void add_condition(const writer *w, const char *name, int root) {
  sf_text_add(w->text, "\nSF_INLINE sf_truth %s(const sf_attention_call *p, " POINT ") {\n", name);
  define_terms(w, root, 0, 0);
  sf_text_add(w->text, "  return t%d;\n}\n", root);
}

static void add_point_functions(const writer *w, int score) {
  sf_text_add(w->text,
              "\nSF_INLINE f32 sf_score(const sf_attention_call *p, " POINT ", f32 product) {\n");
  define_terms(w, score, 0, 0);
  sf_text_add(w->text, "  return t%d;\n}\n", score);
  add_condition(w, "sf_is_live", w->score->live);
}

static void add_point_function(const writer *w, const char *name, int root) {
  sf_text_add(w->text, "\nSF_INLINE f32 %s(const sf_attention_call *p, " POINT ") {\n", name);
  if (root) define_terms(w, root, 0, 0);
  sf_text_add(w->text, "  return %s;\n}\n", root ? SAY(w, "t%d", root) : "1");
}

static bool reads_along(const sf_score *score, int root, int axes) {
  bool is_needed[SF_MAX_SCORE_TERMS] = {0}, reads = false;
  is_needed[root] = true;
  sf_mark_needed(score, is_needed);
  for (int id = 1; id <= root; id++)
    reads |=
        is_needed[id] && score->terms[id].kind == SF_SCORE_OPERAND && score->terms[id].axes & axes;
  return reads;
}

/* Whether a faint score might not be below every clear one. */
static bool has_shallow_mask(const sf_score *score) {
  bool has = false;
  for (const sf_score_term *term = score->terms + 1; term < score->terms + score->count; term++)
    has |= term->kind == SF_SCORE_CONSTANT && sf_is_float(term->dtype) &&
           term->constant.real < -1e8 && term->constant.real > -3e38;
  return has && score->clear != score->live;
}

static void draw_random_bits(const writer *w, int root) {
  bool is_needed[SF_MAX_SCORE_TERMS] = {0};
  is_needed[root] = true;
  sf_mark_needed(w->score, is_needed);
  for (int id = 1; id <= root; id++)
    if (is_needed[id] && term_of(w, id)->kind == SF_SCORE_RANDOM)
      sf_text_add(w->text,
                  "  vu32 bits%d[SF_KEYS + 12];\n"
                  "  sf_random_keys(t%d[0], (vi64[]){%s}, key, keys.count, bits%d);\n",
                  id, term_of(w, id)->operands[0], as(w, term_of(w, id)->operands[1], SF_INT64),
                  id);
}

static void add_vector_function(const writer *w, const char *name, int root, const char *before,
                                const char *after) {
  sf_text_add(w->text,
              "\nSF_INLINE void %s(const sf_attention_call *restrict p, const sf_rows *rows, "
              "sf_keys keys, vf32 *to) {\n"
              "  const i32 batch = rows->batch;\n"
              "  const vi32 head = rows->head, query = rows->query;\n"
              "  i32 key = keys.first;\n",
              name);
  define_terms(w, root, SF_ALONG_KEYS, 0);
  draw_random_bits(w, root);
  sf_text_add(w->text,
              "  for (i64 at = 0; at < keys.count * SF_VECTORS; at += SF_VECTORS, key++) {\n");
  define_terms(w, root, SF_ALONG_KEYS, SF_ALONG_KEYS);
  sf_text_add(w->text, "  to[at] = %st%d%s;\n  }\n}\n", before, root, after);
}

/* Neighbouring gradients with one term share its values. */
static void add_gradient_functions(const writer *w) {
  const char *list = "";
  add_vector_function(w, "sf_summed_keys", w->score->summed, "", "");
  for (int i = 0; i < w->score->gradient_count; i++) {
    sf_score_gradient own = w->score->gradients[i];
    bool is_new = !i || own.term != w->score->gradients[i - 1].term;
    const char *name = is_new ? SAY(w, "sf_gradient_keys_%d", i) : "0";
    if (is_new) add_vector_function(w, name, own.term, "", "");
    list = SAY(w, "%s {%s, %d},", list, name, own.form);
  }
  sf_text_add(w->text, "\n#define SF_GRADIENTS%s\n", list);
}

static bool needs_second_product(const sf_score *score, int root) {
  bool is_needed[SF_MAX_SCORE_TERMS] = {0}, needs = false;
  is_needed[root] = true;
  sf_mark_needed(score, is_needed);
  for (int id = 1; id <= root; id++)
    needs |= is_needed[id] && score->terms[id].kind == SF_SCORE_SECOND_PRODUCT;
  return needs;
}

/* Spares the gradients the parts of the mask that they have. All that follows from a live score is
 * known in a full tile, and the mask itself in any. */
static void settle(writer *w, int id, bool holds, bool is_whole_mask) {
  const sf_score_term *term = term_of(w, id);
  w->if_known[id] =
      is_whole_mask ? SAY(w, "1 ? is_live == %d : ", holds) : SAY(w, "is_full ? %d : ", holds);
  if (term->kind != SF_SCORE_APPLY || term->is_on_host) return;
  if (term->op == SF_OP_NOT) settle(w, term->operands[0], !holds, is_whole_mask);
  for (int i = 0; i < 2 && term->op == (holds ? SF_OP_AND : SF_OP_OR); i++)
    settle(w, term->operands[i], holds, false);
}

/* The host's factor of the gradient of the products is left until that has been summed, so that
 * float16 does not lose small terms. */
static void add_gradient_point_functions(writer w) {
  static const char *const roles[] = {"QUERY", "KEY", "VALUE"};
  const sf_score *score = w.score;
  const char *factor = "1", *list = "";
  int numbers[] = {-1, -1, -1, -1};
  bool reads_tile = reads_along(score, score->value, SF_ALONG_TILE);
  sf_text_add(w.text,
              "\nSF_INLINE sf_row_figures sf_given_figures(const sf_attention_call *p, " POINT
              ") {\n  const sf_row_figures given = {%s, %s, %s};\n  return given;\n}\n",
              value_of(&w, score->given.top),
              score->given.log_total ? value_of(&w, score->given.log_total) : "0",
              value_of(&w, score->summed));
  if (!term_of(&w, score->live)->is_on_host) settle(&w, score->live, true, true);
  sf_text_add(w.text, "\nSF_INLINE f32 sf_gradient_term(const sf_attention_call *p, " POINT
                      ", i32 number, sf_truth is_full, sf_truth is_live, f32 row_sum, f32 product, "
                      "f32 second_product, f32 weight) {\n");
  for (int i = 0; i < score->gradient_count; i++) {
    sf_score_gradient own = score->gradients[i];
    const sf_score_term *term = term_of(&w, own.term);
    if (own.role <= SF_FOR_KEY && term->kind == SF_SCORE_APPLY && term->op == SF_OP_MUL &&
        term_of(&w, term->operands[1])->is_on_host)
      own.term = term->operands[0], factor = from_host(&w, term->operands[1]);
    sf_text_add(w.text, "  if (number == %d) {\n", i);
    define_terms(&w, own.term, 0, 0);
    sf_text_add(w.text, "  return t%d;\n  }\n", own.term);
    numbers[own.role] = i;
    reads_tile |= reads_along(score, own.term, SF_ALONG_TILE);
    list = SAY(&w, "%s X(%d, %d, %d, %d)", list, i, own.form, needs_second_product(score, own.term),
               own.role == SF_FOR_KEY || own.role == SF_FOR_VALUE ? 2 : 4);
  }
  sf_text_add(w.text,
              "  return 0;\n}\n\n"
              "SF_INLINE f32 sf_gradient_factor(const sf_attention_call *p) { return %s; }\n\n"
              "enum { SF_WHOLE, SF_OVER_KEYS, SF_OVER_QUERIES, SF_GRADIENT_COUNT = %d };\n"
              "#define SF_EACH_GRADIENT(X)%s\n#define SF_SCORE_READS_TILE %d\n",
              factor, score->gradient_count, list, reads_tile);
  for (int i = 0; i < SF_COUNT(roles); i++)
    sf_text_add(w.text, "#define SF_FOR_%s %d\n", roles[i], numbers[i]);
}

static void add_summarised(const writer *w) {
  sf_text_add(w->text,
              "\nSF_INLINE i64 sf_summarised(const sf_attention_call *p, i32 number, " POINT
              ") {\n");
  for (int i = 0; i < w->score->summary_count; i++) {
    sf_text_add(w->text, "  if (number == %d) {\n", i);
    define_terms(w, w->score->summaries[i], 0, 0);
    sf_text_add(w->text, "  return t%d;\n  }\n", w->score->summaries[i]);
  }
  sf_text_add(w->text, "  return 0;\n}\n");
}

static void define_bounds(const writer *w, int id, bool *is_defined) {
  const sf_score_term *term = term_of(w, id);
  const uint8_t *summary = memchr(w->score->summaries, id, SF_MAX_SUMMARIES);
  const char *bounds;
  if (is_defined[id]) return;
  is_defined[id] = true;
  if (summary) {
    bounds =
        SAY(w, "sf_summary_of(p, %d, %d, tile)", (int)(summary - w->score->summaries), term->axes);
  } else if (!(term->axes & SF_ALONG_TILE)) {
    bounds = SAY(w, "sf_between(t%d, t%d)", id, id);
  } else if (term->kind == SF_SCORE_INDEX) {
    const char *ends = term->axes == SF_ALONG_KEYS ? "keys" : "queries";
    bounds = SAY(w, "sf_between(tile.%s[0], tile.%s[1])", ends, ends);
  } else {
    bounds = SAY(w, "sf_bound_%s(", sf_op_describe(term->op)->name);
    for (int i = 0; i < 3 && term->operands[i]; i++) {
      define_bounds(w, term->operands[i], is_defined);
      bounds = SAY(w, "%s%sb%d", bounds, i ? ", " : "", term->operands[i]);
    }
    bounds = SAY(w, "%s)", bounds);
    int64_t count = INT64_C(1) << sf_min(8 * sf_dtype_bytes(term->dtype), 32);
    int64_t least = term->dtype == SF_UINT8 ? 0 : -count / 2;
    if (term->dtype != SF_INT64 && term->dtype != SF_BOOL)
      bounds =
          SAY(w, "sf_wrapped(%s, %" PRId64 "LL, %" PRId64 "LL)", bounds, least, least + count - 1);
  }
  sf_text_add(w->text, "  const sf_bounds b%d = %s;\n", id, bounds);
}

static void add_bounds(const writer *w, const char *name, int root) {
  sf_text_add(w->text,
              "\nSF_INLINE sf_bounds sf_bound_%s(const sf_attention_call *p, sf_tile tile) {\n"
              "  const i32 batch = tile.batch, head = tile.head, query = 0, key = 0;\n",
              name);
  define_terms(w, root, SF_ALONG_TILE, 0);
  define_bounds(w, root, (bool[SF_MAX_SCORE_TERMS]){0});
  sf_text_add(w->text, "  return b%d;\n}\n", root);
}

/* Conditions on data cost loads, so a tile in which they all hold is masked only by the rest. */
static void add_parted_mask(const writer *w, const writer *in_row) {
  sf_conditions all = sf_conditions_of(w->score);
  const char *bounds = "1";
  writer plain = *w;
  plain.thread_axis = 0;
  for (int is_on_data = 0; is_on_data < 2; is_on_data++) {
    sf_text_add(w->text,
                "\nSF_INLINE sf_truth %s(const sf_attention_call *p, " POINT
                "%s) {\n  sf_truth holds = 1;\n",
                is_on_data ? "sf_data_shows" : "sf_indices_show",
                is_on_data || w->score->gradient_count ? "" : ", sf_row_loads row");
    for (int i = 0; i < all.count; i++) {
      if (all.items[i].is_on_data != is_on_data) continue;
      sf_text_add(w->text, "  {\n");
      define_terms(is_on_data ? &plain : in_row, all.items[i].term, 0, 0);
      sf_text_add(w->text, "  holds = holds && %st%d;\n  }\n", all.items[i].is_negated ? "!" : "",
                  all.items[i].term);
    }
    sf_text_add(w->text, "  return holds;\n}\n");
  }
  for (int i = 0; i < all.count; i++) {
    if (!all.items[i].is_on_data) continue;
    add_bounds(&plain, SAY(w, "condition_%d", i), all.items[i].term);
    bounds = SAY(w,
                 all.items[i].is_negated ? "%s & !sf_bound_condition_%d(p, tile).high"
                                         : "%s & !!sf_bound_condition_%d(p, tile).low",
                 bounds, i);
  }
  sf_text_add(w->text,
              "\n#define sf_data_hides_none(p, tile) (%s)\n#define SF_DATA_IS_SEPARABLE %d\n",
              bounds, all.is_separable);
}

/* For the loop on wgmma. The first few loads that are the same along the keys are made once a row.
 */
static void add_row_functions(const writer *w, int score) {
  writer in_row = *w;
  const char *fields = "", *values = "";
  in_row.thread_axis = SF_ALONG_KEYS;
  for (int id = 1, count = 0; id < w->score->count && count < MOST_ROW_LOADS; id++) {
    if (term_of(w, id)->kind != SF_SCORE_OPERAND || term_of(w, id)->axes & SF_ALONG_KEYS) continue;
    fields = SAY(w, "%s %s t%d;", fields, type_name(w, held_type(w, id)), id);
    values = SAY(w, "%s, (%s)%s", values, type_name(w, held_type(w, id)), value_of(w, id));
    in_row.if_known[id] = SAY(w, "1 ? row.t%d : ", id);
    count++;
  }
  sf_text_add(w->text,
              "\ntypedef struct { b8 unused;%s } sf_row_loads;\n\n"
              "SF_INLINE sf_row_loads sf_load_row(const sf_attention_call *p, " POINT ") {\n"
              "  const sf_row_loads row = {0%s};\n  return row;\n}\n\n"
              "SF_INLINE f32 sf_score_in_row(const sf_attention_call *p, " POINT
              ", sf_row_loads row, f32 product) {\n",
              fields, values);
  define_terms(&in_row, score, 0, 0);
  sf_text_add(w->text, "  return t%d;\n}\n", score);
  add_parted_mask(w, &in_row);
  sf_text_add(
      w->text,
      "#define SF_SCORE_READS_KEYS %d\n#define SF_TESTS_TOPS %d\n#define SF_HAS_PLAIN_SCORES %d\n",
      reads_along(w->score, score, SF_ALONG_KEYS), has_shallow_mask(w->score),
      term_of(w, w->score->unscaled)->kind == SF_SCORE_PRODUCT);
}

void sf_add_score_functions(sf_text *text, const sf_score *score, const sf_class *class,
                            bool is_cuda) {
  writer w = {.text = text, .score = score, .is_cuda = is_cuda, .kind = ""};
  analyse(&w, class->is_wide);
  add_outlined_terms(&w);
  add_summarised(&w);
  add_bounds(&w, "live", score->live);
  add_bounds(&w, "clear", score->clear);
  if (is_cuda) {
    int value = class->tiling.knobs[SF_KNOB_FOLDS_FACTOR] ? score->unscaled : score->value;
    if (class->tiling.loop == SF_ATTEND_BACK_BY_WGMMA) w.thread_axis = SF_ALONG_QUERIES;
    add_point_functions(&w, value);
    if (score->sink) add_point_function(&w, "sf_sink", score->sink);
    add_point_function(&w, "sf_kept", score->kept);
    if (score->gradient_count) add_gradient_point_functions(w), add_parted_mask(&w, &w);
    if (class->tiling.loop == SF_ATTEND_BY_WGMMA) add_row_functions(&w, value);
    if (class->tiling.loop == SF_ATTEND_IN_CLUSTERS) add_condition(&w, "sf_is_clear", score->clear);
    return;
  }
  w.kind = "v";
  add_vector_function(&w, "sf_score_keys", score->value, "", "");
  add_vector_function(&w, "sf_mask_keys", score->live, "sf_select_vf32(",
                      ", to[at], SF_F32(SF_MINUS_INFINITY))");
  if (score->kept) add_vector_function(&w, "sf_keep_keys", score->kept, "to[at] * ", "");
  if (score->sink) add_vector_function(&w, "sf_sink_keys", score->sink, "", "");
  if (score->gradient_count) add_gradient_functions(&w);
}
