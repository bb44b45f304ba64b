/* The loop IR as text. A value has the number that it has in the generated source. */
#include "lower/ir.h"

typedef struct {
  sf_text *text;
  sf_env *env;
  const sf_ir *ir;
} printer;

static void print_value(const printer *p, int id) {
  const sf_instruction *at = sf_instruction_of(p->ir, id);
  if (!id)
    sf_text_add(p->text, "_");
  else if (at->code == SF_IR_CONSTANT)
    sf_text_add_scalar(p->text, at->dtype, at->constant);
  else
    sf_text_add(p->text, "v%d", id);
}

static void print_argument(const printer *p, const sf_argument *argument) {
  static const char *const manners[] = {[SF_AS_IS] = "",
                                        [SF_AS_MAGIC32] = " multiplier of",
                                        [SF_AS_MAGIC64] = " multiplier of",
                                        [SF_AS_SHIFT] = " shift of"};
  sf_text *text = p->text;
  sf_text_add(text, "%s ", manners[argument->as]);
  switch (argument->kind) {
  case SF_ARG_SIZE: sf_text_add(text, "%s", sf_sym_text(p->env, argument->size)); break;
  case SF_ARG_SCALAR: sf_text_add(text, "s%d", argument->ref); break;
  case SF_ARG_STRIDE: sf_text_add(text, "f%d.stride%d", argument->ref, argument->dimension); break;
  case SF_ARG_ORIGIN: sf_text_add(text, "f%d.origin", argument->ref); break;
  case SF_ARG_ADDRESS: sf_text_add(text, "f%d.address", argument->ref); break;
  case SF_ARG_SCRATCH:
    sf_text_add(text, "scratch + %s", sf_sym_text(p->env, argument->size));
    break;
  case SF_ARG_FAULTS: sf_text_add(text, "faults"); break;
  }
}

/* What `op` and `ref` say. */
static void print_attributes(const printer *p, const sf_instruction *at) {
  static const char *const unrollings[] = {
      [SF_ROLLED] = " rolled", [SF_UNROLLED] = " unrolled", [SF_AS_COMPILER_LIKES] = ""};
  static const char *const syncs[] = {[SF_SYNC_BLOCK] = "block",
                                      [SF_SYNC_OPEN_MAILBOXES] = "open_mailboxes",
                                      [SF_SYNC_AWAIT_CLUSTER] = "await_cluster",
                                      [SF_SYNC_RECEIVE] = "receive",
                                      [SF_SYNC_STAGED] = "staged"};
  sf_text *text = p->text;
  switch (at->code) {
  case SF_IR_ARGUMENT: print_argument(p, &p->ir->arguments.items[at->ref]); break;
  case SF_IR_LOOP: sf_text_add(text, "%s", unrollings[at->ref]); break;
  case SF_IR_SYNC: sf_text_add(text, " %s", syncs[at->ref]); break;
  case SF_IR_THREAD:
  case SF_IR_YIELD:
  case SF_IR_LANE:
  case SF_IR_SWAP_LANES:
  case SF_IR_SHUFFLE:
  case SF_IR_VARIABLE: sf_text_add(text, " %d", at->ref); break;
  case SF_IR_LOAD:
  case SF_IR_STORE:
    sf_text_add(text, "%s%s", at->ref & SF_IN_SHARED ? " shared" : "",
                at->ref & SF_ALIGNED      ? " aligned"
                : at->ref & SF_CONTIGUOUS ? " contiguous"
                                          : "");
    if (at->code == SF_IR_STORE && at->op != SF_OP_COPY)
      sf_text_add(text, " %s", sf_op_describe(at->op)->name);
    break;
  default: break;
  }
}

static void print_instruction(const printer *p, int id) {
  const sf_instruction *at = sf_instruction_of(p->ir, id);
  sf_text *text = p->text;
  if (!sf_code_describe(at->code)->has_effect) {
    sf_text_add(text, "v%d: %s", id, sf_dtype_short_name(at->dtype));
    if (at->is_vector) sf_text_add(text, "x%d", p->ir->lanes);
    sf_text_add(text, " = ");
  }
  if (at->code == SF_IR_APPLY)
    sf_text_add(text, "%s%s", at->ref && sf_is_float(at->dtype) ? "fast " : "",
                sf_op_describe(at->op)->name);
  else
    sf_text_add(text, "%s", sf_code_describe(at->code)->name);
  print_attributes(p, at);
  int count = SF_COUNT(at->operands);
  while (count && !at->operands[count - 1]) count--;
  for (int i = 0; i < count; i++) {
    sf_text_add(text, i ? ", " : "(");
    print_value(p, at->operands[i]);
  }
  sf_text_add(text, count ? ")\n" : "\n");
}

static void print_scope(const printer *p, int scope, int depth) {
  const sf_scope *own = &p->ir->scopes.items[scope];
  for (int i = 0; i < own->body.count; i++) {
    const sf_instruction *at = sf_instruction_of(p->ir, own->body.items[i]);
    if (!at->is_used || at->code == SF_IR_CONSTANT) continue;
    sf_text_add(p->text, "%*s", 2 * depth, "");
    print_instruction(p, own->body.items[i]);
    if (at->code == SF_IR_LOOP) print_scope(p, at->scope, depth + 1);
  }
}

void sf_print_ir(sf_text *text, sf_env *env, const sf_ir *ir) {
  sf_text_add(text, "launch %s blocks", sf_sym_text(env, ir->blocks));
  if (ir->is_cuda)
    sf_text_add(text, " of [%s, %s, %s] threads, in clusters of %s",
                sf_sym_text(env, ir->threads[0]), sf_sym_text(env, ir->threads[1]),
                sf_sym_text(env, ir->threads[2]), sf_sym_text(env, ir->cluster));
  sf_text_add(text, ", with %s shared bytes\n", sf_sym_text(env, ir->shared_bytes));
  print_scope(&(printer){text, env, ir}, 0, 1);
}
