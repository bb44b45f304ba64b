/* Runs test_bundle's model at many sizes. This program is linked with libshapefuse_rt alone. */
#include "model.h"
#include "shapefuse/bundle.h"
#include "shapefuse/memory.h"

#include <stdio.h>
#include <stdlib.h>

static sf_error err;
static int allocations;
static sf_host plain_host;

static void require(bool holds, const char *otherwise) {
  if (holds) return;
  fprintf(stderr, "run_bundle: %s\n", otherwise);
  exit(1);
}

static sf_status count_allocation(void *context, sf_tensor *tensor, sf_error *error) {
  allocations++;
  return plain_host.allocate(context, tensor, error);
}

static sf_status run(sf_program *program, sf_device device, int tokens, float *out) {
  sf_tensor here = {out, NULL, SF_FLOAT32, {SF_DEVICE_CPU, 0}, 2, {tokens, WIDTH}, {WIDTH, 1}};
  for (int i = 0; i < tokens * WIDTH; i++) out[i] = element(TOKENS, i);
  sf_datum argument = {.tensor = here}, result;
  argument.tensor.device = device;
  require(!sf_allocate(&argument.tensor, NULL, &err), err.message);
  require(!sf_copy(&argument.tensor, &here, NULL, &err), err.message);
  sf_host host = plain_host = sf_stream_host(NULL);
  host.allocate = count_allocation;
  allocations = 0;
  sf_status status = sf_run(program, &host, 1, &argument, &result, &err);
  if (status == SF_OK) {
    require(!sf_copy(&here, &result.tensor, NULL, &err), err.message);
    sf_release(&result.tensor);
  }
  sf_release(&argument.tensor);
  return status;
}

int main(int count, char **words) {
  require(count == 3, "give a bundle and cpu or cuda");
  sf_device device = {words[2][1] == 'u' ? SF_DEVICE_CUDA : SF_DEVICE_CPU, 0};
  sf_program *program;
  require(!sf_load(words[1], NULL, &program, &err), err.message);
  static float values[(MOST_TOKENS + 1) * WIDTH];
  for (int tokens = 0; tokens <= MOST_TOKENS; tokens++) {
    require(!run(program, device, tokens, values), err.message);
    require(allocations == 2, "a run allocates more than its workspace and its result");
    for (int token = 0; token < tokens; token++) {
      double expected[WIDTH];
      expected_row(token, expected);
      for (int i = 0; i < WIDTH; i++)
        require(fabs(values[token * WIDTH + i] - expected[i]) < 1e-4, "a result is wrong");
    }
  }
  require(run(program, device, MOST_TOKENS + 1, values) == SF_ERR_SHAPE, "a bound is not tested");
  sf_program_destroy(program);
  return 0;
}
