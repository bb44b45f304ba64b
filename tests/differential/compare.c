#include "compare.h"

#include "batch.h"
#include "graph/evaluate.h"
#include "graph/text/reader.h"
#include "guarded.h"
#include "oracle.h"
#include "shapefuse/text.h"

#include <stdio.h>
#include <stdlib.h>

const char *const target_names[TARGET_COUNT] = {"interpreter", "terms", "cpu", "cuda-emulated",
                                                "cuda"};

/* One trial on one target. */
typedef struct {
  trial *t;
  const sf_datum *given;
  const expectation *expected;
  tally *counts;
  finding *found;
  guarded_memory memory;
  sf_datum *arguments, *results;
  sf_text bits; /* of the results, to hold against those of a second run */
} run;

#define wrong(r, ...)                                                                              \
  (sf_describe_error(&(r)->found->detail, SF_OK, __VA_ARGS__), (r)->found->verdict = WRONG, false)

sf_graph *parse_literally(const char *text, sf_error *err) {
  sf_env *env = sf_env_create();
  sf_graph *graph = sf_graph_create(env);
  sf_env_release(env);
  graph->is_literal = true;
  if (sf_parse_into(graph, text, strlen(text), NULL, err) == SF_OK) return graph;
  sf_graph_destroy(graph);
  return NULL;
}

static const char *spell(sf_arena *arena, sf_scalar value, sf_dtype dtype) {
  if (!sf_is_float(dtype)) return sf_format(arena, "%" PRId64, value.integer);
  return sf_format(arena, "%.*g", dtype == SF_FLOAT64 ? 17 : 9, value.real);
}

static const char *spell_span(sf_arena *arena, span allowed, sf_dtype dtype) {
  if (!allowed.has_numbers) return "nan";
  if (span_is_single(allowed)) return spell(arena, allowed.low, dtype);
  return sf_format(arena, "%s to %s%s", spell(arena, allowed.low, dtype),
                   spell(arena, allowed.high, dtype), allowed.has_nan ? ", or nan" : "");
}

static const char *spell_numbers(sf_arena *arena, int count, const int64_t *numbers) {
  sf_text text = {.arena = arena};
  for (int i = 0; i < count; i++) sf_text_add(&text, "%s%" PRId64, i ? ", " : "", numbers[i]);
  return sf_text_string(&text);
}

static bool check_elements(run *r, const char *what, const sf_tensor *got, const field *wanted) {
  sf_arena *arena = r->t->arena;
  int64_t count = count_elements(got), misses = 0, first = 0, exact = 0, unbounded = 0;
  sf_scalar first_value = {0};
  uint64_t hash = 0;
  for (int64_t i = 0; i < count; i++) {
    const char *address = (char *)got->data + offset_of(got, i) * sf_dtype_bytes(got->dtype);
    sf_scalar value = sf_scalar_load(address, got->dtype == SF_BOOL ? SF_UINT8 : got->dtype);
    if (!span_holds(wanted->spans[i], value, got->dtype) && !misses++)
      first = i, first_value = value;
    exact += span_is_single(wanted->spans[i]);
    unbounded += span_is_anything(wanted->spans[i], got->dtype);
    hash = hash * 0x100000001b3U + (uint64_t)value.integer;
  }
  sf_text_add(&r->bits, "%" PRIx64 " ", hash);
  r->counts->exact += exact;
  r->counts->unbounded += unbounded;
  r->counts->bounded += count - exact - unbounded;
  if (!misses) return true;
  int64_t index[SF_MAX_RANK];
  for (int axis = 0; axis < got->rank; axis++)
    index[axis] = first / wanted->shape.strides[axis] % got->sizes[axis];
  return wrong(r, "%s of shape [%s] has %" PRId64 " wrong elements: [%s] is %s, not %s", what,
               spell_numbers(arena, got->rank, got->sizes), misses,
               spell_numbers(arena, got->rank, index), spell(arena, first_value, got->dtype),
               spell_span(arena, wanted->spans[first], got->dtype));
}

static bool has_layout(trial *t, const sf_outcome *outcome, const sf_tensor *got) {
  if (got->rank != outcome->rank) return false;
  int64_t reach = 1;
  for (int axis = 0; axis < got->rank; axis++) {
    if (got->sizes[axis] != size_value(t, outcome->sizes[axis])) return false;
    if (outcome->strides && got->sizes[axis] > 1 && count_elements(got) &&
        got->strides[axis] != size_value(t, outcome->strides[axis]))
      return false;
    reach += (got->sizes[axis] - 1) * got->strides[axis];
  }
  return outcome->strides || !count_elements(got) || reach == count_elements(got);
}

static bool is_fresh(const run *r, int position) {
  const void *owner = r->results[position].tensor.owner;
  for (int i = 0; i < r->t->graph->parameters.count; i++)
    if (r->arguments[i].tensor.owner == owner) return false;
  for (int i = 0; i < position; i++)
    if (r->results[i].kind == SF_DATUM_TENSOR && r->results[i].tensor.owner == owner) return false;
  return true;
}

static bool check_output(run *r, int position) {
  const sf_outcome *outcome = &r->t->graph->outcomes.items[position];
  const sf_datum *result = &r->results[position];
  const char *what = sf_format(r->t->arena, "output %d", position);
  if (outcome->kind == SF_OUT_SIZE)
    return result->scalar.integer == size_value(r->t, outcome->size) ||
           wrong(r, "%s is the wrong size, %" PRId64, what, result->scalar.integer);
  const sf_tensor *got = &result->tensor;
  if (!has_layout(r->t, outcome, got))
    return wrong(r, "%s has the wrong layout: sizes [%s], strides [%s]", what,
                 spell_numbers(r->t->arena, got->rank, got->sizes),
                 spell_numbers(r->t->arena, got->rank, got->strides));
  if (outcome->kind != SF_OUT_TENSOR) {
    const sf_datum *bases = outcome->kind == SF_OUT_INPUT_VIEW ? r->arguments : r->results;
    int64_t offset = size_value(r->t, outcome->size) * sf_dtype_bytes(got->dtype);
    return !count_elements(got) || got->data == (char *)bases[outcome->base].tensor.data + offset ||
           wrong(r, "%s is a view of the wrong memory", what);
  }
  const field *wanted = &r->expected->values[outcome->value.id];
  if (got->dtype != wanted->shape.dtype) return wrong(r, "%s has the wrong dtype", what);
  if (!is_fresh(r, position)) return wrong(r, "%s shares its memory", what);
  sf_tensor here = download_tensor(&r->memory, got);
  return check_elements(r, what, &here, wanted);
}

/* An updated input holds its new value, and no other byte of any input has changed. */
static bool check_input(run *r, int position) {
  const sf_graph *graph = r->t->graph;
  const sf_parameter *parameter = &graph->parameters.items[position];
  const sf_tensor *before = &r->given[position].tensor;
  const block *old = before->owner;
  if (!old || (old->is_updated && !parameter->write_back)) return true;
  sf_tensor after = download_tensor(&r->memory, &r->arguments[position].tensor);
  if (parameter->write_back) {
    sf_value written = graph->write_backs.items[parameter->write_back - 1].value;
    if (!check_elements(r, parameter->name, &after, &r->expected->values[written.id])) return false;
    sf_copy_elements(&after, before);
  }
  return !memcmp(((block *)after.owner)->bytes, old->bytes, (size_t)old->size) ||
         wrong(r, "memory of input %s was written that should not be", parameter->name);
}

static void upload_arguments(run *r, const sf_host *host) {
  int count = r->t->graph->parameters.count;
  r->arguments = SF_COPY(r->t->arena, r->given, count);
  char **starts = SF_NEW(r->t->arena, char *, count);
  for (int i = 0; i < count; i++) {
    sf_tensor *tensor = &r->arguments[i].tensor;
    const block *source = tensor->owner;
    if (!source) continue;
    int first = 0;
    while (r->given[first].tensor.owner != source) first++;
    if (first == i) {
      sf_tensor bytes = upload_block(&r->memory, source);
      tensor->owner = bytes.owner;
      starts[i] = bytes.data;
    } else {
      host->view(host->context, &r->arguments[first].tensor, tensor, NULL);
    }
    tensor->data = starts[first] + ((char *)tensor->data - source->bytes);
    tensor->device = r->memory.device;
  }
}

static void release_all(const sf_host *host, int count, const sf_datum *data) {
  for (int i = 0; i < count; i++)
    if (data[i].kind == SF_DATUM_TENSOR) host->release(host->context, data[i].tensor.owner);
}

/* With no program, the graph is interpreted. */
static bool run_once(run *r, const sf_graph *graph, sf_program *program) {
  int inputs = graph->parameters.count, outputs = graph->outcomes.count;
  sf_host host = guarded_host(&r->memory);
  upload_arguments(r, &host);
  r->results = SF_NEW(r->t->arena, sf_datum, outputs);
  r->bits = (sf_text){.arena = r->t->arena};
  sf_error *err = &r->found->detail;
  sf_status status = program ? sf_run(program, &host, inputs, r->arguments, r->results, err)
                             : sf_interpret(graph, &host, inputs, r->arguments, r->results, err);
  if (status != SF_OK && !(status == SF_ERR_INDEX && r->expected->may_fail))
    return r->found->verdict = REFUSED, false;
  if (status == SF_OK) {
    if (r->expected->must_fail) return wrong(r, "an index out of range was not reported");
    for (int i = 0; i < outputs; i++)
      if (!check_output(r, i)) return false;
    for (int i = 0; i < inputs; i++)
      if (!check_input(r, i)) return false;
    release_all(&host, outputs, r->results);
  }
  release_all(&host, inputs, r->arguments);
  if (r->memory.is_damaged) return wrong(r, "memory outside a tensor was written");
  return !r->memory.live || wrong(r, "%d tensors were not released", r->memory.live);
}

static sf_device choose_target(target where) {
  evaluate_terms(where == TERMS);
  setenv("SHAPEFUSE_TARGET", where == EMULATED ? "cuda-emulated" : "auto", 1);
  return (sf_device){where == CUDA ? SF_DEVICE_CUDA : SF_DEVICE_CPU, 0};
}

static bool compile_for(const char *text, const sf_graph *graph, sf_program **out_program,
                        finding *found) {
  sf_options options = sf_default_options(choose_target(found->target));
  if (strstr(text, PADDED_MARK)) {
    options.padding.comprehensive_padding = true;
    options.padding.padding_stride_threshold = 0;
    options.padding.pad_dynamic_shapes = SF_PAD_DYNAMIC_ALWAYS;
  }
  if (strstr(text, NO_LIBRARY_MARK)) options.library = SF_LIBRARY_NONE;
  if (strstr(text, HOST_LIBRARY_MARK) || found->target == TERMS) options.library = SF_LIBRARY_HOST;
  options.allows_tf32 = strstr(text, TF32_MARK);
  char loops[64] = "";
  const char *line = strstr(text, LOOPS_MARK);
  if (line) sscanf(line, LOOPS_MARK "%63s", loops);
  setenv("SHAPEFUSE_MAIN_LOOPS", loops, 1);
  if (sf_compile(graph, &options, out_program, &found->detail) == SF_OK) return true;
  found->verdict = REFUSED;
  return false;
}

static bool run_on(run r, const sf_graph *graph, sf_program *program) {
  target where = r.found->target;
  r.memory = (guarded_memory){r.t->arena, .device = choose_target(where)};
  r.counts->runs++;
  count_loops(&r.counts->loops);
  bool agrees = run_once(&r, graph, program);
  count_loops(NULL);
  if (!agrees) return false;
  if ((where != CPU && where != CUDA) || !r.expected->is_settled) return true;
  const char *first_bits = sf_text_string(&r.bits);
  r.counts = SF_NEW(r.t->arena, tally, 1);
  r.memory.allocated = 0;
  return run_once(&r, graph, program) && (!strcmp(first_bits, sf_text_string(&r.bits)) ||
                                          wrong(&r, "a second run gave other bits"));
}

static variants variants_of(const char *text) {
  if (strstr(text, WIDE_MARK)) return WIDE_VARIANTS;
  if (strstr(text, LONG_MARK)) return LONG_VARIANTS;
  return strstr(text, GENERAL_MARK) ? GENERAL_VARIANTS : USUAL_VARIANTS;
}

static void rehearse_trial(trial *t, sf_program *const *programs) {
  const sf_datum *given = trial_is_valid(t) ? make_arguments(t) : NULL;
  int inputs = t->graph->parameters.count, outputs = t->graph->outcomes.count;
  for (target where = CPU; given && where <= EMULATED; where++) {
    if (!programs[where]) continue;
    run r = {t, given, .memory = {t->arena, .device = choose_target(where)}};
    sf_host host = guarded_host(&r.memory);
    upload_arguments(&r, &host);
    r.results = SF_NEW(t->arena, sf_datum, outputs);
    if (sf_run(programs[where], &host, inputs, r.arguments, r.results, NULL) == SF_OK)
      release_all(&host, outputs, r.results);
    release_all(&host, inputs, r.arguments);
  }
}

void rehearse_case(const char *text, unsigned targets) {
  if (strstr(text, PRECOMPILED_MARK)) return;
  sf_graph *literal = parse_literally(text, NULL), *graph = NULL;
  if (literal) sf_graph_parse(text, strlen(text), NULL, &graph, NULL);
  sf_program *programs[TARGET_COUNT] = {0};
  choose_variants(variants_of(text));
  for (target where = CPU; graph && where <= EMULATED; where++)
    if (targets >> where & 1)
      compile_for(text, graph, &programs[where], &(finding){.target = where});
  collect_kernels(true);
  for (const char *line = text; graph && (line = strstr(line, TRIAL_MARK)); line++) {
    sf_arena arena = {0};
    rehearse_trial(start_trial(&arena, literal, line), programs);
    sf_arena_free(&arena);
  }
  collect_kernels(false);
  for (target where = 0; where < TARGET_COUNT; where++) sf_program_destroy(programs[where]);
  sf_graph_destroy(graph);
  sf_graph_destroy(literal);
}

verdict compare_case(const char *text, unsigned targets, tally *counts, finding *out) {
  *out = (finding){.verdict = CRASHED};
  sf_graph *literal = parse_literally(text, &out->detail), *graph = NULL;
  if (!literal || sf_graph_parse(text, strlen(text), NULL, &graph, &out->detail) != SF_OK) {
    sf_graph_destroy(literal);
    return out->verdict = MALFORMED;
  }
  sf_program *programs[TARGET_COUNT] = {0};
  int64_t earlier_builds = sf_get_stats().builds;
  bool agrees = true;
  choose_variants(variants_of(text));
  for (target where = TERMS; agrees && where < TARGET_COUNT; where++) {
    if (!(targets >> where & 1)) continue;
    out->target = where;
    agrees = compile_for(text, graph, &programs[where], out);
    if (agrees && where != TERMS && strstr(text, PRECOMPILED_MARK) &&
        sf_precompile(programs[where], &out->detail) != SF_OK)
      agrees = false, out->verdict = REFUSED;
  }
  for (const char *line = text; agrees && (line = strstr(line, TRIAL_MARK)); line++) {
    sf_arena arena = {0};
    trial *t = start_trial(&arena, literal, line);
    sf_datum *given = trial_is_valid(t) ? make_arguments(t) : NULL;
    expectation expected = {0};
    bool is_decided = given && expect(t, given, strstr(text, TF32_MARK), &expected);
    counts->undecided += !is_decided;
    for (target where = 0; is_decided && agrees && where < TARGET_COUNT; where++) {
      /* A GPU reports a bad index at some later call. */
      if (!(targets >> where & 1) || (where == CUDA && expected.may_fail)) continue;
      out->target = where;
      agrees = run_on((run){t, given, &expected, counts, .found = out}, graph, programs[where]);
    }
    out->trial += agrees;
    sf_arena_free(&arena);
  }
  for (target where = 0; where < TARGET_COUNT; where++) sf_program_destroy(programs[where]);
  sf_graph_destroy(graph);
  sf_graph_destroy(literal);
  counts->programs++;
  counts->builds += sf_get_stats().builds - earlier_builds;
  if (agrees) out->verdict = AGREES;
  return out->verdict;
}
