/* The one interpreter of primitives, which keeps the list of those that it has applied. */
#include "schedule/apply.h"

#include "graph/build.h"

static void record(sf_schedule *s, sf_primitive primitive) {
  SF_PUSH(s->arena, s->primitives, primitive);
}

static void add_roots(sf_schedule *s) {
  for (int d = 0; d < s->class->count; d++) {
    const char *name = sf_format(s->arena, "n%d", d);
    int64_t least =
        s->class->is_long && d == s->class->count - 1 ? s->class->lanes : !s->class->is_empty;
    sf_sym extent = sf_sym_symbol(s->env, name, least, SF_NO_MAX, NULL);
    SF_PUSH(s->arena, s->axes, (sf_axis){.parent = d, .extent = extent, .roots = 1U << d});
    record(s, (sf_primitive){SF_PRIMITIVE_DIMENSION, .arguments = {d}, .results = {d}});
  }
  s->workers = sf_sym_symbol(s->env, "workers", 1, SF_NO_MAX, NULL);
  SF_EACH_BIT (d, s->class->divisible) {
    sf_sym rest = sf_sym_mod(s->env, sf_axis_of(s, d)->extent, sf_sym_int(s->env, s->class->lanes));
    sf_env_check(s->env, sf_sym_eq(s->env, rest, sf_sym_int(s->env, 0)), NULL, &s->error);
  }
}

void sf_schedule_start(sf_schedule *s, sf_arena *arena, sf_env *env, const sf_kernel *kernel,
                       const sf_machine *machine, const sf_class *class) {
  *s = (sf_schedule){.arena = arena,
                     .env = env,
                     .kernel = kernel,
                     .machine = machine,
                     .class = class,
                     .name = sf_scheduler_name(class),
                     .comments = ""};
  sf_record_class(s);
  add_roots(s);
  sf_add_first_stages(s);
  for (int id = 0; id < s->stages.count; id++) {
    const sf_stage *stage = sf_stage_of(s, id);
    record(s, (sf_primitive){stage->kind == SF_STAGE_STORE ? SF_PRIMITIVE_STORE
                                                           : SF_PRIMITIVE_REDUCTION,
                             .arguments = {stage->term}, .results = {id}});
  }
}

void sf_add_limit(sf_schedule *s, sf_limit limit) {
  for (int i = 0; i < s->limits.count; i++)
    if (sf_sym_same(s->limits.items[i].holds, limit.holds)) return;
  if (!sf_sym_is(s->env, limit.holds, 1)) SF_PUSH(s->arena, s->limits, limit);
}

void sf_limit_size(sf_schedule *s, sf_sym size, int64_t most, const char *message) {
  sf_add_limit(s, (sf_limit){sf_sym_le(s->env, size, sf_sym_int(s->env, most)), message, {size}});
}

static const char *specialize(sf_schedule *s, int dimension, sf_sym extent) {
  int64_t value = 0;
  if (dimension >= s->class->count) return "there is no such dimension";
  if (!sf_sym_is_int(s->env, extent, &value) || value < 1)
    return "the extent must be a positive integer";
  if (s->axes.count > s->class->count) return "it must come before any loop is made";
  sf_axis *root = sf_axis_of(s, dimension);
  sf_add_limit(s, (sf_limit){.holds = sf_sym_eq(s->env, root->extent, extent)});
  root->extent = extent;
  return NULL;
}

static const char *apply_to_kernel(sf_schedule *s, const sf_primitive *p, sf_sym size) {
  switch (p->kind) {
  case SF_PRIMITIVE_REQUIRE: sf_add_limit(s, (sf_limit){.holds = size}); return NULL;
  case SF_PRIMITIVE_SPECIALIZE: return specialize(s, p->arguments[0], size);
  case SF_PRIMITIVE_LAUNCH_BOUNDS:
    s->most_threads = p->arguments[0];
    s->resident_threads = p->arguments[1];
    return s->most_threads > SF_MOST_BLOCK_THREADS ? "a block has at most 1024 threads" : NULL;
  case SF_PRIMITIVE_ARRANGE: s->is_arranged = true; return NULL;
  case SF_PRIMITIVE_SET_NAME:
    s->name = p->text;
    return sf_is_plain_name(p->text) ? NULL : "the name must be a short identifier";
  case SF_PRIMITIVE_COMMENT:
    s->comments = sf_format(s->arena, "%s// %s\n", s->comments, p->text);
    return NULL;
  default: return NULL; /* an assumption, which the class holds */
  }
}

static const char *interpret(sf_schedule *s, sf_primitive *p) {
  sf_sym size = {0};
  if (strchr(sf_signatures[p->kind].parameters, SF_TAKES_SIZE)) {
    const char *at = p->text, *end = at + strlen(at);
    sf_error cause;
    if (sf_sym_parse(s->env, &at, end, &size, &cause) != SF_OK)
      return sf_arena_string(s->arena, cause.message);
    if (at != end) return sf_format(s->arena, "`%s` follows the end of the size", at);
  }
  switch (sf_signatures[p->kind].subject) {
  case SF_ON_LOOPS: return sf_apply_to_loops(s, p, size);
  case SF_ON_STAGES: return sf_apply_to_stages(s, p, size);
  default: return apply_to_kernel(s, p, size);
  }
}

/* Whether the list has what the primitive says from its start. */
static bool is_implicit(sf_primitive_kind kind) {
  switch (kind) {
  case SF_PRIMITIVE_ASSUME_MACHINE:
  case SF_PRIMITIVE_ASSUME_DIMENSIONS:
  case SF_PRIMITIVE_ASSUME_LEVELS:
  case SF_PRIMITIVE_ASSUME_VECTORS:
  case SF_PRIMITIVE_ASSUME_ACCESS:
  case SF_PRIMITIVE_ASSUME_BOUNDED:
  case SF_PRIMITIVE_ASSUME_NEIGHBOUR:
  case SF_PRIMITIVE_ASSUME_REPEAT:
  case SF_PRIMITIVE_DIMENSION:
  case SF_PRIMITIVE_REDUCTION:
  case SF_PRIMITIVE_STORE:
  case SF_PRIMITIVE_SET_NAME: return true;
  default: return false;
  }
}

/* Axes are interned, so a primitive may only find again what it made before. */
static bool is_repeated(const sf_schedule *s, const sf_primitive *p) {
  const sf_signature *signature = &sf_signatures[p->kind];
  for (int i = 0; i < s->primitives.count && *signature->results == SF_TAKES_LOOP; i++) {
    const sf_primitive *known = &s->primitives.items[i];
    if (known->kind == p->kind && known->results[0] == p->results[0] &&
        !memcmp(known->arguments, p->arguments, sizeof p->arguments))
      return true;
  }
  return false;
}

int sf_apply_primitive(sf_schedule *s, sf_primitive *primitive) {
  const char *fault = s->error.status ? NULL : interpret(s, primitive);
  if (fault) {
    sf_text line = {.arena = s->arena};
    sf_print_primitive(&line, primitive);
    sf_describe_error(&s->error, SF_ERR_SCHEDULE, "`%s` cannot be applied: %s.", line.chars, fault);
  }
  if (!is_implicit(primitive->kind) && !is_repeated(s, primitive)) record(s, *primitive);
  return primitive->results[0];
}

void sf_apply_list(sf_schedule *s, const sf_primitive_list *list, int kernel) {
  int *made = SF_NEW(s->arena, int, 2 * list->primitives.count);
  for (int i = 0; i < list->primitives.count; i++) {
    const sf_primitive *given = &list->primitives.items[i];
    if (given->kernel != kernel) continue;
    sf_primitive p = *given;
    int *argument = p.arguments;
    for (const char *type = sf_signatures[p.kind].parameters; *type;
         argument += sf_is_argument(*type++))
      if (*type == SF_TAKES_LOOP || *type == SF_TAKES_STAGE) *argument = made[*argument];
    for (int k = 0; k < p.loop_count; k++) p.loops[k] = made[p.loops[k]];
    sf_apply_primitive(s, &p);
    for (int k = 0; k < SF_COUNT(p.results); k++) made[given->results[k]] = p.results[k];
  }
}
