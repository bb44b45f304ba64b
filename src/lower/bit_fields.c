/* Small integers that become floats in a prologue. On a GPU, converting each by itself would take
 * the slow unit, so pairs are placed in the mantissa of a constant, which is then subtracted. A CPU
 * widens the loaded elements once for all their fields, as it has no shifts of bytes. Where a
 * vector has a lane for each value of a field, what follows from it is computed for those, and
 * looked up. */
#include "lower/lowering.h"

#include <math.h>

enum { BYTE = 8, LARGEST_EXACT = 256 }; /* in bfloat16 */

/* Bits of a loaded element, plus a constant. A width of 0 stands for any other value. */
typedef struct {
  int load, first, width;
  bool is_signed;
  int64_t addend;
} bit_field;

static int bits_of(sf_dtype dtype) { return BYTE * sf_dtype_bytes(dtype); }

static int64_t least_of(bit_field field) {
  return field.addend - (field.is_signed ? INT64_C(1) << (field.width - 1) : 0);
}

static int64_t most_of(bit_field field) {
  return least_of(field) + (INT64_C(1) << field.width) - 1;
}

static bit_field unless_wrapped(bit_field field, sf_dtype dtype) {
  int64_t most = sf_is_half(dtype)    ? LARGEST_EXACT
                 : dtype == SF_UINT8  ? UINT8_MAX
                 : dtype == SF_INT8   ? INT8_MAX
                 : dtype == SF_INT16  ? INT16_MAX
                 : sf_is_float(dtype) ? 1 << 24
                                      : INT32_MAX;
  bool fits = field.width && dtype != SF_BOOL && most_of(field) <= most &&
              least_of(field) >= (dtype == SF_UINT8    ? 0
                                  : sf_is_float(dtype) ? -most
                                                       : -most - 1);
  return fits ? field : (bit_field){0};
}

static bit_field match(const sf_kernel *kernel, int id);

/* (x << up) >> down, in a signed type, is how tensor code takes a signed field. */
static bit_field match_shift(const sf_kernel *kernel, const sf_term *term, int64_t down) {
  const sf_term *inner = sf_term_of(kernel, term->operands[0]);
  const sf_term *up = sf_term_of(kernel, inner->operands[1]);
  bool is_raised = inner->kind == SF_TERM_APPLY && inner->op == SF_OP_SHIFT_LEFT &&
                   up->kind == SF_TERM_CONSTANT && term->dtype != SF_UINT8;
  bit_field field = match(kernel, is_raised ? inner->operands[0] : term->operands[0]);
  if (is_raised) {
    int64_t raised = up->constant.integer;
    if (raised < 0 || raised > down || bits_of(term->dtype) - raised > field.width)
      return (bit_field){0};
    field.width = bits_of(term->dtype) - (int)raised;
    field.is_signed = true;
    down -= raised;
  }
  if (field.addend || down < 0 || down >= field.width) return (bit_field){0};
  return (bit_field){field.load, field.first + (int)down, field.width - (int)down, field.is_signed,
                     0};
}

static bit_field match(const sf_kernel *kernel, int id) {
  const sf_term *term = sf_term_of(kernel, id), *second = sf_term_of(kernel, term->operands[1]);
  if (term->kind == SF_TERM_LOAD && sf_dtype_kind(term->dtype) & SF_KIND_INTEGER &&
      bits_of(term->dtype) <= 32)
    return (bit_field){id, 0, bits_of(term->dtype), term->dtype != SF_UINT8, 0};
  if (term->kind != SF_TERM_APPLY) return (bit_field){0};
  if (term->op == SF_OP_CAST) return unless_wrapped(match(kernel, term->operands[0]), term->dtype);
  bool is_float = sf_is_float(term->dtype);
  double real = is_float ? second->constant.real : (double)second->constant.integer;
  if (!term->operands[1] || second->kind != SF_TERM_CONSTANT || real != trunc(real) ||
      fabs(real) > LARGEST_EXACT)
    return (bit_field){0};
  int64_t value = (int64_t)real;
  if (term->op == SF_OP_SHIFT_RIGHT) return match_shift(kernel, term, value);
  if (term->op != SF_OP_AND && term->op != SF_OP_ADD && term->op != SF_OP_SUB)
    return (bit_field){0};
  bit_field field = match(kernel, term->operands[0]);
  if (term->op != SF_OP_AND) {
    field.addend += term->op == SF_OP_ADD ? value : -value;
    return unless_wrapped(field, term->dtype);
  }
  int width = __builtin_popcountll((uint64_t)value);
  if (field.addend || value <= 0 || value & (value + 1) || width > field.width)
    return (bit_field){0};
  return (bit_field){field.load, field.first, width, false, 0};
}

static int with_word(sf_ir *ir, sf_op op, int words, int64_t word) {
  if (!word) return words;
  int operands[] = {words, sf_ir_constant(ir, SF_INT32, (sf_scalar){.integer = word}), 0};
  return sf_ir_apply(ir, op, operands, false);
}

static int widen_in_words(sf_lowering *l, sf_point *point, bit_field field, sf_dtype dtype) {
  enum { WORD = 32 };
  sf_ir *ir = l->ir;
  sf_dtype loaded = sf_term_of(l->s->kernel, field.load)->dtype;
  int words = sf_ir_cast(ir, sf_term_at(l, point, field.load), SF_INT32);
  int end = field.first + field.width;
  bool is_extended = end == bits_of(loaded) && field.is_signed == (loaded != SF_UINT8);
  int raised = field.is_signed && !is_extended ? WORD - end : 0;
  words = with_word(ir, SF_OP_SHIFT_LEFT, words, raised);
  words = with_word(ir, SF_OP_SHIFT_RIGHT, words, raised + field.first);
  if (!field.is_signed && !is_extended)
    words = with_word(ir, SF_OP_AND, words, (INT64_C(1) << field.width) - 1);
  return sf_ir_cast(ir, with_word(ir, SF_OP_ADD, words, field.addend), dtype);
}

enum { FEWEST_LANES = 8 }; /* narrower vectors have no such instruction */
enum { IN_TABLE = -1 };    /* stands for the load at a point that is already a table */

/* A term that varies along a run only through one field. */
typedef struct {
  sf_lowering *l;
  sf_point *table; /* at which lane k has the field's bits equal to k */
  bit_field field;
  bool *is_seen;
} tabulation;

static int values_by_lane(sf_ir *ir, bit_field field, sf_dtype dtype) {
  int lanes = sf_ir_pure(
      ir, (sf_instruction){.code = SF_IR_LANE_NUMBERS, .dtype = SF_INT32, .is_vector = true});
  int count = 1 << field.width;
  lanes = with_word(ir, SF_OP_XOR, with_word(ir, SF_OP_AND, lanes, count - 1),
                    field.is_signed ? count / 2 : 0);
  return sf_ir_cast(ir, with_word(ir, SF_OP_ADD, lanes, least_of(field)), dtype);
}

/* The table may hold values that the data lacks, so no test in it may be able to fail. */
static bool is_always_in_range(const sf_kernel *kernel, const sf_term *test) {
  bit_field index = match(kernel, test->operands[0]);
  const sf_term *limit = sf_term_of(kernel, test->operands[1]);
  return !test->operands[2] && index.width && least_of(index) >= 0 &&
         limit->kind == SF_TERM_CONSTANT && most_of(index) < limit->constant.integer;
}

static bool tabulates(tabulation *t, int id) {
  const sf_kernel *kernel = t->l->s->kernel;
  const sf_term *term = sf_term_of(kernel, id);
  int last = kernel->axis_count - 1;
  if (!id || t->is_seen[id] || !(term->axes >> last)) return true;
  t->is_seen[id] = true;
  bit_field field = match(kernel, id);
  if (field.width && INT64_C(1) << field.width <= t->l->ir->lanes) {
    if (!t->field.width) t->field = field;
    t->table->terms[id] = values_by_lane(t->l->ir, field, term->dtype);
    return field.load == t->field.load && field.first == t->field.first &&
           field.width == t->field.width;
  }
  if (term->kind == SF_TERM_IN_RANGE) {
    t->table->terms[id] = sf_ir_constant(t->l->ir, SF_BOOL, (sf_scalar){.integer = 1});
    return is_always_in_range(kernel, term);
  }
  t->table->terms[id] = 0;
  bool follows = term->kind == SF_TERM_APPLY ||
                 (term->kind == SF_TERM_LOAD && !(kernel->forms.items[term->ref].axes >> last));
  for (int i = 0; follows && i < SF_COUNT(term->operands); i++)
    follows = tabulates(t, term->operands[i]);
  if (follows && term->kind == SF_TERM_LOAD) { /* with no mask, it can leave the loops */
    if (sf_term_of(kernel, term->operands[1])->kind != SF_TERM_IN_RANGE) return false;
    int offset = sf_term_at(t->l, t->table, term->operands[0]);
    t->table->terms[id] =
        sf_emit_load(t->l, sf_form_access(t->l, t->table, term->ref, offset, 0, 0), 0);
  }
  return follows;
}

static int look_up(sf_lowering *l, sf_point *point, int id) {
  sf_ir *ir = l->ir;
  const sf_kernel *kernel = l->s->kernel;
  sf_dtype dtype = sf_term_of(kernel, id)->dtype;
  if (ir->lanes < FEWEST_LANES || (dtype != SF_FLOAT32 && !sf_is_half(dtype))) return 0;
  sf_point table = *point;
  table.terms = SF_COPY(ir->arena, point->terms, kernel->terms.count);
  tabulation t = {l, &table, .is_seen = SF_NEW(ir->arena, bool, kernel->terms.count)};
  if (!tabulates(&t, id) || !t.field.width || point->terms[t.field.load] == IN_TABLE) return 0;
  table.terms[t.field.load] = IN_TABLE;
  int words = sf_ir_cast(ir, sf_term_at(l, point, t.field.load), SF_INT32);
  return sf_ir_pure(
      ir, (sf_instruction){.code = SF_IR_SWAP_LANES,
                           .dtype = dtype,
                           .is_vector = true,
                           .operands = {sf_term_at(l, &table, id),
                                        with_word(ir, SF_OP_SHIFT_RIGHT, words, t.field.first)}});
}

int sf_widen_bit_field(sf_lowering *l, sf_point *point, int id) {
  sf_dtype dtype = sf_term_of(l->s->kernel, id)->dtype;
  if (!l->ir->is_prologue || !(l->ir->is_cuda ? sf_is_half(dtype) : sf_is_float(dtype))) return 0;
  int found = l->ir->is_cuda ? 0 : look_up(l, point, id);
  if (found) return found;
  bit_field field = match(l->s->kernel, id);
  if (field.width && !l->ir->is_cuda) return widen_in_words(l, point, field, dtype);
  /* The constant that is subtracted is the least value's distance from the one that holds it. */
  if (!field.width || field.first % BYTE + field.width > BYTE ||
      least_of(field) < -LARGEST_EXACT / 2 || least_of(field) > LARGEST_EXACT / 2)
    return 0;
  int load = sf_term_at(l, point, field.load);
  const sf_instruction *loaded = sf_instruction_of(l->ir, load);
  if (loaded->code != SF_IR_LOAD || !(loaded->ref & SF_ALIGNED)) return 0;
  return sf_ir_pure(l->ir, (sf_instruction){.code = SF_IR_BIT_FIELD,
                                            .dtype = dtype,
                                            .is_vector = true,
                                            .operands = {load, sf_ir_index(l->ir, field.first),
                                                         sf_ir_index(l->ir, field.width),
                                                         sf_ir_index(l->ir, least_of(field))},
                                            .ref = field.is_signed});
}
