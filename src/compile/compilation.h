/* compilation.h: an image together with what it was made from, which can add its variants. */
#ifndef SF_COMPILATION_H
#define SF_COMPILATION_H

#include "fuse/plan.h"
#include "runtime/bundle.h"

typedef struct {
  sf_image image; /* first, so that it leads here */
  sf_arena arena;
  sf_graph *graph;
  sf_graph *chunked; /* the given graph with its logits in chunks, or NULL */
  sf_graph *fused;   /* that with attention's backward passes as calls, or NULL */
  sf_plan plan;
  SF_LIST(const sf_plan_step *) planned; /* for each of the image's steps */
  _Atomic bool has_batches;              /* see sf_provide_for_batches */
} sf_compilation;

/* For the image of a program that sf_compile made, or its careful twin. */
static inline const sf_compilation *sf_compilation_of(const sf_image *image) {
  return (const sf_compilation *)image;
}

/* Fails for NULL, and for a program that sf_load made. `who` names the caller. */
sf_status sf_require_compiled(const sf_program *program, const char *who, sf_error *err);

/* sf_compile, for this machine in place of the options' device. */
sf_status sf_compile_for(const sf_graph *graph, const sf_options *options,
                         const sf_machine *machine, sf_program **out_program, sf_error *err);

/* rebuild.c: the same for a bundle's graph and settings. */
sf_status sf_compile_stored(const char *text, const sf_stored_trailer *settings,
                            const sf_machine *machine, sf_program **out_program, sf_error *err);

/* assemble.c: the image of a compilation whose plan is made. */
sf_status sf_assemble(sf_compilation *compilation, sf_error *err);

/* workspace.c: puts the buffers that only the steps from step `first` on use, and that these
 * also release, in one workspace. `last_uses` has each buffer's last step. */
void sf_share_workspace(sf_compilation *compilation, int first, sf_workspace_role role,
                        const int *last_uses);
/* A matmul's result that fusing may spare takes no room in a workspace. */
bool sf_is_always_stored(const sf_compilation *compilation, int matmul);

/* hazards.c: sets what each step awaits, once the buffers have their places. */
void sf_find_hazards(sf_compilation *compilation);

/* precompile/all_sizes.c: sf_precompile, for calls in which these inputs are always the same. */
sf_status sf_precompile_with(const sf_program *program, int weight_count,
                             const sf_bound_weight *weights, sf_error *err);

#endif
