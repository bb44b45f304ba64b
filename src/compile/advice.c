/* A run that goes as far as the automatic schedule, and writes it as a user's calls. */
#include "compile/compilation.h"
#include "compile/variant.h"
#include "kernel/classes/classes.h"

typedef struct {
  sf_arena arena;
  sf_draft draft;
  char *text;
} adviser;

static sf_status find_kernel(const sf_program *program, sf_error *err) {
  SF_TRY(sf_require_compiled(program, "sf_automatic_schedule", err));
  const sf_image_step *step = program->image->steps.items;
  if (program->image->steps.count != 1 || step->kind != SF_RUN_KERNELS)
    return sf_fail(err, SF_ERR_SCHEDULE,
                   "the program has %d steps, and only one kernel can be written as calls. "
                   "Schedule a smaller definition.",
                   program->image->steps.count);
  if (!sf_compilation_of(program->image)->planned.items[0]->group->directions ||
      sf_family_of(program->image, step)->kernel->directions)
    return sf_fail(err, SF_ERR_INVALID,
                   "the program must come from sf_compile_scheduled, before any scheduling call.");
  return SF_OK;
}

static sf_status advise(adviser *self, sf_program *program, int argument_count,
                        const sf_datum *arguments, sf_error *err) {
  SF_TRY(find_kernel(program, err));
  sf_running run;
  SF_TRY(sf_start_dry_run(&self->arena, program, program->image, argument_count, arguments, &run,
                          err));
  const sf_image_step *step = program->image->steps.items;
  sf_geometry *geometry = SF_NEW(&self->arena, sf_geometry, 1);
  sf_class class;
  if (!sf_classify_step(&run, step, geometry, &class) || class.is_empty)
    return sf_fail(err, SF_ERR_SCHEDULE, "an empty tensor has no schedule. Pass typical sizes.");
  SF_TRY(sf_draft_variant(&self->draft, sf_family_of(program->image, step), program->machine,
                          &class, err));
  sf_text text = {.arena = &self->arena};
  SF_TRY(sf_write_calls(sf_compilation_of(program->image)->planned.items[0]->group->directions,
                        &self->draft.schedule, geometry, &text, err));
  return sf_text_to_heap(&text, &self->text, err);
}

static sf_status rescued_advice(adviser *self, sf_program *program, int argument_count,
                                const sf_datum *arguments, sf_error *err) {
  sf_status status;
  SF_RESCUED(status, advise(self, program, argument_count, arguments, err), sf_out_of_memory(err));
  return status;
}

sf_status sf_automatic_schedule(sf_program *program, int argument_count, const sf_datum *arguments,
                                char **out_text, sf_error *err) {
  if (!program || (argument_count && !arguments) || !out_text)
    return sf_fail(err, SF_ERR_INVALID,
                   "sf_automatic_schedule got NULL. Pass a program, its arguments and a place for "
                   "the text.");
  adviser self = {0};
  sf_status status = rescued_advice(&self, program, argument_count, arguments, err);
  sf_discard_draft(&self.draft);
  sf_arena_free(&self.arena);
  *out_text = self.text;
  return status;
}
