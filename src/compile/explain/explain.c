/* A run that goes as far as each variant's source, and reports instead of launching. */
#include "compile/compilation.h"
#include "compile/explain/report.h"
#include "compile/variant.h"
#include "kernel/classes/classes.h"
#include "runtime/attention/attention.h"
#include "runtime/generated.h"
#include "runtime/sorting/sorting.h"

typedef struct {
  sf_arena arena;
  sf_report *report;
  sf_running run;
  sf_graph graph; /* the program's, in an environment of its own that printing may change */
  sf_draft draft;
  int groups; /* so far */
} explainer;

/* One step's numbers. A size that depends on data has a stand-in, which no figure may rest on. */
typedef struct {
  const sf_group *group;
  sf_geometry geometry;
  sf_class class;
  const sf_matmul_choice *matmul; /* or NULL */
  bool is_known;
} sized_step;

static int64_t times(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

static int64_t buffer_bytes(explainer *self, int buffer) {
  const sf_node *node =
      sf_node_of(&self->graph, sf_compilation_of(self->run.image)->plan.buffers.items[buffer].node);
  int64_t bytes = sf_dtype_bytes(node->dtype);
  for (int axis = 0; axis < node->rank; axis++) {
    int64_t size = sf_report_value(self->report, node->sizes[axis]);
    bytes = times(bytes, size == SF_UNKNOWN ? INT64_MAX : size);
  }
  return bytes;
}

static int64_t form_bytes(const sf_geometry *geometry, int form) {
  const sf_kernel *kernel = geometry->kernel;
  if (!kernel->forms.items[form].is_indirect) return sf_form_bytes(geometry, form);
  uint32_t axes = kernel->forms.items[form].axes;
  for (int id = 1; id < kernel->terms.count; id++)
    if (sf_term_of(kernel, id)->kind == SF_TERM_LOAD && sf_term_of(kernel, id)->ref == form)
      axes |= sf_term_of(kernel, id)->axes;
  for (int i = 0; i < kernel->stores.count; i++)
    if (kernel->stores.items[i].form == form)
      axes |= sf_term_of(kernel, kernel->stores.items[i].offset)->axes;
  int64_t bytes = sf_dtype_bytes(kernel->forms.items[form].dtype);
  SF_EACH_BIT (axis, axes) bytes = times(bytes, geometry->extents[axis]);
  return bytes;
}

/* What a launch loads, or stores. However many forms reach a buffer, it counts at most once. */
static int64_t traffic(explainer *self, const sized_step *step, const sf_entry *entry,
                       unsigned use) {
  if (!step->is_known) return SF_UNKNOWN;
  uint64_t forms = 0;
  for (const sf_argument *each = entry->arguments; each < entry->arguments + entry->argument_count;
       each++)
    if (each->kind == SF_ARG_ADDRESS && step->geometry.kernel->forms.items[each->ref].use == use)
      forms |= UINT64_C(1) << each->ref;
  int64_t total = 0;
  SF_EACH_BIT (first, forms) {
    int buffer = step->group->forms.items[first].buffer;
    int64_t left = sf_min(buffer_bytes(self, buffer), INT64_MAX - total);
    SF_EACH_BIT (form, forms) {
      if (step->group->forms.items[form].buffer != buffer) continue;
      int64_t bytes = sf_min(form_bytes(&step->geometry, form), left);
      total += bytes;
      left -= bytes;
      forms &= ~(UINT64_C(1) << form);
    }
  }
  return total;
}

static sf_sym extent_of(explainer *self, const sized_step *step, int dimension) {
  sf_env *env = self->graph.env;
  sf_sym extent = sf_sym_int(env, 1);
  SF_EACH_BIT (axis, step->geometry.dimensions[dimension].sources)
    extent = sf_sym_mul(env, extent, step->group->extents[axis]);
  int64_t real = step->geometry.dimensions[dimension].extent;
  return !step->is_known || sf_report_value(self->report, extent) == real ? extent
                                                                          : sf_sym_int(env, real);
}

/* A variant's symbols are its dimensions and then the workers. This writes a size over the
 * program's symbols instead. */
static const char *in_program_terms(explainer *self, const sized_step *step, sf_sym size) {
  sf_env *own = self->draft.env, *env = self->graph.env;
  sf_text text = {.arena = &self->arena};
  for (const char *at = sf_sym_portable_text(own, size); *at;) {
    int length = (int)sf_max(1, (int64_t)strspn(at, "abcdefghijklmnopqrstuvwxyz0123456789"));
    const char *word = sf_format(&self->arena, "%.*s", length, at);
    sf_sym symbol = sf_sym_find(own, word);
    int position = symbol.id ? sf_sym_symbol_position(own, symbol) : -1;
    if (position < 0)
      sf_text_add(&text, "%s", word);
    else if (position < step->geometry.count)
      sf_text_add(&text, "(%s)", sf_sym_portable_text(env, extent_of(self, step, position)));
    else
      sf_text_add(&text, "%d", step->geometry.workers);
    at += length;
  }
  const char *cursor = text.chars, *end = cursor + text.length;
  sf_sym simplified;
  bool is_read = sf_sym_parse(env, &cursor, end, &simplified, NULL) == SF_OK && cursor == end;
  return is_read ? sf_sym_portable_text(env, simplified) : text.chars;
}

static const char *variant_text(explainer *self, const sized_step *step) {
  const sf_class *class = &step->class;
  sf_text text = {.arena = &self->arena};
  sf_text_add(&text, "%s over ", sf_scheduler_name(class));
  for (int d = 0; d < step->geometry.count; d++)
    if (step->is_known)
      sf_text_add(&text, "%s%" PRId64, d ? " x " : "", step->geometry.dimensions[d].extent);
    else
      sf_text_add(&text, "%s%s", d ? " x " : "",
                  sf_sym_text(self->graph.env, extent_of(self, step, d)));
  if (step->matmul)
    sf_text_add(&text, ", %s main loop, tiles of %d x %d", sf_main_loop_of(&class->tiling)->name,
                class->tiling.rows, class->tiling.columns);
  if (class->lanes > 1) sf_text_add(&text, ", vectors of %d", class->lanes);
  if (class->is_peeled) sf_text_add(&text, " after peeling");
  if (step->geometry.machine->is_cuda)
    sf_text_add(&text, ", %d-bit indices", class->is_wide ? 64 : 32);
  if (!step->is_known) sf_text_add(&text, ", if the data gives a middling size");
  sf_error reason;
  if (sf_breaks_assumptions(&step->geometry, class, &reason))
    sf_text_add(&text, "; not by hand, since %.*s", (int)strlen(reason.message) - 1,
                reason.message);
  return text.chars;
}

static int threads_of(const sized_step *step, const sf_entry *entry, const int64_t *slots) {
  const sf_geometry *geometry = &step->geometry;
  if (!geometry->machine->is_cuda)
    return sf_is_worth_threads(geometry) ? (int)sf_min(geometry->workers, slots[entry->blocks]) : 1;
  return (int)(slots[entry->threads[0]] * slots[entry->threads[1]] * slots[entry->threads[2]]);
}

static int64_t operand_bytes(const sf_matmul_choice *matmul) {
  const sf_tile_problem *problem = &matmul->problem;
  const sf_tile_shape *shape = &problem->shape;
  int64_t bytes = 0;
  for (int i = 0; i < (problem->combination == SF_SINGLE ? 1 : 2); i++) {
    const sf_tile_product *product = &shape->products[i];
    const sf_geometry *unpacked = &matmul->prologues[i];
    int64_t line = product->depth * sf_dtype_bytes(problem->operand_dtype);
    if (!i || problem->combination == SF_SUMMED)
      bytes += line * shape->rows * (product->left.batch_stride ? shape->batch : 1);
    if (problem->has_windows)
      bytes += sf_windows_reach(&problem->windows) * sf_dtype_bytes(problem->operand_dtype);
    else if (!problem->prologue_parts)
      bytes += line * shape->columns * (product->right.batch_stride ? shape->batch : 1);
    for (int f = 0;
         problem->prologue_parts && !product->first_column && f < unpacked->kernel->forms.count;
         f++)
      bytes += sf_form_bytes(unpacked, f) * (unpacked->kernel->forms.items[f].use == SF_FORM_LOAD);
  }
  return bytes;
}

/* The main loop's launches take the place of the epilogue's grid. The first reads the operands, and
 * the last runs the epilogue. */
static void describe_main_loop(explainer *self, const sized_step *step, const sf_loop_call *call,
                               int entry, sf_report_kernel *kernel) {
  const sf_launch *launch = &call->launches[entry];
  bool is_first = true, is_last = true;
  for (int i = 0; i < SF_MAX_LOOP_ENTRIES; i++) {
    is_first &= i >= entry || !call->launches[i].blocks;
    is_last &= i <= entry || !call->launches[i].blocks;
  }
  if (launch->blocks != kernel->grid)
    kernel->grid_expression = sf_format(&self->arena, "%" PRId64, launch->blocks);
  kernel->threads = launch->threads[0];
  if (!step->is_known) return;
  kernel->grid = launch->blocks;
  if (!is_last) kernel->bytes_read = kernel->bytes_written = 0;
  if (is_first) kernel->bytes_read += operand_bytes(step->matmul);
}

static sf_status add_launches(explainer *self, sized_step *step, sf_family *family, sf_error *err) {
  step->is_known = true;
  for (int axis = 0; axis < step->group->kernel.axis_count; axis++)
    step->is_known &= sf_report_value(self->report, step->group->extents[axis]) != SF_UNKNOWN;
  sf_draft *draft = &self->draft;
  sf_discard_draft(draft);
  *draft = (sf_draft){0};
  SF_TRY(sf_draft_variant(draft, family, self->run.program->machine, &step->class, err));
  sf_variant_sizes sizes;
  SF_TRY(sf_size_variant(&draft->variant, &step->geometry, &sizes, err));
  sf_loop_call call = {.is_dry = true};
  const sf_main_loop *loop = step->matmul ? sf_main_loop_of(&step->class.tiling) : NULL;
  if (loop) SF_TRY(loop->prepare(&step->matmul->problem, &step->class.tiling, NULL, &call, err));
  for (int i = 0; i < draft->variant.entry_count; i++) {
    const sf_entry *entry = &draft->variant.entries[i];
    bool is_main_loop = loop && i < loop->entry_count;
    if (!(is_main_loop ? call.launches[i].blocks : sizes.slots[entry->blocks])) continue;
    sf_report_kernel kernel = {
        .name = entry->name,
        .variant = variant_text(self, step),
        .source = draft->source + draft->prelude_length,
        .schedule = loop ? "" : sf_schedule_text(&draft->schedule, self->groups),
        .grid = step->is_known ? sizes.slots[entry->blocks] : SF_UNKNOWN,
        .grid_expression = in_program_terms(self, step, sf_launch_of_entry(draft, i)->blocks),
        .threads = threads_of(step, entry, sizes.slots),
        .bytes_read = traffic(self, step, entry, SF_FORM_LOAD),
        .bytes_written = traffic(self, step, entry, SF_FORM_STORE)};
    if (is_main_loop) describe_main_loop(self, step, &call, i, &kernel);
    sf_report_add_kernel(self->report, kernel);
  }
  return SF_OK;
}

/* Moves `number` to the last of the steps that the matmul does the work of. */
static sf_status add_matmul(explainer *self, int *number, const sf_matmul_choice *choice,
                            sf_error *err) {
  const sf_plan_step *const *planned = sf_compilation_of(self->run.image)->planned.items + *number;
  const sf_image_step *first = &self->run.image->steps.items[*number];
  bool is_call = !choice->epilogue && !sf_lacks_library(first);
  bool has_epilogue = choice->steps > first->prologue_count + 1;
  SF_LIST(sf_value) nodes = {0};
  for (int i = 0; i < choice->steps; i++) {
    const sf_group *group = planned[i]->group;
    self->groups += group != NULL;
    if (!group) SF_PUSH(&self->arena, nodes, planned[i]->node);
    for (int k = 0; group && k < group->nodes.count; k++)
      SF_PUSH(&self->arena, nodes, group->nodes.items[k]);
  }
  static const char *const ways[2][2] = {
      {"generated by itself", "generated with its epilogue"},
      {"generated with its prologue", "generated with its prologue and epilogue"}};
  const char *way = is_call ? "left to the library" : ways[first->prologue_count > 0][has_epilogue];
  sf_report_add_step(self->report, is_call ? SF_STEP_CALL : SF_STEP_KERNELS, nodes.count,
                     nodes.items, NULL);
  sf_report_add_choice(self->report, sf_format(&self->arena, "%s: %s", way, choice->reason));
  *number += choice->steps - 1;
  if (!choice->epilogue) return SF_OK;
  const sf_plan_step *matmul = planned[first->prologue_count];
  sized_step step = {has_epilogue ? matmul->fused : matmul->alone, choice->geometry, choice->class,
                     choice, false};
  return add_launches(self, &step, sf_family_of(self->run.image, choice->epilogue), err);
}

static sf_status add_attention(explainer *self, int number, sf_error *err) {
  const sf_image_step *step = &self->run.image->steps.items[number];
  const sf_value *node = &sf_compilation_of(self->run.image)->planned.items[number]->node;
  sf_family *family = sf_family_of(self->run.image, step);
  sf_attention_choice choice;
  bool is_generated = sf_choose_attention(&self->run, step, &choice);
  sf_report_add_step(self->report, is_generated ? SF_STEP_KERNELS : SF_STEP_CALL, 1, node, NULL);
  sf_report_add_choice(self->report, is_generated
                                         ? "generated, with no scores in memory"
                                         : "left to the library, which is faster at this shape");
  if (!is_generated || !sf_has_work(&choice)) return SF_OK;
  sf_draft *draft = &self->draft;
  sf_discard_draft(draft);
  *draft = (sf_draft){0};
  SF_TRY(sf_draft_variant(draft, family, self->run.program->machine, &choice.class, err));
  sf_launch launches[SF_ATTENTION_ENTRIES];
  sf_plan_attention(&choice, launches);
  const sf_attention_call *p = &choice.call;
  int64_t written = 0;
  for (const sf_tensor_slots *x = step->results; x < step->results + step->result_count; x++) {
    int64_t bytes = sf_dtype_bytes(x->dtype);
    for (int axis = 0; axis < x->rank; axis++) bytes *= self->run.slots[x->sizes[axis]];
    written += bytes;
  }
  for (int i = 0; i < SF_ATTENTION_ENTRIES; i++) {
    int entry = sf_attention_order[i];
    if (!launches[entry].blocks) continue;
    sf_report_add_kernel(
        self->report,
        (sf_report_kernel){
            .name = draft->variant.entries[entry].name,
            .variant = sf_format(&self->arena, "tiles of %d heads x %d queries x %d keys",
                                 p->tile_heads, p->tile_queries, choice.class.tiling.columns),
            .source = draft->source + draft->prelude_length,
            .schedule = "",
            .grid = launches[entry].blocks,
            .grid_expression = sf_format(&self->arena, "%" PRId64, launches[entry].blocks),
            .threads = launches[entry].threads[0],
            .bytes_read = SF_UNKNOWN, /* the mask decides */
            .bytes_written =
                entry == (launches[SF_MERGE].blocks ? SF_MERGE : SF_ATTEND) ? written : 0});
  }
  return SF_OK;
}

static sf_status add_sort(explainer *self, int number, sf_error *err) {
  const sf_image_step *step = &self->run.image->steps.items[number];
  const sf_value *node = &sf_compilation_of(self->run.image)->planned.items[number]->node;
  bool is_generated = sf_generates_sort(&self->run, step);
  sf_report_add_step(self->report, is_generated ? SF_STEP_KERNELS : SF_STEP_CALL, 1, node, NULL);
  sf_report_add_choice(self->report, is_generated
                                         ? "generated"
                                         : "left to the library, which is faster at this shape");
  if (!is_generated) return SF_OK;
  sf_draft *draft = &self->draft;
  sf_class class;
  sf_sort_class(step, &class);
  sf_discard_draft(draft);
  *draft = (sf_draft){0};
  SF_TRY(sf_draft_variant(draft, sf_family_of(self->run.image, step), self->run.program->machine,
                          &class, err));
  sf_sort_launch launches[SF_MOST_SORT_LAUNCHES];
  int count = sf_plan_sort(&self->run, step, launches);
  for (const sf_sort_launch *each = launches; each < launches + count; each++)
    sf_report_add_kernel(
        self->report,
        (sf_report_kernel){.name = draft->variant.entries[each->entry].name,
                           .variant = sf_format(&self->arena, "runs of %lld from pieces of %lld",
                                                each->params.run, each->params.span),
                           .source = draft->source + draft->prelude_length,
                           .schedule = "",
                           .grid = each->launch.blocks,
                           .grid_expression =
                               sf_format(&self->arena, "%" PRId64, each->launch.blocks),
                           .threads = each->launch.threads[0],
                           .bytes_read = SF_UNKNOWN,
                           .bytes_written = SF_UNKNOWN});
  return SF_OK;
}

static sf_status add_steps(explainer *self, sf_error *err) {
  const sf_compilation *compilation = sf_compilation_of(self->run.image);
  for (int i = 0; i < compilation->planned.count; i++) {
    const sf_plan_step *planned = compilation->planned.items[i];
    const sf_image_step *running = &compilation->image.steps.items[i];
    if (running->has_score || sf_is_sort(running)) {
      SF_TRY((running->has_score ? add_attention : add_sort)(self, i, err));
      continue;
    }
    if (sf_may_generate(running)) {
      sf_matmul_choice choice;
      sf_choose_matmul(&self->run, i, &choice);
      if (choice.epilogue || !planned->group) {
        SF_TRY(add_matmul(self, &i, &choice, err));
        continue;
      }
    }
    if (!planned->group) {
      bool is_read = sf_node_of(&self->graph, planned->node)->op == SF_OP_ITEM;
      sf_report_add_step(self->report, is_read ? SF_STEP_READ : SF_STEP_CALL, 1, &planned->node,
                         NULL);
      continue;
    }
    const char *unfused = planned->unfused;
    if (!unfused && self->groups && !compilation->planned.items[i - 1]->group)
      unfused = sf_format(&self->arena, "step %d lies between them, and is not a kernel",
                          self->report->step_count);
    sf_report_add_step(self->report, SF_STEP_KERNELS, planned->group->nodes.count,
                       planned->group->nodes.items, unfused);
    sized_step step = {.group = planned->group};
    if (sf_classify_step(&self->run, running, &step.geometry, &step.class))
      SF_TRY(add_launches(self, &step, sf_family_of(self->run.image, running), err));
    self->groups++;
  }
  return SF_OK;
}

static void stand_in_for_data(explainer *self) {
  sf_env *env = self->graph.env;
  const int *sources = sf_symbol_sources(&self->arena, &self->graph);
  for (int i = 0; i < sf_env_symbol_count(env); i++)
    if (sources[i] > SF_BY_ARGUMENT)
      self->run.slots[i] = sf_sym_estimate(env, sf_env_symbol(env, i).symbol);
  const sf_sym_code *code = self->run.image->binder->code;
  sf_sym_code_run(code, self->run.slots, 0, sf_sym_code_size(code));
}

static sf_status explain(explainer *self, const sf_program *program, const sf_image *image,
                         int argument_count, const sf_datum *arguments, sf_error *err) {
  const sf_compilation *compilation = sf_compilation_of(image);
  SF_TRY(
      sf_start_dry_run(&self->arena, program, image, argument_count, arguments, &self->run, err));
  bool overlaps = false, has_memory = true;
  for (int id = 0; id < compilation->plan.buffers.count; id++)
    has_memory &= image->buffers.items[id].argument < 0 || self->run.blocks[id].data;
  if (image->careful && has_memory) SF_TRY(sf_find_overlap(image, arguments, &overlaps, err));
  if (overlaps) return explain(self, program, image->careful, argument_count, arguments, err);

  self->graph = *compilation->graph;
  self->graph.env = sf_env_clone(compilation->graph->env);
  if (!self->graph.env) return sf_out_of_memory(err);
  sf_report_add_graph(self->report, &self->graph, program->machine, self->run.slots);
  stand_in_for_data(self);
  SF_TRY(add_steps(self, err));
  for (int id = 1; id < compilation->plan.buffers.count; id++) {
    const sf_buffer *buffer = &compilation->plan.buffers.items[id];
    if (buffer->is_padded) sf_report_add_padding(self->report, buffer->node, buffer->strides);
  }
  return sf_env_status(self->graph.env, NULL) == SF_ERR_MEMORY ? sf_out_of_memory(err) : SF_OK;
}

static sf_status rescued_explain(explainer *self, sf_program *program, int argument_count,
                                 const sf_datum *arguments, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, explain(self, program, program->image, argument_count, arguments, err),
             sf_out_of_memory(err));
  return status;
}

sf_status sf_explain(sf_program *program, int argument_count, const sf_datum *arguments,
                     sf_report **out_report, sf_error *err) {
  if (!program || (argument_count && !arguments) || !out_report)
    return sf_fail(
        err, SF_ERR_INVALID,
        "sf_explain got NULL. Pass a program, its arguments and a place for the report.");
  *out_report = NULL;
  SF_TRY(sf_require_compiled(program, "sf_explain", err));
  explainer self = {.report = sf_report_create()};
  sf_status status = self.report ? rescued_explain(&self, program, argument_count, arguments, err)
                                 : sf_out_of_memory(err);
  sf_discard_draft(&self.draft);
  sf_env_release(self.graph.env);
  sf_arena_free(&self.arena);
  if (status != SF_OK) sf_report_destroy(self.report);
  *out_report = status == SF_OK ? self.report : NULL;
  return status;
}
