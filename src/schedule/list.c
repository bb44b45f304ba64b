/* The primitives' signatures, and checking one against its own. */
#include "schedule/list.h"

#include "shapefuse/schedule.h"

#define SIGNATURE(kind, name, subject, parameters, results, ...)                                   \
  [SF_PRIMITIVE_##kind] = {name, SF_ON_##subject, parameters, results, {__VA_ARGS__}}

const sf_signature sf_signatures[SF_PRIMITIVE_COUNT] = {
    SIGNATURE(ASSUME_MACHINE, "assume_machine", KERNEL, "bn", "", "is_gpu", "index_bits"),
    SIGNATURE(ASSUME_DIMENSIONS, "assume_dimensions", KERNEL, "nnb", "", "outer", "inner",
              "reduces_inner"),
    SIGNATURE(ASSUME_LEVELS, "assume_levels", KERNEL, "nnnn", "", "kept", "reduced", "nested",
              "inner"),
    SIGNATURE(ASSUME_VECTORS, "assume_vectors", KERNEL, "nDb", "", "lanes", "divisible", "is_long"),
    SIGNATURE(ASSUME_ACCESS, "assume_access", KERNEL, "nDDDb", "", "form", "moves", "chained",
              "contiguous", "is_aligned"),
    SIGNATURE(ASSUME_BOUNDED, "assume_bounded", KERNEL, "", "", NULL),
    SIGNATURE(ASSUME_NEIGHBOUR, "assume_neighbour", KERNEL, "nnbnn", "", "form", "leader",
              "is_before", "distance", "window"),
    SIGNATURE(ASSUME_REPEAT, "assume_repeat", KERNEL, "nnn", "", "form", "donor", "dimension"),
    SIGNATURE(REFUSE_OTHER_CALLS, "refuse_other_calls", KERNEL, "", "", NULL),
    SIGNATURE(REQUIRE, "require", KERNEL, "z", "", NULL),
    SIGNATURE(SPECIALIZE, "specialize", KERNEL, "nz", "", "dimension", "extent"),
    SIGNATURE(DIMENSION, "dimension", LOOPS, "n", "l", NULL),
    SIGNATURE(REDUCTION, "reduction", STAGES, "n", "s", "term"),
    SIGNATURE(STORE, "store", STAGES, "n", "s", NULL),
    SIGNATURE(SPLIT, "split", LOOPS, "lz", "ll", NULL),
    SIGNATURE(DIVIDE, "divide", LOOPS, "lz", "ll", NULL),
    SIGNATURE(FIT, "fit", LOOPS, "lnn", "l", NULL, "least", "most"),
    SIGNATURE(ALIAS, "alias", LOOPS, "l", "l", NULL),
    SIGNATURE(MERGE, "merge", LOOPS, "L", "l", NULL),
    SIGNATURE(FLATTEN, "flatten", LOOPS, "ll", "l", NULL),
    SIGNATURE(PEEL, "peel", LOOPS, "lnL", "l", NULL, "anchor", "phase"),
    SIGNATURE(PARALLELIZE, "parallelize", LOOPS, "lp", "", NULL),
    SIGNATURE(CLUSTER, "cluster", LOOPS, "l", "", NULL),
    SIGNATURE(TRIM, "trim", LOOPS, "l", "", NULL),
    SIGNATURE(BATCH, "batch", LOOPS, "l", "", NULL),
    SIGNATURE(REVERSE, "reverse", LOOPS, "l", "", NULL),
    SIGNATURE(OVERLAP, "overlap", LOOPS, "l", "", NULL),
    SIGNATURE(SET_LOOPS, "set_loops", STAGES, "sL", "", NULL),
    SIGNATURE(TRANSFORM_LIKE, "transform_like", STAGES, "ss", "", NULL),
    SIGNATURE(CACHE, "cache", STAGES, "nmD", "s", "term", "memory", "dimensions"),
    SIGNATURE(CACHE_STORE, "cache_store", STAGES, "s", "s", NULL),
    SIGNATURE(COMPUTE_AT, "compute_at", STAGES, "sn", "", NULL),
    SIGNATURE(SET_LAYOUT, "set_layout", STAGES, "sl", "", NULL),
    SIGNATURE(PIPELINE, "pipeline", STAGES, "s", "", NULL),
    SIGNATURE(PREFETCH, "prefetch", STAGES, "snzbb", "", NULL, "dimension", "distance", "loads",
              "stores"),
    SIGNATURE(RFACTOR, "rfactor", STAGES, "sLm", "s", NULL),
    SIGNATURE(KEEP_GLOBAL, "keep_global", STAGES, "s", "", NULL),
    SIGNATURE(FOLD_SOFTMAX, "fold_softmax", STAGES, "", "", NULL),
    SIGNATURE(FOLD_VARIANCE, "fold_variance", STAGES, "", "", NULL),
    SIGNATURE(LAUNCH_BOUNDS, "launch_bounds", KERNEL, "nn", "", "most_threads", "resident_threads"),
    SIGNATURE(ARRANGE, "arrange", KERNEL, "", "", NULL),
    SIGNATURE(SET_NAME, "set_name", KERNEL, "w", "", NULL),
    SIGNATURE(COMMENT, "comment", KERNEL, "w", "", NULL),
};

static bool is_result(const sf_primitive_list *list, int kernel, int number, char type) {
  if (number < 0 || number / 2 >= list->primitives.count) return false;
  const sf_primitive *maker = &list->primitives.items[number / 2];
  const char *results = sf_signatures[maker->kind].results;
  return maker->kernel == kernel && *results && results[number % 2] == type;
}

/* It goes between quotes, and into a comment of the generated source. */
static bool is_plain_line(const char *text) {
  for (; *text; text++)
    if (*text < ' ' || *text > '~' || *text == '"' || *text == '\\') return false;
  return true;
}

/* What a parameter should have been, or NULL if it is that. */
static const char *find_fault(const sf_primitive_list *list, const sf_primitive *p, char type,
                              int argument) {
  bool are_loops = p->loop_count >= 0 && p->loop_count <= SF_MAX_LOOPS;
  switch (type) {
  case SF_TAKES_LOOP:
    return is_result(list, p->kernel, argument, type) ? NULL : "a loop of its kernel";
  case SF_TAKES_STAGE:
    return is_result(list, p->kernel, argument, type) ? NULL : "a stage of its kernel";
  case SF_TAKES_LOOPS:
    for (int i = 0; i < p->loop_count && are_loops; i++)
      are_loops = is_result(list, p->kernel, p->loops[i], SF_TAKES_LOOP);
    return are_loops ? NULL : "up to 32 loops of its kernel";
  case SF_TAKES_SIZE:
  case SF_TAKES_WORDS:
    return p->text && is_plain_line(p->text) ? NULL : "a line of ASCII without \" or \\";
  case SF_TAKES_FLAG: return argument == !!argument ? NULL : "true or false";
  case SF_TAKES_LOOP_TYPE:
    return (unsigned)argument < SF_LOOP_TYPE_COUNT ? NULL : "a parallel type";
  case SF_TAKES_MEMORY: return (unsigned)argument <= SF_MEMORY_GLOBAL ? NULL : "a memory type";
  default: return argument >= 0 ? NULL : "0 or more";
  }
}

sf_status sf_append_primitive(sf_primitive_list *list, sf_primitive *primitive, sf_error *err) {
  if (!primitive || (unsigned)primitive->kind >= SF_PRIMITIVE_COUNT || primitive->kernel < 0)
    return sf_fail(err, SF_ERR_INVALID, "a primitive needs an sf_primitive_kind, and a kernel.");
  const sf_signature *signature = &sf_signatures[primitive->kind];
  const int *argument = primitive->arguments;
  for (const char *type = signature->parameters; *type; argument += sf_is_argument(*type++)) {
    const char *wanted = find_fault(list, primitive, *type, *argument);
    if (wanted)
      return sf_fail(err, SF_ERR_SCHEDULE, "parameter %d of %s must be %s.",
                     (int)(type - signature->parameters) + 1, signature->name, wanted);
  }
  for (int i = 0; i < SF_COUNT(primitive->results); i++)
    primitive->results[i] = 2 * list->primitives.count + i;
  sf_primitive copy = *primitive;
  bool has_text = strpbrk(signature->parameters, (char[]){SF_TAKES_SIZE, SF_TAKES_WORDS, 0});
  copy.text = has_text ? sf_arena_string(list->arena, copy.text) : NULL;
  if (!strchr(signature->parameters, SF_TAKES_LOOPS)) copy.loop_count = 0;
  SF_PUSH(list->arena, list->primitives, copy);
  return SF_OK;
}
