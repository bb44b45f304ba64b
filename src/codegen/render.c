/* What the targets render alike: parameters, loops and scalars. */
#include "codegen/render.h"

#include "embedded.h"

#include "base/scalar.h"
#include "codegen/tiles/text.h"
#include "runtime/tiles/tiles.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

void sf_line(sf_renderer *r, const char *format, ...) {
  va_list arguments, again;
  va_start(arguments, format);
  va_copy(again, arguments);
  size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
  va_end(arguments);
  char *line = sf_arena_alloc(r->text->arena, bytes);
  vsnprintf(line, bytes, format, again);
  va_end(again);
  sf_text_add(r->text, "%*s%s\n", 2 * r->depth, "", line);
}

const char *sf_type_name(const sf_renderer *r, int id) {
  return sf_dtype_short_name(sf_type_of(r->ir, id));
}

/* Fractions are written as bits, which no locale can change. */
static const char *literal(sf_renderer *r, sf_dtype dtype, sf_scalar value) {
  const char *type = sf_dtype_short_name(dtype);
  if (!sf_is_float(dtype)) {
    if (value.integer == INT64_MIN) return "(-0x7fffffffffffffffLL - 1)";
    return SF_SAY(r, "%" PRId64 "%s", value.integer, dtype == SF_INT64 ? "LL" : "");
  }
  if (!sf_is_narrow_float(dtype) && !signbit(value.real) && value.real < INT32_MAX &&
      value.real == trunc(value.real))
    return SF_SAY(r, "(%s)%d", type, (int)value.real);
  uint64_t bits = 0;
  sf_scalar_store(&bits, dtype, value);
  if (sf_is_narrow_float(dtype)) return SF_SAY(r, "0x%" PRIx64, bits);
  return SF_SAY(r, "sf_%s_bits_u%d(0x%" PRIx64 "U)", type, 8 * sf_dtype_bytes(dtype), bits);
}

const char *sf_name_of(sf_renderer *r, int id) {
  const sf_instruction *at = sf_instruction_of(r->ir, id);
  if (at->code == SF_IR_CONSTANT) return literal(r, at->dtype, at->constant);
  return SF_SAY(r, "%c%d", at->code == SF_IR_LOOP ? 'n' : 't', id);
}

const char *sf_function_name(sf_renderer *r, const sf_instruction *at, const char *kind) {
  const char *own = sf_dtype_short_name(at->dtype);
  if (at->code == SF_IR_FMA) return SF_SAY(r, "sf_fma_%s%s", kind, own);
  if (at->code == SF_IR_DIVIDE) return SF_SAY(r, "sf_divide_%s%s", kind, own);
  const sf_op_info *info = sf_op_describe(at->op);
  const char *from = sf_type_name(r, at->operands[info->operands - 1]);
  if (at->op == SF_OP_CAST || at->op == SF_OP_BITCAST)
    return SF_SAY(r, "sf_%s%s_%s_%s%s", kind, own, at->op == SF_OP_CAST ? "from" : "bits", kind,
                  from);
  return SF_SAY(r, "sf_%s%s_%s%s", at->ref && sf_is_float(at->dtype) ? "fast_" : "", info->name,
                kind, from);
}

const char *sf_call_text(sf_renderer *r, const char *function, const sf_instruction *at,
                         const char *(*operand)(sf_renderer *r, int id)) {
  const char *list = operand(r, at->operands[0]);
  if (at->code == SF_IR_APPLY && at->ref && !sf_is_float(at->dtype))
    return SF_SAY(r, "%s %c %s", list,
                  at->op == SF_OP_ADD   ? '+'
                  : at->op == SF_OP_SUB ? '-'
                                        : '*',
                  operand(r, at->operands[1]));
  for (int i = 1; i < SF_COUNT(at->operands) && at->operands[i]; i++)
    list = SF_SAY(r, "%s, %s", list, operand(r, at->operands[i]));
  return SF_SAY(r, "%s(%s)", function, list);
}

const char *sf_pointer_text(sf_renderer *r, const sf_instruction *at) {
  const char *type = sf_dtype_short_name(at->dtype), *base = sf_name_of(r, at->operands[0]);
  if (!(at->ref & SF_IN_SHARED)) return SF_SAY(r, "((%s *)%s)", type, base);
  base = SF_SAY(r, "%s + %s", r->dialect->shared_memory, base);

  return SF_SAY(r, "((%s *)(%s))", type, base);
}

void sf_render_fault(sf_renderer *r, const sf_instruction *at, const char *lead,
                     const char *(*operand)(sf_renderer *r, int id)) {
  sf_line(r, "%sif (%s) sf_report_index(%s, %s, %s);", lead, operand(r, at->operands[1]),
          sf_name_of(r, at->operands[0]), operand(r, at->operands[2]), operand(r, at->operands[3]));
}

static bool is_pointer(const sf_ir *ir, int argument) {
  return ir->arguments.items[argument].kind >= SF_ARG_ADDRESS;
}

static void render_argument(sf_renderer *r, int id, const sf_instruction *at) {
  const char *type = sf_type_name(r, id);
  if (is_pointer(r->ir, at->ref))
    sf_line(r, "char *const t%d = p.a%d;", id, at->ref);
  else
    sf_line(r,
            at->dtype == SF_FLOAT64 ? "const %s t%d = sf_f64_bits_i64(p.a%d);"
                                    : "const %s t%d = p.a%d;",
            type, id, at->ref);
}

static void render_scope(sf_renderer *r, int scope);

static void render_loop(sf_renderer *r, int id, const sf_instruction *at) {

  sf_line(r, "%sfor (%s n%d = %s; n%d < %s; n%d++) {", r->dialect->loop_hints[at->ref],
          sf_type_name(r, id), id, sf_name_of(r, at->operands[0]), id,
          sf_name_of(r, at->operands[1]), id);
  r->depth++;
  render_scope(r, at->scope);
  r->depth--;
  sf_line(r, "}");
}

static const char *scalar_value(sf_renderer *r, const sf_instruction *at) {
  if (at->code == SF_IR_BLOCK) return "block";
  if (at->code == SF_IR_ROW_WINDOW) return at->ref ? "end_row" : "first_row";
  if (at->code == SF_IR_TILE) return "tile";
  if (at->code == SF_IR_THREAD) return at->ref ? "segment" : "thread";
  if (at->code != SF_IR_READ && at->code != SF_IR_LOAD)
    return sf_call_text(r, sf_function_name(r, at, ""), at, sf_name_of);
  const char *array =
      at->code == SF_IR_READ ? sf_name_of(r, at->operands[0]) : sf_pointer_text(r, at);
  const char *element = SF_SAY(r, "%s[%s]", array, sf_name_of(r, at->operands[1]));
  return at->operands[2] ? SF_SAY(r, "%s ? %s : 0", sf_name_of(r, at->operands[2]), element)
                         : element;
}

static void render_scalar(sf_renderer *r, int id, const sf_instruction *at) {
  const int *operands = at->operands;
  switch (at->code) {
  case SF_IR_CONSTANT: break;
  case SF_IR_ARGUMENT: render_argument(r, id, at); break;
  case SF_IR_LOOP: render_loop(r, id, at); break;
  case SF_IR_VARIABLE: sf_line(r, "%s t%d[%d];", sf_type_name(r, id), id, at->ref); break;
  case SF_IR_WRITE:
    sf_line(r, "t%d[%s] = %s;", operands[0], sf_name_of(r, operands[1]),
            sf_name_of(r, operands[2]));
    break;
  case SF_IR_FAULT: sf_render_fault(r, at, "", sf_name_of); break;
  default: sf_line(r, "const %s t%d = %s;", sf_type_name(r, id), id, scalar_value(r, at));
  }
}

static void render_scope(sf_renderer *r, int scope) {
  const sf_scope *own = &r->ir->scopes.items[scope];
  for (int i = 0; i < own->body.count; i++) {
    int id = own->body.items[i];
    const sf_instruction *at = sf_instruction_of(r->ir, id);
    if (at->is_used && !r->dialect->instruction(r, id, at)) render_scalar(r, id, at);
  }
}

void sf_render_body(sf_renderer *r) {
  r->depth++;
  render_scope(r, 0);
  r->depth--;
}

static void render_parameters(sf_renderer *r, const char *name) {
  sf_text_add(r->text, "\ntypedef struct {");
  for (int i = 0; i < r->ir->arguments.count; i++)
    sf_text_add(r->text, " %sa%d;", is_pointer(r->ir, i) ? "char *" : "i64 ", i);
  sf_text_add(r->text, " } %s_params;\n\n", name);
}

int sf_entries_of(const sf_ir *ir) {
  return ir->tiling ? sf_main_loop_of(ir->tiling)->entry_count : 1;
}

const char *sf_render_source(sf_arena *arena, const sf_lowered *lowered, const sf_ir *prologue,
                             const char *const *names, size_t *out_prelude_length) {
  sf_text text = {.arena = arena};
  const sf_ir *first = lowered->launches.items[0];
  sf_renderer r = {.text = &text, .dialect = first->is_cuda ? &sf_cuda_dialect : &sf_cpu_dialect};
  /* One call anywhere in a kernel makes ptxas wait for each wgmma before it starts the next. */
  if (first->tiling) sf_text_add(&text, "#define SF_MAKES_NO_CALLS\n");
  r.dialect->prelude(&text, first->lanes);
  if (first->tiling && first->is_cuda)
    sf_text_add(&text, "%s%s", sf_embedded_fragments_cuh, sf_embedded_epilogue_math_cuh);
  *out_prelude_length = text.length;
  if (prologue) {
    r.ir = prologue;
    render_parameters(&r, "sf_unpack");
    r.dialect->function(&r);
  }
  for (int i = 0; i < lowered->launches.count; i++) {
    r.ir = lowered->launches.items[i];
    render_parameters(&r, r.ir->tiling ? "sf_finish" : *names);
    if (r.ir->tiling) {
      r.dialect->function(&r);
      sf_add_main_loop(&text, r.ir->tiling, names);
    } else {
      r.dialect->entry(&r, *names);
    }
    names += sf_entries_of(r.ir);
  }
  return text.chars;
}
